//! What the values of a dataset's masks stand for.

use std::collections::BTreeSet;

use super::names::{self, List, Names};
use super::pairs::Pair;
use super::regions::MaskImage;
use crate::io::text::quoted;
use crate::types::Finding;
use crate::types::finding::counted;
use crate::types::outline::Outline;

/// Pascal VOC's value for the borders of objects.
const VOID: u32 = 255;

enum Kind {
    /// Every value is the one class, and each region is an object.
    Foreground(Option<String>),
    /// Each value is an object of the one class.
    Object,
    /// Each value is a class, and each region is an object.
    Class(Names),
}

pub(super) struct Meaning {
    kind: Kind,
    /// Whether [`VOID`] stands for no object.
    has_void: bool,
}

/// Ids count from 1 without a gap in every mask, and nearly each is one region. Classes have neither habit.
fn are_object_ids(masks: &[&MaskImage]) -> bool {
    let values = |mask: &MaskImage| mask.regions.keys().copied().filter(|value| *value != VOID).collect::<Vec<_>>();
    let all: Vec<_> = masks.iter().flat_map(|mask| &mask.regions).filter(|(value, _)| **value != VOID).collect();
    masks.iter().all(|mask| values(mask).into_iter().zip(1..).all(|(value, id)| value == id))
        && masks.iter().map(|mask| values(mask).len()).collect::<BTreeSet<_>>().len() > 2
        && 10 * all.iter().filter(|(_, regions)| regions.len() == 1).count() >= 8 * all.len()
}

impl Meaning {
    /// Every guess is told, at the `first` mask.
    pub(super) fn of(first: &Pair<'_>, masks: &[&MaskImage], list: Option<List>, findings: &mut Vec<Finding>) -> Self {
        let values: BTreeSet<_> = masks.iter().flat_map(|mask| mask.regions.keys().copied()).collect();
        let mut tell =
            |code, message: String, remedy: &str| findings.push(Finding::warning(code, first.mask, message, remedy));
        let guess =
            |reading: &str| format!("the masks have {} beside 0, and {reading}", counted(values.len(), "value"));
        // Some scripts write 1 for the foreground, and others 255.
        let is_binary =
            values.len() < 2 || values == [1, VOID].into() && masks.iter().all(|mask| mask.regions.len() < 2);
        let kind = match list {
            _ if first.says_objects() => Kind::Object,
            Some(list) if is_binary && list.only_class().is_some() => Kind::Foreground(list.only_class()),
            Some(List { names, .. }) => {
                if let Some(Some(class)) = names.get(&0) {
                    let message =
                        format!("the value 0 is the background, so the class {} has no objects", quoted(class));
                    tell("labels-unused", message, "give that class another value");
                }
                if let Some(&value) = values.iter().find(|value| !names.contains_key(value) && **value != VOID) {
                    let message =
                        format!("the list of classes lacks {}, so that is a class's name", names::of_value(value));
                    tell("class-unlisted", message, "add it to the list");
                }
                Kind::Class(names)
            }
            None if is_binary => Kind::Foreground(None),
            None if !first.folder_name.contains("class") && are_object_ids(masks) => {
                let remedy = "if the values are classes, name them in a classes.txt";
                tell("class-inferred", guess("each value is taken for one object"), remedy);
                Kind::Object
            }
            None => {
                let remedy =
                    "name the classes in a classes.txt; if the values are objects, call the folder `instances`";
                tell("class-inferred", guess("each value is taken for a class"), remedy);
                Kind::Class(Names::new())
            }
        };
        let is_numbered = values.first().is_some_and(|least| *least <= 2)
            || values.range(VOID / 4..VOID).next().is_none() && values.range(..VOID).next().is_some();
        let has_void = match &kind {
            Kind::Foreground(_) => false,
            Kind::Class(names) if names.contains_key(&VOID) => false,
            Kind::Class(_) | Kind::Object => is_numbered && values.contains(&VOID),
        };
        if has_void {
            let message = format!("the value {VOID} is taken for void, as in Pascal VOC, and gives no objects");
            tell("labels-unused", message, "to use it, name it in a list of classes");
        }
        if matches!(kind, Kind::Foreground(_))
            && 2 * masks.iter().filter(|mask| mask.fills_its_border).count() > masks.len()
        {
            let message = "in most masks the foreground covers the whole border, as if the objects were black on white";
            tell("class-inferred", message.into(), "if they are, invert the masks: 0 is the background");
        }
        Self { kind, has_void }
    }

    /// Each with its class's name.
    pub(super) fn objects(&self, pair: &Pair<'_>, mask: MaskImage) -> Vec<(Option<String>, Outline)> {
        let mut all = Vec::new();
        for (value, regions) in mask.regions.into_iter().filter(|(value, _)| !(self.has_void && *value == VOID)) {
            let regions: Vec<_> = regions.into_iter().filter_map(Outline::of_shape).collect();
            let (class, objects) = match &self.kind {
                Kind::Foreground(class) => (class.clone().or_else(|| pair.class_folder()), regions),
                Kind::Object => (None, Outline::union(regions, mask.size).into_iter().collect()),
                Kind::Class(names) => match names.get(&value) {
                    Some(None) => continue,
                    name => (name.cloned().flatten().or_else(|| Some(names::of_value(value))), regions),
                },
            };
            all.extend(objects.into_iter().map(|object| (class.clone(), object)));
        }
        all
    }
}

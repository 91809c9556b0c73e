//! From an object's id and text to a class.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use super::label_map::{Item, LabelMap};
use super::record::error_in;
use crate::io::text::quoted;
use crate::types::draft::Classes;
use crate::types::{Finding, Severity};

/// Larger ids are names, such as a product's number, and not places in a list.
const MOST_IMPLIED_IDS: i64 = 2000;

/// What a record says that an object is.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Naming {
    pub(super) id: Option<i64>,
    pub(super) text: Option<String>,
}

/// The map that records imply, where there is no file. Texts without ids are numbered in order, after the rest.
pub(super) fn implied_map<'a>(namings: impl Iterator<Item = &'a Naming>) -> LabelMap {
    let (namings, mut map) = (namings.collect::<BTreeSet<_>>(), LabelMap::new());
    for (id, text) in namings.iter().filter_map(|naming| naming.id.zip(naming.text.clone())) {
        map.entry(id).or_insert(Item::named(text));
    }
    // An id that these shards happen to lack keeps its place, so that shards opened apart number their classes alike.
    let ids = namings.iter().filter_map(|naming| naming.id);
    for id in (1..=ids.clone().max().filter(|&most| most <= MOST_IMPLIED_IDS).unwrap_or(0)).chain(ids) {
        map.entry(id).or_insert_with(|| Item::named(id.to_string()));
    }
    for text in namings.iter().filter_map(|naming| naming.text.as_ref()) {
        if !map.values().any(|item| item.is_called(text)) {
            map.insert(map.last_key_value().map_or(1, |(id, _)| id.saturating_add(1)), Item::named(text.clone()));
        }
    }
    map
}

/// One label map's classes. Each naming is judged, and warned of, once.
pub(super) struct Resolver {
    map: LabelMap,
    class_of: HashMap<i64, u32>,
    settled: HashMap<Naming, u32>,
}

impl Resolver {
    /// Adds the map's names to `classes`. Folders may number theirs independently, so classes are matched by name.
    pub(super) fn new(map: LabelMap, classes: &mut Classes) -> Self {
        let class_of = map.iter().map(|(&id, item)| (id, classes.number(item.class_name()))).collect();
        Self { map, class_of, settled: HashMap::new() }
    }

    pub(super) fn class(
        &mut self,
        naming: &Naming,
        shard: &Path,
        record: u32,
        findings: &mut Vec<Finding>,
    ) -> Option<u32> {
        if let Some(&class) = self.settled.get(naming) {
            return Some(class);
        }
        let by_id = naming.id.and_then(|id| self.map.get_key_value(&id));
        let by_text = naming.text.as_ref().and_then(|text| self.map.iter().find(|(_, item)| item.is_called(text)));
        let text = quoted(naming.text.as_deref().unwrap_or_default());
        let mut report = |severity, code, message: String| {
            let remedy = "correct the label map, or write the records again";
            findings.push(Finding { severity, ..error_in(shard, record, code, &message, remedy) });
        };
        let id = match (by_id, by_text) {
            (Some((id, item)), _) if naming.text.as_ref().is_none_or(|text| item.is_called(text)) => id,
            (Some((id, item)), None) => {
                let message = format!("id {id} has the text {text}, and is read as {}", quoted(item.class_name()));
                report(Severity::Warning, "class-renamed", message);
                id
            }
            (Some((id, item)), Some((other, _))) => {
                let message = format!("id {id} is {}, but its text {text} is id {other}", quoted(item.class_name()));
                report(Severity::Error, "ambiguous-id", message);
                return None;
            }
            (None, Some((id, _))) => {
                if let Some(unknown) = naming.id {
                    let message =
                        format!("id {unknown} is not in the label map, so its text {text} is used as the class");
                    report(Severity::Warning, "class-renamed", message);
                }
                id
            }
            (None, None) if naming.id.is_none() && naming.text.is_none() => {
                report(Severity::Error, "bad-object", "an object has neither `class/label` nor `class/text`".into());
                return None;
            }
            (None, None) => {
                let (first, last) = (self.map.keys().next().unwrap_or(&0), self.map.keys().next_back().unwrap_or(&0));
                let id = naming.id.map_or("no id".into(), |id| format!("id {id}"));
                let message =
                    format!("{id} with the text {text} is not in the label map, whose ids are {first} to {last}");
                report(Severity::Error, "class-out-of-range", message);
                return None;
            }
        };
        Some(*self.settled.entry(naming.clone()).or_insert(self.class_of[id]))
    }
}

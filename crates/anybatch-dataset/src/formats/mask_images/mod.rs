//! A folder of masks, each a picture of its image's size in which a value stands for a class or for an object.

mod names;
mod regions;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use names::Names;
use regions::MaskImage;

use crate::discover::paired::{ImageIndex, is_mask_folder};
use crate::formats::labelled::{FilePerImage, ImageLabels, Labelled};
use crate::formats::{Folder, Reader};
use crate::io::files::{is_image, lower_name};
use crate::io::parallel;
use crate::types::draft::Reading;
use crate::types::finding::{counted, marked_skippable};
use crate::types::outline::Outline;
use crate::types::{Finding, Format, Options};

/// What may follow the image's name in its mask's.
const SUFFIXES: [&str; 8] = ["mask", "masks", "label", "gt", "seg", "segmentation", "l", "lab"];
/// Pascal VOC's value for the borders of objects.
const VOID: u32 = 255;

pub(super) const READER: Reader =
    Reader { name: "mask image", formats: &[Format::MaskImages], read_folder: read, ..Reader::DEFAULT };

/// What a value stands for.
enum Meaning {
    /// Every value is the one class, and each region is an object.
    Foreground,
    /// Each value is an object of the one class.
    Object,
    /// Each value is a class, and each region is an object.
    Class(Names),
}

/// The name of the folder that makes `file` a mask, which is empty if only its own name does.
fn mask_folder(file: &Path, root: &Path) -> Option<String> {
    let mut folders = file.ancestors().skip(1).take_while(|folder| *folder != root);
    folders
        .find(|folder| is_mask_folder(folder))
        .map(lower_name)
        .or_else(|| without_suffix(file).map(|_| String::new()))
}

fn without_suffix(mask: &Path) -> Option<PathBuf> {
    let (stem, suffix) = mask.file_stem()?.to_str()?.rsplit_once(['_', '-', '.'])?;
    let name = || mask.with_file_name(stem).with_added_extension(mask.extension().unwrap_or_default());
    SUFFIXES.contains(&suffix.to_lowercase().as_str()).then(name)
}

/// Each mask with its image, if it has one. Of several kinds of mask, such as classes and objects, only one is read.
fn pairs<'a>(folder: &Folder<'a>, findings: &mut Vec<Finding>) -> Option<Vec<(&'a PathBuf, Option<PathBuf>)>> {
    let (mut index, mut kinds) = (ImageIndex::default(), BTreeMap::<_, Vec<_>>::new());
    for mask in folder.files.iter().filter(|file| is_image(file)) {
        let Some(name) = mask_folder(mask, folder.root) else { continue };
        let image = without_suffix(mask).and_then(|name| index.find_for_mask(&name, mask));
        let image = image.or_else(|| index.find_for_mask(mask, mask));
        // Beside its images, a file is a mask only if it has an image.
        if image.is_some() || !name.is_empty() {
            kinds.entry((says_objects(&name), name)).or_default().push((mask, image));
        }
    }
    let (mut chosen, mut images) = (Vec::new(), BTreeSet::new());
    for pairs in kinds.into_values().filter(|pairs| pairs.iter().any(|(_, image)| image.is_some())) {
        if pairs.iter().filter_map(|(_, image)| image.as_ref()).any(|image| images.contains(image)) {
            let message = "another folder has masks of the same images, so this folder's masks are not used";
            findings.push(Finding::warning(
                "labels-unused",
                pairs[0].0,
                message,
                "to use them, move the other folder away",
            ));
        } else {
            images.extend(pairs.iter().filter_map(|(_, image)| image.clone()));
            chosen.extend(pairs);
        }
    }
    Some(chosen).filter(|chosen| !chosen.is_empty())
}

fn says_objects(folder: &str) -> bool {
    ["instance", "object"].iter().any(|word| folder.contains(word))
}

/// Ids count from 1 without a gap in every mask, and nearly each is one region. Classes have neither habit.
fn are_object_ids(masks: &[&MaskImage]) -> bool {
    let values = |mask: &MaskImage| mask.regions.keys().copied().filter(|value| *value != VOID).collect::<Vec<_>>();
    let all: Vec<_> = masks.iter().flat_map(|mask| &mask.regions).filter(|(value, _)| **value != VOID).collect();
    masks.iter().all(|mask| values(mask).into_iter().zip(1..).all(|(value, id)| value == id))
        && masks.iter().map(|mask| values(mask).len()).collect::<BTreeSet<_>>().len() > 2
        && 10 * all.iter().filter(|(_, regions)| regions.len() == 1).count() >= 8 * all.len()
}

fn meaning(
    folder: &Folder<'_>,
    first: &Path,
    masks: &[&MaskImage],
    findings: &mut Vec<Finding>,
) -> Result<Meaning, Finding> {
    let values: BTreeSet<_> = masks.iter().flat_map(|mask| mask.regions.keys().copied()).collect();
    let name = mask_folder(first, folder.root).unwrap_or_default();
    let mut tell = |reading: &str, remedy: &str| {
        let message = format!("the masks have {} beside 0, and {reading}", counted(values.len(), "value"));
        findings.push(Finding::warning("class-inferred", first, message, remedy));
    };
    if says_objects(&name) {
        return Ok(Meaning::Object);
    } else if let Some(list) = names::find(folder.files) {
        let mut names = names::read(list)?;
        let classes: BTreeSet<_> = names.values().flatten().cloned().collect();
        if let (1, Some(class)) = (classes.len(), classes.first().filter(|_| values.len() == 1)) {
            names.extend(values.iter().map(|value| (*value, Some(class.clone()))));
        }
        if let Some(Some(class)) = names.get(&0) {
            let message = format!("the value 0 is the background, so the class `{class}` has no objects");
            findings.push(Finding::warning("labels-unused", list, message, "give that class another value"));
        }
        return Ok(Meaning::Class(names));
    }
    Ok(if values.len() < 2 {
        Meaning::Foreground
    } else if !name.contains("class") && are_object_ids(masks) {
        tell("each value is taken for one object", "if the values are classes, name them in a classes.txt");
        Meaning::Object
    } else {
        let remedy = "name the classes in a classes.txt; if the values are objects, call the folder `instances`";
        tell("each value is taken for a class", remedy);
        Meaning::Class(Names::new())
    })
}

impl Meaning {
    /// Beside small numbers, 255 is not one more class or object.
    fn is_void(&self, value: u32, is_numbered: bool) -> bool {
        match self {
            Self::Foreground => false,
            Self::Class(names) if names.contains_key(&value) => names[&value].is_none(),
            Self::Class(_) | Self::Object => value == VOID && is_numbered,
        }
    }

    fn labels(&self, mask: MaskImage, is_numbered: bool, masks: bool) -> ImageLabels {
        let mut labels = ImageLabels { declared: Some((mask.size, 1)), ..ImageLabels::default() };
        for (value, regions) in mask.regions.into_iter().filter(|(value, _)| !self.is_void(*value, is_numbered)) {
            let regions = regions.into_iter().filter_map(Outline::of_shape);
            let (class, objects): (_, Vec<_>) = match self {
                Self::Foreground => (None, regions.collect()),
                Self::Object => (None, Outline::union(regions.collect(), mask.size).into_iter().collect()),
                Self::Class(names) => {
                    (names.get(&value).cloned().flatten().or(Some(names::of_value(value))), regions.collect())
                }
            };
            labels.objects.extend(objects.into_iter().map(|object| (class.clone(), object.into_label(1, masks))));
        }
        labels
    }
}

fn read(folder: &Folder<'_>, options: &Options<'_>, findings: &mut Vec<Finding>) -> Option<Result<Reading, Finding>> {
    let pairs = pairs(folder, findings)?;
    let read_one = |(mask, image): &(&PathBuf, Option<PathBuf>), findings: &mut Vec<Finding>| {
        let read = if image.is_some() { regions::read(mask) } else { Err(ImageIndex::missing(mask, None)) };
        read.map_err(|error| findings.push(error)).ok()
    };
    let masks = marked_skippable(findings, |findings| parallel::map(&pairs, findings, read_one));
    let good: Vec<_> = masks.iter().flatten().collect();
    let meaning = match meaning(folder, pairs[0].0, &good, findings) {
        Ok(meaning) => meaning,
        Err(error) => return Some(Err(error)),
    };
    let values = || good.iter().flat_map(|mask| mask.regions.keys().copied());
    let is_numbered = values().any(|value| value == 1 || value == 2)
        || values().filter(|value| *value != VOID).max().is_some_and(|most| most < VOID / 4);
    let has_void = |mask: &Option<MaskImage>| mask.as_ref().is_some_and(|mask| mask.regions.contains_key(&VOID));
    if let Some(place) = masks.iter().position(has_void).filter(|_| meaning.is_void(VOID, is_numbered)) {
        let message = format!("the value {VOID} is taken for void, as in Pascal VOC, and gives no objects");
        findings.push(Finding::warning(
            "labels-unused",
            pairs[place].0,
            message,
            "to use it, name it in a classes.txt",
        ));
    }
    let labelled = |((source, image), mask): ((&PathBuf, Option<PathBuf>), Option<MaskImage>)| {
        let lost = || ImageLabels { lost_labels: true, ..ImageLabels::default() };
        let labels = mask.map_or_else(lost, |mask| meaning.labels(mask, is_numbered, options.masks));
        Some(Labelled::in_folder(folder.root, image?, source, labels))
    };
    let images = pairs.into_iter().zip(masks).filter_map(labelled).collect();
    Some(Ok(FilePerImage { format: Format::MaskImages, declared_classes: &[], masks: options.masks }
        .finish(folder, images, findings)))
}

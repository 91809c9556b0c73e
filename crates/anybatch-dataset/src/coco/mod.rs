//! COCO: one JSON file for each split. [`Truth`] is such a file alone, for scoring without its images.

mod json;
mod segmentation;
mod truth;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

pub use segmentation::Segmentation;
pub use truth::{Annotation, Image, Truth};

use crate::draft::{Draft, Label, Reading, SplitName, WrittenMask};
use crate::files::{Listing, folder_of, lower_name};
use crate::finding::counted;
use crate::{Finding, Format, Role, locate, parallel, text};

/// Whether `file` holds COCO boxes, or is named as if it did: a damaged `val.json` must be reported, not passed over.
pub(crate) fn is_annotations(file: &Path) -> bool {
    let name = lower_name(file);
    let other_tasks = ["captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_"];
    let start = text::peek(file);
    if other_tasks.iter().any(|task| name.starts_with(task)) || start.trim_start().starts_with('[') {
        return false;
    }
    let has_any = |keys: &[&str]| keys.iter().any(|key| start.contains(&format!("\"{key}\"")));
    has_any(&["images", "annotations", "categories"]) && has_any(&["file_name", "category_id", "supercategory"])
        || name.starts_with("instances_")
        || name.ends_with(".coco.json")
        || name.strip_suffix(".json").and_then(SplitName::of_word).is_some()
}

/// A file on its own has no splits, whatever it is called.
pub(crate) fn read_file(file: &Path, masks: bool, findings: &mut Vec<Finding>) -> Reading {
    read(&[(SplitName::Train, file)], masks, findings)
}

pub(crate) fn read_folder(root: &Path, jsons: &[PathBuf], masks: bool, findings: &mut Vec<Finding>) -> Reading {
    let split_of = |json: &Path| json.strip_prefix(root).ok().and_then(SplitName::of_path);
    let has_train = jsons.iter().any(|json| split_of(json) == Some(SplitName::Train));
    let mut files = Vec::new();
    for json in jsons {
        match split_of(json) {
            // Usually the whole set that the splits were cut from.
            None if has_train => {
                let message = "this file's name gives no split and others do, so it is not used";
                let remedy = "to use it, give it instead of the folder";
                findings.push(Finding::warning("labels-unused", json, message, remedy));
            }
            split => files.push((split.unwrap_or(SplitName::Train), json.as_path())),
        }
    }
    files.sort_by_key(|(split, _)| *split as usize);
    read(&files, masks, findings)
}

fn read(files: &[(SplitName, &Path)], masks: bool, findings: &mut Vec<Finding>) -> Reading {
    let (mut classes, mut drafts) = (Vec::new(), Vec::<Draft>::new());
    // Files number their categories independently, so classes are matched by name.
    let mut class_named = HashMap::new();
    let mut draft_of = HashMap::new();
    for &(split, file) in files {
        let Ok(truth) = Truth::read_what_can_be(file, masks, findings).map_err(|fatal| findings.push(fatal)) else {
            continue;
        };
        let class_of = truth.classes.iter().map(|name| {
            *class_named.entry(name.clone()).or_insert_with(|| {
                classes.push(name.clone());
                classes.len() as u32 - 1
            })
        });
        let class_of: Vec<u32> = class_of.collect();

        // Entries with different ids and one file are one image.
        let earlier_drafts = drafts.len();
        let mut places = Vec::new();
        for (image, path) in truth.images.iter().zip(find_images(file, &truth.images, findings)) {
            places.push(path.map(|path| {
                *draft_of.entry((split, path.clone())).or_insert_with(|| {
                    let declared = image.size.map(|size| (size, image.line));
                    drafts.push(Draft { source: file.to_owned(), declared, ..Draft::background(split, path) });
                    drafts.len() - 1
                })
            }));
        }
        if let Some(&shared) = places.iter().flatten().find(|&&place| place < earlier_drafts) {
            let Draft { image, source, .. } = &drafts[shared];
            let message = format!("both this file and {} label {}", source.display(), image.display());
            findings.push(Finding::error("several-datasets", file, message, "give the file to use, or move the other"));
            continue;
        }
        for annotation in &truth.annotations {
            if let Some(place) = places[annotation.image as usize] {
                drafts[place].labels.push(label(annotation, class_of[annotation.class as usize]));
            }
        }
    }
    Reading { format: Format::Coco, classes, drafts }
}

fn label(annotation: &Annotation, class: u32) -> Label {
    let [x, y, width, height] = annotation.xywh;
    Label {
        xyxy: [x, y, x + width, y + height],
        class,
        // Tools that draw only boxes often write an area of 0.
        area: annotation.area.map(|area| area as f32).filter(|area| area.is_normal() && *area > 0.0),
        role: if annotation.is_crowd { Role::Crowd } else { Role::Ordinary },
        line: annotation.line,
        mask: annotation.mask.clone().map(|Segmentation { shape, size }| WrittenMask::Pixels(shape, size)),
    }
}

fn find_images(file: &Path, images: &[Image], findings: &mut Vec<Finding>) -> Vec<Option<PathBuf>> {
    let (own, of_other_splits) = image_folders(file);
    let names: Vec<_> = images.iter().map(|image| image.file_name.as_str()).collect();
    let Some(base) = locate::best_base(&own, &names).or_else(|| locate::best_base(&of_other_splits, &names)) else {
        if let Some(first) = images.first() {
            let (count, name) = (counted(images.len(), "image"), text::quoted(&first.file_name));
            let message =
                format!("it lists {count}, but no folder near it holds them; the first `file_name` is {name}");
            let remedy = "put the images beside this file, or in an `images` folder beside it or its folder";
            findings.push(Finding::error("missing-image", file, message, remedy).at(first.line));
        }
        return vec![None; images.len()];
    };
    let found = parallel::map(images, findings, |image, findings| {
        let found = locate::file(base, &image.file_name);
        if found.is_none() {
            findings.push(locate::missing_image(file, &image.file_name, base).at(image.line));
        }
        found
    });
    findings.extend(images.iter().zip(&found).find_map(|(image, found)| {
        let moved = found.as_ref().filter(|found| found.dropped > 0)?;
        Some(locate::relocated(file, &image.file_name, &moved.path).at(image.line))
    }));
    found.into_iter().map(|found| Some(found?.path)).collect()
}

/// Where `file_name`s may start from, best first. Other splits' folders are kept apart as a last resort: a validation
/// set may be cut from `train2017`, but a `train` folder may also hold other images with the same names.
fn image_folders(file: &Path) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let (home, above) = (folder_of(file), folder_of(folder_of(file)));
    let split_of = |path: &Path| path.strip_prefix(above).ok().and_then(SplitName::of_path);
    let is_for_images = |folder: &PathBuf| {
        let name = lower_name(folder);
        ["images", "jpegimages", "img", "imgs", "data"].contains(&name.as_str())
            || SplitName::of_path(name.as_ref()).is_some()
            || lower_name(file).contains(&name)
    };
    let children = |folder: &Path| Listing::of(folder).folders.into_iter().filter(is_for_images).collect::<Vec<_>>();

    let mut folders = vec![home.to_owned()];
    for parent in [home, above] {
        for child in children(parent) {
            folders.extend([vec![child.clone()], children(&child)].concat());
        }
    }
    folders.push(above.to_owned());
    let own = split_of(file);
    folders.sort_by_key(|folder| split_of(folder) != own);
    folders.into_iter().partition(|folder| split_of(folder).is_none_or(|split| Some(split) == own))
}

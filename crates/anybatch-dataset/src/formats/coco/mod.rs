//! COCO: one JSON file for each split. [`Truth`] is such a file alone, for scoring without its images.

mod annotations;
mod bbox;
mod json;
mod segmentation;
mod stream;
mod truth;
mod write;

use std::collections::HashMap;
use std::path::Path;

pub use annotations::Annotation;
pub use segmentation::Segmentation;
pub use truth::{Image, Truth};
pub use write::write;

use crate::discover::listed::find_images;
use crate::discover::split_files::by_split;
use crate::discover::split_folders;
use crate::formats::{Reader, is_of_a_tool};
use crate::io::files::lower_name;
use crate::io::text::{self, quoted};
use crate::types::draft::{Classes, Draft, Label, Reading, SplitName, WrittenMask};
use crate::types::{Finding, Format, Options, Role};

pub(super) const READER: Reader = Reader {
    name: "COCO",
    formats: &[Format::Coco],
    extensions: &["json"],
    recognises: is_instances,
    is_last_resort: true,
    resembles: |file| has_keys(&text::peek(file)),
    read_folder: |folder, options, findings| {
        let files = folder.labels(&READER)?;
        Some(read(&by_split(folder.root, &files, findings), options, findings))
    },
    // A file on its own is not `val` for being called so.
    read_file: Some(|file, options, findings| read(&[(SplitName::Train, file)], options, findings)),
    ..Reader::DEFAULT
};

fn is_instances(file: &Path) -> bool {
    let (name, start) = (lower_name(file), text::peek(file));
    let may_be = !name.starts_with("image_info_") && !start.trim_start().starts_with('[');
    may_be && (has_keys(&start) || has_name(&name) && !is_of_a_tool(&start))
}

/// Whether a file that begins so holds COCO boxes.
fn has_keys(start: &str) -> bool {
    let has_any = |keys: &[&str]| keys.iter().any(|key| start.contains(&format!("\"{key}\"")));
    has_any(&["images", "annotations", "categories"])
        && has_any(&["file_name", "category_id", "supercategory", "coco_url"])
}

/// Whether it is named as if it did: a damaged `val.json` must be reported, not skipped.
fn has_name(name: &str) -> bool {
    name.starts_with("instances_")
        || name.ends_with(".coco.json")
        || name.strip_suffix(".json").and_then(SplitName::of_word).is_some()
}

fn read(files: &[(SplitName, &Path)], options: &Options<'_>, findings: &mut Vec<Finding>) -> Result<Reading, Finding> {
    let (mut classes, mut drafts) = (Classes::default(), Vec::new());
    for &(split, file) in files {
        match Truth::read_what_can_be(file, options, findings) {
            Ok(truth) => drafts.extend(drafts_of(truth, split, file, &mut classes, findings)),
            Err(stop) if stop.code == "interrupted" => return Err(stop),
            Err(error) => findings.push(error),
        }
    }
    split_folders::apply(&mut drafts, findings);
    Ok(Reading { format: Format::Coco, classes: classes.names, drafts })
}

fn drafts_of(
    truth: Truth,
    split: SplitName,
    file: &Path,
    classes: &mut Classes,
    findings: &mut Vec<Finding>,
) -> Vec<Draft> {
    let class_of: Vec<u32> = truth.classes.iter().map(|name| classes.number(name)).collect();
    let names: Vec<_> = truth.images.iter().map(|image| (image.file_name.as_str(), image.line)).collect();
    let mut counts = vec![0; names.len()];
    truth.annotations.iter().for_each(|annotation| counts[annotation.image as usize] += 1);

    // Entries with different ids and one file are one image. `places` has each entry's index among the drafts.
    let (mut drafts, mut draft_of, mut places) = (Vec::new(), HashMap::new(), Vec::new());
    for ((image, path), count) in truth.images.iter().zip(find_images(file, None, &names, findings)).zip(counts) {
        places.push(path.and_then(|path| {
            let place = *draft_of.entry(path.as_os_str().to_owned()).or_insert(drafts.len());
            if place == drafts.len() {
                let labels = Vec::with_capacity(count);
                drafts.push(Draft { source: file.to_owned(), labels, ..Draft::background(split, path) });
            }
            add_entry(&mut drafts[place], image).map_err(|error| findings.push(error)).ok().map(|()| place)
        }));
    }
    for annotation in truth.annotations {
        if let Some(place) = places[annotation.image as usize] {
            drafts[place].labels.push(label(class_of[annotation.class as usize], annotation));
        }
    }
    drafts
}

/// An entry that gives its file another size than an earlier one did was labelled on other pixels.
fn add_entry(draft: &mut Draft, image: &Image) -> Result<(), Finding> {
    if let Some(((first, line), own)) = draft.declared.zip(image.size)
        && own != first
    {
        draft.lost_labels = true;
        let message = format!("{} is {own} here, but {first} on line {line}", quoted(&image.file_name));
        let remedy = "correct the size and the boxes, or give each image a unique name";
        return Err(Finding::error("size-mismatch", &draft.source, message, remedy).at(image.line).skippable());
    }
    draft.declared = draft.declared.or(image.size.map(|size| (size, image.line)));
    draft.lost_labels |= image.lost_labels;
    Ok(())
}

fn label(class: u32, annotation: Annotation) -> Label {
    let [x, y, width, height] = annotation.xywh;
    Label {
        xyxy: [x, y, x + width, y + height],
        class,
        // Tools that draw only boxes often write an area of 0.
        area: annotation.area.map(|area| area as f32).filter(|area| area.is_normal() && *area > 0.0),
        role: if annotation.is_of_any_class {
            Role::Ignored
        } else {
            Role::of(annotation.is_crowd, annotation.is_difficult)
        },
        ignored: annotation.ignored,
        line: annotation.line,
        mask: annotation.mask.map(|Segmentation { shape, size, .. }| WrittenMask::Pixels(shape, size)),
    }
}

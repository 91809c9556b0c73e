//! Telling what kind of labels a file holds.

use std::fmt;
use std::path::Path;

use crate::files::{has_extension, is_image, lower_name};
use crate::{coco, cvat, table, text, tfrecord, voc, yolo};

/// In the order of preference where a folder has several: converters leave their output beside the original.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Coco,
    Voc,
    Yolo,
    Shard,
    Cvat,
    Table,
    /// Labels that are not read, by the name of their tool or task.
    Foreign(&'static str),
}

/// A CSV file with boxes, under no header that is known.
pub(crate) const UNKNOWN_CSV: &str = "unknown CSV";
/// Other tools' JSON, by keys that appear near the start.
const FOREIGN_JSON: [(&str, [&str; 2]); 7] = [
    ("LabelMe", ["shapes", "label"]),
    ("Label Studio", ["result", "from_name"]),
    ("Create ML", ["annotations", "coordinates"]),
    ("VGG Image Annotator", ["regions", "shape_attributes"]),
    ("Supervisely", ["objects", "classTitle"]),
    ("Datumaro", ["categories", "labels"]),
    ("COCO results", ["image_id", "score"]),
];
/// COCO's files for other tasks, by how their names begin.
const COCO_TASKS: [(&str, &str); 4] = [
    ("captions_", "COCO captions"),
    ("person_keypoints_", "COCO keypoints"),
    ("panoptic_", "COCO panoptic"),
    ("stuff_", "COCO stuff"),
];

impl Kind {
    /// By its extension, and then by how it begins.
    pub(crate) fn of(file: &Path) -> Option<Self> {
        if is_image(file) {
            None
        } else if has_extension(file, &["json"]) {
            Self::of_json(file)
        } else if has_extension(file, &["xml"]) {
            Self::of_xml(file)
        } else if has_extension(file, &["txt"]) {
            yolo::resembles(&text::peek(file)).then_some(Self::Yolo)
        } else if has_extension(file, &["csv", "tsv"]) {
            Self::of_csv(file)
        } else if has_extension(file, &["xlsx", "xls", "ods"]) {
            Some(Self::Foreign("spreadsheet"))
        } else {
            tfrecord::is_shard(file).then_some(Self::Shard)
        }
    }

    fn of_json(file: &Path) -> Option<Self> {
        let (name, start) = (lower_name(file), text::peek(file));
        let has = |key: &&str| start.contains(&format!("\"{key}\""));
        if let Some((_, task)) = COCO_TASKS.iter().find(|(prefix, _)| name.starts_with(prefix)) {
            return Some(Self::Foreign(task));
        }
        let is_coco = !name.starts_with("image_info_") && !start.trim_start().starts_with('[');
        let foreign = FOREIGN_JSON.iter().find(|(_, keys)| keys.iter().all(has)).map(|(tool, _)| Self::Foreign(tool));
        if is_coco && (coco::has_keys(&start) || foreign.is_none() && coco::has_name(&name)) {
            Some(Self::Coco)
        } else {
            foreign
        }
    }

    fn of_xml(file: &Path) -> Option<Self> {
        let start = text::peek(file);
        if cvat::is_annotations(&start) { Some(Self::Cvat) } else { voc::is_annotation(&start).then_some(Self::Voc) }
    }

    fn of_csv(file: &Path) -> Option<Self> {
        if lower_name(file).contains("object-segmentation") {
            Some(Self::Foreign("Open Images mask"))
        } else if table::is_table(file) {
            Some(Self::Table)
        } else {
            let numbers = |row: &str| row.split([',', ';', '\t']).filter_map(text::number).count();
            let is_box = |(_, row): (u32, &str)| {
                numbers(row) >= 4 && row.split([',', ';', '\t']).any(|field| is_image(field.as_ref()))
            };
            text::lines(&text::peek(file)).take(3).any(is_box).then_some(Self::Foreign(UNKNOWN_CSV))
        }
    }
}

/// Reads before "labels" or "file".
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Coco => "COCO",
            Self::Voc => "Pascal VOC",
            Self::Yolo => "YOLO",
            Self::Shard => "TFRecord",
            Self::Cvat => "CVAT",
            Self::Table => "CSV",
            Self::Foreign(name) => name,
        })
    }
}

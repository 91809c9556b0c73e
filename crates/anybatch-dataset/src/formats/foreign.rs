//! Label files that are not read. They are recognised so that a message can name their tool or task.

use std::path::Path;

use crate::io::files::{has_extension, is_image, lower_name};
use crate::io::{json, text};

/// A CSV file with boxes, under no header that is known.
pub(super) const UNKNOWN_CSV: &str = "unknown CSV";
/// Other tools' JSON, by keys that appear near the start.
const FOREIGN_JSON: [(&str, [&str; 2]); 4] = [
    ("VIA 3", ["metadata", "vid_list"]),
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

/// Files that no reader is asked about, since their contents can look like labels that are read.
pub(super) fn by_name(file: &Path) -> Option<&'static str> {
    if has_extension(file, &["json"]) {
        let name = lower_name(file);
        COCO_TASKS.iter().find(|(prefix, _)| name.starts_with(prefix)).map(|(_, task)| *task)
    } else if has_extension(file, &["csv", "tsv"]) {
        lower_name(file).contains("object-segmentation").then_some("Open Images mask")
    } else {
        has_extension(file, &["xlsx", "xls", "ods"]).then_some("spreadsheet")
    }
}

/// For a file that no reader recognises.
pub(super) fn by_contents(file: &Path) -> Option<&'static str> {
    if has_extension(file, &["json"]) {
        json_tool(&text::peek(file))
    } else {
        (has_extension(file, &["csv", "tsv"]) && has_csv_boxes(&text::peek(file))).then_some(UNKNOWN_CSV)
    }
}

/// The tool whose JSON begins so.
pub(super) fn json_tool(start: &str) -> Option<&'static str> {
    FOREIGN_JSON.iter().find(|(_, keys)| json::has_keys(start, keys)).map(|(tool, _)| *tool)
}

fn has_csv_boxes(start: &str) -> bool {
    let is_box = |(_, row): (u32, &str)| {
        let fields = || row.split([',', ';', '\t']);
        fields().filter_map(text::number).count() >= 4 && fields().any(|field| is_image(field.as_ref()))
    };
    text::lines(start).take(3).any(is_box)
}

//! Apple's Create ML: a JSON list of images, with boxes by their centres.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::formats::labelled::{Entry, locate_entries, read_entries};
use crate::formats::{Folder, Reader};
use crate::io::files::lower_name;
use crate::io::json::{Json, as_list, as_name, has_keys, numbers};
use crate::io::text::{self, Decoder};
use crate::types::draft::Reading;
use crate::types::outline::Outline;
use crate::types::{Finding, Format};

pub(super) const READER: Reader = Reader {
    name: "Create ML",
    formats: &[Format::CreateMl],
    extensions: &["json"],
    recognises: |file| lower_name(file).ends_with(".createml.json") || begins(&text::peek(file)),
    read_folder: |folder, _, findings| Some(Ok(read(Some(folder), &folder.labels(&READER)?, findings))),
    read_file: Some(|file, _, findings| Ok(read(None, &[file.to_owned()], findings))),
    ..Reader::DEFAULT
};

pub(super) fn begins(start: &str) -> bool {
    let has_any = |keys: &[&str]| keys.iter().any(|key| has_keys(start, &[key]));
    // labelImg's file for an image without objects has `verified`.
    start.trim_start().starts_with('[')
        && has_any(&["annotations", "annotation"])
        && has_any(&["coordinates", "verified"])
        && !has_any(&["from_name", "original_width"])
}

fn read(folder: Option<&Folder<'_>>, sources: &[PathBuf], findings: &mut Vec<Finding>) -> Reading {
    let entries = locate_entries(folder, sources, findings, entries_of);
    read_entries(Format::CreateMl, folder, entries, false, findings, |entry, collector| {
        for object in as_list(&entry.contents) {
            let drawn = numbers(&object["coordinates"], ["x", "y", "width", "height"])
                .and_then(|[x, y, w, h]| Outline::rectangle([x - w / 2.0, y - h / 2.0, x + w / 2.0, y + h / 2.0], 0.0));
            collector.add(as_name(&object["label"]), "box", entry.line, drawn);
        }
    })
}

fn entries_of(file: &Path, decoder: &Decoder<'_>, findings: &mut Vec<Finding>) -> Result<Vec<Entry<Value>>, Finding> {
    let (json, mut entries) = (Json::read(file, decoder)?, Vec::new());
    for (line, image) in json.entries(json.root()?)? {
        let first = |keys: &[&str]| keys.iter().find_map(|key| image.get(key)).cloned().unwrap_or_default();
        let name = as_name(&first(&["image", "imagefilename", "imageFilename", "imageFileName", "path"]));
        if let (Some(name), contents @ Value::Array(_)) = (name, first(&["annotations", "annotation"])) {
            entries.push(Entry { name, line, contents });
        } else {
            let (message, remedy) = ("the entry lacks `image` or a list of `annotations`", "export the file again");
            findings.push(Finding::error("bad-object", file, message, remedy).at(line).skippable());
        }
    }
    Ok(entries)
}

//! Label Studio's JSON and JSON-MIN exports: a list of tasks, each with an image and its annotations.

mod brush;
mod regions;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::formats::labelled::{Entry, locate_entries, read_entries};
use crate::formats::{Folder, Reader};
use crate::io::files::is_image;
use crate::io::json::{self, Json, as_list, as_name, has_keys};
use crate::io::text::{self, Decoder};
use crate::types::draft::Reading;
use crate::types::finding::counted;
use crate::types::{Finding, Format};

pub(super) const READER: Reader = Reader {
    name: "Label Studio",
    formats: &[Format::LabelStudio],
    extensions: &["json"],
    recognises: |file| begins(&text::peek(file)),
    read_folder: |folder, options, findings| {
        Some(Ok(read(Some(folder), &folder.labels(&READER)?, options.masks, findings)))
    },
    read_file: Some(|file, options, findings| Ok(read(None, &[file.to_owned()], options.masks, findings))),
    ..Reader::DEFAULT
};

pub(super) fn begins(start: &str) -> bool {
    let forms = [
        &["result", "from_name"][..],
        &["result", "original_width"],
        &["result", "was_cancelled"],
        &["annotator", "annotation_id"],
        &["original_width", "rectanglelabels"],
        &["original_width", "polygonlabels"],
    ];
    forms.iter().any(|keys| has_keys(start, keys))
}

fn read(folder: Option<&Folder<'_>>, sources: &[PathBuf], masks: bool, findings: &mut Vec<Finding>) -> Reading {
    let entries = locate_entries(folder, sources, findings, entries_of);
    // Its addresses are those of its own server, so none is ever a path here.
    findings.retain(|finding| finding.code != "path-relocated");
    read_entries(Format::LabelStudio, folder, entries, masks, findings, regions::collect)
}

/// The user names the key of the image. JSON-MIN has it beside the results.
fn image_of(task: &Value) -> Option<String> {
    let data = task.get("data").unwrap_or(task);
    let texts = || data.as_object().into_iter().flatten().filter_map(|(_, value)| value.as_str());
    let is_address = |text: &&str| text.starts_with('/') || text.contains("://");
    let other = || texts().find(|text| is_image(text.as_ref())).or_else(|| texts().find(is_address));
    as_name(&data["image"]).or_else(|| other().map(str::to_owned))
}

/// The results of each annotation that was not skipped. The one to use is last: the ground truth, or the newest.
fn annotations_of(task: &Value) -> Vec<Vec<Value>> {
    let Some(annotations) = task.get("annotations").or(task.get("completions")) else {
        let lists = task.as_object().into_iter().flatten().flat_map(|(_, value)| as_list(value));
        let results: Vec<_> = lists.filter(|result| result.is_object()).cloned().collect();
        let is_annotated = !results.is_empty() || as_name(&task["annotation_id"]).is_some();
        return is_annotated.then_some(results).into_iter().collect();
    };
    let mut kept: Vec<_> = as_list(annotations).iter().filter(|each| each["was_cancelled"] != true).collect();
    kept.sort_by_key(|each| (each["ground_truth"] == true, each["updated_at"].as_str()));
    kept.into_iter().map(|each| as_list(&each["result"]).to_vec()).collect()
}

fn entries_of(
    file: &Path,
    decoder: &Decoder<'_>,
    findings: &mut Vec<Finding>,
) -> Result<Vec<Entry<Vec<Value>>>, Finding> {
    let json = Json::read(file, decoder)?;
    let root = json.root()?;
    let tasks = if json::members(root).is_some() { vec![json.entry(root)?] } else { json.entries(root)? };
    let (mut entries, mut places) = (Vec::new(), HashMap::new());
    let (mut unannotated, mut repeated) = (Vec::new(), Vec::new());
    for (line, task) in tasks {
        let Some(name) = image_of(&task) else {
            let error = Finding::error("bad-object", file, "the task names no image", "export the file again");
            findings.push(error.at(line).skippable());
            continue;
        };
        let mut annotations = annotations_of(&task);
        let Some(contents) = annotations.pop() else {
            unannotated.push(line);
            continue;
        };
        // JSON-MIN repeats a task for each of its annotations.
        let place = *places.entry(name.clone()).or_insert(entries.len());
        repeated.extend((place < entries.len() || !annotations.is_empty()).then_some(line));
        entries.splice(place..entries.len().min(place + 1), [Entry { name, line, contents }]);
    }
    if let Some(&line) = unannotated.first() {
        let message =
            format!("no annotation was submitted for {}; such images are skipped", counted(unannotated.len(), "task"));
        let remedy = "label them; for an image without objects, submit an empty annotation";
        findings.push(Finding::warning("image-unlabelled", file, message, remedy).at(line));
    }
    if let Some(&line) = repeated.first() {
        let count = counted(repeated.len(), "task");
        let message =
            format!("there are several annotations for {count}; only the ground truth, or the newest, is used");
        findings.push(Finding::warning("labels-unused", file, message, "delete the other annotations").at(line));
    }
    Ok(entries)
}

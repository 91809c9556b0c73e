//! Telling which format a path holds.

use std::path::{Path, PathBuf};

use crate::draft::Reading;
use crate::files::{self, Listing, has_extension, lower_name};
use crate::{Finding, Options, coco, text, tfrecord, voc, yolo};

const WHAT_IS_READ: &str = "give a YOLO, Pascal VOC, COCO or TFRecord folder, a data.yaml, a COCO JSON file or TFRecord shards; or for frames, --model tdan";

pub(crate) fn read(data: &Path, options: &Options<'_>, findings: &mut Vec<Finding>) -> Result<Reading, Finding> {
    if data.is_dir() {
        read_folder(data, options, findings)
    } else if has_extension(data, &["json"]) {
        Ok(coco::read_file(data, options.masks, findings))
    } else if tfrecord::is_shard(data) {
        tfrecord::read(&[data.to_owned()], options, findings)
    } else if has_extension(data, &["yaml", "yml", "data"]) || yolo::is_config(data) {
        yolo::read_config(data, options.masks, findings)
    } else if coco::is_annotations(data) {
        Ok(coco::read_file(data, options.masks, findings))
    } else {
        Err(Finding::error("unknown-format", data, "this file does not describe a dataset", WHAT_IS_READ))
    }
}

fn read_folder(root: &Path, options: &Options<'_>, findings: &mut Vec<Finding>) -> Result<Reading, Finding> {
    // A configuration at the top says where everything is, so the rest need not be searched.
    if let Some(config) = only_config(root, &Listing::of(root).files)? {
        return yolo::read_config(&config, options.masks, findings);
    }

    let files = files::walk(root, findings);
    let with_extension = |extension| files.iter().filter(move |file| has_extension(file, &[extension]));
    let jsons: Vec<_> = with_extension("json").filter(|file| coco::is_annotations(file)).cloned().collect();
    let xml = with_extension("xml").find(|file| voc::is_annotation(&text::peek(file)));
    let config = only_config(root, &files)?;
    let rows = config.clone().or_else(|| yolo::any_label_file(&files));
    let shards: Vec<_> = files.iter().filter(|file| tfrecord::is_shard(file)).cloned().collect();

    // Converters leave their output beside the original, whose layout is the one that the folder has.
    let has_voc_layout = xml.is_some() && root.join("ImageSets").is_dir();
    let (reading, others) = if !jsons.is_empty() && !has_voc_layout {
        (coco::read_folder(root, &jsons, options.masks, findings), [xml, rows.as_ref(), shards.first()])
    } else if xml.is_some() {
        (voc::read(root, &files, findings), [jsons.first(), rows.as_ref(), shards.first()])
    } else if let Some(config) = config {
        return yolo::read_config(&config, options.masks, findings);
    } else if rows.is_some() {
        return yolo::read_folder(root, &files, options.masks, findings);
    } else if !shards.is_empty() {
        tfrecord::report_gaps(&shards, findings);
        return tfrecord::read(&shards, options, findings);
    } else {
        let images = files.iter().filter(|file| files::is_image(file)).count();
        let message = format!("no labels in a known format were found (files: {}, images: {images})", files.len());
        return Err(Finding::error("unknown-format", root, message, WHAT_IS_READ));
    };
    for other in others.into_iter().flatten() {
        let message = format!("the folder is read as {}, so labels in this other format are not used", reading.format);
        findings.push(Finding::warning("labels-unused", other, message, "to use them, give their own file or folder"));
    }
    Ok(reading)
}

/// The one YOLO configuration among `files`, if there is any. The conventional name wins over others beside it.
fn only_config(root: &Path, files: &[PathBuf]) -> Result<Option<PathBuf>, Finding> {
    let is_conventional = |file: &PathBuf| ["data.yaml", "data.yml"].contains(&lower_name(file).as_str());
    let is_config = |file: &&PathBuf| has_extension(file, &["yaml", "yml", "data"]) && yolo::is_config(file);
    let mut configs: Vec<_> = files.iter().filter(|file| is_conventional(file) || is_config(file)).collect();
    if configs.iter().any(|file| is_conventional(file)) {
        configs.retain(|file| is_conventional(file));
    }
    if let [first, second, ..] = configs[..] {
        let message = format!("both {} and {} describe a dataset", first.display(), second.display());
        return Err(Finding::error("several-datasets", root, message, "give the file to use instead of the folder"));
    }
    Ok(configs.pop().cloned())
}

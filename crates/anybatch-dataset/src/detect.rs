//! Choosing the reader for a path.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::draft::{Reading, SplitName, by_split};
use crate::files::{self, Listing, has_extension, lower_name};
use crate::finding::counted;
use crate::kind::{Kind, UNKNOWN_CSV};
use crate::unused::Scope;
use crate::{Finding, Options, coco, cvat, parallel, table, text, tfrecord, voc, yolo};

const WHAT_IS_READ: &str =
    "give YOLO, Pascal VOC, COCO, CVAT, Open Images or TFRecord labels, with their images; or for frames, --model tdan";

/// Also returns where label files must all be accounted for.
pub(crate) fn read(
    data: &Path,
    options: &Options<'_>,
    findings: &mut Vec<Finding>,
) -> Result<(Reading, Scope), Finding> {
    if data.is_dir() {
        return read_folder(data, options, findings);
    }
    // A file on its own is not `val` for being called so.
    let alone = [(SplitName::Train, data)];
    let reading = match Kind::of(data) {
        Some(Kind::Shard) => tfrecord::read(&[data.to_owned()], options, findings),
        Some(Kind::Cvat) => cvat::read(&alone, options.masks, findings),
        // COCO's other tasks may have boxes too, and the CSV reader says best what a header lacks.
        Some(Kind::Foreign(tool)) if !tool.starts_with("COCO") && tool != UNKNOWN_CSV => {
            let message = format!("this is a {tool} file, which is not read");
            Err(Finding::error("unknown-format", data, message, WHAT_IS_READ))
        }
        _ if has_extension(data, &["json"]) => coco::read(&alone, options, findings),
        _ if has_extension(data, &["csv", "tsv"]) => table::read(&alone, false, findings),
        _ if has_extension(data, &["yaml", "yml", "data"]) || yolo::is_config(data) => {
            return Ok((yolo::read_config(data, options.masks, findings)?, Scope::Configured));
        }
        _ if coco::has_keys(&text::peek(data)) => coco::read(&alone, options, findings),
        _ if table::is_table(data) => table::read(&alone, false, findings),
        kind => {
            let remedy = match kind {
                Some(_) => "give the folder that holds the labels and the images",
                None if is_archive(data) => "unpack it, and give the folder",
                None => WHAT_IS_READ,
            };
            Err(Finding::error("unknown-format", data, "this file does not describe a dataset", remedy))
        }
    };
    Ok((reading?, Scope::File))
}

fn is_archive(file: &Path) -> bool {
    has_extension(file, &["zip", "tar", "gz", "tgz", "rar", "7z"])
}

fn read_folder(root: &Path, options: &Options<'_>, findings: &mut Vec<Finding>) -> Result<(Reading, Scope), Finding> {
    if let Some(config) = only_config(root, &Listing::of(root).files)? {
        return Ok((yolo::read_config(&config, options.masks, findings)?, Scope::Configured));
    }

    let files = files::walk(root, findings);
    // There may be one of these for each image, and the first is enough to tell.
    let (per_image, others): (Vec<_>, Vec<_>) = files.iter().partition(|file| has_extension(file, &["txt", "xml"]));
    let kinds = parallel::map(&others, findings, |file, _| Kind::of(file));
    let all_of = |kind| -> Vec<PathBuf> {
        others.iter().zip(&kinds).filter(|(_, own)| **own == Some(kind)).map(|(file, _)| (*file).clone()).collect()
    };
    let xmls_of =
        |kind| per_image.iter().filter(move |file| has_extension(file, &["xml"]) && Kind::of(file) == Some(kind));
    let has_voc = xmls_of(Kind::Voc).next().is_some();
    let config = only_config(root, &files)?;

    let is_laid_out = has_voc && root.join("ImageSets").is_dir();
    let reading = if !is_laid_out && let jsons @ [_, ..] = &all_of(Kind::Coco)[..] {
        coco::read(&by_split(root, jsons, findings), options, findings)
    } else if has_voc {
        Ok(voc::read(root, &files, findings))
    } else if let Some(config) = config {
        yolo::read_config(&config, options.masks, findings)
    } else if yolo::has_label_files(&files) {
        yolo::read_folder(root, &files, options.masks, findings)
    } else if let shards @ [_, ..] = &all_of(Kind::Shard)[..] {
        tfrecord::report_gaps(shards, findings);
        tfrecord::read(shards, options, findings)
    } else if let xmls @ [_, ..] = &xmls_of(Kind::Cvat).map(|file| (*file).clone()).collect::<Vec<_>>()[..] {
        cvat::read(&by_split(root, xmls, findings), options.masks, findings)
    } else if let tables @ [_, ..] = &table::chosen(all_of(Kind::Table))[..] {
        table::read(&by_split(root, tables, findings), true, findings)
    } else {
        Err(unrecognised(root, &files))
    };
    Ok((reading?, if is_laid_out { Scope::Configured } else { Scope::Guessed }))
}

fn unrecognised(root: &Path, files: &[PathBuf]) -> Finding {
    let mut found = BTreeMap::<_, (usize, &Path)>::new();
    for (file, kind) in files.iter().zip(parallel::map(files, &mut Vec::new(), |file, _| Kind::of(file))) {
        let noun = match (kind, file.extension()) {
            (Some(kind), _) => format!("{kind} file"),
            _ if files::is_image(file) => "image".to_owned(),
            (None, Some(extension)) => format!(".{} file", extension.to_string_lossy().to_lowercase()),
            (None, None) => "other file".to_owned(),
        };
        found.entry(noun).or_insert((0, file.strip_prefix(root).unwrap_or(file))).0 += 1;
    }
    let remedy = if found.contains_key("YOLO file") {
        "put each YOLO file beside its image, or in a `labels` folder that mirrors `images`, under the image's name"
    } else if found.contains_key(&format!("{UNKNOWN_CSV} file")) {
        &format!("give the CSV file a header with {}", table::EXPECTED)
    } else if files.iter().any(|file| is_archive(file)) && !found.contains_key("image") {
        "unpack the archive, and give the folder"
    } else {
        WHAT_IS_READ
    };
    let mut found: Vec<_> = found.into_iter().collect();
    found.sort_by_key(|(_, (count, _))| std::cmp::Reverse(*count));
    let shown =
        |(noun, (count, first)): &(String, (usize, &Path))| format!("{} ({})", counted(*count, noun), first.display());
    let message = match found.iter().take(6).map(shown).collect::<Vec<_>>().join(", ") {
        nothing if nothing.is_empty() => "the folder is empty".to_owned(),
        list => format!("no labels can be read with their images; it holds {list}"),
    };
    Finding::error("unknown-format", root, message, remedy)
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

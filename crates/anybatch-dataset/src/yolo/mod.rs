//! YOLO: a text file of rows for each image, described by a configuration or by the layout alone.

mod config;
mod rows;
mod sources;

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

pub(crate) use config::is_config;
use rows::Schema;
use sources::Entry;

use crate::draft::{Draft, Reading, SplitName};
use crate::files::{Listing, folder_of, has_extension, is_image, lower_name};
use crate::finding::counted;
use crate::{Finding, Format, Severity, parallel, text};

pub(crate) fn read_config(file: &Path, masks: bool, findings: &mut Vec<Finding>) -> Result<Reading, Finding> {
    let config = config::read(file)?;
    let entries = sources::of_config(file, &config, findings);
    let schema = Schema { classes: config.classes.len(), has_keypoints: config.has_keypoints, masks };
    Ok(Reading { format: Format::Yolo, classes: config.classes, drafts: read_labels(&entries, schema, findings) })
}

/// A folder with no configuration. Lists at its top give the splits, or else the names of its folders do.
pub(crate) fn read_folder(
    root: &Path,
    files: &[PathBuf],
    masks: bool,
    findings: &mut Vec<Finding>,
) -> Result<Reading, Finding> {
    let mut entries = Vec::new();
    for file in files.iter().filter(|file| folder_of(file) == root && !file.ends_with("trainval.txt")) {
        if let Some(split) = lower_name(file).strip_suffix(".txt").and_then(SplitName::of_word)
            && text::lines(&text::peek(file)).next().is_some_and(|(_, first)| is_image(first.as_ref()))
        {
            entries.extend(sources::of_list(file, split, findings));
        }
    }
    if entries.is_empty() {
        let images = files.iter().filter(|file| is_image(file));
        entries.extend(images.map(|image| Entry::in_folder(SplitName::of_file(image, root), image.clone())));
    }

    let names_file = files.iter().filter(|file| is_names_file(file)).min_by_key(|file| file.components().count());
    let names = names_file.map(|file| config::read_names(file)).transpose()?.or_else(|| names_above(root));
    let schema = Schema { classes: names.as_ref().map_or(config::MOST_CLASSES, Vec::len), has_keypoints: false, masks };
    let drafts = read_labels(&entries, schema, findings);
    let classes = names.unwrap_or_else(|| {
        let remedy = "add a data.yaml, or a classes.txt with one name a line";
        findings.push(Finding::warning("classes-unnamed", root, "the classes have no names, so are numbered", remedy));
        let counts = drafts.iter().flat_map(|draft| &draft.labels).map(|label| label.class as usize + 1);
        config::numbered(counts.max().unwrap_or(0))
    });
    Ok(Reading { format: Format::Yolo, classes, drafts })
}

/// A label file of one of the images among `files`, if any has one with rows in it.
pub(crate) fn any_label_file(files: &[PathBuf]) -> Option<PathBuf> {
    // With no rows in the folder, a sample of the images is enough to find labels beside it.
    let has_text = files.iter().any(|file| has_extension(file, &["txt"]) && rows::resembles(&text::peek(file)));
    let images = files.iter().filter(|file| is_image(file)).take(if has_text { usize::MAX } else { 100 });
    images.filter_map(|image| sources::label_file(image)).find(|file| rows::resembles(&text::peek(file)))
}

/// The names of the dataset that `root` is a part of, such as its `valid` or `images/val` folder.
fn names_above(root: &Path) -> Option<Vec<String>> {
    let is_part = |folder: &&Path| lower_name(folder) == "images" || SplitName::of_word(&lower_name(folder)).is_some();
    let mut above = root.ancestors().take_while(is_part).flat_map(|part| Listing::of(folder_of(part)).files);
    above.find_map(|file| match lower_name(&file).as_str() {
        "data.yaml" | "data.yml" => config::read(&file).ok().map(|config| config.classes),
        _ if is_names_file(&file) => config::read_names(&file).ok(),
        _ => None,
    })
}

fn is_names_file(file: &Path) -> bool {
    has_extension(file, &["names", "labels"]) || ["classes.txt", "labels.txt"].contains(&lower_name(file).as_str())
}

fn read_labels(entries: &[Entry], schema: Schema, findings: &mut Vec<Finding>) -> Vec<Draft> {
    let drafts = parallel::map(entries, findings, |entry, findings| {
        let background = Draft::background(entry.split, entry.image.clone());
        let Some(source) = entry.labels.clone().or_else(|| sources::label_file(&entry.image)) else {
            return background;
        };
        let contents = text::read(&source).map_err(|error| findings.push(error)).unwrap_or_default();
        Draft { labels: rows::parse(&source, &contents, schema, findings), source, ..background }
    });
    report_unlabelled_splits(&drafts, findings);
    report_labels_without_images(entries, &drafts, findings);
    drafts
}

/// An image with no label file is a background, but a whole split of them means that the labels are elsewhere.
fn report_unlabelled_splits(drafts: &[Draft], findings: &mut Vec<Finding>) {
    for split in SplitName::ALL {
        let of_split: Vec<_> = drafts.iter().filter(|draft| draft.split == split).collect();
        if let Some(first) = of_split.first()
            && of_split.iter().all(|draft| draft.source == draft.image)
        {
            let expected = sources::label_paths(&first.image).next().unwrap_or_default();
            let (name, count) = (split.as_str(), counted(of_split.len(), "image"));
            let message =
                format!("{name} has {count} and no label files; this image's would be {}", expected.display());
            let remedy = "put the labels in a `labels` folder that mirrors `images`, or beside the images";
            let severity = if split == SplitName::Test { Severity::Warning } else { Severity::Error };
            findings.push(Finding { severity, ..Finding::error("no-labels", &first.image, message, remedy) });
        }
    }
}

fn report_labels_without_images(entries: &[Entry], drafts: &[Draft], findings: &mut Vec<Finding>) {
    let used: HashSet<_> = drafts.iter().map(|draft| draft.source.as_os_str()).collect();
    let walked = entries.iter().zip(drafts).filter(|(entry, _)| !entry.is_listed);
    let folders: HashSet<_> = walked.map(|(_, draft)| folder_of(&draft.source)).collect();
    for folder in BTreeSet::from_iter(folders) {
        for file in Listing::of(folder).files {
            if has_extension(&file, &["txt"]) && !used.contains(file.as_os_str()) && rows::resembles(&text::peek(&file))
            {
                let message = "no image uses this label file, so its boxes are left out";
                findings.push(Finding::warning(
                    "labels-unused",
                    file,
                    message,
                    "restore the image, or delete the file",
                ));
            }
        }
    }
}

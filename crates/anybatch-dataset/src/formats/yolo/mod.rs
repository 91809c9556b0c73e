//! YOLO: a text file of rows for each image, described by a configuration or by the layout alone.

mod config;
mod names;
mod rows;
mod sources;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub(crate) use config::is_config;
use names::Lists;
use rows::Schema;
pub(crate) use rows::resembles;
use sources::Entry;

use crate::discover::split_lists;
use crate::formats::Reader;
use crate::io::files::{has_extension, is_image, lower_name};
use crate::io::{parallel, text};
use crate::types::draft::{Draft, Reading, SplitName, Units};
use crate::types::finding::{counted, marked_skippable, noting_errors};
use crate::types::paths::folder_of;
use crate::types::{Finding, Format, Severity, limits};

pub(super) const READER: Reader = Reader {
    name: "YOLO",
    formats: &[Format::Yolo],
    extensions: &["txt"],
    recognises: |file| resembles(&text::peek(file)),
    read_folder: |folder, options, findings| match &folder.config {
        Some(config) => Some(read_config(config, options.masks, findings)),
        None => has_label_files(folder.files).then(|| read_folder(folder.root, folder.files, options.masks, findings)),
    },
    ..Reader::DEFAULT
};

pub(super) fn read_config(file: &Path, masks: bool, findings: &mut Vec<Finding>) -> Result<Reading, Finding> {
    let config = config::read(file)?;
    let entries = sources::of_config(file, &config, findings);
    let schema = Schema { classes: config.classes.len(), has_keypoints: config.has_keypoints, masks };
    let drafts = read_labels(&entries, |_| schema, findings);
    names::report_disagreement(file, &config.classes, &drafts, findings);
    Ok(Reading { format: Format::Yolo, classes: config.classes, drafts })
}

/// A folder with no configuration. Lists at its top give the splits, or else the names of its folders do.
fn read_folder(root: &Path, files: &[PathBuf], masks: bool, findings: &mut Vec<Finding>) -> Result<Reading, Finding> {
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

    let lists = Lists::of(root, files)?;
    let schema = |file: &Path| Schema {
        classes: lists.classes_for(file).map_or(limits::CLASSES, <[u32]>::len),
        has_keypoints: lists.has_keypoints,
        masks,
    };
    let mut drafts = read_labels(&entries, schema, findings);
    for draft in &mut drafts {
        if let Some(classes) = lists.classes_for(&draft.source) {
            draft.labels.iter_mut().for_each(|label| label.class = classes[label.class as usize]);
        }
    }
    split_lists::apply(files, resembles, &mut drafts, findings);
    let mut classes = lists.names;
    if classes.is_empty() {
        let remedy = "add a data.yaml, or a classes.txt with one name per line";
        findings.push(Finding::warning(
            "classes-unnamed",
            root,
            "the classes have no names, so their numbers are used",
            remedy,
        ));
        let counts = drafts.iter().flat_map(|draft| &draft.labels).map(|label| label.class as usize + 1);
        classes = config::numbered(counts.max().unwrap_or(0));
    }
    Ok(Reading { format: Format::Yolo, classes, drafts })
}

/// Whether one of the images among `files` has a label file with rows in it.
fn has_label_files(files: &[PathBuf]) -> bool {
    // With no rows in the folder, a sample of the images is enough to find labels beside it.
    let has_text = files.iter().any(|file| has_extension(file, &["txt"]) && resembles(&text::peek(file)));
    let images = files.iter().filter(|file| is_image(file)).take(if has_text { usize::MAX } else { 100 });
    images.filter_map(|image| sources::label_file(image)).any(|file| resembles(&text::peek(&file)))
}

fn read_labels(entries: &[Entry], schema: impl Fn(&Path) -> Schema + Sync, findings: &mut Vec<Finding>) -> Vec<Draft> {
    let read = |entry: &Entry, findings: &mut Vec<Finding>| {
        let background = Draft::background(entry.split, entry.image.clone());
        let Some(source) = entry.labels.clone().or_else(|| sources::label_file(&entry.image)) else {
            return background;
        };
        let (labels, lost_labels) = noting_errors(findings, |findings| {
            let contents = text::read(&source).map_err(|error| findings.push(error)).unwrap_or_default();
            rows::parse(&source, &contents, schema(&source), findings)
        });
        Draft { labels, lost_labels, source, units: Units::Fractions, ..background }
    };
    let drafts = marked_skippable(findings, |findings| parallel::map(entries, findings, read));
    report_unlabelled(&drafts, findings);
    drafts
}

/// An image with no label file is a background, but a whole split or folder of them may have its labels elsewhere.
fn report_unlabelled(drafts: &[Draft], findings: &mut Vec<Finding>) {
    let is_unlabelled =
        |drafts: &[&Draft]| !drafts.is_empty() && drafts.iter().all(|draft| draft.source == draft.image);
    let finding = |code, place: &str, drafts: &[&Draft]| {
        let (expected, count) = (sources::label_paths(&drafts[0].image).next(), counted(drafts.len(), "image"));
        let message = format!(
            "{place} has {count} and no label files; this image's labels are expected at {}",
            expected.unwrap_or_default().display()
        );
        let remedy = "if the images have objects, put the labels beside them, or in a `labels` folder with the same \
                      layout as `images`";
        Finding::warning(code, &drafts[0].image, message, remedy)
    };
    for split in SplitName::ALL {
        let of_split: Vec<_> = drafts.iter().filter(|draft| draft.split == split).collect();
        if is_unlabelled(&of_split) {
            let severity = if split == SplitName::Test { Severity::Warning } else { Severity::Error };
            findings.push(Finding { severity, ..finding("no-labels", split.as_str(), &of_split) });
            continue;
        }
        let mut folders = BTreeMap::<_, Vec<_>>::new();
        for draft in of_split {
            folders.entry(folder_of(&draft.image).as_os_str()).or_default().push(draft);
        }
        let unlabelled = folders.values().filter(|drafts| is_unlabelled(drafts));
        findings.extend(unlabelled.map(|drafts| finding("image-unlabelled", "a folder", drafts)));
    }
}

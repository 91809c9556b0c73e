//! YOLO: a text file of rows for each image, described by a configuration or by the layout alone.

mod columns;
mod config;
mod names;
mod rows;
mod sources;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub(crate) use config::is_config;
use names::Lists;
use rows::Schema;
pub(crate) use rows::resembles;
use sources::Entry;

use crate::discover::split_lists;
use crate::formats::{Reader, is_text_labels};
use crate::io::files::{self, Listing, has_extension, is_image, lower_name};
use crate::io::parallel;
use crate::io::text::{self, Decoder};
use crate::types::draft::{Draft, Reading, SplitName, Units};
use crate::types::finding::{counted, marked_skippable, noting_errors};
use crate::types::paths::folder_of;
use crate::types::{Finding, Format, Severity};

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
    let (config, home, mut found) = (config::read(file, findings)?, folder_of(file), Vec::new());
    let mut entries = sources::of_config(file, &config, &mut found);
    // Only a folder that is laid out as a dataset is searched: a configuration may lie anywhere.
    let is_part = |each: &PathBuf| lower_name(each) == "images" || SplitName::of_word(&lower_name(each)).is_some();
    let beside = Listing::of(home);
    let is_dataset = beside.folders.iter().any(is_part) || beside.files.iter().any(|each| is_image(each));
    // A list or a folder that is there, and empty, may be meant.
    let leads_nowhere = entries.is_empty() && found.iter().all(|finding| finding.code == "missing-path");
    let files = if leads_nowhere && is_dataset { files::walk(home, findings) } else { Vec::new() };
    let is_stale = has_label_files(&files);
    if is_stale {
        let (message, remedy) =
            ("it leads to no images, so the images in its folder are read", "correct `train` and `val`");
        findings.push(Finding::warning("config-ignored", file, message, remedy));
        entries = entries_in(home, &files, findings);
    } else if config.sources.is_empty() {
        let remedy = "add a line such as `train: images/train`";
        return Err(Finding::error("bad-config", file, "it names no `train`, `val` or `test` images", remedy));
    } else {
        findings.append(&mut found);
    }

    let mut lists = Lists::default();
    // A configuration that leads nowhere may be another dataset's, so a list of names beside it comes first.
    if config.classes.is_empty() || is_stale {
        lists = Lists::of(home, &[beside.files, Listing::of(&home.join("labels")).files].concat())?;
    }
    if lists.names.is_empty() {
        lists.add(home, config.classes.clone());
    }
    lists.columns = config.columns;
    let mut reading = read_entries(file, &entries, lists, masks, findings)?;
    if is_stale {
        split_lists::apply(&files, is_text_labels, &mut reading.drafts, findings);
    } else {
        names::report_disagreement(file, &config.classes, &reading.drafts, findings);
    }
    Ok(reading)
}

fn read_folder(root: &Path, files: &[PathBuf], masks: bool, findings: &mut Vec<Finding>) -> Result<Reading, Finding> {
    let entries = entries_in(root, files, findings);
    let mut reading = read_entries(root, &entries, Lists::of(root, files)?, masks, findings)?;
    split_lists::apply(files, is_text_labels, &mut reading.drafts, findings);
    Ok(reading)
}

/// Without a configuration, lists at the folder's top give the splits, or else the names of its folders do.
fn entries_in(root: &Path, files: &[PathBuf], findings: &mut Vec<Finding>) -> Vec<Entry> {
    let mut entries = Vec::new();
    for file in files.iter().filter(|file| folder_of(file) == root && !file.ends_with("trainval.txt")) {
        if let Some(split) = lower_name(file).strip_suffix(".txt").and_then(SplitName::of_word)
            && text::lines(&text::peek(file)).next().is_some_and(|(_, first)| is_image(first.as_ref()))
        {
            entries.extend(sources::of_list(file, split, findings));
        }
    }
    if entries.is_empty() { sources::of_folder(root, files, findings) } else { entries }
}

/// Whether the images among `files` have label files with rows in them, and mostly in this format.
fn has_label_files(files: &[PathBuf]) -> bool {
    // With no rows in the folder, a sample of the images is enough to find labels beside it.
    let has_text = files.iter().any(|file| has_extension(file, &["txt"]) && resembles(&text::peek(file)));
    let images = files.iter().filter(|file| is_image(file)).take(if has_text { usize::MAX } else { 100 });
    let starts = images.filter_map(|image| sources::label_file(image)).map(|file| text::peek(&file));
    let are_own: Vec<_> = starts.filter(|start| is_text_labels(start)).take(9).map(|start| resembles(&start)).collect();
    are_own.contains(&true) && 2 * are_own.iter().filter(|is_own| **is_own).count() >= are_own.len()
}

/// The names that rows have in place of numbers, sorted. Empty if the first row has a number.
fn names_in_rows(files: &[&Path], decoder: &Decoder<'_>) -> BTreeSet<String> {
    let classes = files.iter().filter_map(|file| decoder.read(file).ok()).flat_map(|contents| {
        text::rows(&contents)
            .map(|(_, row)| rows::split(row))
            .filter(|(_, rest)| rest.len() >= 4)
            .map(|(class, _)| class)
            .collect::<Vec<_>>()
    });
    let mut classes = classes.peekable();
    let is_name = |class: &String| text::number(class).is_none();
    if classes.peek().is_some_and(is_name) { classes.filter(is_name).collect() } else { BTreeSet::new() }
}

fn read_entries(
    data: &Path,
    entries: &[Entry],
    mut lists: Lists,
    masks: bool,
    findings: &mut Vec<Finding>,
) -> Result<Reading, Finding> {
    let sources =
        parallel::map(entries, findings, |entry, _| entry.labels.clone().or_else(|| sources::label_file(&entry.image)));
    let files: Vec<_> = sources.iter().flatten().map(PathBuf::as_path).collect();
    let (decoder, columns) = (Decoder::new(files.clone()), lists.columns.map_or_else(|| columns::infer(&files), Ok)?);
    if lists.names.is_empty() {
        lists.add(data, (0..).zip(names_in_rows(&files, &decoder)).collect());
    }
    let read = |(entry, source): &(&Entry, &Option<PathBuf>), findings: &mut Vec<Finding>| {
        let background = Draft::background(entry.split, entry.image.clone());
        let Some(source) = (*source).clone() else { return background };
        let (labels, lost_labels) = noting_errors(findings, |findings| {
            let contents = decoder.read(&source).map_err(|error| findings.push(error)).unwrap_or_default();
            rows::parse(&source, &contents, Schema { classes: lists.classes_for(&source), columns, masks }, findings)
        });
        Draft { labels, lost_labels, source, units: Units::Fractions, ..background }
    };
    let pairs: Vec<_> = entries.iter().zip(&sources).collect();
    let drafts = marked_skippable(findings, |findings| parallel::map(&pairs, findings, read));
    report_unlabelled(&drafts, findings);

    let mut classes = lists.names;
    if classes.is_empty() {
        let remedy = "add a data.yaml with `names`, or a classes.txt with one name per line";
        findings.push(Finding::warning(
            "classes-unnamed",
            data,
            "the classes have no names, so their numbers are used",
            remedy,
        ));
        let counts = drafts.iter().flat_map(|draft| &draft.labels).map(|label| label.class as usize + 1);
        classes = config::numbered(counts.max().unwrap_or(0));
    }
    Ok(Reading { format: Format::Yolo, classes, drafts })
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
        findings.extend(
            unlabelled.map(|drafts| finding("image-unlabelled", "a folder that is used as backgrounds", drafts)),
        );
    }
}

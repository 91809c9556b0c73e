//! CSV files with a row for each box: Open Images', jetson-inference's cut of them, makesense.ai's, and those
//! written for TensorFlow.

mod columns;
mod images;
mod names;
mod rows;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use columns::Columns;
pub(crate) use columns::EXPECTED;
use images::Images;

use crate::discover::split_files::by_split;
use crate::discover::split_folders;
use crate::formats::Reader;
use crate::io::files::{Listing, is_image, lower_name};
use crate::io::text::Decoder;
use crate::types::draft::{Classes, Draft, Reading, SplitName, Units};
use crate::types::finding::counted;
use crate::types::paths::folder_of;
use crate::types::{Finding, Format};

pub(super) const READER: Reader = Reader {
    name: "CSV",
    formats: &[Format::OpenImages, Format::Csv],
    extensions: &["csv", "tsv"],
    recognises: is_table,
    resembles: is_table,
    is_last_resort: true,
    read_folder: |folder, _, findings| {
        let files = chosen(folder.labels(&READER)?);
        Some(read(&by_split(folder.root, &files, findings), true, findings))
    },
    read_file: Some(|file, _, findings| read(&[(SplitName::Train, file)], false, findings)),
    ..Reader::DEFAULT
};

/// Whether `file` has boxes, or is named as if it did: a damaged one must be reported, not skipped.
fn is_table(file: &Path) -> bool {
    let name = lower_name(file);
    name.ends_with("annotations-bbox.csv")
        || name == "_annotations.csv"
        || Columns::of(file).is_ok_and(|found| found.is_some())
}

fn is_subset(file: &Path) -> bool {
    lower_name(file).starts_with("sub-")
}

/// jetson-inference's downloader leaves Open Images' whole files beside the `sub-` files that it cuts from them.
fn chosen(mut files: Vec<PathBuf>) -> Vec<PathBuf> {
    if files.iter().any(|file| is_subset(file)) {
        files.retain(|file| is_subset(file));
    }
    files
}

/// `are_all` says that no other file labels the images beside these files' own.
fn read(files: &[(SplitName, &Path)], are_all: bool, findings: &mut Vec<Finding>) -> Result<Reading, Finding> {
    let (mut written, mut drafts, mut states_splits) = (Classes::default(), Vec::new(), false);
    let decoder = Decoder::new(files.iter().map(|(_, file)| *file));
    for &(split, file) in files {
        let images = Images::read(file, &decoder, split, &mut written, findings)?;
        states_splits |= images.states_splits();
        drafts.extend(images.into_drafts(findings));
    }
    if !states_splits {
        split_folders::apply(&mut drafts, findings);
    }
    let tables: Vec<_> = files.iter().map(|(_, file)| *file).collect();
    let has_subsets = tables.iter().any(|file| is_subset(file));
    add_unlisted(&mut drafts, are_all && !has_subsets, findings);
    // jetson-inference validates on `test`.
    if has_subsets && files.iter().all(|(split, _)| *split != SplitName::Val) {
        drafts.iter_mut().filter(|draft| draft.split == SplitName::Test).for_each(|draft| draft.split = SplitName::Val);
    }
    let classes = renumber(&mut drafts, &written.names, &tables, findings);
    let is_open_images = drafts.iter().any(|draft| draft.units == Units::Fractions);
    Ok(Reading { format: if is_open_images { Format::OpenImages } else { Format::Csv }, classes, drafts })
}

/// Moves the labels from the classes as `written` to their sorted display names, which are returned. Only the classes
/// of images that are here count: the whole of Open Images has 600.
fn renumber(drafts: &mut [Draft], written: &[String], tables: &[&Path], findings: &mut Vec<Finding>) -> Vec<String> {
    let used: BTreeSet<_> = drafts.iter().flat_map(|draft| &draft.labels).map(|label| label.class).collect();
    let used_names: Vec<_> = used.iter().map(|&class| written[class as usize].clone()).collect();
    let names = names::display_names(&used_names, tables, findings);
    let mut classes = Classes::default();
    for name in BTreeSet::from_iter(&names) {
        classes.number(name);
    }
    let class_of: HashMap<_, _> = used.into_iter().zip(names.iter().map(|name| classes.number(name))).collect();
    drafts.iter_mut().flat_map(|draft| &mut draft.labels).for_each(|label| label.class = class_of[&label.class]);
    classes.names
}

/// An image with no objects has no row. It is a background if the folder `may_hold_backgrounds` and is one split's.
fn add_unlisted(drafts: &mut Vec<Draft>, may_hold_backgrounds: bool, findings: &mut Vec<Finding>) {
    let listed: HashSet<_> = drafts.iter().map(|draft| draft.image.as_os_str()).collect();
    let mut folders = BTreeMap::<_, HashSet<_>>::new();
    for draft in drafts.iter() {
        folders.entry(folder_of(&draft.image)).or_default().insert(draft.split);
    }
    let mut backgrounds = Vec::new();
    for (folder, splits) in folders {
        let mut unlisted = Listing::of(folder).files;
        unlisted.retain(|file| is_image(file) && !listed.contains(file.as_os_str()));
        let Some(first) = unlisted.first() else { continue };
        let split = splits.iter().next().filter(|_| may_hold_backgrounds && splits.len() == 1);
        let fate = if split.is_some() { "treated as having no objects" } else { "skipped" };
        let message = format!(
            "this folder has {} with no row, such as this one; such images are {fate}",
            counted(unlisted.len(), "image")
        );
        let remedy = "if they have objects, label or remove them";
        findings.push(Finding::warning("image-unlabelled", first, message, remedy));
        backgrounds.extend(unlisted.into_iter().filter_map(|image| Some(Draft::background(*split?, image))));
    }
    drafts.extend(backgrounds);
}

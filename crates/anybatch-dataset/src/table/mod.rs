//! CSV files with a row for each box: Open Images', pytorch-ssd's cut of them, and those written for TensorFlow.

mod columns;
mod images;
mod names;
mod rows;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use columns::Columns;
pub(crate) use columns::EXPECTED;
use images::Images;

use crate::draft::{Classes, Draft, Reading, SplitName, Units};
use crate::files::{Listing, folder_of, is_image, lower_name};
use crate::finding::counted;
use crate::{Finding, Format, split_folders};

/// Whether `file` has boxes, or is named as if it did: a damaged one must be reported, not passed over.
pub(crate) fn is_table(file: &Path) -> bool {
    let name = lower_name(file);
    name.ends_with("annotations-bbox.csv")
        || name == "_annotations.csv"
        || Columns::of(file).is_ok_and(|found| found.is_some())
}

fn is_from_pytorch_ssd(file: &Path) -> bool {
    lower_name(file).starts_with("sub-")
}

/// pytorch-ssd's downloader leaves Open Images' whole files beside the `sub-` files that it cuts from them.
pub(crate) fn chosen(mut files: Vec<PathBuf>) -> Vec<PathBuf> {
    if files.iter().any(|file| is_from_pytorch_ssd(file)) {
        files.retain(|file| is_from_pytorch_ssd(file));
    }
    files
}

/// `are_all` says that no other file labels the images beside these files' own.
pub(crate) fn read(
    files: &[(SplitName, &Path)],
    are_all: bool,
    findings: &mut Vec<Finding>,
) -> Result<Reading, Finding> {
    let (mut written, mut drafts, mut states_splits) = (Classes::default(), Vec::new(), false);
    for &(split, file) in files {
        let images = Images::read(file, split, &mut written, findings)?;
        states_splits |= images.states_splits();
        drafts.extend(images.into_drafts(findings));
    }
    if !states_splits {
        split_folders::apply(&mut drafts, findings);
    }
    let tables: Vec<_> = files.iter().map(|(_, file)| *file).collect();
    let is_cut = tables.iter().any(|file| is_from_pytorch_ssd(file));
    add_unlisted(&mut drafts, are_all && !is_cut, findings);
    // pytorch-ssd validates on `test`.
    if is_cut && files.iter().all(|(split, _)| *split != SplitName::Val) {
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
        let fate = if split.is_some() { "taken to have no objects" } else { "left out" };
        let message = format!("no row names {} of this folder, such as this: {fate}", counted(unlisted.len(), "image"));
        let remedy = "if they have objects, label or remove them";
        findings.push(Finding::warning("image-unlabelled", first, message, remedy));
        backgrounds.extend(unlisted.into_iter().filter_map(|image| Some(Draft::background(*split?, image))));
    }
    drafts.extend(backgrounds);
}

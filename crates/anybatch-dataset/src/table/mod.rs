//! CSV files with a row for each box: Open Images', pytorch-ssd's cut of them, and those written for TensorFlow.

mod columns;
mod names;
mod rows;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use columns::Columns;
pub(crate) use columns::EXPECTED;

use crate::draft::{Classes, Draft, Reading, SplitName, Units};
use crate::files::{Listing, folder_of, is_image, lower_name};
use crate::finding::counted;
use crate::listed::find_images;
use crate::{Finding, Format};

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
    let (mut written, mut drafts) = (Classes::default(), Vec::new());
    for &(split, file) in files {
        drafts.extend(read_file(file, split, &mut written, findings)?);
    }
    let tables: Vec<_> = files.iter().map(|(_, file)| *file).collect();
    let is_cut = tables.iter().any(|file| is_from_pytorch_ssd(file));
    add_unlisted(&mut drafts, are_all && !is_cut, findings);
    // pytorch-ssd validates on `test`.
    if is_cut && files.iter().all(|(split, _)| *split != SplitName::Val) {
        drafts.iter_mut().filter(|draft| draft.split == SplitName::Test).for_each(|draft| draft.split = SplitName::Val);
    }

    // Only the classes of images that are here: the whole of Open Images has 600.
    let used: BTreeSet<_> = drafts.iter().flat_map(|draft| &draft.labels).map(|label| label.class).collect();
    let used_names: Vec<_> = used.iter().map(|&class| written.names[class as usize].clone()).collect();
    let names = names::display_names(&used_names, &tables, findings);
    let mut classes = Classes::default();
    for name in BTreeSet::from_iter(&names) {
        classes.number(name);
    }
    let class_of: HashMap<_, _> = used.into_iter().zip(names.iter().map(|name| classes.number(name))).collect();
    drafts.iter_mut().flat_map(|draft| &mut draft.labels).for_each(|label| label.class = class_of[&label.class]);
    let is_open_images = drafts.iter().any(|draft| draft.units == Units::Fractions);
    Ok(Reading {
        format: if is_open_images { Format::OpenImages } else { Format::Csv },
        classes: classes.names,
        drafts,
    })
}

fn read_file(
    file: &Path,
    split: SplitName,
    classes: &mut Classes,
    findings: &mut Vec<Finding>,
) -> Result<Vec<Draft>, Finding> {
    let columns = Columns::of(file)?.ok_or_else(|| {
        let remedy = format!("give it a header with {EXPECTED}");
        Finding::error("bad-csv", file, "no row near its top names the columns", remedy).at(1)
    })?;
    let (mut names, mut drafts) = (Classes::default(), Vec::<(u32, Draft)>::new());
    rows::read(file, columns.delimiter, |row| {
        if row.line <= columns.line || columns.is_header(row) {
            return Ok(true);
        }
        let (name, label) = (row.field(columns.image), columns.label(file, row));
        if let Err(error @ Finding { code: "bad-csv", .. }) = label {
            return Err(error);
        } else if name.is_empty() || row.fields().filter(|field| !field.is_empty()).count() == 1 && label.is_err() {
            let error =
                Finding::error("bad-row", file, "the row is not a box of an image", "delete it, or name its image");
            findings.push(error.at(row.line).skippable());
            return Ok(true);
        }
        let place = names.number(&name) as usize;
        if place == drafts.len() {
            let (declared, units) = (columns.size(row).map(|size| (size, row.line)), columns.units);
            drafts.push((
                row.line,
                Draft { declared, units, ..Draft::background(columns.split(row).unwrap_or(split), PathBuf::new()) },
            ));
        }
        let draft = &mut drafts[place].1;
        let label = match draft.declared.zip(columns.size(row)) {
            Some(((first, line), own)) if own != first => {
                let message = format!("the image is {own} here, but {first} on line {line}");
                Err(Finding::error("size-mismatch", file, message, "correct the size, and the box with it")
                    .at(row.line))
            }
            _ => label,
        };
        match label {
            Ok(label) => draft
                .labels
                .extend(label.map(|(name, label)| crate::draft::Label { class: classes.number(&name), ..label })),
            Err(error) => {
                findings.push(error.skippable());
                draft.lost_labels = true;
            }
        }
        Ok(true)
    })?;
    let listed: Vec<_> = names.names.iter().zip(&drafts).map(|(name, (line, _))| (name.as_str(), *line)).collect();
    let found = find_images(file, None, &listed, findings).into_iter().zip(drafts);
    Ok(found
        .filter_map(|(image, (_, draft))| Some(Draft { image: image?, source: file.to_owned(), ..draft }))
        .collect())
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
        findings.push(Finding::warning(
            "image-unlabelled",
            first,
            message,
            "if they have objects, label or remove them",
        ));
        backgrounds.extend(unlisted.into_iter().filter_map(|image| Some(Draft::background(*split?, image))));
    }
    drafts.extend(backgrounds);
}

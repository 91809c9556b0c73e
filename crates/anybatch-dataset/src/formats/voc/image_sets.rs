//! The lists in `ImageSets/Main`, which say which annotations belong to which split.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::io::files::{Listing, has_extension, is_image, lower_name};
use crate::io::text;
use crate::types::Finding;
use crate::types::draft::SplitName;

#[derive(Clone)]
pub(super) struct Listed {
    /// The annotation's path inside `Annotations`, without its extension.
    pub(super) id: String,
    pub(super) list: PathBuf,
    pub(super) line: u32,
}

/// Empty where `root` has no lists. Labelling tools write lists for splits that were never used, so an empty list is
/// as good as none.
pub(super) fn read(root: &Path, findings: &mut Vec<Finding>) -> Vec<(SplitName, Listed)> {
    let lists = ["ImageSets/Main", "ImageSets"].map(|folder| Listing::of(&root.join(folder)).files).concat();
    let mut first_of = |names: &[&str]| {
        let named = names.iter().flat_map(|name| lists.iter().filter(move |list| lower_name(list) == *name));
        named.map(|list| read_list(list, findings)).find(|ids| !ids.is_empty()).unwrap_or_default()
    };
    let mut train = first_of(&["train.txt", "training.txt"]);
    let mut val = first_of(&["val.txt", "valid.txt", "validation.txt"]);
    let mut test = first_of(&["test.txt", "testing.txt"]);
    let trainval = first_of(&["trainval.txt", "default.txt"]);

    if train.is_empty() {
        train = without(&trainval, &val);
    } else if val.is_empty() {
        val = without(&without(&trainval, &train), &test);
    }
    // jetson-inference trains on `trainval` and validates on `test`.
    if val.is_empty() && !trainval.is_empty() {
        val = std::mem::take(&mut test);
    }
    let splits = SplitName::ALL.into_iter().zip([train, val, test]);
    splits.flat_map(|(split, ids)| ids.into_iter().map(move |listed| (split, listed))).collect()
}

fn without(all: &[Listed], others: &[Listed]) -> Vec<Listed> {
    let others: HashSet<_> = others.iter().map(|listed| &listed.id).collect();
    all.iter().filter(|listed| !others.contains(&listed.id)).cloned().collect()
}

fn read_list(list: &Path, findings: &mut Vec<Finding>) -> Vec<Listed> {
    let contents = text::read(list).map_err(|error| findings.push(error)).unwrap_or_default();
    let listed = |(line, written): (u32, &str)| {
        let is_file_name = is_image(written.as_ref()) || has_extension(written.as_ref(), &["xml"]);
        let id = written.rsplit_once('.').filter(|_| is_file_name).map_or(written, |(stem, _)| stem);
        Listed { id: id.replace('\\', "/"), list: list.to_owned(), line }
    };
    text::lines(&contents).map(listed).collect()
}

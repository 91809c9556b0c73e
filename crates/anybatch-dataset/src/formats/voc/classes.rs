//! The classes of a VOC dataset, from its label list and its annotations.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use super::annotation::Annotation;
use crate::io::files::{Listing, lower_name};
use crate::io::text::{self, quoted};
use crate::types::Finding;
use crate::types::finding::counted;
use crate::types::paths::folder_of;

/// The names in the label list in its order, then any others that the annotations use, sorted.
pub(super) fn names<'a>(
    root: &Path,
    annotations: impl Iterator<Item = &'a Annotation>,
    findings: &mut Vec<Finding>,
) -> Vec<String> {
    let mut unlisted: BTreeMap<&str, usize> = BTreeMap::new();
    for (name, _) in annotations.flat_map(|annotation| &annotation.objects) {
        *unlisted.entry(name).or_default() += 1;
    }
    let Some(list) = label_list(root) else { return unlisted.into_keys().map(str::to_owned).collect() };

    let contents = text::read(&list).map_err(|error| findings.push(error)).unwrap_or_default();
    let (mut classes, mut seen) = (Vec::new(), HashSet::new());
    for name in listed(&list, &contents, &unlisted) {
        let is_used = unlisted.remove(name).is_some();
        let is_placeholder = !is_used && name.trim_matches('_').eq_ignore_ascii_case("background");
        if !is_placeholder && seen.insert(name) {
            classes.push(name.to_owned());
        }
    }
    for (name, count) in unlisted {
        let message =
            format!("{} is not listed but is the class of {}, so it is added", quoted(name), counted(count, "object"));
        findings.push(Finding::warning("class-unlisted", &list, message, "list it, or correct its spelling"));
        classes.push(name.to_owned());
    }
    classes
}

fn label_list(root: &Path) -> Option<PathBuf> {
    let home = if lower_name(root) == "annotations" { folder_of(root) } else { root };
    let beside = Listing::of(home).files;
    let named = |name: &str| beside.iter().find(|file| lower_name(file) == name).cloned();
    ["labels.txt", "labelmap.txt", "classes.txt"].into_iter().find_map(named)
}

/// `used` has the names that the annotations use.
fn listed<'a>(list: &Path, contents: &'a str, used: &BTreeMap<&str, usize>) -> Vec<&'a str> {
    let lines = text::lines(contents).map(|(_, line)| line);
    let names: Vec<_> = if lower_name(list) == "labelmap.txt" {
        // CVAT writes `name:colour:parts:actions`.
        let entries = lines.filter(|line| !line.starts_with('#'));
        entries.map(|line| line.split_once(':').map_or(line, |(name, _)| name)).collect()
    } else {
        lines.collect()
    };
    // jetson-inference once took all names on one line.
    if let [line] = names[..]
        && !used.contains_key(line)
    {
        return line.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    }
    names
}

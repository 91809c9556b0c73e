//! Text files such as `splits/val2017.txt`, which divide a folder of images that has no other splits.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use crate::io::files::{has_extension, is_image};
use crate::io::text;
use crate::types::Finding;
use crate::types::draft::{Draft, SplitName};
use crate::types::finding::counted;

/// A line names an image by its path or its stem, and may go on with its label file or a flag.
fn stems(line: &str) -> impl Iterator<Item = &str> {
    [line, line.split_whitespace().next().unwrap_or(line)].into_iter().map(|written| {
        let name = written.trim_matches('"').rsplit(['/', '\\']).next().unwrap_or(written);
        let has_ending = is_image(name.as_ref()) || has_extension(name.as_ref(), &["xml", "txt"]);
        name.rsplit_once('.').filter(|_| has_ending).map_or(name, |(stem, _)| stem)
    })
}

/// Images that no list names are left out, and `validate` names their labels. `is_labels` tells from its contents that
/// a text file holds boxes, and so is no list.
pub(crate) fn apply(
    files: &[PathBuf],
    is_labels: fn(&str) -> bool,
    drafts: &mut Vec<Draft>,
    findings: &mut Vec<Finding>,
) {
    if drafts.iter().any(|draft| draft.split != SplitName::Train) {
        return;
    }
    let mut by_stem = HashMap::<_, Vec<_>>::new();
    for (index, draft) in drafts.iter().enumerate() {
        by_stem.entry(draft.image.file_stem().unwrap_or_default().to_string_lossy()).or_default().push(index);
    }
    let sources: HashSet<&Path> = drafts.iter().map(|draft| draft.source.as_path()).collect();
    let (mut splits, mut lists, mut is_ambiguous) = (vec![None; drafts.len()], Vec::new(), false);
    let texts = files.iter().filter(|file| has_extension(file, &["txt"]) && !sources.contains(file.as_path()));
    let mut named_lists: Vec<_> =
        texts.filter_map(|file| Some((file, SplitName::of_path(file.file_stem()?.as_ref())?))).collect();
    named_lists.sort_by_key(|(_, split)| *split == SplitName::Test);
    for (file, split) in named_lists {
        let contents = text::read(file).ok().filter(|contents| !is_labels(contents)).unwrap_or_default();
        let named: Vec<_> =
            text::lines(&contents).map(|(_, line)| stems(line).find_map(|stem| by_stem.get(stem))).collect();
        let indices = || named.iter().flatten().copied().flatten();
        // KITTI's test images have no labels, and are numbered from 0 again.
        if split == SplitName::Test
            && 2 * indices().filter(|&&index| splits[index].is_some()).count() > indices().count()
        {
            let message =
                "most of its names are in another split's list too, so it is taken for other images, and not used";
            findings.push(Finding::warning("labels-unused", file, message, "to use it, give each image one split"));
            continue;
        }
        for &index in indices() {
            // `trainval` also has those of `val`.
            splits[index] = splits[index].filter(|&known| known != SplitName::Train).or(Some(split));
        }
        is_ambiguous |= named.iter().flatten().any(|alike| alike.len() > 1);
        if named.iter().any(Option::is_some) {
            lists.push((file, split, named.iter().filter(|found| found.is_none()).count()));
        }
    }
    if lists.iter().all(|(_, split, _)| *split == SplitName::Train) {
        return;
    } else if is_ambiguous {
        let message = "several images have the same name, so the split lists are ignored and all images are in train";
        return findings.push(Finding::warning("labels-unused", lists[0].0, message, "put each split in a folder"));
    }
    for (file, _, unknown) in lists.iter().filter(|(.., unknown)| *unknown > 0) {
        let message = format!("this list names {} that the dataset does not have", counted(*unknown, "image"));
        findings.push(Finding::warning("labels-unused", file, message, "restore them, or remove their lines"));
    }
    let rest = lists.iter().all(|(_, split, _)| *split != SplitName::Train).then_some(SplitName::Train);
    let placed = std::mem::take(drafts).into_iter().zip(splits);
    drafts.extend(placed.filter_map(|(draft, split)| Some(Draft { split: split.or(rest)?, ..draft })));
}

//! Folders such as `train` and `val`, which divide the images of a COCO, CVAT or CSV file that lists them all.

use std::collections::HashMap;
use std::path::Path;

use crate::types::Finding;
use crate::types::draft::{Draft, SplitName, words};
use crate::types::finding::counted;
use crate::types::paths::{common_folder, folder_of};

/// Where nothing else has given splits, each image takes that of its folder, as in a YOLO or VOC dataset.
pub(crate) fn apply(drafts: &mut [Draft], findings: &mut Vec<Finding>) {
    if drafts.iter().any(|draft| draft.split != SplitName::Train) {
        return;
    }
    let splits = by_folder(drafts);
    let counts = SplitName::ALL.map(|split| splits.iter().filter(|own| **own == split).count());
    let held_out = splits.iter().position(|split| *split != SplitName::Train);
    let Some(first) = held_out.filter(|_| splits.contains(&SplitName::Train)) else { return };

    let shares = SplitName::ALL.into_iter().zip(counts).filter(|(_, count)| *count > 0);
    let shares: Vec<_> =
        shares.map(|(split, count)| format!("{} {}", split.as_str(), counted(count, "image"))).collect();
    let (file, folder) = (drafts[first].source.clone(), folder_of(&drafts[first].image).display());
    let found = format!("folders such as {folder} split this file's images ({})", shares.join(", "));
    // LVIS, for one, draws its own splits across COCO's folders.
    if is_named_for_one_split(&file) {
        let message = format!("{found}, but the file is named for one split, so the images are kept together");
        let remedy = "to split by folder, remove the split from the file's name";
        findings.push(Finding::warning("split-inferred", file, message, remedy));
        return;
    }
    let message = format!("{found}, and are used as the splits");
    let remedy = "to keep the images together, put `train` in the file's name";
    findings.push(Finding::warning("split-inferred", file, message, remedy));
    for (draft, split) in drafts.iter_mut().zip(splits) {
        draft.split = split;
    }
}

/// Only the folders in which the images' paths differ count: the whole dataset may lie in one called `test`.
fn by_folder(drafts: &[Draft]) -> Vec<SplitName> {
    let root = common_folder(drafts.iter().map(|draft| folder_of(&draft.image))).unwrap_or(Path::new(""));
    let mut known = HashMap::new();
    let mut splits = Vec::with_capacity(drafts.len());
    for Draft { image, .. } in drafts {
        splits.push(*known.entry(folder_of(image).as_os_str()).or_insert_with(|| SplitName::of_file(image, root)));
    }
    splits
}

/// `trainval.json` and `train_test.csv` are named for two.
fn is_named_for_one_split(file: &Path) -> bool {
    let name = words(&file.file_name().unwrap_or_default().to_string_lossy()).replace("trainval", "train val");
    let mut named = name.split(' ').filter_map(SplitName::of_word);
    named.next().is_some_and(|first| named.all(|other| other == first))
}

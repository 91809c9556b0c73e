//! Label files that are named for their split, such as `instances_val2017.json`.

use std::path::{Path, PathBuf};

use crate::types::Finding;
use crate::types::draft::SplitName;

/// The split of each label file under `root`, by its name, in the order of the splits.
pub(crate) fn by_split<'a>(
    root: &Path,
    files: &'a [PathBuf],
    findings: &mut Vec<Finding>,
) -> Vec<(SplitName, &'a Path)> {
    let split_of = |file: &Path| file.strip_prefix(root).ok().and_then(SplitName::of_path);
    let has_train = files.iter().any(|file| split_of(file) == Some(SplitName::Train));
    let mut placed = Vec::new();
    for file in files {
        match split_of(file) {
            // Usually the whole set that the splits were cut from.
            None if has_train => {
                let message = "other label files have a split in their name and this file does not, so it is not used";
                let remedy = "to use it, give it instead of the folder";
                findings.push(Finding::warning("labels-unused", file, message, remedy));
            }
            split => placed.push((split.unwrap_or(SplitName::Train), file.as_path())),
        }
    }
    placed.sort_by_key(|(split, _)| *split as usize);
    placed
}

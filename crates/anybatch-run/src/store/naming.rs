//! Numbered folders: `runs/NAME`, `runs/NAME-2` and so on.

use std::fs;
use std::path::{Path, PathBuf};

use super::DRAFT;

pub(crate) fn is_vacant(path: &Path) -> bool {
    let is_draft = |entry: fs::DirEntry| entry.file_name().to_string_lossy().starts_with(DRAFT);
    !path.exists() || fs::read_dir(path).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_draft)))
}

fn numbered(parent: &Path, name: &str) -> impl Iterator<Item = PathBuf> {
    let later = (2..u32::MAX).map(move |number| format!("{name}-{number}"));
    [name.to_owned()].into_iter().chain(later).map(|name| parent.join(name))
}

/// Among `runs/NAME`, `runs/NAME-2` and so on, some of which may have been deleted.
pub(crate) fn highest_numbered(runs: &Path, name: &str) -> Option<PathBuf> {
    let numbered = |entry: fs::DirEntry| {
        let number: u32 = match entry.file_name().to_str()?.strip_prefix(name)? {
            "" => 1,
            // Not a date or the like, which a user chose.
            rest => {
                rest.strip_prefix('-')?.parse().ok().filter(|n| (2..10_000).contains(n) && rest == format!("-{n}"))?
            }
        };
        Some((number, entry.path())).filter(|(_, path)| !is_vacant(path))
    };
    fs::read_dir(runs).ok()?.flatten().filter_map(numbered).max().map(|(_, path)| path)
}

/// `runs/NAME`, or `runs/NAME-2` and so on if that is taken.
pub(crate) fn next_vacant(runs: &Path, name: &str) -> PathBuf {
    // A gap is left, so that the highest number stays the latest run.
    let highest = highest_numbered(runs, name);
    let mut later = numbered(runs, name).skip_while(|path| highest.as_ref().is_some_and(|own| own != path));
    later.find(|path| is_vacant(path)).expect("some number is free")
}

pub(crate) fn next_vacant_in(parent: &Path, name: &str) -> PathBuf {
    numbered(parent, name).find(|path| is_vacant(path)).expect("some number is free")
}

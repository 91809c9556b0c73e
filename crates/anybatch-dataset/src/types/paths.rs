//! Arithmetic on paths that does not touch the disk.

use std::path::Path;

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The deepest folder that is or holds each of `folders`.
pub(crate) fn common_folder<'a>(mut folders: impl Iterator<Item = &'a Path> + Clone) -> Option<&'a Path> {
    let first = folders.next()?;
    first.ancestors().find(|above| folders.clone().all(|folder| folder.starts_with(above)))
}

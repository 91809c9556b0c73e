//! Listing a dataset's files.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::types::paths::folder_of;
use crate::types::{Finding, limits};

/// In the order of preference among images with one stem. Those after `tiff` cannot be decoded: they are listed so
/// that they are reported rather than skipped.
pub(crate) const IMAGE_EXTENSIONS: [&str; 14] =
    ["jpg", "jpeg", "jfif", "mpo", "png", "bmp", "webp", "tif", "tiff", "gif", "heic", "avif", "jp2", "dng"];

pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Finding {
    if error.kind() == io::ErrorKind::NotFound {
        Finding::error("missing-path", path, "there is no such file or folder", "correct the path or restore the file")
    } else {
        Finding::error("unreadable-file", path, format!("it cannot be read: {error}"), "check its type and permissions")
    }
}

/// With its length. Reading a pipe or a device might never end.
pub(crate) fn open(path: &Path) -> io::Result<(File, u64)> {
    match fs::metadata(path)? {
        found if found.is_file() => Ok((File::open(path)?, found.len())),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// An absolute path in a canonical folder. A link to a file is kept: its neighbours are where the link is.
pub(crate) fn anchor(path: &Path) -> Result<PathBuf, Finding> {
    let resolve = || match path.file_name() {
        Some(name) if !fs::metadata(path)?.is_dir() => {
            open(path)?;
            Ok(folder_of(&std::path::absolute(path)?).canonicalize()?.join(name))
        }
        _ => path.canonicalize(),
    };
    resolve().map_err(|error| unreadable(path, &error))
}

/// Files that lie loose in the home folder do not make all of it a dataset.
pub(crate) fn is_home(folder: &Path) -> bool {
    std::env::home_dir()
        .and_then(|home| home.canonicalize().ok())
        .is_some_and(|home| folder.canonicalize().is_ok_and(|own| own == home))
}

/// The last component in lower case, for comparing with conventional names.
pub(crate) fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub(crate) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|wanted| found.eq_ignore_ascii_case(wanted)))
}

pub(crate) fn is_image(path: &Path) -> bool {
    has_extension(path, &IMAGE_EXTENSIONS)
}

/// What one folder holds, sorted, without hidden files and archive litter. A broken link counts as a file.
#[derive(Default)]
pub(crate) struct Listing {
    pub(crate) files: Vec<PathBuf>,
    pub(crate) folders: Vec<PathBuf>,
}

impl Listing {
    fn read(folder: &Path) -> io::Result<Self> {
        let mut listing = Self::default();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name();
            if name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX" || name == "@eaDir" {
                continue;
            }
            let (path, kind) = (entry.path(), entry.file_type()?);
            if kind.is_dir() || kind.is_symlink() && path.is_dir() {
                listing.folders.push(path);
            } else if kind.is_file() || kind.is_symlink() && (path.is_file() || !path.exists()) {
                listing.files.push(path);
            }
        }
        // Siblings sort the same by bytes as by components, and far faster.
        listing.files.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        listing.folders.sort();
        Ok(listing)
    }

    /// For folders that are only guesses: empty if there is none.
    pub(crate) fn of(folder: &Path) -> Self {
        Self::read(folder).unwrap_or_default()
    }
}

/// Every file under `root` in a fixed order, through symbolic links but never round a loop.
pub(crate) fn walk(root: &Path, findings: &mut Vec<Finding>) -> Vec<PathBuf> {
    let mut walk = Walk::default();
    walk.descend(root, findings);
    walk.files
}

#[derive(Default)]
struct Walk {
    files: Vec<PathBuf>,
    /// Both hold canonical paths.
    above: Vec<PathBuf>,
    visits: HashMap<PathBuf, u32>,
}

impl Walk {
    fn descend(&mut self, folder: &Path, findings: &mut Vec<Finding>) {
        let (real, listing) = match folder.canonicalize().and_then(|real| Ok((real, Listing::read(folder)?))) {
            Ok((real, _)) if self.above.iter().any(|visited| visited.starts_with(&real)) => return,
            Ok(found) => found,
            Err(error) => return findings.push(unreadable(folder, &error)),
        };
        let visits = self.visits.entry(real.clone()).or_default();
        *visits += 1;
        if *visits > limits::PATHS_PER_FOLDER {
            let found = format!("{visits} paths lead to this folder through links");
            return findings.push(limits::exceeded(&real, &found, limits::PATHS_PER_FOLDER, "remove the links to it"));
        }
        self.files.extend(listing.files);
        self.above.push(real);
        for child in listing.folders.iter().filter(|child| !child.ends_with("lost+found")) {
            self.descend(child, findings);
        }
        self.above.pop();
    }
}

/// `path` with its last component that is one of `names`, in any case, replaced.
pub(crate) fn swap_component(path: &Path, names: &[&str], replacement: &str) -> Option<PathBuf> {
    let is_named =
        |part: &&Path| part.file_name().is_some_and(|part| names.iter().any(|n| part.eq_ignore_ascii_case(n)));
    let replaced = path.ancestors().find(is_named)?;
    let mut swapped = replaced.with_file_name(replacement);
    swapped.extend(path.strip_prefix(replaced).ok()?);
    Some(swapped)
}

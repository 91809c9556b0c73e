//! Puts an export's files on disk: all of them, or none.

use std::path::{Path, PathBuf};
use std::{fs, iter};

use anybatch_core::{Error, Result};

use crate::store::{cannot_write, write_files};

fn says_otherwise(file: &Path, text: &str) -> bool {
    file.exists() && !fs::read_to_string(file).is_ok_and(|own| own.lines().eq(text.lines()))
}

/// `beside` are the texts that go with the model, in its folder. Returns all the paths, the model's first.
pub(super) fn write(path: &Path, model: &[u8], beside: &[(PathBuf, String)]) -> Result<Vec<PathBuf>> {
    if path.is_dir() || beside.iter().any(|(other, _)| other == path) {
        let path = path.display();
        return Err(Error::Refused(format!("cannot write the model to {path}; give --out a file name of its own")));
    }
    // Unless this export replaces an earlier one, such a file is a dataset's or another model's.
    if let Some((other, _)) = beside.iter().find(|(other, text)| !path.exists() && says_otherwise(other, text)) {
        let other = other.display();
        return Err(Error::Refused(format!(
            "{other} exists with other content; remove it, or put --out in another folder"
        )));
    }
    let texts = beside.iter().map(|(other, text)| (other.as_path(), text.as_bytes()));
    let files: Vec<_> = iter::once((path, model)).chain(texts).collect();
    write_files(&files).map_err(|error| Error::Refused(cannot_write(path, &error)))?;
    Ok(files.iter().map(|(file, _)| file.to_path_buf()).collect())
}

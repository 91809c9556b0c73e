//! From a path that a user gives to one checkpoint.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anybatch_core::Result;

use crate::names::{STATE, has_extension, index_of, is_index, is_shard, latest, prefix_of};
use crate::{GRAPH, V1, archive, limits, refused, start_of, table};

/// Where one checkpoint is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// The path to which `.index` and `.data-…` are added.
    Prefix(PathBuf),
    /// A tar file, with or without gzip.
    Archive(PathBuf),
}

impl Location {
    /// An absolute path for which `locate` gives this checkpoint, whatever is later saved beside it.
    pub fn absolute(&self) -> io::Result<PathBuf> {
        match self {
            Self::Archive(file) => file.canonicalize(),
            Self::Prefix(prefix) => {
                // The index may be a link into a store of blobs, where no data file lies beside it.
                let index = std::path::absolute(index_of(prefix))?;
                let folder = index.parent().unwrap_or(&index).canonicalize()?;
                let index = folder.join(index.file_name().unwrap_or_default());
                let prefix = prefix_of(&index);
                Ok(if prefix.exists() || prefix_of(&prefix) != prefix { index } else { prefix })
            }
        }
    }
}

fn is_table(file: &Path) -> bool {
    let end = || {
        let (mut file, mut end) = (File::open(file)?, [0; table::MAGIC.len()]);
        file.seek(SeekFrom::End(-(end.len() as i64)))?;
        file.read_exact(&mut end).map(|()| end)
    };
    end().is_ok_and(|end| end == table::MAGIC)
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    let mut names: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name().into()).collect();
    names.sort();
    names
}

fn in_folder(folder: &Path) -> Result<Option<Location>> {
    let files = files_in(folder);
    let prefixes: Vec<_> = files.iter().filter(|file| is_index(file)).map(|file| prefix_of(file)).collect();
    let state = folder.join(STATE);
    if !prefixes.is_empty() {
        let state = start_of(&state, limits::STATE_BYTES).unwrap_or_default();
        let prefix = latest(&prefixes, &state).map_err(|why| refused(folder, &format!("{why}; give one of them")))?;
        Ok(Some(Location::Prefix(folder.join(prefix))))
    } else if files_in(&state).iter().any(|file| is_index(file)) {
        // TensorFlow 2's exports have a folder of this name.
        in_folder(&state)
    } else if let Some(shard) = files.iter().find(|file| is_shard(file)) {
        Ok(Some(Location::Prefix(folder.join(prefix_of(shard)))))
    } else if files.iter().any(|file| has_extension(file, "pb")) {
        Err(refused(folder, GRAPH))
    } else {
        Ok(None)
    }
}

fn of_file(file: &Path) -> Result<Option<Location>> {
    let (prefix, folder) = (prefix_of(file), file.parent().unwrap_or(file));
    let has_shards = || files_in(folder).iter().any(|name| is_shard(name) && name.file_stem() == prefix.file_name());
    let is_table = is_table(file);
    let is_part = if has_extension(file, "index") { is_table || has_shards() } else { index_of(&prefix).is_file() };
    if prefix != file && (is_part || is_shard(file)) {
        return Ok(Some(Location::Prefix(prefix)));
    }
    let start = start_of(file, 32).unwrap_or_default();
    match start[..] {
        // A header's first field is a number in V2, and a message in V1.
        [0, 0, ..=127, 8, ..] if is_table => {
            Err(refused(file, "it is a checkpoint's index; call it NAME.index, and put NAME's data files beside it"))
        }
        _ if is_table => Err(refused(file, V1)),
        // No pickle begins with these tags of protobuf.
        [8 | 10, ..] if has_extension(file, "pb") || has_extension(file, "meta") => Err(refused(file, GRAPH)),
        _ if archive::is_archive(file) => Ok(Some(Location::Archive(file.to_owned()))),
        _ if start.starts_with(b"model_checkpoint_path") => in_folder(folder),
        _ => Ok(None),
    }
}

/// The checkpoint that a prefix, one of its files, a folder or an archive stands for. `None` if the path is missing or
/// is nothing of TensorFlow's. It reads a few bytes only, so the checkpoint may yet prove incomplete.
pub fn locate(path: &Path) -> Result<Option<Location>> {
    if path.is_file() {
        of_file(path)
    } else if path.is_dir() {
        in_folder(path)
    } else {
        let prefix = [path.to_owned(), prefix_of(path)].into_iter().find(|prefix| index_of(prefix).is_file());
        Ok(prefix.map(Location::Prefix))
    }
}

/// Also true of a V1 checkpoint, a graph, a tar file and a damaged checkpoint, since reading those says what is wrong.
pub fn is_checkpoint(path: &Path) -> bool {
    !matches!(locate(path), Ok(None))
}

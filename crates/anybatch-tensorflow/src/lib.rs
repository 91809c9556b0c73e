//! Finds and reads TensorFlow's V2 checkpoints: `PREFIX.index` describes the tensors, and the data files
//! `PREFIX.data-00000-of-0000N` hold their bytes.

mod archive;
mod find;
mod index;
mod limits;
mod names;
mod table;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use anybatch_core::{Bytes, Error, Result};
use anybatch_dataset::{masked_crc, printable};

pub use crate::find::{Location, is_checkpoint, locate};
pub use crate::index::Entry;
use crate::index::Index;
pub use crate::names::prefix_of;
use crate::names::{index_of, shard_of};

const LFS_POINTER: &[u8] = b"version https://git-lfs";
const PULL: &str = "it is a Git LFS pointer; run `git lfs pull`";
const AGAIN: &str = "copy or download the checkpoint again";
const RESAVE: &str = "restore it in TensorFlow and save it with tf.compat.v1.train.Saver()";
const V1: &str = "it holds a TensorFlow checkpoint in the old V1 format of one file, which is not read; \
                  restore it in TensorFlow and save it with tf.compat.v1.train.Saver()";
const GRAPH: &str = "it holds a TensorFlow graph or a SavedModel, and no checkpoint; \
                     give the checkpoint that it was made from, such as model.ckpt";

fn refused(file: &Path, why: &str) -> Error {
    Error::Refused(printable(&format!("cannot read {}: {why}", file.display())))
}

fn unreadable(file: &Path, error: &io::Error) -> Error {
    if error.kind() == io::ErrorKind::NotFound {
        return refused(file, "it is missing; a checkpoint needs its .index file and all of its .data files together");
    }
    refused(file, &format!("{error}; {AGAIN}"))
}

/// Opening a pipe would wait for ever, so only a plain file is opened.
fn open(file: &Path) -> io::Result<File> {
    if file.metadata()?.is_file() { File::open(file) } else { Err(io::Error::other("it is not a file")) }
}

fn start_of(file: &Path, most: u64) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    open(file)?.take(most).read_to_end(&mut start)?;
    Ok(start)
}

/// A file on disk or in an archive.
#[derive(Clone, Copy, Debug)]
struct Member {
    size: u64,
    is_lfs_pointer: bool,
}

impl Member {
    fn new(size: u64, start: &[u8]) -> Self {
        Self { size, is_lfs_pointer: start.starts_with(LFS_POINTER) }
    }

    fn on_disk(file: &Path) -> io::Result<Self> {
        Ok(Self::new(file.metadata()?.len(), &start_of(file, LFS_POINTER.len() as u64)?))
    }
}

/// A checkpoint whose index has been read.
#[derive(Debug)]
pub struct Checkpoint {
    /// The archive that `prefix` lies in, with its files.
    archive: Option<(PathBuf, BTreeMap<PathBuf, Member>)>,
    prefix: PathBuf,
    index: Index,
}

impl Checkpoint {
    /// Needs no data file.
    pub fn open(location: Location) -> Result<Self> {
        let (archive, prefix, bytes) = match location {
            Location::Prefix(prefix) => {
                let file = index_of(&prefix);
                let size = file.metadata().map_err(|error| unreadable(&file, &error))?.len();
                if size > limits::INDEX_BYTES {
                    let limit = Bytes(limits::INDEX_BYTES);
                    return Err(refused(&file, &format!("it has {size} bytes, over the limit of {limit}; {AGAIN}")));
                }
                (None, prefix, start_of(&file, size).map_err(|error| unreadable(&file, &error))?)
            }
            Location::Archive(file) => {
                let archive::Contents { prefix, index, members } = archive::contents(&file)?;
                (Some((file, members)), prefix, index)
            }
        };
        let file = archive.as_ref().map_or(Path::new(""), |(file, _)| file).join(index_of(&prefix));
        Ok(Self { archive, prefix, index: Index::parse(&bytes).map_err(|why| refused(&file, &why))? })
    }

    /// The numeric tensors, by name.
    pub fn entries(&self) -> &[Entry] {
        &self.index.entries
    }

    /// As a message names it.
    fn shown(&self, shard: &Path) -> PathBuf {
        self.archive.as_ref().map_or(Path::new(""), |(file, _)| file).join(shard)
    }

    /// Each data file that is needed, with the numbers of its entries.
    fn shards(&self) -> BTreeMap<PathBuf, Vec<usize>> {
        let used = self.index.by_shard().into_iter().enumerate().filter(|(_, numbers)| !numbers.is_empty());
        used.map(|(shard, numbers)| (shard_of(&self.prefix, shard, self.index.shards), numbers)).collect()
    }

    /// Refuses a data file that is missing or too short, without reading its tensors.
    pub fn check_data_files(&self) -> Result<()> {
        for (shard, numbers) in self.shards() {
            let member = match &self.archive {
                Some((_, members)) => members.get(&shard).copied().ok_or_else(|| io::ErrorKind::NotFound.into()),
                None => Member::on_disk(&shard),
            };
            let file = self.shown(&shard);
            let Member { size, is_lfs_pointer } = member.map_err(|error| unreadable(&file, &error))?;
            if is_lfs_pointer {
                return Err(refused(&file, PULL));
            }
            for entry in numbers.iter().map(|&number| &self.entries()[number]) {
                let (name, end) = (&entry.name, entry.offset.saturating_add(entry.size));
                if end > size {
                    let why = format!("it is cut short: it has {size} bytes, and `{name}` ends at byte {end}; {AGAIN}");
                    return Err(refused(&file, &why));
                }
            }
        }
        Ok(())
    }

    /// The bytes of each of `entries`, little-endian and row-major. Each has passed its checksum.
    pub fn read(&self) -> Result<Vec<Vec<u8>>> {
        self.check_data_files()?;
        let (mut tensors, mut unread) = (vec![Vec::new(); self.entries().len()], self.shards());
        if let Some((file, _)) = &self.archive {
            archive::each(file, &mut |path, _, reader| {
                if let Some(numbers) = unread.remove(path) {
                    self.read_shard(path, &numbers, reader, &mut tensors)?;
                }
                Ok(!unread.is_empty())
            })?;
            if let Some(shard) = unread.keys().next() {
                return Err(unreadable(&self.shown(shard), &io::ErrorKind::NotFound.into()));
            }
        } else {
            for (shard, numbers) in unread {
                let file = open(&shard).map_err(|error| unreadable(&shard, &error))?;
                self.read_shard(&shard, &numbers, &mut BufReader::new(file), &mut tensors)?;
            }
        }
        Ok(tensors)
    }

    fn read_shard(&self, shard: &Path, numbers: &[usize], data: &mut dyn Read, tensors: &mut [Vec<u8>]) -> Result<()> {
        let (file, mut position) = (self.shown(shard), 0);
        for &number in numbers {
            let (Entry { name, size, offset, checksum, .. }, bytes) = (&self.entries()[number], &mut tensors[number]);
            if bytes.try_reserve_exact(*size as usize).is_err() {
                return Err(refused(&file, &format!("`{name}` needs {}; free some memory", Bytes(*size))));
            }
            io::copy(&mut data.take(offset - position), &mut io::sink())
                .and_then(|_| data.take(*size).read_to_end(bytes))
                .map_err(|error| unreadable(&file, &error))?;
            if bytes.len() as u64 != *size || masked_crc(bytes) != *checksum {
                let why = "so the file is damaged or belongs to another index";
                return Err(refused(&file, &format!("`{name}` at byte {offset} has a bad checksum, {why}; {AGAIN}")));
            }
            position = offset + size;
        }
        Ok(())
    }
}

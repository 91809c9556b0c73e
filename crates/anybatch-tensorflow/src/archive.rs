//! A checkpoint in a tar file. Members come in any order, so one pass finds the index and another reads the data.
//! Nothing is written to disk, and other members are never held in memory.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Component, Path, PathBuf};

use anybatch_core::{Bytes, Error, Result};
use flate2::bufread::MultiGzDecoder;

use crate::names::{STATE, has_extension, index_of, is_index, latest, prefix_of};
use crate::{AGAIN, GRAPH, LFS_POINTER, Member, V1, limits, refused};

const BLOCK_BYTES: u64 = 512;
const UNPACK: &str = "unpack it, and give the checkpoint in it";

fn unpacked(file: &Path) -> io::Result<Box<dyn Read>> {
    let mut reader = BufReader::with_capacity(1 << 16, File::open(file)?);
    let is_gzip = reader.fill_buf()?.starts_with(&[0x1f, 0x8b, 8]);
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(reader)) } else { Box::new(reader) })
}

/// Whether it begins with a tar header whose checksum holds. The word `ustar` alone could be part of a class's name.
pub(crate) fn is_archive(file: &Path) -> bool {
    unpacked(file).is_ok_and(|reader| {
        let mut archive = tar::Archive::new(reader.take(BLOCK_BYTES));
        archive.entries().is_ok_and(|entries| matches!(entries.raw(true).next(), Some(Ok(_))))
    })
}

/// Fails at `end`. The tar reader holds a long name in memory however long it is.
struct Bounded<'a> {
    reader: Box<dyn Read>,
    position: &'a Cell<u64>,
    end: &'a Cell<u64>,
}

impl Read for Bounded<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = self.end.get().saturating_sub(self.position.get());
        if room == 0 {
            return Err(io::Error::other(format!("a header is over the limit of {}", Bytes(limits::HEADER_BYTES))));
        }
        let count = self.reader.by_ref().take(room).read(buffer)?;
        self.position.set(self.position.get() + count as u64);
        Ok(count)
    }
}

fn damaged(file: &Path, error: &io::Error) -> Error {
    refused(file, &format!("the archive is damaged or cut short ({error}); {AGAIN}"))
}

/// Visits each file with its path and its size, until `visit` returns false.
pub(crate) fn each(file: &Path, visit: &mut dyn FnMut(&Path, u64, &mut dyn Read) -> Result<bool>) -> Result<()> {
    let damaged = |error| damaged(file, &error);
    let limit = limits::unpacked_bytes(file.metadata().map_err(damaged)?.len());
    let (position, end) = (&Cell::new(0), &Cell::new(limits::HEADER_BYTES));
    let mut archive = tar::Archive::new(Bounded { reader: unpacked(file).map_err(damaged)?, position, end });
    for (number, member) in archive.entries().map_err(damaged)?.enumerate() {
        let mut member = member.map_err(damaged)?;
        let (size, after) = (member.size(), position.get().saturating_add(member.size()));
        if number >= limits::MEMBERS {
            return Err(refused(file, &format!("it has more than the limit of {} files; {UNPACK}", limits::MEMBERS)));
        } else if after > limit {
            let (after, limit) = (Bytes(after), Bytes(limit));
            let why = format!("it unpacks to at least {after}, over the limit of {limit} for its size; {UNPACK}");
            return Err(refused(file, &why));
        }
        end.set(after + limits::HEADER_BYTES);
        if member.header().entry_type().is_file() && member.path_bytes().len() as u64 <= limits::NAME_BYTES {
            let path = member.path().map_err(damaged)?;
            let path: PathBuf = path.components().filter(|part| matches!(part, Component::Normal(_))).collect();
            if !visit(&path, size, &mut member)? {
                break;
            }
        }
    }
    Ok(())
}

pub(crate) struct Contents {
    pub(crate) prefix: PathBuf,
    pub(crate) index: Vec<u8>,
    pub(crate) members: BTreeMap<PathBuf, Member>,
}

/// Finds the checkpoint that is nearest the archive's top.
pub(crate) fn contents(file: &Path) -> Result<Contents> {
    let (mut members, mut kept, mut kept_bytes) = (BTreeMap::new(), BTreeMap::new(), 0);
    each(file, &mut |path, size, reader| {
        // A saved model's variables are a checkpoint too, but under other names than the model's own.
        let is_kept = is_index(path) && !path.ends_with("variables/variables.index")
            || path.ends_with(STATE) && size <= limits::STATE_BYTES;
        kept_bytes += if is_kept { size } else { 0 };
        if kept_bytes > limits::INDEX_BYTES {
            let why = format!("its index files are over the limit of {}; {UNPACK}", Bytes(limits::INDEX_BYTES));
            return Err(refused(file, &why));
        }
        let (mut start, wanted) = (Vec::new(), if is_kept { size } else { LFS_POINTER.len() as u64 });
        reader.take(wanted).read_to_end(&mut start).map_err(|error| damaged(file, &error))?;
        if members.insert(path.to_owned(), Member::new(size, &start)).is_some() {
            return Err(refused(file, &format!("it holds {} twice; {UNPACK}", path.display())));
        }
        kept.extend(is_kept.then(|| (path.to_owned(), start)));
        Ok(true)
    })?;
    let mut prefixes: Vec<_> = kept.keys().filter(|path| is_index(path)).map(|path| prefix_of(path)).collect();
    let Some(depth) = prefixes.iter().map(|prefix| prefix.components().count()).min() else {
        let has = |extension| members.keys().any(|path| has_extension(path, extension));
        let none =
            "it is an archive without a TensorFlow checkpoint's .index file; unpack it, and give the weights in it";
        return Err(refused(
            file,
            if has("ckpt") {
                V1
            } else if has("pb") {
                GRAPH
            } else {
                none
            },
        ));
    };
    prefixes.retain(|prefix| prefix.components().count() == depth);
    let state = kept.get(&prefixes[0].with_file_name(STATE)).map_or(&[][..], Vec::as_slice);
    let prefix = latest(&prefixes, state).map_err(|why| refused(file, &format!("{why}; unpack it, and give one")))?;
    Ok(Contents { index: kept.remove(&index_of(prefix)).unwrap_or_default(), prefix: prefix.to_owned(), members })
}

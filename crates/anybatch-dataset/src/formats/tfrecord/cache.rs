//! What is kept of a shard between runs: its PNG masks as runs, and if it is compressed, an inflated copy.
//!
//! Both are found by a hash of the bytes that they were made from, which every run reads again, so neither can be stale
//! whatever happens to timestamps. Files appear by renaming, so concurrent runs see a whole one or none.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use tempfile::NamedTempFile;
use xxhash_rust::xxh3::{Xxh3, xxh3_128, xxh3_128_with_seed};

use super::frames;
use crate::io::files::{Listing, lower_name};
use crate::types::Size;
use crate::types::mask::{Runs, Shape};

/// A new layout, or a new reading of PNGs, takes a new name.
const MASKS_FILE: &str = "masks-1";
const INFLATED: &str = "inflated-";

/// A shard's own folder in the cache.
pub(super) fn folder_for(cache: &Path, shard: &Path) -> PathBuf {
    cache.join("shards").join(format!("{:032x}", xxh3_128(shard.as_os_str().as_encoded_bytes())))
}

/// `write` returns the file's name.
fn write_whole(folder: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<String>) -> io::Result<PathBuf> {
    fs::create_dir_all(folder)?;
    let partial = NamedTempFile::new_in(folder)?;
    let mut writer = BufWriter::with_capacity(1 << 20, partial.as_file());
    let path = folder.join(write(&mut writer)?);
    writer.into_inner()?.sync_all()?;
    partial.persist(&path).map(|_| path).map_err(|error| error.error)
}

pub(super) fn hash_of(shard: &Path) -> io::Result<u128> {
    let mut hasher = Xxh3::new();
    io::copy(&mut File::open(shard)?, &mut hasher)?;
    Ok(hasher.digest128())
}

/// Records have checksums, but only the length shows that none is missing from the end.
fn inflated_name(hash: u128, length: u64) -> String {
    format!("{INFLATED}{hash:032x}-{length}")
}

pub(super) fn find_inflated(folder: &Path, hash: u128) -> Option<PathBuf> {
    let is_whole = |file: &PathBuf| file.metadata().is_ok_and(|own| lower_name(file) == inflated_name(hash, own.len()));
    Listing::of(folder).files.into_iter().find(is_whole)
}

/// Writes the copy of a shard that has this `hash`, in place of those of its earlier contents.
pub(super) fn store_inflated(folder: &Path, shard: &Path, hash: u128) -> io::Result<PathBuf> {
    let changed = || io::Error::new(io::ErrorKind::ResourceBusy, "it changed while it was read");
    let copy = write_whole(folder, |writer| {
        let length = frames::copy_records(frames::inflated(shard)?.ok_or_else(changed)?, writer)?;
        if hash_of(shard)? == hash { Ok(inflated_name(hash, length)) } else { Err(changed()) }
    })?;
    let is_older = |file: &PathBuf| *file != copy && lower_name(file).starts_with(INFLATED);
    Listing::of(folder).files.into_iter().filter(is_older).for_each(|file| drop(fs::remove_file(file)));
    Ok(copy)
}

/// Packed runs by the hash of their PNG. The file has a key, a length and the runs for each, and then its own hash.
#[derive(Default)]
pub(super) struct MaskCache {
    stored: HashMap<u128, Shape>,
    /// The masks that the shard has now.
    seen: Mutex<HashMap<u128, Shape>>,
}

impl MaskCache {
    /// A file that is missing or damaged only costs the decoding.
    pub(super) fn load(folder: &Path) -> Self {
        let stored = fs::read(folder.join(MASKS_FILE)).ok().and_then(|file| {
            let (mut entries, hash) = file.split_last_chunk()?;
            (xxh3_128(entries) == u128::from_le_bytes(*hash)).then_some(())?;
            let mut stored = HashMap::new();
            while let Some((key, rest)) = entries.split_first_chunk() {
                let (length, rest) = rest.split_first_chunk()?;
                let (packed, rest) = rest.split_at_checked(u64::from_le_bytes(*length) as usize)?;
                stored.insert(u128::from_le_bytes(*key), Shape::of_packed(packed));
                entries = rest;
            }
            Some(stored)
        });
        Self { stored: stored.unwrap_or_default(), ..Self::default() }
    }

    pub(super) fn shape(
        &self,
        png: &[u8],
        image: Size,
        decode: impl FnOnce() -> Result<Runs, String>,
    ) -> Result<Shape, String> {
        // Decoding compares the mask's size with the image's, so that is part of the key.
        let key = xxh3_128_with_seed(png, u64::from(image.width) << 32 | u64::from(image.height));
        let shape = self
            .stored
            .get(&key)
            .map_or_else(|| decode().map(|runs| Shape::of_runs(&runs)), |shape| Ok(shape.clone()))?;
        self.seen.lock().unwrap_or_else(PoisonError::into_inner).insert(key, shape.clone());
        Ok(shape)
    }

    pub(super) fn store(self, folder: &Path) -> io::Result<()> {
        let seen = self.seen.into_inner().unwrap_or_else(PoisonError::into_inner);
        if seen.keys().all(|key| self.stored.contains_key(key)) {
            return Ok(());
        }
        let mut entries = Vec::new();
        for (key, packed) in seen.iter().filter_map(|(key, shape)| Some((key, shape.packed()?))) {
            entries.extend([&key.to_le_bytes()[..], &(packed.len() as u64).to_le_bytes(), packed].concat());
        }
        entries.extend(xxh3_128(&entries).to_le_bytes());
        write_whole(folder, |writer| writer.write_all(&entries).map(|()| MASKS_FILE.to_owned())).map(drop)
    }
}

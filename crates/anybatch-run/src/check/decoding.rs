//! Decodes every image, so that a damaged one is found now and not hours in, and remembers those that were good.

use std::collections::HashSet;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anybatch_core::Result;
use anybatch_dataset::{Finding, Sample, Split};
use anybatch_memory::pager::cache_folder;

use crate::backend::{Runtime, Watch};
use crate::events::Observer;
use crate::store::keep_out_of_dataset;

pub(crate) struct Decoding<'a> {
    /// The dataset's own.
    pub(crate) folders: &'a [PathBuf],
    pub(crate) threads: usize,
    /// Whether an image that was good before, and whose file has not changed, is passed over.
    pub(crate) trusts_memory: bool,
}

/// Returns an error for each image that it takes out.
pub(crate) fn leave_out_undecodable(
    splits: [&mut Split; 3],
    decoding: &Decoding<'_>,
    runtime: &dyn Runtime,
    observer: &dyn Observer,
) -> Result<Vec<Finding>> {
    let mut memory = Memory::open(decoding.folders);
    let known = memory.as_mut().filter(|_| decoding.trusts_memory).map(Memory::stamps).unwrap_or_default();
    let total = splits.iter().map(|split| split.len()).sum();
    let (mut done, mut good, mut findings) = (0, Vec::new(), Vec::new());
    for split in splits {
        let stamps: Vec<_> = split.samples().map(stamp).collect();
        let unknown: Vec<_> =
            (0..split.len()).filter(|&index| stamps[index].is_none_or(|stamp| !known.contains(&stamp))).collect();
        done += split.len() - unknown.len();
        let watch = Watch::new(runtime, observer);
        let progress = |decoded| watch.progress("checking", done + decoded, total);
        let failures = anybatch_loader::verify(split, &unknown, decoding.threads, &progress);
        watch.finish()?;
        done += unknown.len();

        let bad: HashSet<_> = failures.iter().map(|(index, _)| *index).collect();
        good.extend(
            stamps.iter().enumerate().filter(|(index, _)| !bad.contains(index)).filter_map(|(_, stamp)| *stamp),
        );
        findings.extend(failures.into_iter().map(|(index, error)| {
            let record = split.sample(index).record.map(|record| record.number);
            let remedy = match split.channels.bands {
                Some(_) => "correct --bands, or replace the image",
                None => "replace the image, or remove it and its labels",
            };
            Finding::error("bad-image", error.path, error.reason, remedy).at(record).skippable()
        }));
        if !bad.is_empty() {
            *split = split
                .samples()
                .enumerate()
                .filter(|(index, _)| !bad.contains(index))
                .map(|(_, sample)| sample)
                .collect();
        }
    }
    memory.map(|memory| memory.replace(&good));
    Ok(findings)
}

/// Changes whenever one of the sample's files does: no program can set a file's change time back.
fn stamp(sample: Sample<'_>) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    env!("CARGO_PKG_VERSION").hash(&mut hasher);
    for file in sample.files() {
        let found = fs::metadata(file.path).ok()?;
        let times = (found.mtime(), found.mtime_nsec(), found.ctime(), found.ctime_nsec());
        let record = file.record.map(|record| record.number);
        (file.path.as_os_str(), found.len(), times, record, file.size, file.orientation, file.channels.bands)
            .hash(&mut hasher);
    }
    Some(hasher.finish())
}

/// A dataset's file of stamps in the cache. It is locked, so of the workers on a machine only the first decodes.
/// One that is missing, damaged or unwritable only costs the decoding.
struct Memory(File);

impl Memory {
    fn open(dataset: &[PathBuf]) -> Option<Self> {
        let (folder, mut hasher) = (cache_folder().join("checked"), DefaultHasher::new());
        keep_out_of_dataset(&folder, "cache", dataset).ok()?;
        fs::create_dir_all(&folder).ok()?;
        dataset.hash(&mut hasher);
        let path = folder.join(format!("{:016x}", hasher.finish()));
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path).ok()?;
        file.lock().ok().map(|()| Self(file))
    }

    fn stamps(&mut self) -> HashSet<u64> {
        let mut bytes = Vec::new();
        self.0.read_to_end(&mut bytes).ok();
        bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
    }

    fn replace(mut self, stamps: &[u64]) -> Option<()> {
        let bytes: Vec<_> = stamps.iter().flat_map(|stamp| stamp.to_le_bytes()).collect();
        self.0.rewind().and_then(|()| self.0.write_all(&bytes)).and_then(|()| self.0.set_len(bytes.len() as u64)).ok()
    }
}

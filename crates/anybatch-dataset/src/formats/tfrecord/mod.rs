//! TFRecords of the TF Object Detection API, without TensorFlow.
//!
//! Every shard is read once, to check it and to take its labels. After that an image is read by its offset, so samples
//! shuffle across shards as freely as files do, and no mask is touched again.

mod cache;
mod classes;
mod example;
mod frames;
mod label_map;
mod masks;
mod record;
mod shards;

use std::collections::{BTreeMap, btree_map};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io, thread};

use cache::MaskCache;
use classes::Resolver;
pub use frames::masked_crc;
use frames::{Frame, Frames};
use label_map::LabelMap;
pub use label_map::class_names_by_id;
use record::Entry;
pub(crate) use shards::of_pattern;

use crate::formats::Reader;
use crate::io::files::{is_home, unreadable};
use crate::io::parallel;
use crate::types::draft::{Classes, Draft, Label, Reading, SplitName};
use crate::types::paths::folder_of;
use crate::types::{Finding, Format, Options, Stage};

/// Records are read until they are this many bytes, or a few for each core, and then parsed side by side.
const MOST_BUFFERED_BYTES: usize = 64 << 20;
const RECORDS_PER_CORE: usize = 8;

pub(super) const READER: Reader = Reader {
    name: "TFRecord",
    formats: &[Format::Tfrecord],
    recognises: shards::is_shard,
    read_folder: |folder, options, findings| {
        let shards = folder.labels(&READER)?;
        shards::report_gaps(&shards, findings);
        Some(read(&shards, options, findings))
    },
    read_file: Some(|file, options, findings| read(&[file.to_owned()], options, findings)),
    ..Reader::DEFAULT
};

pub(crate) fn read(shards: &[PathBuf], options: &Options<'_>, findings: &mut Vec<Finding>) -> Result<Reading, Finding> {
    shards::refuse_duplicates(shards)?;
    let (splits, shards): (Vec<_>, Vec<_>) = shards::by_split(shards, findings).into_iter().unzip();
    let entries = read_shards(&shards, options, findings)?;
    let maps = label_maps(&shards, &entries, findings)?;

    let (mut classes, mut resolvers, mut drafts) = (Classes::default(), BTreeMap::new(), Vec::new());
    for ((split, shard), entries) in splits.into_iter().zip(shards).zip(entries) {
        let folder = folder_of(shard);
        let resolver = resolvers.entry(folder).or_insert_with(|| Resolver::new(maps[folder].clone(), &mut classes));
        drafts.extend(entries.into_iter().map(|entry| draft_of(entry, split, shard, resolver, findings)));
    }
    Ok(Reading { format: Format::Tfrecord, classes: classes.names, drafts })
}

/// The entries of each shard.
fn read_shards(
    shards: &[&PathBuf],
    options: &Options<'_>,
    findings: &mut Vec<Finding>,
) -> Result<Vec<Vec<Entry>>, Finding> {
    let holds = |shard: &Path, cache: &Path| cache.starts_with(folder_of(shard)) && !is_home(folder_of(shard));
    let cache = options.cache.filter(|cache| !shards.iter().any(|shard| holds(shard, cache)));
    if let Some(inside) = options.cache.filter(|_| cache.is_none() && options.masks) {
        let message = "the cache is inside the dataset, so masks are decoded again in every run";
        findings.push(Finding::warning(
            "no-cache",
            inside,
            message,
            "set XDG_CACHE_HOME to a folder outside the dataset",
        ));
    }
    let sizes: Vec<u64> = shards.iter().map(|shard| fs::metadata(shard).map_or(0, |file| file.len())).collect();
    let (mut entries, mut done, total) = (Vec::new(), 0, sizes.iter().sum());
    for (shard, size) in shards.iter().zip(sizes) {
        let progress =
            |fraction: f64| options.report(shard, Stage::Labels, done + (fraction * size as f64) as u64, total);
        let cache = cache.map(|cache| cache::folder_for(cache, shard));
        entries.push(Shard { path: shard, cache, masks: options.masks, progress: &progress }.read(findings)?);
        done += size;
    }
    Ok(entries)
}

/// The map of each folder of shards. Folders that have none share the one that their records imply.
fn label_maps<'a>(
    shards: &[&'a PathBuf],
    entries: &[Vec<Entry>],
    findings: &mut Vec<Finding>,
) -> Result<BTreeMap<&'a Path, LabelMap>, Finding> {
    let (mut maps, mut unmapped) = (BTreeMap::new(), Vec::new());
    for (&shard, entries) in shards.iter().zip(entries) {
        let folder = folder_of(shard);
        let namings = || entries.iter().flat_map(|entry| &entry.labels).map(|(naming, _)| naming);
        let map = match maps.entry(folder) {
            btree_map::Entry::Occupied(known) => known.into_mut(),
            btree_map::Entry::Vacant(new) => {
                let texts = namings().filter_map(|naming| naming.text.as_deref()).collect();
                new.insert(label_map::near(folder, &texts, findings)?)
            }
        };
        if map.is_none() {
            unmapped.push(namings());
        }
    }
    let implied = classes::implied_map(unmapped.into_iter().flatten());
    Ok(maps.into_iter().map(|(folder, map)| (folder, map.unwrap_or_else(|| implied.clone()))).collect())
}

fn draft_of(
    entry: Entry,
    split: SplitName,
    shard: &Path,
    resolver: &mut Resolver,
    findings: &mut Vec<Finding>,
) -> Draft {
    let Entry { record, header, size, labels, lost_labels } = entry;
    let (number, count) = (record.number, labels.len());
    let classed = |(naming, label)| Some(Label { class: resolver.class(&naming, shard, number, findings)?, ..label });
    let labels: Vec<_> = labels.into_iter().filter_map(classed).collect();
    let lost_labels = lost_labels || labels.len() < count;
    let (declared, record) = (Some((size, number)), Some(Box::new((record, header))));
    Draft { declared, labels, lost_labels, record, ..Draft::background(split, shard.to_owned()) }
}

struct Shard<'a> {
    path: &'a Path,
    /// Its own folder in the cache.
    cache: Option<PathBuf>,
    masks: bool,
    /// Takes the fraction of the shard that has been read.
    progress: &'a dyn Fn(f64) -> Result<(), Finding>,
}

impl Shard<'_> {
    fn read(&self, findings: &mut Vec<Finding>) -> Result<Vec<Entry>, Finding> {
        if frames::inflated(self.path).map_err(|error| unreadable(self.path, &error))?.is_none() {
            return self.read_records(self.path, findings);
        }
        let no_room = |why: String| {
            let message = format!("a compressed shard must be decompressed into the cache for shuffling, but {why}");
            let remedy = "set XDG_CACHE_HOME to a folder with free space, outside the dataset";
            Finding::error("no-cache", self.path, message, remedy)
        };
        let folder =
            self.cache.as_ref().ok_or_else(|| no_room("there is no cache folder outside the dataset".into()))?;
        let hash = cache::hash_of(self.path).map_err(|error| unreadable(self.path, &error))?;
        if let Some(copy) = cache::find_inflated(folder, hash) {
            // A fault may be the copy's own, so only one that a fresh copy has is reported.
            let mut found = Vec::new();
            if let (Ok(entries), true) = (self.read_records(&copy, &mut found), found.is_empty()) {
                return Ok(entries);
            }
        }
        let copy = cache::store_inflated(folder, self.path, hash).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => record::damaged(
                self.path,
                frames::whole_records(self.path) + 1,
                &format!("it cannot be decompressed ({error})"),
            ),
            io::ErrorKind::ResourceBusy => unreadable(self.path, &error),
            _ => no_room(format!("{} cannot be written ({error})", folder.display())),
        })?;
        self.read_records(&copy, findings)
    }

    /// `file` holds the shard's uncompressed bytes.
    fn read_records(&self, file: &Path, findings: &mut Vec<Finding>) -> Result<Vec<Entry>, Finding> {
        let mut frames = Frames::open(file).map_err(|error| unreadable(file, &error))?;
        let masks = self.masks.then(|| self.cache.as_deref().map(MaskCache::load).unwrap_or_default());
        let (file, shard) = (Arc::from(file), self.path);
        let most_records = RECORDS_PER_CORE * thread::available_parallelism().map_or(1, NonZero::get);
        let mut entries = Vec::new();
        loop {
            let mut buffered = Vec::new();
            let has_more = take_some(&mut frames, most_records, &mut buffered);
            let read = parallel::map_in_chunks(&buffered, 1, findings, |frame, findings| {
                record::read(frame, shard, &file, masks.as_ref(), findings).map_err(|error| findings.push(error)).ok()
            });
            entries.extend(read.into_iter().flatten());
            (self.progress)(frames.offset as f64 / frames.length.max(1) as f64)?;
            if let Err(what) = &has_more {
                let what = format!("{what}, so this record and all later records cannot be read");
                findings.push(record::damaged(shard, frames.number, &what));
            }
            if has_more != Ok(true) {
                break;
            }
        }
        if let Some((masks, folder)) = masks.zip(self.cache.as_ref())
            && let Err(error) = masks.store(folder)
        {
            let message =
                format!("{} cannot be written ({error}), so masks are decoded again in every run", folder.display());
            findings.push(Finding::warning(
                "no-cache",
                shard,
                message,
                "set XDG_CACHE_HOME to a folder with free space",
            ));
        }
        Ok(entries)
    }
}

/// Returns whether more may follow. The records before a damaged one are still taken.
fn take_some(frames: &mut Frames, most_records: usize, buffered: &mut Vec<Frame>) -> Result<bool, String> {
    let mut bytes = 0;
    while buffered.len() < most_records && bytes < MOST_BUFFERED_BYTES {
        let Some(frame) = frames.next_frame()? else { return Ok(false) };
        bytes += frame.payload.len();
        buffered.push(frame);
    }
    Ok(true)
}

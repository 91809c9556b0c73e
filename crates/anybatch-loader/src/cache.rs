//! Decoded images that are kept in memory: the latest few for mosaics, and as many as fit for later epochs.
//!
//! Once full, the lasting part keeps what it has. Under shuffling that gives more hits than replacing anything would.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use anybatch_dataset::{Sample, Size};

use crate::picture::Held;

/// What an image costs beside its pixels.
pub(crate) const ENTRY_BYTES: usize = 256;

/// How much a [`Cache`] may hold. It changes no batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reuse {
    /// The latest images, which mosaics draw from.
    pub recent_images: usize,
    /// For images that stay between epochs.
    pub lasting_bytes: u64,
}

/// Tells whether a file is still the one that was decoded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    length: u64,
    modified: Option<SystemTime>,
    /// The inode and the time of its last change, which no program can set back.
    identity: [i64; 3],
}

impl Stamp {
    pub(crate) fn of(sample: Sample<'_>) -> Option<Self> {
        let file = sample.record.map_or(sample.path, |record| record.file()).metadata().ok()?;
        #[cfg(unix)]
        let identity = {
            use std::os::unix::fs::MetadataExt;
            [file.ino().cast_signed(), file.ctime(), file.ctime_nsec()]
        };
        #[cfg(not(unix))]
        let identity = [0; 3];
        Some(Self { length: file.len(), modified: file.modified().ok(), identity })
    }
}

/// A sample, and the size that it was scaled to, if it was.
type Name = (usize, Option<Size>);

#[derive(Default)]
struct Shelves {
    limits: Reuse,
    lasting: HashMap<Name, (Stamp, Arc<Held>)>,
    lasting_bytes: u64,
    /// Oldest first.
    recent: VecDeque<(Name, Stamp, Arc<Held>)>,
}

/// For the loaders of one split. Clones share their images.
#[derive(Clone, Default)]
pub struct Cache(Arc<Mutex<Shelves>>);

impl Cache {
    pub fn new(limits: Reuse) -> Self {
        Self(Arc::new(Mutex::new(Shelves { limits, ..Shelves::default() })))
    }

    /// Frees every image, and keeps none from now on.
    pub fn close(&self) {
        *self.shelves() = Shelves::default();
    }

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_open(&self) -> bool {
        self.shelves().limits != Reuse::default()
    }

    pub(crate) fn holds_recent(&self) -> bool {
        self.shelves().limits.recent_images > 0
    }

    /// An image that `is_wanted_soon` becomes the newest of the recent ones.
    pub(crate) fn get(
        &self,
        sample: usize,
        size: Option<Size>,
        stamp: Stamp,
        is_wanted_soon: bool,
    ) -> Option<Arc<Held>> {
        let (mut shelves, name) = (self.shelves(), (sample, size));
        if let Some((_, held)) = shelves.lasting.get(&name).filter(|(kept, _)| *kept == stamp) {
            return Some(Arc::clone(held));
        }
        let place = shelves.recent.iter().rposition(|entry| (entry.0, entry.1) == (name, stamp))?;
        let held = Arc::clone(&shelves.recent[place].2);
        if is_wanted_soon {
            let entry = shelves.recent.remove(place)?;
            shelves.recent.push_back(entry);
        }
        Some(held)
    }

    /// If there is a place for an image of `bytes`, has `fill` make it, with no lock held.
    pub(crate) fn offer(
        &self,
        sample: usize,
        size: Option<Size>,
        stamp: Stamp,
        bytes: usize,
        is_wanted_soon: bool,
        fill: impl FnOnce(&mut Held),
    ) -> Option<Arc<Held>> {
        let (mut shelves, name, bytes) = (self.shelves(), (sample, size), (bytes + ENTRY_BYTES) as u64);
        let lasts = shelves.lasting_bytes + bytes <= shelves.limits.lasting_bytes;
        let mut held = Held::default();
        if lasts {
            shelves.lasting_bytes += bytes;
        } else if !is_wanted_soon {
            return None;
        } else if shelves.recent.len() >= shelves.limits.recent_images {
            held = Arc::into_inner(shelves.recent.pop_front()?.2).unwrap_or_default();
        }
        drop(shelves);
        fill(&mut held);

        let (mut shelves, held) = (self.shelves(), Arc::new(held));
        if !lasts {
            shelves.recent.push_back((name, stamp, Arc::clone(&held)));
            let excess = shelves.recent.len().saturating_sub(shelves.limits.recent_images);
            shelves.recent.drain(..excess);
        } else if shelves.lasting_bytes > 0 && shelves.lasting.insert(name, (stamp, Arc::clone(&held))).is_some() {
            // Two threads made it at once, or its file changed.
            shelves.lasting_bytes = shelves.lasting_bytes.saturating_sub(bytes);
        }
        Some(held)
    }
}

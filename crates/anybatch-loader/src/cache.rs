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

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    /// The index into the split.
    pub sample: usize,
    /// `None` for an image as it was decoded.
    pub scaled_to: Option<Size>,
}

struct Entry {
    stamp: Stamp,
    held: Arc<Held>,
}

#[derive(Default)]
struct Store {
    limits: Reuse,
    lasting: HashMap<Name, Entry>,
    /// It also counts images that are still being made.
    lasting_bytes: u64,
    /// Oldest first.
    recent: VecDeque<(Name, Entry)>,
}

/// For the loaders of one split. Clones share their images.
#[derive(Clone, Default)]
pub struct Cache(Arc<Mutex<Store>>);

impl Cache {
    pub fn new(limits: Reuse) -> Self {
        Self(Arc::new(Mutex::new(Store { limits, ..Store::default() })))
    }

    /// Frees every image, and keeps none from now on.
    pub fn close(&self) {
        *self.store() = Store::default();
    }

    fn store(&self) -> MutexGuard<'_, Store> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_open(&self) -> bool {
        self.store().limits != Reuse::default()
    }

    pub(crate) fn holds_recent(&self) -> bool {
        self.store().limits.recent_images > 0
    }

    /// An image that `is_wanted_soon` becomes the newest of the recent ones.
    pub(crate) fn get(&self, name: Name, stamp: Stamp, is_wanted_soon: bool) -> Option<Arc<Held>> {
        let mut store = self.store();
        if let Some(entry) = store.lasting.get(&name).filter(|entry| entry.stamp == stamp) {
            return Some(Arc::clone(&entry.held));
        }
        let place = store.recent.iter().rposition(|(kept, entry)| *kept == name && entry.stamp == stamp)?;
        let held = Arc::clone(&store.recent[place].1.held);
        if is_wanted_soon {
            let entry = store.recent.remove(place)?;
            store.recent.push_back(entry);
        }
        Some(held)
    }

    /// If there is a place for an image of `bytes`, has `fill` make it, with no lock held.
    pub(crate) fn offer(
        &self,
        name: Name,
        stamp: Stamp,
        bytes: usize,
        is_wanted_soon: bool,
        fill: impl FnOnce(&mut Held),
    ) -> Option<Arc<Held>> {
        let bytes = (bytes + ENTRY_BYTES) as u64;
        let mut store = self.store();
        let lasts = store.lasting_bytes + bytes <= store.limits.lasting_bytes;
        let mut held = Held::default();
        if lasts {
            store.lasting_bytes += bytes;
        } else if !is_wanted_soon {
            return None;
        } else if store.recent.len() >= store.limits.recent_images {
            // The oldest image gives up its buffer, unless a thread is still painting from it.
            let (_, oldest) = store.recent.pop_front()?;
            held = Arc::into_inner(oldest.held).unwrap_or_default();
        }
        drop(store);
        fill(&mut held);

        let held = Arc::new(held);
        let entry = Entry { stamp, held: Arc::clone(&held) };
        let mut store = self.store();
        let was_closed = store.limits == Reuse::default();
        if !lasts {
            store.recent.push_back((name, entry));
            let excess = store.recent.len().saturating_sub(store.limits.recent_images);
            store.recent.drain(..excess);
        } else if !was_closed && store.lasting.insert(name, entry).is_some() {
            // Two threads made it at once, or its file changed.
            store.lasting_bytes = store.lasting_bytes.saturating_sub(bytes);
        }
        Some(held)
    }
}

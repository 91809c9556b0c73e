//! The order of windows, in which each image is decoded once an epoch.
//!
//! An epoch's shuffled images are taken a few at a time, and all windows of those few are shuffled together. How many
//! depends on the images' sizes alone, so that the order is the same in any memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anybatch_dataset::Split;

use crate::config::Tiles;
use crate::picture::Held;
use crate::random::{Rng, shuffle_for_pass};

/// A set has at most this many images and pixels, but always one image. Both are part of every seeded run's result.
const SET_IMAGES: usize = 16;
const SET_PIXELS: u64 = 100_000_000;

/// The most pixels that a set has.
pub(crate) fn set_pixels(split: &Split) -> u64 {
    let (largest, all) =
        split.samples().map(|own| own.size.pixels()).fold((0, 0), |(most, sum), own| (own.max(most), sum + own));
    (SET_IMAGES as u64 * largest).min(SET_PIXELS).max(largest).min(all)
}

pub(crate) struct TileOrder {
    seed: u64,
    tiles: Tiles,
    windows_an_epoch: u64,
    pass: Option<u64>,
    /// The sample of each window of that pass, and where each set's windows end.
    samples: Vec<usize>,
    ends: Vec<usize>,
}

impl TileOrder {
    pub(crate) fn new(seed: u64, tiles: Tiles, split: &Split) -> Self {
        let windows_an_epoch = tiles.windows_of(split) as u64;
        Self { seed, tiles, windows_an_epoch, pass: None, samples: Vec::new(), ends: Vec::new() }
    }

    /// The place of `position` in its pass, which becomes the current one.
    fn seek(&mut self, split: &Split, position: u64) -> usize {
        let pass = position / self.windows_an_epoch;
        if self.pass.replace(pass) != Some(pass) {
            let mut images: Vec<_> = (0..split.len()).collect();
            shuffle_for_pass(&mut images, self.seed, pass, 0);
            (self.samples, self.ends) = Default::default();
            let (mut rest, size) = (images.into_iter().peekable(), |image| split.sample(image).size);
            while rest.peek().is_some() {
                let (start, mut count, mut pixels) = (self.samples.len(), 0, 0);
                while let Some(image) =
                    rest.next_if(|&next| count == 0 || count < SET_IMAGES && pixels + size(next).pixels() <= SET_PIXELS)
                {
                    (count, pixels) = (count + 1, pixels + size(image).pixels());
                    self.samples.extend(std::iter::repeat_n(image, self.tiles.an_epoch(size(image))));
                }
                self.ends.push(self.samples.len());
                shuffle_for_pass(&mut self.samples[start..], self.seed, pass, self.ends.len() as u64);
            }
        }
        (position % self.windows_an_epoch) as usize
    }

    pub(crate) fn sample_at(&mut self, split: &Split, position: u64) -> usize {
        let place = self.seek(split, position);
        self.samples[place]
    }

    /// The sample of any window in the same set.
    pub(crate) fn companion(&mut self, split: &Split, position: u64, rng: &mut Rng) -> usize {
        let place = self.seek(split, position);
        let set = self.ends.partition_point(|&end| end <= place);
        let Range { start, end } = set.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[set];
        self.samples[start + rng.index(end - start)]
    }
}

type Slot = Arc<OnceLock<Result<Held, String>>>;

/// The decoded images of the current set. Threads that want the same image wait for one of them to decode it.
#[derive(Default)]
pub(crate) struct DecodedSet {
    room: u64,
    /// Each with its sample and its pixels. The one that was used longest ago comes first.
    slots: Mutex<VecDeque<(usize, u64, Slot)>>,
}

impl DecodedSet {
    pub(crate) fn new(split: &Split) -> Self {
        Self { room: set_pixels(split), ..Self::default() }
    }

    pub(crate) fn slot(&self, sample: usize, pixels: u64) -> Slot {
        let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
        let place = slots.iter().position(|(own, ..)| *own == sample);
        let entry = place.and_then(|place| slots.remove(place)).unwrap_or_else(|| (sample, pixels, Slot::default()));
        let slot = Arc::clone(&entry.2);
        slots.push_back(entry);
        while slots.iter().map(|(_, pixels, _)| pixels).sum::<u64>() > self.room || slots.len() > 2 * SET_IMAGES {
            slots.pop_front();
        }
        slot
    }
}

//! What a loader allocates, known before it starts.

use anybatch_dataset::{Size, Split};

use crate::augment::most_objects;
use crate::cache::{ENTRY_BYTES, Reuse};
use crate::config::{Augment, Config};
use crate::decode::Footprint;
use crate::geometry::rgb_bytes;
use crate::render::scaler_bytes;
use crate::scene::CanvasObject;
use crate::tile_order::set_pixels;

/// The used part of a thread's stack, its scene and its share of the channels.
const THREAD_BYTES: usize = 128 << 10;
/// A batch's channel, which allocates room for dozens of replies at a time.
const BATCH_BYTES: usize = 8 << 10;
/// An image's job, reply and frame.
const IMAGE_BYTES: usize = 640;
/// In a vector that may have doubled.
const OBJECT_BYTES: usize = 2 * size_of::<CanvasObject>();

/// The memory that loading a split takes, whatever the threads, the queue and the cache.
#[derive(Clone, Copy, Debug)]
pub struct LoaderMemory {
    thread: usize,
    image: usize,
    annotations: usize,
    shuffles: usize,
    /// As the cache would hold them: the largest image, and all of them.
    largest_held: usize,
    all_held: u64,
    mosaic_reach: usize,
    /// With tiles, the decoded images that windows are cut from.
    decoded_set: Option<u64>,
}

impl LoaderMemory {
    /// It reads every image's header, since what decoding takes depends on the encoding.
    pub fn of(split: &Split, config: &Config, augment: &Augment) -> Self {
        let mut decoding = Footprint::default();
        let (mut scaling, mut staging) = (0, 0);
        let (mut largest_held, mut all_held, mut has_rgb) = (0, 0, false);
        for sample in split.samples() {
            let footprint = Footprint::of(sample);
            decoding = decoding.max(footprint);
            has_rgb |= footprint.picture() as u64 > 2 * sample.size.pixels();
            if config.clips.is_some() {
                // Clips are not cached. One RGB frame is for converting, and one covers the filter and other frames.
                staging = staging.max(2 * rgb_bytes(sample.size));
                continue;
            }
            let fitted = largest_tile(sample.size, config, augment);
            scaling = scaling.max(scaler_bytes(sample.size, fitted));
            // An image waits between scaling and warping.
            staging = staging.max(if augment.warps() { rgb_bytes(fitted) } else { 0 });
            let held = ENTRY_BYTES + if config.scales_alike(augment) { rgb_bytes(fitted) } else { footprint.picture() };
            largest_held = largest_held.max(held);
            all_held += held as u64;
        }
        // Mixup's other image; and the pixels and masks that copy-paste holds.
        let canvases = usize::from(augment.mixup > 0.0) + 2 * usize::from(augment.copy_paste > 0.0);
        Self {
            decoded_set: config.tiles.map(|_| set_pixels(split) * if has_rgb { 3 } else { 2 }),
            thread: THREAD_BYTES + decoding.total() + scaling + staging + canvases * rgb_bytes(config.canvas),
            image: config.image_bytes(config.canvas),
            annotations: IMAGE_BYTES + OBJECT_BYTES * most_objects(split, config, augment),
            shuffles: (2 * split.len() + 2 * config.tiles.map_or(0, |_| config.an_epoch(split))) * size_of::<usize>(),
            largest_held,
            all_held,
            mosaic_reach: augment.mosaic_reach(split.len(), config.batch),
        }
    }

    /// An upper bound on what a loader and its cache allocate, if each batch is dropped before the next is asked for.
    pub fn bytes(&self, config: &Config, reuse: Reuse) -> u64 {
        let threads = config.useful_threads();
        let annotations = config.own_images() * self.annotations;
        let batch = BATCH_BYTES + config.own_images() * self.image + annotations;
        // A thread may be painting or making an image that is not on the shelf.
        let recent = if reuse.recent_images > 0 { (reuse.recent_images + threads) * self.largest_held } else { 0 };
        // Annotations are there twice while a batch is put together.
        let own = config.batches_in_flight() * batch + annotations + threads * self.thread + self.shuffles;
        (own + recent) as u64 + reuse.lasting_bytes + self.decoded_set.unwrap_or(0)
    }

    /// The best use of `room` bytes for a cache. Unless images are to be kept `between_epochs`, only mosaics have any.
    pub fn reuse_within(&self, room: u64, config: &Config, between_epochs: bool) -> Reuse {
        if self.decoded_set.is_some() {
            return Reuse::default();
        } else if between_epochs && self.all_held <= room {
            return Reuse { recent_images: 0, lasting_bytes: self.all_held };
        }
        let threads = config.useful_threads();
        let images = (room / self.largest_held.max(1) as u64) as usize;
        // Threads run ahead of the oldest mosaic in hand by one image each.
        let wanted = if self.mosaic_reach > 0 { self.mosaic_reach + threads - 1 } else { 0 };
        let recent = Reuse { recent_images: wanted.min(images.saturating_sub(threads)), lasting_bytes: 0 };
        let rest = room - (self.bytes(config, recent) - self.bytes(config, Reuse::default()));
        Reuse { lasting_bytes: if between_epochs { rest } else { 0 }, ..recent }
    }
}

/// The most room that an image can take on the plane.
fn largest_tile(image: Size, config: &Config, augment: &Augment) -> Size {
    match config.ragged {
        Some(_) if augment.combines() => config.canvas,
        Some(_) => config.largest_size(image),
        None if augment.reframes() || config.tiles.is_some() => config.fit.limit(config.canvas),
        None => config.fit.fitted(image, config.canvas),
    }
}

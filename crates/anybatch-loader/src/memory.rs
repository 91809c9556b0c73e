//! What a loader allocates, known before it starts.

use anybatch_dataset::Split;

use crate::augment::{Augment, most_objects};
use crate::config::{Config, rgb_bytes};
use crate::decode::Footprint;
use crate::render::resize_bytes;

/// The used part of a thread's stack, its scene and its share of the channels.
const THREAD_BYTES: usize = 128 << 10;
/// A batch's channel, which allocates room for dozens of replies at a time.
const BATCH_BYTES: usize = 8 << 10;
/// An image's job, reply and frame.
const IMAGE_BYTES: usize = 512;
/// A box and its label, in a vector that may have doubled.
const OBJECT_BYTES: usize = 2 * size_of::<([f32; 4], u32)>();

pub(crate) fn upper_bound(split: &Split, config: &Config, augment: &Augment) -> u64 {
    let annotations = config.batch * (IMAGE_BYTES + OBJECT_BYTES * most_objects(split, augment));
    let batch = BATCH_BYTES + config.batch * rgb_bytes(config.canvas) + annotations;
    let decoding = split.samples().map(Footprint::of).fold(Footprint::default(), Footprint::max).total();
    let thread = THREAD_BYTES + decoding + rendering_bytes(split, config, augment);
    let shuffle = split.len() * size_of::<usize>();
    // Annotations are there twice while a batch is put together.
    (config.batches_in_flight() * batch + annotations + config.useful_threads() * thread + shuffle) as u64
}

/// An image that is scaled needs the resizer's buffers, and somewhere to wait if it is then warped.
fn rendering_bytes(split: &Split, config: &Config, augment: &Augment) -> usize {
    let (mut resizing, mut staging) = (0, 0);
    for image in split.samples().map(|sample| sample.size) {
        let fitted = match config.ragged {
            Some(_) => config.largest_size(image),
            None if augment.reframes() => config.fit.limit(config.canvas),
            None => config.fit.fitted(image, config.canvas),
        };
        if augment.reframes() || config.ragged.is_some() || fitted != image {
            resizing = resizing.max(resize_bytes(image, fitted));
            staging = staging.max(rgb_bytes(fitted));
        }
    }
    resizing + if augment.warps() { staging } else { 0 }
}

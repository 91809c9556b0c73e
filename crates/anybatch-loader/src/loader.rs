//! The iterator, and how many batches it has under way.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use anybatch_dataset::{Size, Split};

use crate::augment::Augment;
use crate::batch::Batch;
use crate::config::{Config, rgb_bytes};
use crate::error::LoadError;
use crate::order::Order;
use crate::pool::{Lent, Pool};
use crate::random::{Key, Shuffles};
use crate::workers::{Job, Reply, Source, Workers};

/// An iterator over batches that threads make ahead of time.
///
/// The batches depend on neither [`Config::threads`] nor [`Config::prefetch`]. One with a bad image is an `Err`, and
/// those after it still come.
pub struct Loader {
    source: Arc<Source>,
    seed: u64,
    order: Order,
    /// The positions in the stream that no batch has yet been started for.
    remaining: Range<u64>,
    pool: Arc<Pool>,
    workers: Workers,
    started: VecDeque<StartedBatch>,
}

impl Loader {
    /// One batch for each of `steps`. Step `s` holds positions `s * batch..` of an endless sequence of shuffles.
    ///
    /// # Panics
    ///
    /// If there are steps but no samples, or `config` is outside its documented ranges.
    pub fn training(split: Arc<Split>, config: Config, augment: Augment, seed: u64, steps: Range<u64>) -> Self {
        assert!(steps.is_empty() || !split.is_empty(), "there are no images to train on");
        let position = |step: u64| step.saturating_mul(config.batch as u64);
        let positions = position(steps.start)..position(steps.end);
        let shuffles = Shuffles::new(seed, split.len());
        let order = if !steps.is_empty() && config.ragged.as_ref().is_some_and(|ragged| ragged.by_aspect) {
            Order::by_aspect(shuffles, &split, config.batch, steps.start)
        } else {
            Order::Shuffled(shuffles)
        };
        Self::start(Source { split, config, augment }, seed, order, positions)
    }

    /// Every sample once, in order and without augmentation. The last batch may be short.
    ///
    /// # Panics
    ///
    /// If `config` is outside its documented ranges.
    pub fn evaluation(split: Arc<Split>, config: Config) -> Self {
        let positions = 0..split.len() as u64;
        Self::start(Source { split, config, augment: Augment::default() }, 0, Order::AsListed, positions)
    }

    /// An upper bound on what a loader allocates, if each batch is dropped before the next is asked for.
    ///
    /// It reads every image's header, since what decoding takes depends on the encoding.
    pub fn memory_bytes(split: &Split, config: &Config, augment: &Augment) -> u64 {
        crate::memory::upper_bound(split, config, augment)
    }

    fn start(source: Source, seed: u64, order: Order, remaining: Range<u64>) -> Self {
        let Config { canvas, batch, .. } = source.config;
        assert!(batch > 0, "a batch needs at least one image");
        assert!(canvas.pixels() > 0, "a canvas of {canvas} has no pixels");

        let pool = Pool::new(batch * rgb_bytes(canvas), source.config.batches_in_flight());
        let source = Arc::new(source);
        let workers = Workers::start(&source);
        let mut loader = Self { source, seed, order, remaining, pool, workers, started: VecDeque::new() };
        loader.top_up();
        loader
    }

    /// Runs only while the consumer is taken to hold no batch, so the pool has a buffer for each one started.
    fn top_up(&mut self) {
        while self.started.len() < self.source.config.batches_in_flight() && !self.remaining.is_empty() {
            let batch = self.start_batch();
            self.started.push_back(batch);
        }
    }

    fn start_batch(&mut self) -> StartedBatch {
        let Config { canvas, batch, .. } = self.source.config;
        let positions = self.remaining.start..self.remaining.end.min(self.remaining.start + batch as u64);
        self.remaining.start = positions.end;
        let samples = self.order.next_batch(&self.source.split, positions.clone());
        let keys: Vec<Key> =
            positions.zip(&samples).map(|(position, &sample)| Key { seed: self.seed, position, sample }).collect();
        let (pixels, parts) = self.pool.take(keys.len() * rgb_bytes(canvas)).lend(rgb_bytes(canvas));
        let (reply, replies) = channel();
        for (&key, canvas) in keys.iter().zip(parts) {
            self.workers.submit(Job { key, canvas, reply: reply.clone() });
        }
        StartedBatch { pixels, samples, seeds: keys.iter().map(|key| key.model_seed()).collect(), replies }
    }
}

impl Iterator for Loader {
    type Item = Result<Batch, LoadError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.top_up();
        Some(self.started.pop_front()?.finish(self.source.config.canvas))
    }
}

struct StartedBatch {
    pixels: Lent,
    samples: Vec<usize>,
    seeds: Vec<u64>,
    replies: Receiver<Reply>,
}

impl StartedBatch {
    fn finish(self, canvas: Size) -> Result<Batch, LoadError> {
        let Self { pixels, samples, seeds, replies } = self;
        let mut replies: Vec<Reply> = replies.iter().take(samples.len()).collect();
        // In the batch's order, so that which error is reported does not depend on timing either.
        replies.sort_unstable_by_key(|&(position, _)| position);
        let images = replies.into_iter().map(|(_, outcome)| outcome).collect::<Result<Vec<_>, _>>()?;
        let (boxes, labels) = images.iter().flat_map(|image| image.objects.iter().copied()).unzip();
        let counts = images.iter().map(|image| image.objects.len() as u32).collect();
        let frames = images.iter().map(|image| image.frame).collect();
        let sizes = images.iter().map(|image| image.size).collect();
        Ok(Batch { pixels: pixels.reclaim(), canvas, sizes, seeds, samples, boxes, labels, counts, frames })
    }
}

//! The iterator, and how many batches it has under way.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anybatch_dataset::{Size, Split};

use crate::augment::Augment;
use crate::batch::Batch;
use crate::cache::Cache;
use crate::config::Config;
use crate::error::LoadError;
use crate::order::{Order, Stream};
use crate::pool::{Lent, Pool};
use crate::ragged::holding;
use crate::random::Key;
use crate::report::{Clocks, Report};
use crate::workers::{Job, Reply, Source, Workers};

/// An iterator over batches that threads make ahead of time.
///
/// It starts with two threads, and doubles them and its queue whenever the consumer has to wait, up to
/// [`Config::threads`] and [`Config::prefetch`]. The batches depend on neither, nor on the cache. One with a bad image is
/// an `Err`, and those after it still come.
pub struct Loader {
    source: Arc<Source>,
    order: Order,
    /// The steps that no batch has yet been started for.
    remaining: Range<u64>,
    pool: Arc<Pool>,
    workers: Workers,
    started: VecDeque<StartedBatch>,
    /// When the first batch was handed over, and the wait since.
    first_batch: Option<Instant>,
    waited: Duration,
    paused: Option<Instant>,
    /// Whether the consumer has had to wait for the batch that is next.
    is_late: bool,
}

impl Loader {
    /// One batch for each of the stream's steps.
    ///
    /// # Panics
    ///
    /// If there are steps but no samples, or `config` is outside its documented ranges.
    pub fn new(split: Arc<Split>, config: Config, augment: Augment, stream: &Stream, cache: Cache) -> Self {
        let Config { canvas, batch, .. } = config;
        assert!(stream.steps.is_empty() || !split.is_empty(), "there are no images to load");
        assert!(batch > 0, "a batch needs at least one image");
        assert!(canvas.pixels() > 0, "a canvas of {canvas} has no pixels");

        let pool = Pool::new(config.own_images() * config.image_bytes(canvas), config.batches_in_flight());
        let order = Order::new(stream, &split, &config, &augment);
        let source = Arc::new(Source { split, config, augment, cache, clocks: Clocks::default() });
        let (workers, remaining, started) = (Workers::start(&source), stream.steps.clone(), VecDeque::new());
        let (first_batch, waited, is_late) = (None, Duration::ZERO, false);
        let mut loader =
            Self { source, order, remaining, pool, workers, started, first_batch, waited, paused: None, is_late };
        loader.top_up();
        loader
    }

    /// Shuffled batches, without a cache.
    pub fn training(split: Arc<Split>, config: Config, augment: Augment, seed: u64, steps: Range<u64>) -> Self {
        Self::new(split, config, augment, &Stream { seed, shuffled: true, steps }, Cache::default())
    }

    /// Every sample once, in order and without augmentation. The last batch may be short.
    pub fn evaluation(split: Arc<Split>, config: Config) -> Self {
        let stream = Stream { seed: 0, shuffled: false, steps: 0..split.len().div_ceil(config.batch) as u64 };
        Self::new(split, config, Augment::default(), &stream, Cache::default())
    }

    /// Waits for the next batch, but no longer than `patience`. Returns whether `next` would answer at once.
    pub fn wait(&mut self, patience: Duration) -> bool {
        if let Some((first, paused)) = self.first_batch.as_mut().zip(self.paused.take()) {
            *first += paused.elapsed();
        }
        self.top_up();
        let Some(batch) = self.started.front_mut() else { return true };
        batch.replies.extend(batch.receiver.try_iter());
        if batch.is_complete() {
            return true;
        }
        // Nothing could have made the first batch ahead, so it says little of the pace. But it can use a thread an image.
        let wants_threads = self.first_batch.is_some() || self.workers.count() < batch.samples.len();
        if wants_threads && !std::mem::replace(&mut self.is_late, true) {
            self.workers.double();
        }
        let since = Instant::now();
        while !batch.is_complete()
            && let Ok(reply) = batch.receiver.recv_timeout(patience.saturating_sub(since.elapsed()))
        {
            batch.replies.push(reply);
        }
        self.waited += self.first_batch.map_or(Duration::ZERO, |_| since.elapsed());
        batch.is_complete()
    }

    /// The time until the next batch is asked for, such as that of an evaluation, is left out of the report.
    pub fn pause(&mut self) {
        self.paused.get_or_insert_with(Instant::now);
    }

    pub fn report(&self) -> Report {
        let elapsed =
            self.first_batch.map(|first| self.paused.unwrap_or_else(Instant::now) - first).unwrap_or_default();
        Report { waited: self.waited, elapsed, stages: self.source.clocks.read(), threads: self.workers.count() }
    }

    /// Runs only while the consumer is taken to hold no batch, so the pool has a buffer for each one started.
    fn top_up(&mut self) {
        let config = &self.source.config;
        let wanted = Config::prefetch_for(self.workers.count(), config.own_images()).min(config.prefetch) + 1;
        while self.started.len() < wanted
            && let Some(step) = self.remaining.next()
        {
            let batch = self.start_batch(step);
            self.started.push_back(batch);
        }
    }

    fn start_batch(&mut self, step: u64) -> StartedBatch {
        let Source { split, config, .. } = &*self.source;
        let keys = self.order.keys(split, step);
        // The whole batch decides the padding, so that an image's tensor does not depend on which rank has it.
        let size = |&key: &Key| config.narrowed(split.sample(key.sample).size, key, false).canvas;
        let (all_sizes, own): (Vec<_>, _) =
            (keys.iter().map(size).collect(), config.share.of(keys.len(), config.batch));
        let stride = config.ragged.as_ref().and_then(|ragged| ragged.pad_to);
        let extent = stride.map(|stride| holding(all_sizes.iter().copied(), stride));
        let (first, keys) = (own.start, &keys[own]);
        let canvas = extent.unwrap_or(config.canvas);
        let (pixels, parts) = self.pool.take(keys.len() * config.image_bytes(canvas)).lend(config.image_bytes(canvas));
        let (reply, receiver) = channel();
        for (&key, canvas) in keys.iter().zip(parts) {
            self.workers.submit(Job { key, canvas, extent, reply: reply.clone() });
        }
        let (samples, seeds) = keys.iter().map(|key| (key.sample, key.model_seed())).unzip();
        StartedBatch {
            pixels,
            canvas,
            first,
            all_sizes,
            samples,
            seeds,
            receiver,
            replies: Vec::with_capacity(keys.len()),
        }
    }
}

impl Iterator for Loader {
    type Item = Result<Batch, LoadError>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.wait(Duration::from_hours(1)) {}
        self.first_batch.get_or_insert_with(Instant::now);
        self.is_late = false;
        Some(self.started.pop_front()?.finish())
    }
}

struct StartedBatch {
    pixels: Lent,
    canvas: Size,
    first: usize,
    all_sizes: Vec<Size>,
    samples: Vec<usize>,
    seeds: Vec<u64>,
    receiver: Receiver<Reply>,
    replies: Vec<Reply>,
}

impl StartedBatch {
    fn is_complete(&self) -> bool {
        self.replies.len() == self.samples.len()
    }

    fn finish(self) -> Result<Batch, LoadError> {
        let Self { pixels, canvas, first, all_sizes, samples, seeds, mut replies, .. } = self;
        // In the batch's order, so that which error is reported does not depend on timing either.
        replies.sort_unstable_by_key(|&(position, _)| position);
        let images = replies.into_iter().map(|(_, outcome)| outcome).collect::<Result<Vec<_>, _>>()?;
        let counts = images.iter().map(|image| image.objects.len() as u32).collect();
        let (frames, sizes) = images.iter().map(|image| (image.frame, image.size)).unzip();
        let objects = images.into_iter().flat_map(|image| image.objects);
        let (boxes, labels, masks) = objects.map(|object| (object.xyxy, object.class, object.mask)).collect();
        let pixels = pixels.reclaim();
        Ok(Batch { pixels, canvas, sizes, first, all_sizes, seeds, samples, boxes, labels, masks, counts, frames })
    }
}

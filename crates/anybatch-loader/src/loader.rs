//! The iterator, and how many batches it has under way.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anybatch_dataset::{Size, Split};

use crate::batch::Batch;
use crate::cache::Cache;
use crate::config::{Augment, Config, holding};
use crate::error::LoadError;
use crate::order::{Order, Stream};
use crate::pool::{Lent, Pool};
use crate::random::Key;
use crate::report::{Clocks, ConsumerClock, Report};
use crate::source::Source;
use crate::tile_order::DecodedSet;
use crate::workers::{Job, Reply, Workers};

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
    clock: ConsumerClock,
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
        let decoded = config.tiles.map(|_| DecodedSet::new(&split));
        let source = Arc::new(Source { split, config, augment, cache, decoded, clocks: Clocks::default() });
        let mut loader = Self {
            workers: Workers::start(&source),
            source,
            order,
            remaining: stream.steps.clone(),
            pool,
            started: VecDeque::new(),
            clock: ConsumerClock::default(),
            is_late: false,
        };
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

    /// Waits for the next batch, but no longer than `timeout`. Returns whether `next` would answer at once.
    pub fn wait(&mut self, timeout: Duration) -> bool {
        self.clock.resume();
        self.top_up();
        let Some(batch) = self.started.front_mut() else { return true };
        batch.replies.extend(batch.receiver.try_iter());
        if batch.is_complete() {
            return true;
        }
        // The first batch is always late, so it says little of the pace. But it can use a thread for each image.
        let wants_threads = self.clock.has_started() || self.workers.count() < batch.samples.len();
        if wants_threads && !self.is_late {
            self.is_late = true;
            self.workers.double();
        }
        let waited = batch.wait(timeout);
        self.clock.add_wait(waited);
        batch.is_complete()
    }

    /// The time until the next batch is asked for, such as that of an evaluation, is left out of the report.
    pub fn pause(&mut self) {
        self.clock.pause();
    }

    pub fn report(&self) -> Report {
        Report {
            waited: self.clock.waited(),
            elapsed: self.clock.elapsed(),
            stages: self.source.clocks.read(),
            threads: self.workers.count(),
        }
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
        let size = |&key: &Key| config.size_of(split.sample(key.sample).size, key);
        let all_sizes: Vec<_> = keys.iter().map(size).collect();
        let stride = config.ragged.as_ref().and_then(|ragged| ragged.pad_to);
        let extent = stride.map(|stride| holding(all_sizes.iter().copied(), stride));
        let canvas = extent.unwrap_or(config.canvas);

        let own = config.share.of(keys.len(), config.batch);
        let first = own.start;
        let keys = &keys[own];
        let image_bytes = config.image_bytes(canvas);
        let (pixels, parts) = self.pool.take(keys.len() * image_bytes).lend(image_bytes);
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
        self.clock.start();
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

    /// Takes replies until it has all of them or `timeout` runs out, and returns how long that took.
    fn wait(&mut self, timeout: Duration) -> Duration {
        let since = Instant::now();
        while !self.is_complete()
            && let Ok(reply) = self.receiver.recv_timeout(timeout.saturating_sub(since.elapsed()))
        {
            self.replies.push(reply);
        }
        since.elapsed()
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

/// These decide when a batch is ready, so that they hold however the threads are scheduled.
#[cfg(test)]
mod tests {
    use std::path::Path;

    use anybatch_dataset::Sample;

    use super::*;

    const TIMEOUT: Duration = Duration::from_millis(2);

    fn loader_in(folder: &Path) -> Loader {
        let path = folder.join("black.bmp");
        image::RgbImage::new(4, 4).save(&path).unwrap();
        let size = Size::new(4, 4);
        let split = Arc::new([Sample::new(&path, size, &[])].into_iter().collect());
        let config = Config { threads: 8, prefetch: 8, ..Config::new(size, 2) };
        Loader::training(split, config, Augment::default(), 0, 0..100)
    }

    /// Lets the threads finish the next batch, without the consumer having waited for it.
    fn finish_next(loader: &mut Loader) -> &mut StartedBatch {
        let batch = loader.started.front_mut().unwrap();
        batch.wait(Duration::from_hours(1));
        batch
    }

    /// Takes a batch that is still one image short after two waits.
    fn take_late(loader: &mut Loader) {
        let batch = finish_next(loader);
        let withheld = batch.replies.pop().unwrap();
        let (sender, receiver) = channel();
        batch.receiver = receiver;
        for _ in 0..2 {
            assert!(!loader.wait(TIMEOUT));
        }
        sender.send(withheld).unwrap();
        loader.next().unwrap().unwrap();
    }

    #[test]
    fn a_consumer_that_waits_only_for_its_first_batch_gets_no_more_threads() {
        let folder = tempfile::tempdir().unwrap();
        let mut loader = loader_in(folder.path());
        take_late(&mut loader);
        for _ in 0..12 {
            finish_next(&mut loader);
            loader.next().unwrap().unwrap();
        }
        let report = loader.report();
        assert_eq!((report.threads, report.waited, report.culprit()), (2, Duration::ZERO, None));
    }

    #[test]
    fn each_late_batch_doubles_the_threads_up_to_the_limit() {
        let folder = tempfile::tempdir().unwrap();
        let mut loader = loader_in(folder.path());
        loader.next().unwrap().unwrap();
        for threads in [4, 8, 8] {
            take_late(&mut loader);
            assert_eq!(loader.report().threads, threads);
        }
        let report = loader.report();
        assert!(6 * TIMEOUT <= report.waited && report.waited <= report.elapsed, "{report:?}");
    }
}

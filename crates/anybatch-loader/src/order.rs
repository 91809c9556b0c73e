//! Which samples make each batch.

use std::ops::Range;

use anybatch_dataset::Split;

use crate::config::{Augment, Config, is_wide};
use crate::random::{Key, Purpose, Shuffles};
use crate::tile_order::TileOrder;

/// Which batches a loader makes. An epoch is `ceil(images / batch)` steps.
#[derive(Clone, Debug)]
pub struct Stream {
    pub seed: u64,
    /// If so, step `s` holds positions `s * batch..` of an endless sequence of shuffles, and is always full. If not,
    /// each epoch has every sample once and in order, and its last batch may be short.
    pub shuffled: bool,
    pub steps: Range<u64>,
}

/// Shuffled samples queue by shape, and a queue that fills is a batch. A rare shape waits, and is never dropped.
#[derive(Default)]
struct AspectQueues {
    drawn: u64,
    queues: [Vec<usize>; 2],
}

impl AspectQueues {
    fn next_batch(&mut self, shuffles: &mut Shuffles, split: &Split, batch: usize) -> Vec<usize> {
        loop {
            let sample = shuffles.sample_at(self.drawn);
            self.drawn += 1;
            let queue = &mut self.queues[usize::from(is_wide(split.sample(sample).size))];
            queue.push(sample);
            if queue.len() == batch {
                return std::mem::take(queue);
            }
        }
    }
}

pub(crate) struct Order {
    seed: u64,
    batch: usize,
    /// `None` if samples come as they are listed.
    shuffles: Option<Shuffles>,
    by_aspect: Option<AspectQueues>,
    /// It takes the place of both, and always shuffles.
    windows: Option<TileOrder>,
    /// How many of the latest positions a mosaic's other images are drawn from.
    mosaic_reach: u64,
}

impl Order {
    pub(crate) fn new(stream: &Stream, split: &Split, config: &Config, augment: &Augment) -> Self {
        let mut shuffles = stream.shuffled.then(|| Shuffles::new(stream.seed, split.len()));
        let wants_groups = !stream.steps.is_empty() && config.ragged.as_ref().is_some_and(|ragged| ragged.by_aspect);
        let by_aspect = shuffles.as_mut().filter(|_| wants_groups).map(|shuffles| {
            let mut queues = AspectQueues::default();
            // What waits in the queues depends on every earlier step, so a stream that starts late replays them.
            for _ in 0..stream.steps.start {
                queues.next_batch(shuffles, split, config.batch);
            }
            queues
        });
        let mosaic_reach = augment.mosaic_reach(split.len(), config.batch) as u64;
        let windows = config.tiles.map(|tiles| TileOrder::new(stream.seed, tiles, split));
        Self { seed: stream.seed, batch: config.batch, shuffles, by_aspect, windows, mosaic_reach }
    }

    /// The images of `step`, which must follow that of the last call.
    pub(crate) fn keys(&mut self, split: &Split, step: u64) -> Vec<Key> {
        let batch = self.batch;
        let first = step.saturating_mul(batch as u64);
        let samples = match (&mut self.shuffles, &mut self.by_aspect, &mut self.windows) {
            (.., Some(windows)) => (first..).take(batch).map(|position| windows.sample_at(split, position)).collect(),
            (Some(shuffles), Some(queues), _) => queues.next_batch(shuffles, split, batch),
            (Some(shuffles), None, _) => (first..).take(batch).map(|position| shuffles.sample_at(position)).collect(),
            (None, ..) => (self.listed_at(split, first)..split.len()).take(batch).collect(),
        };
        let key = |(position, sample)| {
            let key = Key { seed: self.seed, position, sample, companions: [sample; 3], partners: [sample; 4] };
            if self.mosaic_reach == 0 {
                return key;
            }
            let companions = self.others(split, key, Purpose::Companions);
            Key { companions, partners: self.others(split, key, Purpose::Partners), ..key }
        };
        (first..).zip(samples).map(key).collect()
    }

    /// A short last batch leaves positions past the split's end.
    fn listed_at(&self, split: &Split, position: u64) -> usize {
        (position % split.len().next_multiple_of(self.batch) as u64) as usize
    }

    /// Samples that were decoded lately.
    fn others<const COUNT: usize>(&mut self, split: &Split, key: Key, purpose: Purpose) -> [usize; COUNT] {
        let mut rng = key.rng(purpose);
        [(); COUNT].map(|()| {
            if let Some(windows) = &mut self.windows {
                return windows.companion(split, key.position, &mut rng);
            }
            let position = key.position - rng.index(self.mosaic_reach.min(key.position + 1) as usize) as u64;
            match &mut self.shuffles {
                Some(shuffles) => shuffles.sample_at(position),
                None => self.listed_at(split, position) % split.len(),
            }
        })
    }
}

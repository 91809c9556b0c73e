//! Randomness that depends on what it is for, and never on which thread asks or when.

use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

/// Each purpose has a stream of its own, so turning one augmentation on leaves the others' draws as they were.
/// The numbers are part of every seeded run's result.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Shuffle = 0,
    Mosaic = 1,
    Window = 2,
    Photometric = 3,
    Warp = 4,
    Hsv = 5,
    Flip = 6,
    Scale = 7,
    Model = 8,
    Companions = 9,
    Tile = 10,
    Mixup = 11,
    Partners = 12,
    CopyPaste = 13,
}

/// Names one image of a run.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub seed: u64,
    /// The place in the endless sequence of shuffles.
    pub position: u64,
    /// The index into the split.
    pub sample: usize,
    /// The other three samples, should it become a mosaic.
    pub companions: [usize; 3],
    /// The same four, of the image that mixup would blend it with.
    pub partners: [usize; 4],
}

impl Key {
    /// For what a model draws about this image. It has 63 bits, as PyTorch's generators take.
    pub(crate) fn model_seed(self) -> u64 {
        self.rng(Purpose::Model).0.random::<u64>() >> 1
    }

    /// Of the image that mixup blends it with. Another seed gives it draws of its own, even if the sample is the same.
    pub(crate) fn partner(self) -> Self {
        let [sample, companions @ ..] = self.partners;
        Self { seed: !self.seed, sample, companions, ..self }
    }

    pub(crate) fn rng(self, purpose: Purpose) -> Rng {
        Rng(generator([self.seed, self.position, self.sample as u64, purpose as u64]))
    }
}

fn generator(words: [u64; 4]) -> ChaCha8Rng {
    let mut seed = [0; 32];
    seed.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    ChaCha8Rng::from_seed(seed)
}

/// Each `part` of a pass has a shuffle of its own.
pub(crate) fn shuffle_for_pass(order: &mut [usize], seed: u64, pass: u64, part: u64) {
    order.shuffle(&mut generator([seed, pass, part, Purpose::Shuffle as u64]));
}

/// Draws that accept empty ranges and probabilities outside 0 to 1, which `rand` panics on.
pub(crate) struct Rng(ChaCha8Rng);

impl Rng {
    pub(crate) fn chance(&mut self, probability: f64) -> bool {
        self.0.random::<f64>() < probability
    }

    pub(crate) fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.0.random::<f64>()
    }

    pub(crate) fn within(&mut self, limit: f64) -> f64 {
        self.between(-limit, limit)
    }

    pub(crate) fn index(&mut self, len: usize) -> usize {
        self.0.random_range(0..len as u64) as usize
    }
}

/// The endless sequence of shuffles, which can be entered anywhere.
pub(crate) struct Shuffles {
    seed: u64,
    samples: usize,
    /// The latest even and odd shuffle with their numbers, since a mosaic looks back into the one before.
    passes: [(Option<u64>, Vec<usize>); 2],
}

impl Shuffles {
    pub(crate) fn new(seed: u64, samples: usize) -> Self {
        Self { seed, samples, passes: Default::default() }
    }

    pub(crate) fn sample_at(&mut self, position: u64) -> usize {
        let pass = position / self.samples as u64;
        let (number, order) = &mut self.passes[pass as usize % 2];
        if number.replace(pass) != Some(pass) {
            order.clear();
            order.extend(0..self.samples);
            shuffle_for_pass(order, self.seed, pass, 0);
        }
        order[(position % self.samples as u64) as usize]
    }
}

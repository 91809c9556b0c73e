//! Which training images an epoch has, and how often.

use std::collections::{BTreeSet, HashSet};

use anybatch_dataset::{Role, Sample, Split};
use rand::rngs::ChaCha8Rng;
use rand::{Rng, SeedableRng};

/// Each keeps its draws apart from every other use of the seed.
#[derive(Clone, Copy)]
enum Lottery {
    HoldOut = 0x686f_6c64,
    Fraction = 0x6672_6163,
    Balance = 0x6261_6c61,
}

impl Lottery {
    /// The numbers below `count`, shuffled.
    fn order(self, seed: u64, count: usize) -> Vec<usize> {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(self as u64);
        let mut lots: Vec<_> = (0..count).map(|index| (random.next_u64(), index)).collect();
        lots.sort_unstable();
        lots.into_iter().map(|(_, index)| index).collect()
    }
}

/// In the split's own order.
fn subset(split: &Split, indices: &mut [usize]) -> Split {
    indices.sort_unstable();
    indices.iter().map(|&index| split.sample(index)).collect()
}

/// The training and the validation images, with a tenth moved over. `None` if there is a validation split, or only one
/// image.
pub(crate) fn hold_out(train: &Split, val: &Split, seed: u64) -> Option<[Split; 2]> {
    if !val.is_empty() || train.len() < 2 {
        return None;
    }
    let mut order = Lottery::HoldOut.order(seed, train.len());
    let (held, rest) = order.split_at_mut(train.len().div_ceil(10));
    Some([rest, held].map(|indices| subset(train, indices)))
}

/// After [`hold_out`]: an image that is listed several times must not be trained on as well as scored. `None` for
/// clips, and if no training image would be left.
pub(crate) fn kept_apart(train: &Split, val: &Split) -> Option<[Split; 2]> {
    let mut held = HashSet::new();
    let val: Split = val.samples().filter(|sample| held.insert(sample.image_key())).collect();
    let train: Split = train.samples().filter(|sample| !held.contains(&sample.image_key())).collect();
    (!train.is_empty() && train.sample(0).clip.is_none()).then_some([train, val])
}

/// At least one image. A smaller fraction's images are among a larger one's.
pub(crate) fn fraction_of(split: &Split, fraction: f64, seed: u64) -> Split {
    let count = ((split.len() as f64 * fraction).round() as usize).max(1).min(split.len());
    subset(split, &mut Lottery::Fraction.order(seed, split.len())[..count])
}

fn classes_in(sample: Sample<'_>) -> BTreeSet<usize> {
    sample.objects.iter().filter(|object| object.role == Role::Ordinary).map(|object| object.class as usize).collect()
}

/// LVIS's repeat-factor sampling. Its threshold is the mean over the classes of the images that have the class.
pub(crate) fn balanced(split: &Split, classes: usize, seed: u64) -> Split {
    let mut images = vec![0.0; classes];
    split.samples().flat_map(classes_in).for_each(|class| images[class] += 1.0);
    let threshold = images.iter().sum::<f64>() / images.iter().filter(|&&count| count > 0.0).count().max(1) as f64;
    let factor =
        |sample| classes_in(sample).into_iter().map(|class| f64::sqrt(threshold / images[class])).fold(1.0, f64::max);
    // Images of one factor come together, so that rounding the running sum gives each class nearly its exact share.
    let mut order: Vec<_> =
        Lottery::Balance.order(seed, split.len()).into_iter().map(|at| (factor(split.sample(at)), at)).collect();
    order.sort_by(|one, other| one.0.total_cmp(&other.0));
    let (mut indices, mut due) = (Vec::new(), 0.5);
    for (factor, index) in order {
        due += factor;
        indices.resize(due as usize, index);
    }
    subset(split, &mut indices)
}

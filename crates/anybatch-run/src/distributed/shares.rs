//! Which images of every batch each worker takes.
//!
//! With at least as many groups as workers, each takes whole groups and none synchronise. With fewer, the workers
//! form a sync group for each group, and cut it between them.

use std::ops::Range;

use anybatch_loader::Share;
use serde::{Deserialize, Serialize};

/// What a worker would take.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Offer {
    /// Devices of one kind are taken to be equally fast, whatever their measurements happened to say.
    pub(crate) kind: String,
    pub(crate) seconds_an_image: f64,
    /// The step's time for each of [`Division::amounts`], or `None` if that would not fit.
    pub(crate) seconds: Vec<Option<f64>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Division {
    pub(crate) batch: usize,
    pub(crate) group: usize,
    pub(crate) ranks: usize,
}

/// Hands out `units` one at a time, each to whoever would be done soonest with it.
fn deal(units: usize, costs: &[Vec<f64>]) -> Vec<usize> {
    let mut taken = vec![0; costs.len()];
    for _ in 0..units {
        let cost = |rank: usize| costs[rank][taken[rank]];
        let soonest = (0..costs.len()).min_by(|&a, &b| cost(a).total_cmp(&cost(b)).then(taken[a].cmp(&taken[b])));
        taken[soonest.expect("a sync group has a worker")] += 1;
    }
    taken
}

impl Division {
    fn groups(self) -> usize {
        self.batch.div_ceil(self.group)
    }

    fn cuts_groups(self) -> bool {
        self.groups() < self.ranks
    }

    /// The numbers of images that a worker may be given, beside none.
    pub(crate) fn amounts(self) -> impl Iterator<Item = usize> {
        let (unit, units) = if self.cuts_groups() { (1, self.group) } else { (self.group, self.groups()) };
        (1..=units).map(move |count| (count * unit).min(self.batch))
    }

    /// Whether the group of a worker with these images goes on at another.
    pub(crate) fn is_shared(self, images: &Range<usize>) -> bool {
        let is_border = |image: usize| image.is_multiple_of(self.group) || image == self.batch;
        !(images.is_empty() || is_border(images.start) && is_border(images.end))
    }

    /// The images that each worker takes, so that the slowest is done soonest.
    pub(crate) fn shares(self, offers: &[Offer]) -> Vec<usize> {
        let costs_of = |offer: &Offer| -> Vec<f64> {
            let alike = offers.iter().filter(|other| other.kind == offer.kind).map(|other| other.seconds_an_image);
            let correction = alike.fold(f64::INFINITY, f64::min) / offer.seconds_an_image.max(f64::MIN_POSITIVE);
            offer.seconds.iter().map(|seconds| seconds.map_or(f64::INFINITY, |seconds| seconds * correction)).collect()
        };
        let (costs, groups, mut left) = (offers.iter().map(costs_of).collect::<Vec<_>>(), self.groups(), self.batch);
        let mut take = |wanted: usize| {
            let taken = wanted.min(left);
            left -= taken;
            taken
        };
        if !self.cuts_groups() {
            return deal(groups, &costs).into_iter().map(|count| take(count * self.group)).collect();
        }
        let sync_groups = (0..groups).map(|group| Share::even(group, groups, self.ranks));
        sync_groups.flat_map(|members| deal(take(self.group), &costs[members.start..members.end])).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each worker has a kind, a measured time an image, and the most images that fit.
    fn shares(batch: usize, group: usize, workers: &[(&str, f64, usize)]) -> Vec<usize> {
        let division = Division { batch, group, ranks: workers.len() };
        let offer = |&(kind, seconds_an_image, most): &(&str, f64, usize)| {
            let seconds = division.amounts().map(|images| (images <= most).then_some(images as f64 * seconds_an_image));
            Offer { kind: kind.into(), seconds_an_image, seconds: seconds.collect() }
        };
        division.shares(&workers.iter().map(offer).collect::<Vec<_>>())
    }

    const PLAIN: (&str, f64, usize) = ("a", 1.0, 99);

    #[test]
    fn shares_follow_speed_and_memory_but_not_noise() {
        assert_eq!(shares(28, 28, &[PLAIN; 3]), [10, 9, 9]);
        assert_eq!(shares(2, 2, &[PLAIN; 3]), [1, 1, 0]);
        assert_eq!(shares(12, 12, &[PLAIN, ("b", 2.0, 99)]), [8, 4]);
        assert_eq!(shares(12, 12, &[PLAIN, ("a", 2.0, 99)]), [6, 6]);
        assert_eq!(shares(12, 12, &[PLAIN, ("a", 1.0, 2)]), [10, 2]);
        assert_eq!(shares(12, 12, &[("a", 1.0, 1); 2]), [6, 6]);
    }

    #[test]
    fn groups_are_whole_where_there_are_enough_and_else_each_has_a_team() {
        assert_eq!(shares(64, 8, &[PLAIN; 3]), [24, 24, 16]);
        assert_eq!(shares(10, 4, &[PLAIN; 2]), [8, 2]);
        assert_eq!(shares(14, 8, &[PLAIN; 3]), [4, 4, 6]);
        let division = Division { batch: 14, group: 8, ranks: 3 };
        assert_eq!([0..4, 4..8, 8..14, 4..4].map(|images| division.is_shared(&images)), [true, true, false, false]);
    }
}

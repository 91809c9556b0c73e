//! Finds a fast mix of rebuilding, checkpointing and offloading that fits.
//!
//! From the plain step, it takes the move that removes the most excess memory per second added, until the step fits.
//! It then takes any move that saves time and still fits.

use super::replay::Mix;
use crate::profile::Outline;

/// A mix is kept unless another is faster by this fraction, so that rounding decides nothing.
const LEAST_GAIN: f64 = 1e-4;
const MOST_IMPROVING_PASSES: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct Score {
    /// Bytes over the room, summed over the segments of both passes. 0 if it fits.
    pub(super) excess: f64,
    pub(super) seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Move {
    Rebuild(usize),
    Offload(usize),
    Recompute(usize),
}

/// The strategies that a search may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Allowed {
    pub(super) rebuild: bool,
    pub(super) recompute: bool,
    pub(super) offload: bool,
}

struct Search<'a, F> {
    outline: &'a Outline,
    score: F,
}

impl<F: Fn(&Mix) -> Score> Search<'_, F> {
    fn moves(&self, Allowed { rebuild, recompute, offload }: Allowed) -> Vec<Move> {
        let segments = 0..self.outline.segments.len();
        let rebuilds = segments.clone().filter(|_| rebuild).map(Move::Rebuild);
        let recomputes = (0..self.outline.blocks.len()).filter(|_| recompute).map(Move::Recompute);
        rebuilds.chain(recomputes).chain(segments.filter(|_| offload).map(Move::Offload)).collect()
    }

    fn toggled(&self, mix: &Mix, change: Move) -> (Mix, Score) {
        let mut mix = mix.clone();
        match change {
            Move::Rebuild(segment) => mix.rebuilt[segment] ^= true,
            Move::Offload(segment) => mix.offloaded[segment] ^= true,
            Move::Recompute(block) => {
                let (blocks, was_chosen) = (&self.outline.blocks, mix.recomputed[block]);
                for (chosen, other) in mix.recomputed.iter_mut().zip(blocks) {
                    *chosen &= !other.overlaps(&blocks[block]);
                }
                mix.recomputed[block] = !was_chosen;
            }
        }
        let score = (self.score)(&mix);
        (mix, score)
    }

    /// A move's worth mostly falls as others are taken, so only the best so far is scored again. All are scored again
    /// when none is left.
    fn fit(&self, mut mix: Mix, moves: &[Move]) -> Option<(Mix, Score)> {
        let mut score = (self.score)(&mix);
        let worth = |before: Score, after: Score| {
            (before.excess - after.excess) / (after.seconds - before.seconds).max(LEAST_GAIN * before.seconds)
        };
        while score.excess > 0.0 {
            let scored = moves.iter().map(|&change| (worth(score, self.toggled(&mix, change).1), change));
            let mut queue: Vec<_> = scored.filter(|(worth, _)| *worth > 0.0).collect();
            if queue.is_empty() {
                return None;
            }
            queue.sort_by(|first, second| first.0.total_cmp(&second.0));
            while score.excess > 0.0
                && let Some((_, change)) = queue.pop()
            {
                let (next, after) = self.toggled(&mix, change);
                let fresh = worth(score, after);
                if fresh > 0.0 && queue.last().is_none_or(|(runner_up, _)| fresh >= *runner_up) {
                    (mix, score) = (next, after);
                } else if fresh > 0.0 {
                    queue.insert(queue.partition_point(|(other, _)| *other < fresh), (fresh, change));
                }
            }
        }
        Some((mix, score))
    }

    fn improve(&self, (mut mix, mut score): (Mix, Score), moves: &[Move]) -> (Mix, Score) {
        for _ in 0..MOST_IMPROVING_PASSES {
            let before = score.seconds;
            for &change in moves.iter().rev() {
                let (next, after) = self.toggled(&mix, change);
                // A choice that changes nothing is dropped, so that a plan names only what it does.
                let is_undone = count(&next) < count(&mix);
                let limit = score.seconds * if is_undone { 1.0 + f64::EPSILON } else { 1.0 - LEAST_GAIN };
                if after.excess == 0.0 && after.seconds <= limit {
                    (mix, score) = (next, after);
                }
            }
            if score.seconds > before * (1.0 - LEAST_GAIN) {
                break;
            }
        }
        (mix, score)
    }
}

fn count(mix: &Mix) -> usize {
    mix.rebuilt.iter().chain(&mix.offloaded).chain(&mix.recomputed).filter(|&&chosen| chosen).count()
}

/// The fastest mix that was found to fit. One does whenever offloading everything would.
pub(super) fn search(outline: &Outline, allowed: Allowed, score: impl Fn(&Mix) -> Score) -> Option<Mix> {
    let (search, plain) = (Search { outline, score }, Mix::plain(outline));
    let all = search.moves(allowed);
    // A greedy choice between strategies can shut out a better one, so each also gets a start of its own.
    let mut starts = vec![
        Allowed { recompute: false, ..allowed },
        Allowed { rebuild: false, ..allowed },
        Allowed { offload: false, ..allowed },
        allowed,
    ];
    starts.dedup();
    let mut found: Vec<_> = starts.iter().filter_map(|&some| search.fit(plain.clone(), &search.moves(some))).collect();
    if found.is_empty() && allowed.offload {
        found.extend(search.fit(Mix { offloaded: vec![true; outline.segments.len()], ..plain }, &all));
    }
    let improved = found.into_iter().map(|start| search.improve(start, &all));
    improved.min_by(|first, second| first.1.seconds.total_cmp(&second.1.seconds)).map(|(mix, _)| mix)
}

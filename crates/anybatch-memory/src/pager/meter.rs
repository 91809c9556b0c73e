//! Turns the pager's view of a probe into a [`Profile`].

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::{PageId, SMALLEST_PAGE};
use crate::Profile;

#[derive(Default)]
pub(super) struct Meter {
    pub(super) profile: Profile,
    /// Bytes of the storages that the probe has made and not freed, wherever they are now, apart from `weights`.
    pub(super) live: u64,
    /// Bytes alive in storages too small to page.
    live_small: u64,
    /// The pages that are shaped by the weights, and their bytes.
    weights: HashSet<PageId>,
    live_weights: u64,
    /// Bytes of the present operation's inputs, apart from `weights`.
    inputs: u64,
    started: Option<Instant>,
    ended: Option<Instant>,
}

impl Meter {
    pub(super) fn note_weights(&mut self, pages: impl Iterator<Item = PageId>) {
        self.weights.extend(pages);
    }

    /// `moving` is the time just spent on paging, which a step pays by the byte instead.
    pub(super) fn start_operation(&mut self, inputs: impl Iterator<Item = (PageId, u64)>, moving: Duration) {
        self.inputs = inputs.filter(|(id, _)| !self.weights.contains(id)).map(|(_, bytes)| bytes).sum();
        let between = self.ended.map_or(Duration::ZERO, |ended| ended.elapsed());
        self.profile.overhead_seconds += between.saturating_sub(moving).as_secs_f64();
        self.started = Some(Instant::now());
    }

    /// `rise` is what the gauge saw. It misses outputs that are allocated but not yet touched.
    pub(super) fn end_operation(&mut self, first: PageId, outputs: &[u64], rise: u64) {
        let (mut made, mut weights) = (0, 0);
        for (id, &bytes) in (first..).zip(outputs) {
            if self.weights.contains(&id) {
                weights += bytes;
            } else {
                made += bytes;
            }
            self.live_small += if bytes < SMALLEST_PAGE { bytes } else { 0 };
        }
        let surge = rise.saturating_sub(weights).max(made);
        let profile = &mut self.profile;
        profile.operations += 1;
        profile.seconds += self.started.take().map_or(0.0, |started| started.elapsed().as_secs_f64());
        self.ended = Some(Instant::now());
        profile.surge = profile.surge.max(surge);
        profile.working = profile.working.max(self.inputs + surge);
        profile.peak = profile.peak.max(self.live + surge);
        profile.unpageable = profile.unpageable.max(self.live_small);
        self.live += made;
        self.live_weights += weights;
        profile.weights_surge = profile.weights_surge.max(weights);
        profile.weights_held = profile.weights_held.max(self.live_weights.saturating_sub(profile.weights_surge));
    }

    pub(super) fn freed(&mut self, id: PageId, bytes: u64) {
        if self.weights.remove(&id) {
            self.live_weights -= bytes;
        } else {
            self.live -= bytes;
        }
        if bytes < SMALLEST_PAGE {
            self.live_small -= bytes;
        }
    }
}

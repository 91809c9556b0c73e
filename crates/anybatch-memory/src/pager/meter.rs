//! Turns the pager's view of a probe into a [`Profile`].

use std::time::Instant;

use super::SMALLEST_PAGE;
use crate::Profile;

#[derive(Default)]
pub(super) struct Meter {
    pub(super) profile: Profile,
    /// Bytes of the storages that the probe has made and not freed, wherever they are now.
    live: u64,
    live_small: u64,
    inputs: u64,
    started: Option<Instant>,
}

impl Meter {
    pub(super) fn start_operation(&mut self, input_bytes: u64) {
        self.inputs = input_bytes;
        self.started = Some(Instant::now());
    }

    /// `rise` is what the gauge saw. It misses outputs that are allocated but not yet touched.
    pub(super) fn end_operation(&mut self, outputs: &[u64], rise: u64) {
        let made: u64 = outputs.iter().sum();
        let surge = rise.max(made);
        let profile = &mut self.profile;
        profile.operations += 1;
        profile.seconds += self.started.take().map_or(0.0, |started| started.elapsed().as_secs_f64());
        profile.surge = profile.surge.max(surge);
        profile.working = profile.working.max(self.inputs + surge);
        profile.peak = profile.peak.max(self.live + surge);
        self.live += made;
        self.live_small += outputs.iter().filter(|&&bytes| bytes < SMALLEST_PAGE).sum::<u64>();
        profile.unpageable = profile.unpageable.max(self.live_small);
    }

    pub(super) fn freed(&mut self, bytes: u64) {
        self.live -= bytes;
        if bytes < SMALLEST_PAGE {
            self.live_small -= bytes;
        }
    }
}

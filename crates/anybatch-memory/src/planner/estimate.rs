//! The memory and time of one way to run a step, from one image's measurements.

use super::{Request, SAFETY};
use crate::pager::Limits;
use crate::{Coupling, MIB, Measurements};

/// A waiting micro-batch's stack, its autograd graph and its thread's kernel caches.
const MICRO_BATCH_OVERHEAD: u64 = 4 * MIB;
/// On a GPU, its thread's library handles and their workspace. An allowance, not a measurement.
const MICRO_BATCH_OVERHEAD_ON_GPU: u64 = 16 * MIB;
/// If one operation takes more than this share of the room, tensors are evicted just before they are used.
const OPERATION_SHARE: f64 = 0.4;
/// The share of the time between operations that is the model's own, and so remains without a pager.
const UNPAGED_OVERHEAD_SHARE: f64 = 0.25;

/// Workspace does not grow exactly in step with the batch.
pub(super) fn with_margin(bytes: u64) -> u64 {
    bytes + bytes / 16
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Way<'a> {
    pub(super) micro_batch: usize,
    /// Indices into the profile's blocks.
    pub(super) recomputed: &'a [usize],
    pub(super) paged: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    /// The smallest budget that this way runs in.
    pub(super) need: u64,
    pub(super) peak: u64,
    pub(super) limits: Option<Limits>,
    pub(super) paged_bytes: u64,
    pub(super) filed_bytes: u64,
    pub(super) file_bytes: u64,
    pub(super) seconds: f64,
}

impl Request {
    pub(super) fn base(&self, measured: &Measurements) -> u64 {
        measured.fixed + self.set_aside
    }

    pub(super) fn meets(&self, measured: &Measurements, micro_batch: usize) -> bool {
        (micro_batch < self.group || self.shared) && measured.train.coupling == Coupling::BatchNorm
    }

    pub(super) fn estimate(&self, measured: &Measurements, way: Way<'_>) -> Estimate {
        let Way { micro_batch, recomputed, paged } = way;
        let Measurements { train, evaluate, .. } = measured;
        // The images whose activations are alive together.
        let held = if self.meets(measured, micro_batch) { self.group } else { micro_batch } as u64;
        let alive = held.div_ceil(micro_batch as u64);
        let each = if self.backing.host.is_some() { MICRO_BATCH_OVERHEAD_ON_GPU } else { MICRO_BATCH_OVERHEAD };
        let base = self.base(measured) + (alive - 1) * each;
        let activations = held * train.peak_recomputing(recomputed) + alive * train.weights_held + train.weights_surge;
        let unpaged_peak = base + activations.max(evaluate.peak_alone());

        let again: f64 = recomputed.iter().map(|&block| train.blocks[block].seconds).sum();
        let micro_batches = (self.batch.div_ceil(self.group) * self.group.div_ceil(micro_batch)) as f64;
        let overhead = train.overhead_seconds * if paged { 1.0 } else { UNPAGED_OVERHEAD_SHARE };
        let inside = self.batch as f64 * (train.seconds - train.launch_seconds) + micro_batches * train.launch_seconds;
        let seconds = inside * (1.0 + again / train.seconds.max(f64::MIN_POSITIVE)) + micro_batches * overhead;
        if !paged {
            let need = base + with_margin(unpaged_peak - base) + SAFETY;
            return Estimate {
                need,
                peak: unpaged_peak,
                limits: None,
                paged_bytes: 0,
                filed_bytes: 0,
                file_bytes: 0,
                seconds,
            };
        }

        let (stays, working) = (base + held * train.unpageable, train.working_of(micro_batch));
        let need = (stays + with_margin(working)).max(base + with_margin(evaluate.peak_alone())) + SAFETY;
        let limits = Limits { ceiling: self.ceiling(), reserve: with_margin(train.surge_of(micro_batch)) };
        let room = limits.ceiling.saturating_sub(stays);
        let excess = activations.saturating_sub(room.saturating_sub(limits.reserve));
        // At worst, all that the operations make goes out and comes back, in forward and in backward.
        let crowding =
            ((working as f64 / room.max(1) as f64 - OPERATION_SHARE) / (1.0 - OPERATION_SHARE)).clamp(0.0, 1.0);
        let churn = if excess > 0 { (crowding * 2.0 * (held * train.peak) as f64) as u64 } else { 0 };
        let a_step = |bytes: u64| bytes * self.batch as u64 / held;
        let beyond_host = excess.saturating_sub(self.backing.host.unwrap_or(0));
        let (paged_bytes, filed_bytes) = (
            a_step(excess + churn),
            a_step(beyond_host + (churn as f64 * beyond_host as f64 / excess.max(1) as f64) as u64),
        );
        let costs = measured.costs;
        let file_cost = if beyond_host <= self.file_cache { costs.cached_file } else { costs.disk };
        // Where there can be no file, any way without one is better, and the folder is refused if there is none.
        let moving = paged_bytes as f64 * costs.bus + filed_bytes as f64 * file_cost.unwrap_or(1.0);
        let peak = unpaged_peak.min(limits.ceiling);
        // Holes in the file are not all reused.
        let file_bytes = beyond_host + beyond_host / 4;
        Estimate { need, peak, limits: Some(limits), paged_bytes, filed_bytes, file_bytes, seconds: seconds + moving }
    }
}

//! The memory and time of one way to run a step, from one image's measurements.

use super::{Request, SAFETY};
use crate::pager::Limits;
use crate::{Coupling, MIB, Measurements, Profile};

/// A waiting micro-batch's stack, its autograd graph and its thread's kernel caches.
const MICRO_BATCH_OVERHEAD: u64 = 4 * MIB;
/// On a GPU, its thread's library handles and their workspace. An allowance, not a measurement.
const MICRO_BATCH_OVERHEAD_ON_GPU: u64 = 16 * MIB;
/// If one operation takes more than this share of the room, tensors are evicted just before they are used.
const OPERATION_SHARE: f64 = 0.4;
/// The share of the time between operations that is the model's own, and so remains without a pager.
const UNPAGED_OVERHEAD_SHARE: f64 = 0.25;
/// Seconds a byte where there can be no file. Any way without one is then better, and failing that the folder is
/// refused.
const PROHIBITIVE_FILE_COST: f64 = 1.0;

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

/// What a way has alive at its peak, if nothing is paged.
#[derive(Clone, Copy)]
struct Demand {
    /// The images whose activations are alive together.
    images: u64,
    /// Bytes beside the activations, with those of waiting micro-batches.
    base: u64,
    activations: u64,
    /// Bytes in all, in training or in evaluation.
    peak: u64,
}

impl Request {
    /// Bytes that are in use whatever the step does.
    pub(crate) fn base(&self, measured: &Measurements) -> u64 {
        measured.fixed + self.set_aside
    }

    pub(super) fn meets(&self, measured: &Measurements, micro_batch: usize) -> bool {
        (micro_batch < self.group || self.shared) && measured.train.coupling == Coupling::BatchNorm
    }

    pub(super) fn estimate(&self, measured: &Measurements, way: Way<'_>) -> Estimate {
        let demand = self.demand(measured, way);
        if way.paged {
            return self.estimate_paged(measured, way, demand);
        }
        Estimate {
            need: demand.base + with_margin(demand.peak - demand.base) + SAFETY,
            peak: demand.peak,
            limits: None,
            paged_bytes: 0,
            filed_bytes: 0,
            file_bytes: 0,
            seconds: self.computing_seconds(&measured.train, way),
        }
    }

    fn demand(&self, measured: &Measurements, way: Way<'_>) -> Demand {
        let Measurements { train, evaluate, .. } = measured;
        let images = if self.meets(measured, way.micro_batch) { self.group } else { way.micro_batch } as u64;
        let micro_batches = images.div_ceil(way.micro_batch as u64);
        let each = if self.backing.host.is_some() { MICRO_BATCH_OVERHEAD_ON_GPU } else { MICRO_BATCH_OVERHEAD };
        let base = self.base(measured) + (micro_batches - 1) * each;
        let activations =
            images * train.peak_recomputing(way.recomputed) + micro_batches * train.weights_held + train.weights_surge;
        Demand { images, base, activations, peak: base + activations.max(evaluate.peak_alone()) }
    }

    /// A step's time, without that of moving pages.
    fn computing_seconds(&self, train: &Profile, way: Way<'_>) -> f64 {
        let again: f64 = way.recomputed.iter().map(|&block| train.blocks[block].seconds).sum();
        let micro_batches = (self.batch.div_ceil(self.group) * self.group.div_ceil(way.micro_batch)) as f64;
        let overhead = train.overhead_seconds * if way.paged { 1.0 } else { UNPAGED_OVERHEAD_SHARE };
        let inside = self.batch as f64 * (train.seconds - train.launch_seconds) + micro_batches * train.launch_seconds;
        inside * (1.0 + again / train.seconds.max(f64::MIN_POSITIVE)) + micro_batches * overhead
    }

    fn estimate_paged(&self, measured: &Measurements, way: Way<'_>, demand: Demand) -> Estimate {
        let Measurements { train, evaluate, costs, .. } = measured;
        let Demand { images, base, activations, peak } = demand;
        let stays = base + images * train.unpageable;
        let working = train.working_of(way.micro_batch);
        let limits = Limits { ceiling: self.ceiling(), reserve: with_margin(train.surge_of(way.micro_batch)) };
        let room = limits.ceiling.saturating_sub(stays);

        let excess = activations.saturating_sub(room.saturating_sub(limits.reserve));
        // At worst, all that the operations make goes out and comes back, in forward and in backward.
        let crowding =
            ((working as f64 / room.max(1) as f64 - OPERATION_SHARE) / (1.0 - OPERATION_SHARE)).clamp(0.0, 1.0);
        let churn = if excess > 0 { (crowding * 2.0 * (images * train.peak) as f64) as u64 } else { 0 };
        let beyond_host = excess.saturating_sub(self.backing.host.unwrap_or(0));
        let churn_beyond_host = (churn as f64 * beyond_host as f64 / excess.max(1) as f64) as u64;
        let a_step = |bytes: u64| bytes * self.batch as u64 / images;
        let paged_bytes = a_step(excess + churn);
        let filed_bytes = a_step(beyond_host + churn_beyond_host);

        let file_cost = if beyond_host <= self.file_cache { costs.cached_file } else { costs.disk };
        let moving = paged_bytes as f64 * costs.bus + filed_bytes as f64 * file_cost.unwrap_or(PROHIBITIVE_FILE_COST);
        Estimate {
            need: (stays + with_margin(working)).max(base + with_margin(evaluate.peak_alone())) + SAFETY,
            peak: peak.min(limits.ceiling),
            limits: Some(limits),
            paged_bytes,
            filed_bytes,
            // Holes in the file are not all reused.
            file_bytes: beyond_host + beyond_host / 4,
            seconds: self.computing_seconds(train, way) + moving,
        }
    }
}

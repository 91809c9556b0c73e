//! The memory and time of one way to run a step.

use super::replay::{Mix, Replay, replay};
use super::search::{Allowed, Score, search};
use super::transfers::{Route, Schedule, schedule};
use super::{Request, SAFETY};
use crate::pager::Limits;
use crate::profile::{Outline, Sizes};
use crate::speeds::Clock;
use crate::{Coupling, MIB, Measurements, Profile, Speeds, Strategy};

/// A waiting micro-batch's stack, its autograd graph and its thread's kernel caches.
const MICRO_BATCH_OVERHEAD: u64 = 4 * MIB;
/// On a GPU, its thread's library handles and their workspace. An allowance, not a measurement.
const MICRO_BATCH_OVERHEAD_ON_GPU: u64 = 16 * MIB;
/// If one operation takes more than this fraction of the room, the pager evicts tensors just before they are used.
const OPERATION_FRACTION: f64 = 0.4;
/// The host's time per operation under the pager, beyond the usual.
const PAGER_SECONDS: f64 = 25e-6;
/// Synchronised BatchNorm multiplies the host's time by about this.
const SYNC_LAUNCH_FACTOR: f64 = 1.5;
/// A forced `offload` keeps at most one part in this many of the offloaded bytes on the device.
const FORCED_WINDOW_DIVISOR: u64 = 8;
/// A keyed draw holds the whole group's numbers, and the kernel's own copy of them.
const DRAW_COPIES: f64 = 2.0;
const MARGIN_DIVISOR: u64 = 16;

/// For workspace, which does not grow exactly in step with the batch, and for the allocator's gaps.
pub(crate) fn with_margin(bytes: u64) -> u64 {
    bytes + bytes / MARGIN_DIVISOR
}

#[derive(Clone, Debug)]
pub(crate) struct Way {
    pub(crate) micro_batch: usize,
    pub(crate) mix: Mix,
    pub(crate) paged: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Estimate {
    /// The smallest budget that this way runs in.
    pub(crate) need: u64,
    pub(crate) peak: u64,
    pub(crate) limits: Option<Limits>,
    pub(crate) schedule: Schedule,
    /// Bytes per step: those that leave the device, and those of them that go on to the file.
    pub(crate) moved_bytes: u64,
    pub(crate) filed_bytes: u64,
    /// The most that host memory holds at once, and the file.
    pub(crate) host_bytes: u64,
    pub(crate) file_bytes: u64,
    pub(crate) seconds: f64,
}

/// The peak of a pass that keeps what PyTorch would.
pub(crate) fn plain_peak(profile: &Profile, images: usize) -> u64 {
    let (outline, clock) = (Outline::of(profile), Clock::new(Speeds::default(), false));
    replay(&profile.trace, &outline, &profile.sizes(images), &Mix::plain(&outline), clock).peak()
}

/// How a group is cut, if it is.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cutting {
    /// If only the network is cut, the bytes that the loss then holds.
    pub(super) gathered: Option<u64>,
    /// If random draws are keyed by image, the bytes that drawing takes.
    pub(super) drawn: Option<u64>,
}

pub(crate) struct Estimator<'a> {
    pub(super) request: &'a Request,
    pub(super) measured: &'a Measurements,
    pub(super) outline: Outline,
    /// Of evaluating one image.
    pub(super) evaluation_peak: u64,
    pub(super) cutting: Cutting,
}

impl<'a> Estimator<'a> {
    /// It cuts in the most exact manner that has room, or else in the leanest.
    pub(crate) fn new(request: &'a Request, measured: &'a Measurements) -> Self {
        let train = &measured.train;
        let (outline, evaluation_peak) = (Outline::of(train), plain_peak(&measured.evaluate, 1));
        let mut estimator = Self { request, measured, outline, evaluation_peak, cutting: Cutting::default() };
        let gathered = (!train.network.is_empty() && !request.shared).then(|| train.gathered_of(request.group));
        let drawn = DRAW_COPIES * train.drawn_bytes as f64 * train.enlargement * request.group as f64;
        let drawn = Some((drawn / train.images as f64) as u64);
        let mut manners = vec![Cutting { gathered, drawn }];
        if train.drawn_bytes > 0 {
            manners.push(Cutting { gathered, drawn: None });
        }
        if gathered.is_some() && train.loss_obstacle.is_none() {
            manners.extend(manners.clone().into_iter().map(|manner| Cutting { gathered: None, ..manner }));
        }
        for (at, &manner) in manners.iter().enumerate() {
            estimator.cutting = manner;
            if at + 1 < manners.len() && estimator.can_cut() {
                break;
            }
        }
        estimator
    }

    /// Why a group cannot be cut.
    pub(super) fn obstacle(&self) -> Option<&'a String> {
        match &self.measured.train.coupling {
            Coupling::Unknown(why) => Some(why),
            _ => self.measured.train.loss_obstacle.as_ref().filter(|_| self.cutting.gathered.is_none()),
        }
    }

    pub(super) fn gathers(&self, micro_batch: usize) -> bool {
        micro_batch < self.request.group && self.cutting.gathered.is_some()
    }

    pub(super) fn syncs(&self, micro_batch: usize) -> bool {
        (micro_batch < self.request.group || self.request.shared) && self.measured.train.coupling == Coupling::BatchNorm
    }

    /// How many micro-batches have their activations alive together.
    fn together(&self, micro_batch: usize) -> f64 {
        if self.syncs(micro_batch) { self.request.group as f64 / micro_batch as f64 } else { 1.0 }
    }

    /// Bytes beside the activations, with those of waiting micro-batches.
    fn base(&self, micro_batch: usize) -> u64 {
        let each = if self.request.is_on_gpu() { MICRO_BATCH_OVERHEAD_ON_GPU } else { MICRO_BATCH_OVERHEAD };
        let Cutting { gathered, drawn } = self.cutting;
        let cutting = if micro_batch < self.request.group { gathered.unwrap_or(0) + drawn.unwrap_or(0) } else { 0 };
        self.request.base(self.measured) + cutting + (self.together(micro_batch).ceil() as u64 - 1) * each
    }

    /// What one micro-batch's activations may take.
    fn room(&self, micro_batch: usize) -> u64 {
        let free = self.request.ceiling().saturating_sub(self.base(micro_batch));
        ((free / (MARGIN_DIVISOR + 1) * MARGIN_DIVISOR) as f64 / self.together(micro_batch)) as u64
    }

    fn replay(&self, sizes: &Sizes, micro_batch: usize, mix: &Mix, paged: bool) -> Replay {
        let speeds = self.measured.speeds;
        let launch = speeds.launch * if self.syncs(micro_batch) { SYNC_LAUNCH_FACTOR } else { 1.0 };
        let speeds = Speeds { launch: launch + if paged { PAGER_SECONDS } else { 0.0 }, ..speeds };
        replay(&self.measured.train.trace, &self.outline, sizes, mix, Clock::new(speeds, self.request.is_on_gpu()))
    }

    fn schedule(&self, replay: &Replay, micro_batch: usize, room: u64) -> Schedule {
        let (Request { backing, file_cache, strategy, .. }, speeds) = (self.request, self.measured.speeds);
        let host = (backing.host.unwrap_or(0) as f64 / self.together(micro_batch)) as u64;
        let bytes: u64 = replay.transfers.iter().sum();
        let file = speeds.file(bytes.saturating_sub(host) <= *file_cache) / 2.0;
        let route = Route { host, bus: speeds.bus, file, overlaps: self.request.is_on_gpu() };
        let widest = if *strategy == Some(Strategy::Offload) { bytes / FORCED_WINDOW_DIVISOR } else { u64::MAX };
        schedule(replay, self.outline.segments.len(), route, room, widest)
    }

    /// The fastest mix that lets micro-batches of this size run without the pager, and if it can, without the file.
    pub(super) fn search(&self, micro_batch: usize) -> Option<Mix> {
        let (train, room) = (&self.measured.train, self.room(micro_batch));
        let sizes = train.sizes(micro_batch);
        if sizes.working > room {
            return None;
        }
        let search_with = |may_file: bool| {
            let offload = train.allows_hooks && (may_file || self.request.backing.host.is_some_and(|host| host > 0));
            let allowed = Allowed { rebuild: train.rebuild_obstacle.is_none(), recompute: true, offload };
            search(&self.outline, allowed, |mix| {
                let replay = self.replay(&sizes, micro_batch, mix, false);
                let schedule = self.schedule(&replay, micro_batch, room.max(replay.peak()));
                let segments = replay.spans.chunk_by(|_, next| next.begins.is_none());
                let peaks = segments.map(|spans| spans.iter().map(|span| span.peak).max().unwrap_or(0));
                let unwanted =
                    if may_file { 0.0 } else { schedule.filed_bytes as f64 * self.outline.segments.len() as f64 };
                let excess = peaks.map(|peak| peak.saturating_sub(room) as f64).sum::<f64>() + unwanted;
                Score { excess, seconds: schedule.seconds }
            })
        };
        search_with(false).or_else(|| search_with(true))
    }

    pub(crate) fn estimate(&self, Way { micro_batch, mix, paged }: &Way) -> Estimate {
        let (batch, group, micro_batch) = (self.request.batch, self.request.group, *micro_batch);
        let sizes = self.measured.train.sizes(micro_batch);
        let replay = self.replay(&sizes, micro_batch, mix, *paged);
        let schedule = self.schedule(&replay, micro_batch, self.room(micro_batch));
        let (base, together) = (self.base(micro_batch), self.together(micro_batch));
        let in_all = |bytes: u64| (bytes as f64 * together) as u64;
        // A short last micro-batch computes less than a full one, and launches as much.
        let (full, launched) =
            (batch as f64 / micro_batch as f64, (batch.div_ceil(group) * group.div_ceil(micro_batch)) as f64);
        let launches = self.measured.train.trace.operations.len() as f64 * self.measured.speeds.launch;
        let offloaded: u64 = replay.transfers.iter().sum();
        // In sequence, the outputs are gathered by a forward pass of their own.
        let forward = replay.spans.iter().filter(|span| !span.is_backward).map(|span| span.seconds);
        let gathering = if self.gathers(micro_batch) && !self.syncs(micro_batch) { forward.sum() } else { 0.0 };
        let unpaged = Estimate {
            need: base + with_margin(in_all(replay.peak()).max(self.evaluation_peak)) + SAFETY,
            peak: base + in_all(schedule.peak).max(self.evaluation_peak),
            limits: None,
            moved_bytes: (offloaded as f64 * full) as u64,
            filed_bytes: (schedule.filed_bytes as f64 * full) as u64,
            host_bytes: in_all(offloaded - schedule.filed_bytes),
            file_bytes: in_all(schedule.filed_bytes),
            seconds: (schedule.seconds + gathering) * full + (launched - full) * launches,
            schedule,
        };
        if *paged { self.under_pager(unpaged, &sizes, micro_batch, in_all(replay.peak())) } else { unpaged }
    }

    fn under_pager(&self, unpaged: Estimate, sizes: &Sizes, micro_batch: usize, activations: u64) -> Estimate {
        let (request, Measurements { train, speeds, .. }) = (self.request, self.measured);
        let (base, together) = (self.base(micro_batch), self.together(micro_batch));
        let stays = base + together.ceil() as u64 * sizes.unpageable(&train.trace);
        let limits = Limits { ceiling: request.ceiling(), reserve: with_margin(sizes.surge) };
        let room = limits.ceiling.saturating_sub(stays);

        let excess = activations.saturating_sub(room.saturating_sub(limits.reserve));
        // At worst, all that the operations make goes out and comes back, in forward and in backward.
        let crowding = ((sizes.working as f64 / room.max(1) as f64 - OPERATION_FRACTION) / (1.0 - OPERATION_FRACTION))
            .clamp(0.0, 1.0);
        let all_made = if excess > 0 { together * plain_peak(train, micro_batch) as f64 } else { 0.0 };
        let churn = (crowding * 2.0 * all_made) as u64;
        let beyond_host = excess.saturating_sub(request.backing.host.unwrap_or(0));
        let churn_beyond_host = (churn as f64 * beyond_host as f64 / excess.max(1) as f64) as u64;
        let per_step = |bytes: u64| (bytes as f64 * request.batch as f64 / (together * micro_batch as f64)) as u64;
        let (moved_bytes, filed_bytes) = (per_step(excess + churn), per_step(beyond_host + churn_beyond_host));
        let moving =
            moved_bytes as f64 * 2.0 * speeds.bus + filed_bytes as f64 * speeds.file(beyond_host <= request.file_cache);
        // Pages that come back keep their copies, and holes are not all reused.
        let with_slack = |bytes: u64| bytes + bytes / 4;
        Estimate {
            need: (stays + with_margin(sizes.working)).max(base + with_margin(self.evaluation_peak)) + SAFETY,
            peak: unpaged.peak.min(limits.ceiling),
            limits: Some(limits),
            moved_bytes,
            filed_bytes,
            host_bytes: with_slack(excess + limits.reserve).min(request.backing.host.unwrap_or(0)),
            file_bytes: with_slack(beyond_host),
            seconds: unpaged.seconds + moving,
            ..unpaged
        }
    }
}

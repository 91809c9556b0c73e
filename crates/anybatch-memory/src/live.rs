//! Planning inside the user's own loop, where nothing can be probed or tried again.
//!
//! A module's first step is traced as it really runs. Later forward passes are planned from that trace, and from the
//! memory that is in use as each begins.

use crate::active_plan::REFUSAL_MARGIN;
use crate::allocator::Lease;
use crate::pager::{self, check_folder};
use crate::planner::{SAFETY, plain_peak, with_margin};
use crate::{Bytes, Error, MIB, Measurements, Plan, Profile, Request, Result, Speeds, Strategy, plan};

/// A trace serves for inputs from this fraction of its own volume, up to this multiple. Others are traced themselves.
const SERVED_VOLUMES: (f64, f64) = (0.6, 1.2);
/// Larger inputs are planned for in steps of this factor, so that few plans serve many shapes.
const GROWTH_STEP: f64 = 1.05;
/// A plan leaves one part in this many of the room unused, so that it outlasts a small rise in usage.
const SLACK_DIVISOR: u64 = 32;
/// It is kept until usage falls by one part in this many of the room.
const STALE_DIVISOR: u64 = 8;
const MOST_PLANS: usize = 32;
/// Backward may hold this many tensors of the largest size at once: input, output, their gradients, and workspace.
const LARGEST_AT_ONCE: u64 = 6;
/// A suggested budget is this much above the need, since usage varies a little from run to run.
const REPEATABILITY: u64 = 64 * MIB;

struct Traced {
    /// The bytes of the module's inputs.
    volume: u64,
    profile: Profile,
    plain_peak: u64,
    /// The images in a micro-batch of `profile.network`, which was cut during the trace.
    micro_batch: usize,
}

impl Traced {
    /// What memory may have grown by. Attention grows with the square, and a smaller input may save nothing.
    fn growth(&self, volume: u64) -> f64 {
        let ratio = (volume as f64 / self.volume.max(1) as f64).max(1.0);
        GROWTH_STEP.powf((2.0 * ratio.ln() / GROWTH_STEP.ln()).ceil())
    }

    fn plain_peak_at(&self, volume: u64) -> u64 {
        (self.plain_peak as f64 * self.growth(volume)) as u64
    }

    fn serves(&self, volume: u64) -> bool {
        (SERVED_VOLUMES.0 * self.volume as f64..=SERVED_VOLUMES.1 * self.volume as f64).contains(&(volume as f64))
    }
}

struct Planned {
    /// The trace's volume, and the plain step's peak at the input's.
    subject: (u64, u64),
    /// The most usage that it was made for.
    usage: u64,
    plan: Plan,
}

/// What is known of one module, in one training mode.
#[derive(Default)]
pub struct Traces {
    traced: Vec<Traced>,
    plans: Vec<Planned>,
}

impl Traces {
    pub fn add(&mut self, volume: u64, profile: Profile, micro_batch: usize) {
        let plain_peak = plain_peak(&profile, profile.images);
        self.traced.retain(|traced| traced.volume != volume);
        self.traced.push(Traced { volume, profile, plain_peak, micro_batch });
        self.plans.clear();
    }

    /// Of those that serve, or else of all, the one that bounds this input's memory most tightly.
    fn nearest(&self, volume: u64) -> Option<&Traced> {
        self.traced.iter().min_by_key(|traced| (!traced.serves(volume), traced.plain_peak_at(volume)))
    }

    /// A bound on the plain step's activations, and 0 if there is no trace.
    pub fn plain_peak(&self, volume: u64) -> u64 {
        self.nearest(volume).map_or(0, |traced| traced.plain_peak_at(volume))
    }
}

/// A traced step ran out of memory, although all that could be offloaded was. Sizes are bytes.
pub struct Shortage {
    /// What could not run, in words.
    pub subject: String,
    /// In use when the forward pass began, and now.
    pub at_start: u64,
    pub usage: u64,
    /// The largest tensor so far, or a guess at it.
    pub largest: u64,
    /// Gradients and an optimizer's state, which have yet to be allocated.
    pub unallocated: u64,
}

/// One device's budget, for all the modules that train on it.
pub struct LiveBudget {
    request: Request,
    lease: Option<Lease>,
    /// Measured once a step does not fit whole.
    speeds: Option<Speeds>,
    /// Added to usage, for what steps were seen to take beyond their plans.
    margin: u64,
    /// The process's peak when it was last looked at.
    peak: Option<u64>,
}

impl LiveBudget {
    pub fn new(request: Request) -> Self {
        let request = Request { may_page: false, ..request };
        Self { lease: request.lease(), request, speeds: None, margin: 0, peak: None }
    }

    pub fn request(&self) -> &Request {
        &self.request
    }

    pub fn warning(&self) -> Option<String> {
        self.lease.as_ref().and_then(Lease::warning)
    }

    /// What a step may still take.
    pub fn room(&self, usage: u64) -> u64 {
        self.request.ceiling().saturating_sub(usage)
    }

    /// While enforced, a CPU tensor that would pass the budget fails to allocate.
    pub fn enforce(&self, enforced: bool) {
        if let Some(lease) = &self.lease {
            let limit = enforced.then(|| self.request.budget.saturating_sub(REFUSAL_MARGIN));
            lease.set_limits(self.request.ceiling(), limit);
        }
    }

    /// If the process has passed its budget since the last call, later plans leave more room, and this says so.
    pub fn note_peak(&mut self, peak: u64) -> Option<String> {
        let before = self.peak.replace(peak)?;
        let excess = peak.checked_sub(self.request.budget).filter(|_| peak > before)?;
        let is_first = std::mem::replace(&mut self.margin, excess + SAFETY) == 0;
        is_first.then(|| {
            format!(
                "the process has reached {}, over its budget of {}; later steps keep more memory free, but the budget \
                 does not limit evaluation, data loading or code outside the model",
                Bytes(peak),
                Bytes(self.request.budget)
            )
        })
    }

    /// The plan for a forward pass that begins now. `None` if it has to be traced.
    ///
    /// `later` is what the plain step needs for the forward passes that will follow before backward. `speeds` gives the
    /// device's pace and its bus's.
    pub fn plan<'a>(
        &mut self,
        traces: &'a mut Traces,
        volume: u64,
        (usage, later): (u64, u64),
        speeds: impl FnOnce() -> Result<(f64, f64)>,
    ) -> Result<Option<&'a Plan>> {
        let Some(traced) = traces.nearest(volume) else { return Ok(None) };
        let (own, room) = (traced.plain_peak_at(volume), self.room(usage + self.margin));
        let share = (room as f64 * own as f64 / (own + later).max(1) as f64) as u64;
        let is_plain = self.forced().is_none() && with_margin(own) <= share;
        if !is_plain && !traced.serves(volume) {
            return Ok(None);
        }
        let (subject, planned_for) = ((traced.volume, own), self.request.ceiling() - share);
        let suits = |planned: &Planned| {
            let is_unhooked = planned.plan.segments.is_empty() && planned.plan.recomputed.is_empty();
            let is_fresh = (planned_for..=planned_for + share / STALE_DIVISOR).contains(&planned.usage);
            planned.subject == subject && if is_plain { is_unhooked } else { is_fresh }
        };
        let at = if let Some(at) = traces.plans.iter().position(suits) {
            at
        } else {
            if !is_plain && self.speeds.is_none() {
                let ((pace, bus), file) = (speeds()?, pager::file_costs(&self.request.backing.folder));
                let (cached_file, disk) = file.unzip();
                self.speeds = Some(Speeds { pace, bus, cached_file, disk, ..Speeds::default() });
            }
            let slack = if is_plain { 0 } else { share / SLACK_DIVISOR };
            let plan = self.make(traced, volume, usage, (planned_for + slack).saturating_sub(usage), is_plain)?;
            traces.plans.truncate(MOST_PLANS - 1);
            traces.plans.insert(0, Planned { subject, usage: planned_for + slack, plan });
            0
        };
        Ok(Some(&traces.plans[at].plan))
    }

    /// Cutting is decided during a trace, so the planner is not asked for it.
    fn forced(&self) -> Option<Strategy> {
        self.request.strategy.filter(|&strategy| strategy != Strategy::Split)
    }

    fn make(&self, traced: &Traced, volume: u64, usage: u64, set_aside: u64, is_plain: bool) -> Result<Plan> {
        let train = Profile { network: Vec::new(), ..traced.profile.clone() }.scaled(traced.growth(volume));
        let (images, speeds) = (train.images, self.speeds.unwrap_or_default());
        let measured = Measurements { fixed: usage, train, evaluate: Profile::default(), speeds, is_partial: false };
        let strategy = if is_plain { Some(Strategy::Whole) } else { self.forced() };
        let request = Request {
            batch: images,
            group: images,
            micro_batch: Some(images),
            set_aside,
            strategy,
            ..self.request.clone()
        };
        let mut chosen = if let Ok(chosen) = plan(&request, &measured) {
            chosen
        } else {
            let mut chosen = self.unforced(Request { strategy: None, ..request }, &measured)?;
            let unused = self.forced().map(|forced| format!("The strategy {forced} does not fit or does not apply"));
            chosen.notes.extend(unused);
            chosen
        };
        if chosen.filed_bytes > 0 {
            check_folder(&self.request.backing.folder, chosen.file_bytes)?;
        }
        let set_aside = chosen.whole_peak_bytes - usage - plain_peak(&measured.train, images);
        (chosen.peak_bytes, chosen.whole_peak_bytes) =
            (chosen.peak_bytes - set_aside, chosen.whole_peak_bytes - set_aside);
        if !traced.profile.network.is_empty() {
            chosen.strategy = chosen.strategy.max(Strategy::Split);
            (chosen.network, chosen.micro_batch) = (traced.profile.network.clone(), traced.micro_batch);
        } else if self.request.strategy == Some(Strategy::Split) {
            chosen.notes.push(
                "The strategy split does not apply, because no module gives the same result in micro-batches".into(),
            );
        }
        Ok(chosen)
    }

    /// Margins give way before a step is refused, since the traced step ran without them.
    fn unforced(&self, request: Request, measured: &Measurements) -> Result<Plan> {
        plan(&request, measured).or_else(|_| {
            let request = Request { set_aside: 0, ..request };
            let smallest = request.smallest_budget(measured);
            let leanest = plan(&Request { budget: smallest, ..request }, measured)?;
            if leanest.peak_bytes <= self.request.budget {
                return Ok(leanest);
            }
            Err(Error::Refused(format!(
                "no plan fits in {}: {} is in use before the forward pass, and the step needs {} more with every saved \
                 tensor offloaded. The smallest budget that fits is --memory {}",
                Bytes(self.request.budget),
                Bytes(measured.fixed),
                Bytes(leanest.peak_bytes - measured.fixed),
                Bytes(smallest + REPEATABILITY).as_flag()
            )))
        })
    }

    pub fn refusal(&self, shortage: &Shortage) -> Error {
        let Shortage { subject, at_start, usage, largest, unallocated } = shortage;
        let step = (usage.saturating_sub(*at_start) + LARGEST_AT_ONCE / 2 * largest).max(LARGEST_AT_ONCE * largest);
        let enough = at_start + unallocated + with_margin(step) + SAFETY + REPEATABILITY;
        let (budget, enough) = (Bytes(self.request.budget), Bytes(enough.max(self.request.budget / 4 * 5)).as_flag());
        if self.room(*at_start) == 0 {
            return Error::Refused(format!(
                "{subject} does not fit in {budget}: {} is in use before the forward pass, and {} is kept free. What \
                 should fit is --memory {enough}",
                Bytes(*at_start),
                Bytes(SAFETY)
            ));
        }
        let smaller = match self.room(at_start + unallocated) {
            0 => String::new(),
            room => format!(", or {}% of this batch", (100 * room / with_margin(step).max(1)).clamp(1, 90)),
        };
        Error::Refused(format!(
            "{subject} does not fit in {budget}: {} was in use before the forward pass, {} more cannot be offloaded, \
             and the operation needs memory for its workspace and for tensors of up to {}. What should fit is --memory \
             {enough}{smaller}. anybatch.Step may need less memory, because it can page tensors and use micro-batches",
            Bytes(*at_start),
            Bytes(usage.saturating_sub(*at_start)),
            Bytes(*largest),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Coupling;
    use crate::example::chain;
    use crate::pager::Backing;

    const GIB: u64 = 1024 * MIB;
    const VOLUME: u64 = 1000;

    /// The plain step needs 4.1 GiB.
    fn traced() -> Traces {
        let mut traces = Traces::default();
        traces.add(VOLUME, chain(10, 100 * MIB, Coupling::Counts), 1);
        traces
    }

    fn budget_of(budget: u64, strategy: Option<Strategy>) -> LiveBudget {
        let backing = Backing { host: Some(64 * GIB), folder: env!("CARGO_MANIFEST_DIR").into() };
        let (batch, group, shared, set_aside, file_cache, micro_batch, may_page) = (1, 1, false, 0, 0, None, true);
        LiveBudget::new(Request {
            batch,
            group,
            shared,
            budget,
            set_aside,
            backing,
            file_cache,
            strategy,
            micro_batch,
            may_page,
        })
    }

    fn chosen(budget: &mut LiveBudget, volume: u64, usage: u64, later: u64) -> Result<Option<Plan>> {
        Ok(budget.plan(&mut traced(), volume, (usage, later), || Ok((1.0, 1e-7)))?.cloned())
    }

    #[test]
    fn a_step_that_fits_is_plain_and_measures_nothing() {
        let mut traces = traced();
        let plan = budget_of(6 * GIB, None).plan(&mut traces, VOLUME, (GIB, 0), || unreachable!()).unwrap().unwrap();
        assert_eq!((plan.strategy, plan.peak_bytes), (Strategy::Whole, GIB + 4200 * MIB));
    }

    #[test]
    fn the_plan_follows_usage_and_leaves_room_for_later_forward_passes() {
        let mut budget = budget_of(6 * GIB, None);
        let peak = |plan: Result<Option<Plan>>| plan.unwrap().unwrap().peak_bytes;
        assert!((5 * GIB..6 * GIB).contains(&peak(chosen(&mut budget, VOLUME, 3 * GIB, 0))));
        assert!(peak(chosen(&mut budget, VOLUME, GIB, 4200 * MIB)) <= GIB + 5 * GIB / 2);
    }

    #[test]
    fn another_size_is_traced_unless_it_surely_fits() {
        let is_traced = |budget, volume| chosen(&mut budget_of(budget, None), volume, GIB, 0).unwrap().is_none();
        assert_eq!([300, 900, 1100, 2000].map(|volume| is_traced(4 * GIB, volume)), [true, false, false, true]);
        assert_eq!([300, 2000].map(|volume| is_traced(32 * GIB, volume)), [false, false]);
    }

    #[test]
    fn a_plan_outlasts_a_small_rise_in_usage() {
        let (mut budget, mut traces) = (budget_of(4 * GIB, None), traced());
        for usage in [GIB, GIB + 20 * MIB, GIB - 20 * MIB, 2 * GIB] {
            budget.plan(&mut traces, VOLUME, (usage, 0), || Ok((1.0, 1e-7))).unwrap();
        }
        assert_eq!(traces.plans.len(), 2);
    }

    #[test]
    fn a_forced_strategy_that_does_not_fit_gives_way_and_says_so() {
        let plan = chosen(&mut budget_of(2 * GIB, Some(Strategy::Rebuild)), VOLUME, GIB, 0).unwrap().unwrap();
        assert!(plan.strategy > Strategy::Rebuild && plan.notes[0].contains("rebuild does not fit"), "{plan}");
    }

    #[test]
    fn a_refusal_names_a_budget_that_fits() {
        let refusal = chosen(&mut budget_of(GIB + 200 * MIB, None), VOLUME, GIB, 0).unwrap_err().to_string();
        let Bytes(enough) = refusal.rsplit(' ').next().unwrap().parse().unwrap();
        assert!(chosen(&mut budget_of(enough, None), VOLUME, GIB, 0).unwrap().unwrap().peak_bytes <= enough);
    }

    #[test]
    fn passing_the_budget_is_said_once_and_leaves_more_room() {
        let mut budget = budget_of(6 * GIB, None);
        let said = [9 * GIB / 2, 7 * GIB, 7 * GIB, 8 * GIB].map(|peak| budget.note_peak(peak).is_some());
        assert_eq!(said, [false, true, false, false]);
        assert!(chosen(&mut budget, VOLUME, GIB, 0).unwrap().unwrap().peak_bytes < 4 * GIB);
    }
}

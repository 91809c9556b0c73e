//! Chooses the fastest exact way to run a step in a budget.

mod estimate;
mod refusal;
mod replay;
mod search;
#[cfg(test)]
mod tests;
mod transfers;

use std::cmp::Reverse;

use self::estimate::Estimate;
pub(crate) use self::estimate::{Estimator, Way, plain_peak, with_margin};
pub use self::replay::LONGEST_REBUILD;
use self::replay::Mix;
use crate::pager::{Backing, Limits};
use crate::plan::{Check, Segment};
use crate::{MIB, Measurements, Method, Plan, Result, Strategy};

/// Kept free for what probes cannot see, such as kernels compiled for other batch sizes.
pub(crate) const SAFETY: u64 = 48 * MIB;
/// The pager and micro-batch threads are harder to forecast and have more to trust, and the file wears a disk. So a way
/// with either must win by this factor, and one with both by its square.
const HANDICAP: f64 = 1.25;
/// The equivalence check runs the first of these numbers of images that fits uncut.
const CHECK_SIZES: [usize; 3] = [4, 3, 2];

#[derive(Clone, Debug)]
pub struct Request {
    /// This device's images: of a step, and of one group.
    pub batch: usize,
    pub group: usize,
    /// Whether other devices have more of that group.
    pub shared: bool,
    pub budget: u64,
    /// Bytes that the rest of the program will take out of the budget, such as the loader's.
    pub set_aside: u64,
    pub backing: Backing,
    /// Bytes of the page file that the kernel could keep in memory.
    pub file_cache: u64,
    pub strategy: Option<Strategy>,
    pub micro_batch: Option<usize>,
    /// The pager has to see every operation of a step, which it cannot in the user's own loop.
    pub may_page: bool,
}

impl Request {
    /// The most that usage may be planned to reach.
    pub fn ceiling(&self) -> u64 {
        self.budget.saturating_sub(SAFETY)
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.backing.host.is_some()
    }

    pub(crate) fn unforced(&self) -> Self {
        Self { strategy: None, micro_batch: None, ..self.clone() }
    }

    /// Bytes that are in use whatever the step does.
    pub(crate) fn base(&self, measured: &Measurements) -> u64 {
        measured.fixed + self.set_aside
    }

    /// `u64::MAX` if what was forced cannot run exactly.
    pub fn smallest_budget(&self, measured: &Measurements) -> u64 {
        let without_room = Self { budget: 0, ..self.clone() };
        let estimator = Estimator::new(&without_room, measured);
        estimator.standard_ways().iter().map(|way| estimator.estimate(way).need).min().unwrap_or(u64::MAX)
    }
}

impl Estimator<'_> {
    fn strategy_of(&self, Way { micro_batch, mix, paged }: &Way) -> Strategy {
        let is_cut = *micro_batch < self.request.group;
        match () {
            () if *paged => Strategy::Page,
            () if mix.offloaded.contains(&true) => Strategy::Offload,
            () if mix.recomputed.contains(&true) => Strategy::Recompute,
            () if mix.rebuilt.contains(&true) => Strategy::Rebuild,
            // Synchronised micro-batches save nothing unless they are paged, so they go by that name.
            () if is_cut && self.syncs(*micro_batch) => Strategy::Page,
            () if is_cut || self.request.strategy == Some(Strategy::Split) => Strategy::Split,
            () => Strategy::Whole,
        }
    }

    /// Left to choose, the planner cuts a group evenly. The largest comes last.
    fn micro_batches(&self) -> Vec<usize> {
        let Request { group, strategy, micro_batch, .. } = *self.request;
        let largest = if strategy == Some(Strategy::Split) { (group - 1).max(1) } else { group };
        match (self.obstacle(), micro_batch) {
            (Some(_), _) => vec![group],
            (_, Some(images)) => vec![images.min(group)],
            (_, None) => (1..=largest).filter(|&size| group.div_ceil(group.div_ceil(size)) == size).collect(),
        }
    }

    /// Whether a way is exact, and agrees with what was forced.
    fn admits(&self, way: &Way) -> bool {
        let (train, is_cut) = (&self.measured.train, way.micro_batch < self.request.group);
        // Other micro-batches draw between a block's start and its dropout, so a second run could not repeat it.
        let cannot_rerun = is_cut && self.syncs(way.micro_batch) && train.random;
        let is_forced = |forced| forced == self.strategy_of(way) && way.paged == (forced == Strategy::Page);
        let is_inexact = cannot_rerun && way.mix.recomputed.contains(&true)
            || train.rebuild_obstacle.is_some() && way.mix.rebuilt.contains(&true);
        !is_inexact
            && (self.request.may_page || !way.paged)
            && (train.allows_hooks || !way.mix.offloaded.contains(&true))
            && self.request.strategy.is_none_or(is_forced)
    }

    /// The ways that treat the whole model alike, for every size of micro-batch. They need no search.
    fn standard_ways(&self) -> Vec<Way> {
        let (plain, all) = (Mix::plain(&self.outline), vec![true; self.outline.segments.len()]);
        let rebuilt = Mix { rebuilt: all.clone(), ..plain.clone() };
        let recomputed = Mix { recomputed: self.outline.outermost(), ..plain.clone() };
        let offloaded = Mix { offloaded: all, ..plain.clone() };
        let mixes = [(&plain, false), (&rebuilt, false), (&recomputed, false), (&offloaded, false)];
        let paged = [(&plain, true), (&rebuilt, true), (&recomputed, true)];
        let ways = self.micro_batches().into_iter().flat_map(|micro_batch| {
            mixes.into_iter().chain(paged).map(move |(mix, paged)| Way { micro_batch, mix: mix.clone(), paged })
        });
        ways.filter(|way| self.admits(way)).collect()
    }

    fn can_cut(&self) -> bool {
        let mut cut = self.standard_ways().into_iter().filter(|way| way.micro_batch < self.request.group);
        cut.any(|way| self.estimate(&way).need <= self.request.budget)
    }

    /// Mixes that are searched for, at the sizes of micro-batch where one could win.
    fn searched_ways(&self, standard: &[(Way, Estimate)]) -> Vec<Way> {
        let sizes = self.micro_batches();
        let fits_plainly = |size: usize| {
            standard
                .iter()
                .any(|(way, _)| way.micro_batch == size && !way.paged && way.mix == Mix::plain(&self.outline))
        };
        let mut wanted = vec![sizes[sizes.len() - 1]];
        if sizes.len() > 1 && !self.syncs(sizes[0]) && !fits_plainly(sizes[0]) {
            wanted.push(sizes[0]);
        }
        wanted.retain(|&size| self.request.strategy.is_none() && !fits_plainly(size));
        let way = |micro_batch| Some(Way { micro_batch, mix: self.search(micro_batch)?, paged: false });
        wanted.into_iter().filter_map(way).filter(|way| self.admits(way)).collect()
    }

    fn those_that_fit(&self, ways: Vec<Way>) -> Vec<(Way, Estimate)> {
        let estimated = ways.into_iter().map(|way| (self.estimate(&way), way));
        estimated
            .filter(|(estimate, _)| estimate.need <= self.request.budget)
            .map(|(estimate, way)| (way, estimate))
            .collect()
    }

    /// Without `searches`, it is quick, and its way may be slower.
    pub(crate) fn choose(&self, searches: bool) -> Result<(Way, Plan)> {
        self.request.check()?;
        self.check_exact()?;
        let mut ways = self.those_that_fit(self.standard_ways());
        if searches {
            ways.extend(self.those_that_fit(self.searched_ways(&ways)));
        }
        let rank = |(way, estimate): &(Way, Estimate)| {
            let has_threads = way.micro_batch < self.request.group && self.syncs(way.micro_batch);
            let handicap = HANDICAP.powi(i32::from(way.paged || has_threads) + i32::from(estimate.filed_bytes > 0));
            // Of equally fast ways, the plainest.
            (estimate.seconds * handicap, self.strategy_of(way), Reverse(way.micro_batch))
        };
        let fastest = ways.into_iter().min_by(|first, second| {
            let ((seconds, strategy, size), (other_seconds, other_strategy, other_size)) = (rank(first), rank(second));
            seconds.total_cmp(&other_seconds).then((strategy, size).cmp(&(other_strategy, other_size)))
        });
        let (way, estimate) = fastest.ok_or_else(|| self.refusal())?;
        let plan = self.describe(&way, &estimate);
        Ok((way, plan))
    }

    fn notes(&self, whole_fits: bool) -> Vec<String> {
        let (request, train) = (self.request, &self.measured.train);
        let wanted_cut = !whole_fits || request.micro_batch.is_some_and(|images| images < request.group);
        let cutting = self.obstacle().filter(|_| wanted_cut).map(|why| format!("Groups are left uncut, because {why}"));
        let obstacle = train.rebuild_obstacle.as_ref().filter(|_| !whole_fits);
        cutting.into_iter().chain(obstacle.map(|why| format!("Activations are not rebuilt, because {why}"))).collect()
    }

    fn check_for_cutting(&self) -> Check {
        let (request, train) = (self.request, &self.measured.train);
        let fits = |&images: &usize| request.base(self.measured) + train.working_of(images) <= request.ceiling();
        let images = CHECK_SIZES.into_iter().find(fits);
        Check { images, limits: Limits { ceiling: request.ceiling(), reserve: train.surge_of(images.unwrap_or(1)) } }
    }

    fn describe(&self, way: &Way, estimate: &Estimate) -> Plan {
        let (request, Way { micro_batch, mix, paged }) = (self.request, way);
        let whole = self.estimate(&Way { micro_batch: request.group, mix: Mix::plain(&self.outline), paged: false });
        // Evaluation keeps to half of what the step takes, so that it does not set the peak.
        let eval_room = estimate.peak.saturating_sub(request.base(self.measured)) / 2;
        let segment = |(at, module): (usize, &String)| Segment {
            module: module.clone(),
            rebuilds: mix.rebuilt[at],
            offloads: mix.offloaded[at],
            forward_window: estimate.schedule.forward_windows[at],
            backward_window: estimate.schedule.backward_windows[at],
        };
        let mut segments: Vec<_> = self.outline.segments.iter().enumerate().map(segment).collect();
        if !mix.offloaded.contains(&true) {
            // Each costs a hook per step, and without windows only a change of strategy needs one.
            segments.dedup_by_key(|segment| segment.rebuilds);
            segments.retain(|_| mix.rebuilt.contains(&true));
        }
        let chosen = |names: &mut dyn Iterator<Item = &String>, choices: &[bool]| {
            names.zip(choices).filter(|(_, is_chosen)| **is_chosen).map(|(name, _)| name.clone()).collect()
        };
        let calls = &self.measured.train.trace.calls;
        Plan {
            strategy: self.strategy_of(way),
            group: request.group,
            micro_batch: *micro_batch,
            sync_batch_norm: self.syncs(*micro_batch),
            network: if self.gathers(*micro_batch) { self.measured.train.network.clone() } else { Vec::new() },
            keys_draws: self.cutting.drawn.is_some(),
            rebuilt: chosen(&mut self.outline.segments.iter(), &mix.rebuilt),
            recomputed: chosen(&mut self.outline.blocks.iter().map(|block| &calls[block.call].module), &mix.recomputed),
            offloaded: chosen(&mut self.outline.segments.iter(), &mix.offloaded),
            segments,
            limits: estimate.limits,
            check: self.check_for_cutting(),
            eval_batch: (eval_room / with_margin(self.evaluation_peak).max(1)).clamp(1, request.batch as u64) as usize,
            peak_bytes: estimate.peak,
            whole_peak_bytes: whole.peak,
            offloaded_bytes: if *paged { 0 } else { estimate.moved_bytes },
            paged_bytes: if *paged { estimate.moved_bytes } else { 0 },
            filed_bytes: estimate.filed_bytes,
            host_bytes: estimate.host_bytes,
            file_bytes: estimate.file_bytes,
            step_seconds: estimate.seconds,
            whole_step_seconds: whole.seconds,
            notes: self.notes(whole.need <= request.budget),
        }
    }
}

pub fn plan(request: &Request, measured: &Measurements) -> Result<Plan> {
    Estimator::new(request, measured).choose(true).map(|(_, plan)| plan)
}

/// A plan that treats the whole model alike. It takes a hundredth of the time to find, for weighing many requests.
pub fn rough_plan(request: &Request, measured: &Measurements) -> Result<Plan> {
    Estimator::new(request, measured).choose(false).map(|(_, plan)| plan)
}

/// The plan that follows an earlier one's method, if that is for the same group, is exact, and fits.
pub(crate) fn plan_by(request: &Request, measured: &Measurements, method: &Method) -> Option<Plan> {
    let forced = Request { micro_batch: Some(method.micro_batch.max(1)), ..request.unforced() };
    let estimator = Estimator::new(&forced, measured);
    if method.group != request.group || estimator.micro_batches() != [method.micro_batch] {
        return None;
    }
    let choices = |names: Vec<&String>, chosen: &[String]| {
        let choices: Vec<_> = names.iter().map(|name| chosen.contains(name)).collect();
        chosen.iter().all(|name| names.contains(&name)).then_some(choices)
    };
    let (outline, calls) = (&estimator.outline, &measured.train.trace.calls);
    let mix = Mix {
        rebuilt: choices(outline.segments.iter().collect(), &method.rebuilt)?,
        offloaded: choices(outline.segments.iter().collect(), &method.offloaded)?,
        recomputed: choices(
            outline.blocks.iter().map(|block| &calls[block.call].module).collect(),
            &method.recomputed,
        )?,
    };
    let way = Way { micro_batch: method.micro_batch, mix, paged: method.paged };
    let estimate = estimator.estimate(&way);
    (estimator.admits(&way) && estimate.need <= request.budget).then(|| estimator.describe(&way, &estimate))
}

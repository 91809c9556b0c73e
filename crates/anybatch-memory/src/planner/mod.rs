//! Chooses the fastest exact way to run a step in a budget.

mod estimate;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use self::estimate::{Estimate, Way, with_margin};
use crate::pager::Backing;
use crate::{Bytes, Coupling, Error, MIB, Measurements, Method, Plan, Result, Strategy};

/// Kept free for what probes cannot see, such as kernels compiled for other batch sizes.
pub(crate) const SAFETY: u64 = 48 * MIB;
/// A suggested budget is this much above the need, since measurements vary a little from run to run.
const REPEATABILITY: u64 = 24 * MIB;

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
}

impl Request {
    /// The most that usage may be planned to reach.
    pub fn ceiling(&self) -> u64 {
        self.budget.saturating_sub(SAFETY)
    }

    pub(crate) fn unforced(&self) -> Self {
        Self { strategy: None, micro_batch: None, ..self.clone() }
    }

    fn strategy_of(&self, measured: &Measurements, way: Way<'_>) -> Strategy {
        match way {
            Way { paged: true, .. } => Strategy::Page,
            Way { recomputed: [_, ..], .. } => Strategy::Recompute,
            // Micro-batches that meet save nothing unless they are paged, so they go by that name.
            Way { micro_batch, .. } if micro_batch < self.group && self.meets(measured, micro_batch) => Strategy::Page,
            Way { micro_batch, .. } if micro_batch < self.group => Strategy::Split,
            Way { .. } => self.strategy.filter(|&forced| forced == Strategy::Split).unwrap_or(Strategy::Whole),
        }
    }

    /// Left to choose, the planner cuts a group evenly.
    fn micro_batches(&self, measured: &Measurements) -> Vec<usize> {
        let group = self.group;
        let largest = if self.strategy == Some(Strategy::Split) { (group - 1).max(1) } else { group };
        match (&measured.train.coupling, self.micro_batch) {
            (Coupling::Unknown(_), _) => vec![group],
            (_, Some(images)) => vec![images.min(group)],
            (_, None) => (1..=largest).filter(|&size| group.div_ceil(group.div_ceil(size)) == size).collect(),
        }
    }

    /// Every exact way that agrees with what was forced.
    fn ways<'a>(&self, measured: &Measurements, by_worth: &'a [usize]) -> Vec<(Way<'a>, Estimate)> {
        let mut ways = Vec::new();
        for micro_batch in self.micro_batches(measured) {
            let meets = self.meets(measured, micro_batch);
            // Other micro-batches draw between a block's start and its dropout, so a second run could not repeat it.
            let most = if meets && measured.train.random { 0 } else { by_worth.len() };
            let fewest = if self.strategy == Some(Strategy::Recompute) { by_worth.len() } else { 0 };
            for (blocks, paged) in (fewest..=most).flat_map(|blocks| [(blocks, false), (blocks, true)]) {
                let way = Way { micro_batch, recomputed: &by_worth[..blocks], paged };
                let strategy = self.strategy_of(measured, way);
                if self.strategy.is_none_or(|forced| forced == strategy && paged == (forced == Strategy::Page)) {
                    ways.push((way, self.estimate(measured, way)));
                }
            }
        }
        ways
    }

    /// `u64::MAX` if what was forced cannot run exactly.
    pub fn smallest_budget(&self, measured: &Measurements) -> u64 {
        let by_worth = measured.train.blocks_by_worth();
        self.ways(measured, &by_worth).iter().map(|(_, estimate)| estimate.need).min().unwrap_or(u64::MAX)
    }

    /// Refuses choices that contradict one another.
    pub fn check(&self) -> Result<()> {
        match (self.strategy, self.micro_batch) {
            (Some(Strategy::Whole), Some(images)) if images < self.group => Err(Error::Refused(format!(
                "--strategy whole runs a group of {} at once, but --micro-batch is {images}; drop one of them",
                self.group
            ))),
            _ => Ok(()),
        }
    }

    fn check_exact(&self, measured: &Measurements) -> Result<()> {
        if let (Coupling::Unknown(why), true) = (&measured.train.coupling, self.shared) {
            return Err(Error::Refused(format!(
                "a group cannot be cut between ranks, because {why}; choose a --group that leaves whole groups on each"
            )));
        }
        let splits = self.strategy == Some(Strategy::Split) && self.micro_batch.unwrap_or(1) < self.group;
        let why = match (&measured.train.coupling, self.smallest_budget(measured)) {
            (Coupling::BatchNorm, _) if splits => "BatchNorm would see only a micro-batch",
            (Coupling::Unknown(why), _) if splits => why,
            (_, u64::MAX) if measured.train.blocks.is_empty() => "no module of the model can be run twice to any gain",
            (_, u64::MAX) => "random layers cannot be run twice in micro-batches that meet",
            _ => return Ok(()),
        };
        let strategy = self.strategy.unwrap_or(Strategy::Whole);
        Err(Error::Refused(format!("--strategy {strategy} would not give this step's gradient: {why}; use auto")))
    }

    fn refusal(&self, measured: &Measurements) -> Error {
        let suggest = |request: &Self| Bytes(request.smallest_budget(measured) + REPEATABILITY).as_flag();
        let otherwise = match &measured.train.coupling {
            _ if self.unforced().smallest_budget(measured) < self.smallest_budget(measured) => {
                format!(", or {} without --strategy and --micro-batch", suggest(&self.unforced()))
            }
            Coupling::Unknown(why) if self.group > 1 => format!(". The group cannot be cut, because {why}"),
            _ => String::new(),
        };
        let working = measured.train.working_of(1);
        let rest = (self.smallest_budget(measured) + REPEATABILITY).saturating_sub(self.base(measured) + working);
        Error::Refused(format!(
            "no plan fits in {}: PyTorch and the model take {} between steps, {} more is set aside, the largest \
             operation on one image takes {}, and the rest of the step and a margin {}. The smallest budget that fits \
             is --memory {}{otherwise}",
            Bytes(self.budget),
            Bytes(measured.fixed),
            Bytes(self.set_aside),
            Bytes(working),
            Bytes(rest),
            suggest(self),
        ))
    }

    fn notes(&self, measured: &Measurements, micro_batch: usize, whole_fits: bool) -> Vec<String> {
        let wanted_cut = !whole_fits || self.micro_batch.is_some_and(|images| images < self.group);
        match &measured.train.coupling {
            Coupling::Unknown(why) if wanted_cut => vec![format!("Groups are left uncut, because {why}")],
            _ if measured.train.random && micro_batch < self.group => {
                vec!["Dropout and other random layers draw other numbers in micro-batches than in a whole group".into()]
            }
            _ => Vec::new(),
        }
    }
}

pub fn plan(request: &Request, measured: &Measurements) -> Result<Plan> {
    request.check()?;
    request.check_exact(measured)?;
    let by_worth = measured.train.blocks_by_worth();
    let mut fitting = request.ways(measured, &by_worth);
    fitting.retain(|(_, estimate)| estimate.need <= request.budget);
    // Of equally fast ways, the plainest.
    let intricacy = |way: &Way<'_>| (request.strategy_of(measured, *way), Reverse(way.micro_batch));
    let fastest = fitting.into_iter().min_by(|(way, estimate), (other_way, other)| {
        estimate.seconds.total_cmp(&other.seconds).then(intricacy(way).cmp(&intricacy(other_way)))
    });
    let (way, estimate) = fastest.ok_or_else(|| request.refusal(measured))?;
    Ok(describe(request, measured, way, &estimate))
}

/// The plan that follows an earlier one's method, if that is for the same group, is exact, and fits.
pub(crate) fn plan_by(request: &Request, measured: &Measurements, method: &Method) -> Option<Plan> {
    let index = |name: &String| measured.train.blocks.iter().position(|block| block.module == *name);
    let recomputed = method.recomputed.iter().map(index).collect::<Option<Vec<_>>>()?;
    let forced = Request { micro_batch: Some(method.micro_batch.max(1)), ..request.unforced() };
    if method.group != request.group || forced.micro_batches(measured) != [method.micro_batch] {
        return None;
    }
    let way = Way { micro_batch: method.micro_batch, recomputed: &recomputed, paged: method.paged };
    let estimate = request.estimate(measured, way);
    (estimate.need <= request.budget).then(|| describe(request, measured, way, &estimate))
}

fn describe(request: &Request, measured: &Measurements, way: Way<'_>, estimate: &Estimate) -> Plan {
    let whole = request.estimate(measured, Way { micro_batch: request.group, recomputed: &[], paged: false });
    // Evaluation keeps to half of what the step takes, so that it does not set the peak.
    let eval_room = estimate.peak.saturating_sub(request.base(measured)) / 2;
    let mut recomputed = way.recomputed.to_vec();
    recomputed.sort_unstable();
    Plan {
        strategy: request.strategy_of(measured, way),
        group: request.group,
        micro_batch: way.micro_batch,
        meets: request.meets(measured, way.micro_batch),
        recomputed: recomputed.into_iter().map(|block| measured.train.blocks[block].module.clone()).collect(),
        limits: estimate.limits,
        eval_batch: (eval_room / with_margin(measured.evaluate.peak).max(1)).clamp(1, request.batch as u64) as usize,
        peak_bytes: estimate.peak,
        whole_peak_bytes: whole.peak,
        paged_bytes: estimate.paged_bytes,
        filed_bytes: estimate.filed_bytes,
        file_bytes: estimate.file_bytes,
        step_seconds: estimate.seconds,
        whole_step_seconds: whole.seconds,
        notes: request.notes(measured, way.micro_batch, whole.need <= request.budget),
    }
}

//! Chooses the fastest exact way to run a step in a budget, from one image's measurements.

use crate::pager::Limits;
use crate::{Bytes, Error, MIB, Measurements, Plan, Result, Strategy};

/// Kept free for what probes cannot see, such as kernels compiled for other batch sizes.
const SAFETY: u64 = 48 * MIB;
/// A suggested budget is this much above the need, since measurements vary a little from run to run.
const REPEATABILITY: u64 = 24 * MIB;
/// A waiting micro-batch's stack, its autograd graph and its thread's kernel caches.
const MICRO_BATCH_OVERHEAD: u64 = 4 * MIB;
/// One operation may take this share of the room. More would evict tensors that are about to be used.
const OPERATION_SHARE: f64 = 0.4;

#[derive(Clone, Debug)]
pub struct Request {
    pub batch: usize,
    pub group: usize,
    pub budget: u64,
    /// Bytes that the rest of the program will take out of the budget, such as the loader's.
    pub set_aside: u64,
    pub strategy: Option<Strategy>,
    pub micro_batch: Option<usize>,
}

/// Workspace does not grow exactly in step with the batch.
fn with_margin(bytes: u64) -> u64 {
    bytes + bytes / 16
}

impl Request {
    /// The most that usage may be planned to reach.
    pub fn ceiling(&self) -> u64 {
        self.budget.saturating_sub(SAFETY)
    }

    fn base(&self, measured: &Measurements) -> u64 {
        measured.fixed + self.set_aside
    }

    fn whole_peak(&self, measured: &Measurements) -> u64 {
        self.base(measured) + (self.group as u64 * measured.train.peak).max(measured.evaluate.peak)
    }

    fn whole_need(&self, measured: &Measurements) -> u64 {
        self.base(measured) + with_margin(self.whole_peak(measured) - self.base(measured)) + SAFETY
    }

    /// What stays on the device however much is paged.
    fn unpaged(&self, measured: &Measurements, micro_batch: usize) -> u64 {
        let micro_batches = self.group.div_ceil(micro_batch) as u64;
        self.base(measured) + micro_batches * MICRO_BATCH_OVERHEAD + self.group as u64 * measured.train.unpageable
    }

    fn page_need(&self, measured: &Measurements, micro_batch: usize) -> u64 {
        let step = self.unpaged(measured, micro_batch) + with_margin(micro_batch as u64 * measured.train.working);
        step.max(self.base(measured) + with_margin(measured.evaluate.peak)) + SAFETY
    }

    pub(crate) fn unforced(&self) -> Self {
        Self { strategy: None, micro_batch: None, ..self.clone() }
    }

    fn may_run_whole(&self) -> bool {
        self.strategy != Some(Strategy::Page) && self.micro_batch.is_none_or(|images| images >= self.group)
    }

    /// The micro-batch sizes that paging may use, smallest first. Left to choose, it cuts a group evenly.
    fn micro_batches(&self) -> Vec<usize> {
        match (self.strategy, self.micro_batch) {
            (Some(Strategy::Whole), _) => Vec::new(),
            (_, Some(images)) => vec![images.min(self.group)],
            (_, None) => {
                (1..=self.group).filter(|&size| self.group.div_ceil(self.group.div_ceil(size)) == size).collect()
            }
        }
    }

    pub fn smallest_budget(&self, measured: &Measurements) -> u64 {
        let paged = self.micro_batches().into_iter().map(|images| self.page_need(measured, images));
        paged.chain(self.may_run_whole().then(|| self.whole_need(measured))).min().unwrap_or(u64::MAX)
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

    fn refusal(&self, measured: &Measurements) -> Error {
        let suggest = |request: &Self| Bytes(request.smallest_budget(measured) + REPEATABILITY).as_flag();
        let unforced = self.unforced();
        let otherwise = if unforced.smallest_budget(measured) < self.smallest_budget(measured) {
            format!(", or {} without --strategy and --micro-batch", suggest(&unforced))
        } else {
            String::new()
        };
        Error::Refused(format!(
            "no plan fits in {}: PyTorch, the model and its optimizer take {}, the data {}, and the largest operation \
             on one image {}. The smallest budget that fits is --memory {}{otherwise}",
            Bytes(self.budget),
            Bytes(measured.fixed),
            Bytes(self.set_aside),
            Bytes(measured.train.working),
            suggest(self),
        ))
    }
}

pub fn plan(request: &Request, measured: &Measurements) -> Result<Plan> {
    request.check()?;
    let Request { batch, group, budget, .. } = *request;
    let (base, ceiling) = (request.base(measured), request.ceiling());
    let whole_peak = request.whole_peak(measured);
    // Evaluation takes no more than the step does, so it never sets the peak.
    let eval_room = whole_peak.min(ceiling).saturating_sub(base);
    let eval_batch = (eval_room / with_margin(measured.evaluate.peak).max(1) / 2).clamp(1, batch as u64) as usize;
    let whole = Plan {
        strategy: Strategy::Whole,
        group,
        micro_batch: group,
        eval_batch,
        limits: None,
        peak_bytes: whole_peak,
        whole_peak_bytes: whole_peak,
        paged_bytes: 0,
    };
    if request.may_run_whole() && request.whole_need(measured) <= budget {
        return Ok(whole);
    }

    let mut fitting = request.micro_batches();
    fitting.retain(|&images| request.page_need(measured, images) <= budget);
    let room = |images| ceiling.saturating_sub(request.unpaged(measured, images));
    let is_comfortable =
        |&&images: &&usize| (images as u64 * measured.train.working) as f64 <= OPERATION_SHARE * room(images) as f64;
    let &micro_batch =
        fitting.iter().rfind(is_comfortable).or(fitting.first()).ok_or_else(|| request.refusal(measured))?;
    let reserve = with_margin(micro_batch as u64 * measured.train.surge);
    let paged_a_group = (group as u64 * measured.train.peak).saturating_sub(room(micro_batch).saturating_sub(reserve));
    Ok(Plan {
        strategy: Strategy::Page,
        micro_batch,
        limits: Some(Limits { ceiling, reserve }),
        peak_bytes: whole_peak.min(ceiling),
        paged_bytes: paged_a_group * batch as u64 / group as u64,
        ..whole
    })
}

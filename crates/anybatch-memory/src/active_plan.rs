//! A plan in force: it holds the allocator to the budget, and gives way when memory runs out all the same.

use crate::allocator::{self, Lease};
use crate::out_of_memory::may_have_other_causes;
use crate::planner::{SAFETY, plan_by};
use crate::{Bytes, Error, Measurements, Method, Phase, Plan, Request, Result, plan, rough_plan};

/// A plan that is kept for a resumed run is worth a word if it takes this many times as long as the fastest.
const NOTABLY_SLOWER: f64 = 1.1;
/// After a repeated failure, a step gets this fraction of the room that it had.
const REPLAN_TO: f64 = 0.7;
/// An error that may not be about memory is tried again at most this often.
const MOST_AMBIGUOUS_RETRIES: u32 = 3;
/// Each manner of cutting can prove inexact once, here or on another rank. Past this, cutting is not the cause.
const MOST_INEXACT_RETRIES: u32 = 16;
/// Tensors are refused this far below the budget. The rest of [`SAFETY`] is theirs, if a plan was too hopeful.
pub(crate) const REFUSAL_MARGIN: u64 = SAFETY / 3;

/// What runs steps by a plan. A step that fails changes nothing.
pub trait Executor {
    /// Bytes that count against the budget now.
    fn usage(&mut self) -> Result<u64>;
    fn free_caches(&mut self) -> Result<()>;
    /// From now on, steps follow this plan.
    fn adopt(&mut self, plan: &Plan) -> Result<()>;
}

pub struct ActivePlan {
    /// Its budget is what plans are made for, which replanning lowers.
    request: Request,
    measured: Measurements,
    plan: Plan,
    /// The user's.
    budget: u64,
    /// `None` on a device whose own allocator keeps the budget.
    lease: Option<Lease>,
    failures_in_a_row: u32,
}

impl Request {
    /// Take this before measuring, so that probes allocate as steps will.
    pub fn lease(&self) -> Option<Lease> {
        self.backing.host.is_none().then(|| Lease::new(self.ceiling()))
    }
}

impl ActivePlan {
    pub fn new(request: Request, measured: Measurements, lease: Option<Lease>) -> Result<Self> {
        let plan = plan(&request, &measured)?;
        let active = Self { budget: request.budget, request, measured, plan, lease, failures_in_a_row: 0 };
        active.enforce(false);
        Ok(active)
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    pub fn request(&self) -> &Request {
        &self.request
    }

    pub fn measured(&self) -> &Measurements {
        &self.measured
    }

    /// Goes back to an earlier method where that still fits, unless the user forced a way.
    pub fn keep(&mut self, method: &Method) {
        let is_free = self.request.strategy.is_none() && self.request.micro_batch.is_none();
        let Some(mut kept) = plan_by(&self.request, &self.measured, method).filter(|_| is_free) else { return };
        if kept.step_seconds > NOTABLY_SLOWER * self.plan.step_seconds {
            kept.notes.push(format!(
                "The checkpoint's plan is kept, so that floating-point rounding stays the same; --strategy {} would \
                 be {:.1}x as fast",
                self.plan.strategy,
                kept.step_seconds / self.plan.step_seconds
            ));
        }
        self.plan = kept;
    }

    /// A rough plan for another request, under the same measurements.
    pub fn what_if(&self, change: impl FnOnce(&mut Request, &mut Measurements)) -> Result<Plan> {
        let (mut request, mut measured) = (self.request.unforced(), self.measured.clone());
        change(&mut request, &mut measured);
        rough_plan(&request, &measured)
    }

    /// Does `work` within the budget. If memory runs out, or cutting proves inexact, it replans and does it again, and
    /// tells `warn`.
    pub fn run<E: Executor + ?Sized, T>(
        &mut self,
        executor: &mut E,
        phase: Phase,
        mut work: impl FnMut(&mut E, &Plan) -> Result<T>,
        mut warn: impl FnMut(String),
    ) -> Result<T> {
        let mut inexact_retries = 0;
        loop {
            self.enforce(true);
            let outcome = work(executor, &self.plan);
            self.enforce(false);
            match outcome {
                Err(Error::OutOfMemory(cause)) => {
                    executor.free_caches()?;
                    allocator::trim();
                    self.failures_in_a_row += 1;
                    warn(format!("memory ran out; {}", self.recover(executor.usage()?, phase, &cause)?));
                }
                Err(Error::Inexact(why)) if inexact_retries == MOST_INEXACT_RETRIES => return Err(Error::Failed(why)),
                Err(Error::Inexact(why)) => {
                    inexact_retries += 1;
                    let train = &mut self.measured.train;
                    // If only the network was cut, cutting the loss with it has yet to be tried.
                    if self.plan.network.is_empty() || train.loss_obstacle.is_some() {
                        train.loss_obstacle = Some(why);
                    }
                    if !self.plan.network.is_empty() {
                        train.network.clear();
                    }
                    self.plan = plan(&self.request, &self.measured)?;
                    self.plan.notes.iter().cloned().for_each(&mut warn);
                }
                outcome => {
                    self.failures_in_a_row = 0;
                    return outcome;
                }
            }
            executor.adopt(&self.plan)?;
        }
    }

    /// While enforced, a CPU tensor that would pass the budget fails to allocate, and can be recovered from.
    fn enforce(&self, enforced: bool) {
        if let Some(lease) = &self.lease {
            lease.set_limits(self.request.ceiling(), enforced.then(|| self.budget.saturating_sub(REFUSAL_MARGIN)));
        }
    }

    /// Freeing caches may be enough the first time. After that it plans for less and less. Says what comes next.
    fn recover(&mut self, usage: u64, phase: Phase, cause: &str) -> Result<String> {
        match (phase, self.failures_in_a_row) {
            (_, 1) => {}
            (_, tries) if tries > MOST_AMBIGUOUS_RETRIES && may_have_other_causes(cause) => {
                return Err(Error::Failed(format!(
                    "{cause}. cuDNN says this when memory runs out, but {MOST_AMBIGUOUS_RETRIES} retries with smaller \
                     plans did not help; try --precision fp32, or a PyTorch build that supports this GPU"
                )));
            }
            (Phase::Train, _) => self.replan(usage, cause)?,
            (Phase::Evaluate, _) if self.plan.eval_batch == 1 => return Err(self.exhausted(cause)),
            (Phase::Evaluate, _) => self.plan.eval_batch /= 2,
        }
        Ok(match phase {
            Phase::Train => format!("doing the same batch again: {}", self.plan.summary()),
            Phase::Evaluate => format!("evaluating again, in batches of {}", self.plan.eval_batch),
        })
    }

    /// `usage` is what is in use now, with the step undone.
    fn replan(&mut self, usage: u64, cause: &str) -> Result<()> {
        // The process may have grown since it was measured.
        self.measured.fixed = self.measured.fixed.max(usage.saturating_sub(self.request.set_aside));
        let unforced = self.request.unforced();
        let base = unforced.base(&self.measured);
        let room = (self.plan.peak_bytes.saturating_sub(base) as f64 * REPLAN_TO) as u64;
        let budget = (base + room + SAFETY).max(unforced.smallest_budget(&self.measured));
        if budget >= self.request.budget {
            return Err(self.exhausted(cause));
        }
        self.request = Request { budget, ..unforced };
        self.plan = plan(&self.request, &self.measured)?;
        Ok(())
    }

    fn exhausted(&self, cause: &str) -> Error {
        Error::Failed(format!(
            "out of memory even with the smallest plan ({}); raise --memory from {}, or stop other programs that use \
             the device. The cause: {cause}",
            self.plan.summary(),
            Bytes(self.budget)
        ))
    }
}

//! A plan in force: it holds the allocator to the budget, and gives way when memory runs out all the same.

use crate::allocator::{self, Lease};
use crate::planner::{SAFETY, plan_by};
use crate::{Bytes, Coupling, Error, Measurements, Method, Plan, Request, Result, plan};

/// A plan that is kept for a resumed run is worth a word if it takes this many times as long as the fastest.
const NOTABLY_SLOWER: f64 = 1.1;
/// After a repeated failure, a step gets this share of the room that it had.
const RETREAT_TO: f64 = 0.7;
/// Tensors are refused this far below the budget. The rest of [`SAFETY`] is theirs, if a plan was too hopeful.
const REFUSAL_MARGIN: u64 = SAFETY / 3;

pub struct ActivePlan {
    /// Its budget is what plans are made for, which retreats lower.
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
                "This is the checkpoint's plan, which rounds as before; --strategy {} would be {:.1}x as fast",
                self.plan.strategy,
                kept.step_seconds / self.plan.step_seconds
            ));
        }
        self.plan = kept;
    }

    /// The plan for another request, under the same measurements.
    pub fn what_if(&self, change: impl FnOnce(&mut Request, &mut Measurements)) -> Result<Plan> {
        let (mut request, mut measured) = (self.request.unforced(), self.measured.clone());
        change(&mut request, &mut measured);
        plan(&request, &measured)
    }

    /// While enforced, a CPU tensor that would pass the budget fails to allocate, and can be recovered from.
    pub fn enforce(&self, enforced: bool) {
        if let Some(lease) = &self.lease {
            lease.set_limits(self.request.ceiling(), enforced.then(|| self.budget.saturating_sub(REFUSAL_MARGIN)));
        }
    }

    /// Plans again, now that cutting a group is known to be inexact.
    pub fn forbid_cutting(&mut self, why: String) -> Result<()> {
        self.measured.train.coupling = Coupling::Unknown(why);
        self.plan = plan(&self.request, &self.measured)?;
        Ok(())
    }

    pub fn succeeded(&mut self) {
        self.failures_in_a_row = 0;
    }

    fn note_failure(&mut self) {
        allocator::trim();
        self.failures_in_a_row += 1;
    }

    /// After a step ran out of memory: frees caches the first time, and then plans for less and less.
    /// `usage` is what is in use now, with the step undone.
    pub fn replan(&mut self, usage: u64, cause: &str) -> Result<()> {
        self.note_failure();
        if self.failures_in_a_row == 1 {
            return Ok(());
        }
        // The process may have grown since it was measured.
        self.measured.fixed = self.measured.fixed.max(usage.saturating_sub(self.request.set_aside));
        let unforced = self.request.unforced();
        let base = unforced.base(&self.measured);
        let room = (self.plan.peak_bytes.saturating_sub(base) as f64 * RETREAT_TO) as u64;
        let budget = (base + room + SAFETY).max(unforced.smallest_budget(&self.measured));
        if budget >= self.request.budget {
            return Err(self.exhausted(cause));
        }
        self.request = Request { budget, ..unforced };
        self.plan = plan(&self.request, &self.measured)?;
        Ok(())
    }

    /// The same after evaluation ran out.
    pub fn replan_in_evaluation(&mut self, cause: &str) -> Result<()> {
        self.note_failure();
        if self.failures_in_a_row == 1 {
            return Ok(());
        }
        if self.plan.eval_batch == 1 {
            return Err(self.exhausted(cause));
        }
        self.plan.eval_batch /= 2;
        Ok(())
    }

    fn exhausted(&self, cause: &str) -> Error {
        Error::Failed(format!(
            "out of memory even with the smallest plan ({}); raise --memory from {}, or free what else uses the \
             device. The cause: {cause}",
            self.plan.summary(),
            Bytes(self.budget)
        ))
    }
}

//! Finds out what a model needs by running it on one image, without leaving the budget.

use serde::{Deserialize, Serialize};

use crate::pager::Limits;
use crate::planner::Request;
use crate::{Result, allocator};

/// What one image needs, in bytes beyond what the process held before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// The most alive at once when nothing is paged.
    pub peak: u64,
    /// The most that one operation needs at once: inputs, outputs and workspace. Paging cannot go below it.
    pub working: u64,
    /// The most that one operation adds: outputs and workspace.
    pub surge: u64,
    /// The most alive at once in storages too small to page.
    pub unpageable: u64,
    pub operations: u64,
    /// Time inside operations.
    pub seconds: f64,
}

impl Profile {
    /// An upper bound for `factor` times the pixels, since no operation's memory grows faster than they do.
    fn scaled(self, factor: f64) -> Self {
        let scale = |bytes: u64| (bytes as f64 * factor) as u64;
        Self {
            peak: scale(self.peak),
            working: scale(self.working),
            surge: scale(self.surge),
            seconds: self.seconds * factor,
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Train,
    Evaluate,
}

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub phase: Phase,
    /// What to divide the image's sides by.
    pub shrink: u32,
    pub limits: Limits,
}

/// A model and its hardest input: the largest shape, with the most objects.
pub trait Workload {
    /// Bytes that count against the budget now.
    fn usage(&mut self) -> Result<u64>;
    /// The share of the full image's pixels that a probe with this `shrink` has.
    fn pixel_share(&self, phase: Phase, shrink: u32) -> f64;
    /// Runs one image under a metering pager, and leaves the model as it was.
    fn probe(&mut self, probe: Probe) -> Result<Profile>;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurements {
    /// Bytes in use between steps: libraries, weights, gradients, the optimizer's state and the weight average.
    pub fixed: u64,
    pub train: Profile,
    pub evaluate: Profile,
}

/// Probes at a quarter of the size, and at a half if that leaves doubt, to learn whether the full size is safe to try.
/// If it is not, the result is a bound from the smaller probe, for the planner to refuse with.
pub fn measure(workload: &mut dyn Workload, request: &Request) -> Result<Measurements> {
    let ceiling = request.ceiling();
    let mut probe = |shrink, surge: u64| -> Result<Measurements> {
        // Once the model alone is over the budget, all that is left is to say how much would do.
        let ceiling = if workload.usage()? > ceiling { u64::MAX / 2 } else { ceiling };
        let mut profile = |phase| -> Result<Profile> {
            let share = workload.pixel_share(phase, shrink);
            let limits = Limits { ceiling, reserve: (surge as f64 * share) as u64 };
            Ok(workload.probe(Probe { phase, shrink, limits })?.scaled(1.0 / share))
        };
        let (train, evaluate) = (profile(Phase::Train)?, profile(Phase::Evaluate)?);
        allocator::trim();
        Ok(Measurements { fixed: workload.usage()?, train, evaluate })
    };
    let fits = |bound: &Measurements| request.unforced().smallest_budget(bound) <= request.budget;

    // The first run also pays for what libraries set up once, which must not be scaled with the pixels.
    probe(4, 0)?;
    let mut bound = probe(4, 0)?;
    if !fits(&bound) && (bound.fixed > ceiling || bound.fixed + bound.train.working / 4 <= ceiling) {
        bound = probe(2, bound.train.surge)?;
    }
    if fits(&bound) { probe(1, bound.train.surge) } else { Ok(bound) }
}

//! Why there is no plan, and what would give one.

use super::estimate::Estimator;
use crate::{Bytes, Coupling, Error, MIB, Request, Result, Strategy};

/// A suggested budget is this much above the need, since measurements vary a little from run to run.
const REPEATABILITY: u64 = 24 * MIB;

impl Request {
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
}

impl Estimator<'_> {
    pub(super) fn check_exact(&self) -> Result<()> {
        let (request, train) = (self.request, &self.measured.train);
        if let Some(why) = self.obstacle().filter(|_| request.shared) {
            return Err(Error::Refused(format!(
                "a group cannot be cut between ranks, because {why}; choose a --group that leaves whole groups on \
                 each rank"
            )));
        }
        let Some(strategy) = request.strategy else { return Ok(()) };
        let splits = strategy == Strategy::Split && request.micro_batch.unwrap_or(1) < request.group;
        let why = match (strategy, self.obstacle(), &train.rebuild_obstacle) {
            (_, Some(why), _) if splits => why,
            _ if splits && train.coupling == Coupling::BatchNorm => "BatchNorm would see only a micro-batch",
            (Strategy::Rebuild, _, Some(why)) => why,
            (Strategy::Offload, _, Some(why)) if !train.allows_hooks => why,
            (Strategy::Recompute, ..) if self.outline.blocks.is_empty() => {
                "activation checkpointing would save memory in no module of this model"
            }
            _ if self.standard_ways().is_empty() => {
                "random layers, such as dropout, cannot be checkpointed in micro-batches with synchronised BatchNorm"
            }
            _ => return Ok(()),
        };
        Err(Error::Refused(format!(
            "--strategy {strategy} would not give this step's gradient: {why}; use --strategy auto"
        )))
    }

    pub(super) fn refusal(&self) -> Error {
        let (request, measured) = (self.request, self.measured);
        let (smallest, unforced) = (request.smallest_budget(measured), request.unforced().smallest_budget(measured));
        let suggest = |bytes: u64| Bytes(bytes + REPEATABILITY).as_flag();
        let otherwise = match self.obstacle() {
            _ if unforced < smallest => format!(", or {} without --strategy and --micro-batch", suggest(unforced)),
            Some(why) if request.group > 1 => format!(". The group cannot be cut, because {why}"),
            _ => String::new(),
        };
        let working = measured.train.working_of(1);
        let rest = (smallest + REPEATABILITY).saturating_sub(request.base(measured) + working);
        Error::Refused(format!(
            "no plan fits in {}: PyTorch and the model take {} between steps, {} more is reserved, the largest \
             operation on one image takes {}, and the rest of the step plus a safety margin takes {}. The smallest \
             budget that fits is --memory {}{otherwise}",
            Bytes(request.budget),
            Bytes(measured.fixed),
            Bytes(request.set_aside),
            Bytes(working),
            Bytes(rest),
            suggest(smallest),
        ))
    }
}

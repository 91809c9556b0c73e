//! Whether a check's figures pass.

use anybatch_core::Bytes;
use serde::{Deserialize, Serialize};

use super::checks::{Check, Precision, Strategy};
use crate::selftest::StepPlan;

/// The most memory that a strategy may take, as a multiple of the plain step's.
const SAVING_PEAK: f64 = 0.8;
const WHOLE_PEAK: f64 = 1.25;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Figures {
    /// Distances from the plain step in fp64. `None` if a value is not finite.
    pub(super) gradient_error: Option<f64>,
    pub(super) statistics_error: Option<f64>,
    pub(super) seconds: f64,
    /// The process's memory before the check, and at most during a step.
    pub(super) resting_bytes: u64,
    pub(super) peak_bytes: u64,
    /// `None` if there was no budget, or if the peak includes other processes.
    pub(super) budget_bytes: Option<u64>,
    /// To files during a step, if the kernel counts them.
    pub(super) written_bytes: Option<u64>,
    pub(super) plan: Option<StepPlan>,
}

impl Figures {
    pub(super) fn step_bytes(&self) -> u64 {
        self.peak_bytes.saturating_sub(self.resting_bytes)
    }

    pub(super) fn memory_ratio(&self, plain: &Self) -> f64 {
        self.step_bytes() as f64 / plain.step_bytes().max(1) as f64
    }
}

/// The errors that a check may have.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Limits {
    pub(super) gradient_limit: f64,
    pub(super) statistics_limit: f64,
}

impl Limits {
    /// A strategy may be a few times as far from fp64 as `plain` is. A plain step, which has no `plain`, gets the
    /// loosest limit, so that a device that computes wrongly cannot excuse a strategy.
    pub(super) fn of(precision: Precision, plain: Option<&Figures>) -> Self {
        let (factor, tightest, loosest) = match precision {
            Precision::Fp64 => (1.0, 1e-9, 1e-9),
            Precision::Fp32 => (10.0, 1e-4, 1e-3),
            // The tightest is one rounding in that format.
            Precision::Bf16 => (2.0, 2_f64.powi(-8), 5e-2),
            Precision::Fp16 => (2.0, 2_f64.powi(-11), 1e-2),
        };
        let limit = |error: Option<f64>| error.map_or(loosest, |error| (error * factor).clamp(tightest, loosest));
        Self {
            gradient_limit: limit(plain.and_then(|plain| plain.gradient_error)),
            statistics_limit: limit(plain.and_then(|plain| plain.statistics_error)),
        }
    }
}

fn inexact(what: &str, error: Option<f64>, limit: f64) -> Option<String> {
    match error {
        None => Some(format!("the {what} is not finite")),
        Some(error) => (error > limit).then(|| format!("the {what} is {error:.1e}, and the limit is {limit:.1e}")),
    }
}

/// A strategy that did nothing would be exact, and must not pass for that.
fn not_applied(check: &Check, found: &Figures, is_gpu: bool) -> Option<String> {
    let (plan, strategy) = (found.plan.as_ref()?, check.strategy);
    let evicts = matches!(strategy, Strategy::Offload | Strategy::OffloadFile | Strategy::Page);
    let writes = evicts && (!is_gpu || strategy == Strategy::OffloadFile);
    if plan.strategy != strategy.forced() || plan.micro_batch != strategy.micro_batch(check.case.size.batch) {
        Some(format!("the step ran by another plan: {}", plan.summary))
    } else if strategy == Strategy::Rebuild && plan.rebuilt == 0 {
        Some("nothing was rebuilt".into())
    } else if strategy == Strategy::Recompute && plan.recomputed == 0 {
        Some("nothing was recomputed".into())
    } else if evicts && plan.moved_bytes == 0 {
        Some("nothing left the device".into())
    } else {
        (writes && found.written_bytes == Some(0)).then(|| "nothing was written to a file".into())
    }
}

fn too_large(strategy: Strategy, found: &Figures, plain: &Figures) -> Option<String> {
    let (ratio, most) = (found.memory_ratio(plain), if strategy == Strategy::Whole { WHOLE_PEAK } else { SAVING_PEAK });
    (ratio > most).then(|| format!("the step took {ratio:.2}x the plain step's memory, and the limit is {most:.2}x"))
}

/// Why the check fails; empty if it passes. `plain` is `None` for a plain step.
pub(super) fn failures(check: &Check, found: &Figures, plain: Option<&Figures>, is_gpu: bool) -> Vec<String> {
    let limits = Limits::of(check.case.precision, plain);
    let passed_budget = found.budget_bytes.filter(|&budget| found.peak_bytes > budget);
    let reasons = [
        inexact("gradient error", found.gradient_error, limits.gradient_limit),
        inexact("statistics error", found.statistics_error, limits.statistics_limit),
        not_applied(check, found, is_gpu),
        (found.step_bytes() == 0).then(|| "the step's memory could not be seen".into()),
        plain.and_then(|plain| too_large(check.strategy, found, plain)),
        passed_budget
            .map(|budget| format!("the peak is {}, in a budget of {}", Bytes(found.peak_bytes), Bytes(budget))),
    ];
    reasons.into_iter().flatten().collect()
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::checks::list;
    use super::*;

    /// Those of a plain step in bf16.
    pub(in crate::doctor) fn plain() -> Figures {
        Figures {
            gradient_error: Some(7e-3),
            statistics_error: Some(1e-3),
            seconds: 0.5,
            resting_bytes: 500,
            peak_bytes: 1500,
            budget_bytes: None,
            written_bytes: Some(0),
            plan: None,
        }
    }

    fn judge(strategy: Strategy, is_gpu: bool, change: fn(&mut Figures, &mut StepPlan)) -> String {
        let check = list(is_gpu, &[Precision::Bf16], &[strategy])[1];
        let mut found = Figures { peak_bytes: 1000, written_bytes: Some(9), ..plain() };
        let mut plan = StepPlan {
            strategy: strategy.forced(),
            micro_batch: strategy.micro_batch(check.case.size.batch),
            rebuilt: 1,
            recomputed: 1,
            moved_bytes: 9,
            summary: "whole".into(),
        };
        change(&mut found, &mut plan);
        failures(&check, &Figures { plan: Some(plan), ..found }, Some(&plain()), is_gpu).join("; ")
    }

    #[test]
    fn each_fault_fails_for_its_own_reason() {
        type Change = fn(&mut Figures, &mut StepPlan);
        let faults: [(Strategy, Change, &str); 12] = [
            (Strategy::Whole, |found, _| found.gradient_error = Some(1.5e-2), "and the limit is 1.4e-2"),
            (Strategy::Whole, |found, _| found.gradient_error = None, "the gradient error is not finite"),
            (Strategy::Whole, |found, _| found.peak_bytes = 1800, "1.30x the plain step's memory"),
            (Strategy::Whole, |found, _| found.peak_bytes = 400, "could not be seen"),
            (Strategy::Split, |found, _| found.statistics_error = Some(4e-3), "and the limit is 3.9e-3"),
            (Strategy::Split, |_, plan| plan.micro_batch = 16, "another plan"),
            (Strategy::Rebuild, |found, _| found.peak_bytes = 1400, "and the limit is 0.80x"),
            (Strategy::Rebuild, |_, plan| plan.rebuilt = 0, "nothing was rebuilt"),
            (Strategy::Recompute, |_, plan| plan.recomputed = 0, "nothing was recomputed"),
            (Strategy::Offload, |found, _| found.written_bytes = Some(0), "nothing was written"),
            (Strategy::Page, |_, plan| plan.moved_bytes = 0, "nothing left the device"),
            (Strategy::Page, |found, _| found.budget_bytes = Some(999), "in a budget of"),
        ];
        for (strategy, change, words) in faults {
            assert_eq!(judge(strategy, false, |_, _| {}), "");
            let reasons = judge(strategy, false, change);
            assert!(reasons.contains(words) && !reasons.contains(';'), "{reasons}");
        }
    }

    #[test]
    fn a_gpu_needs_a_file_only_past_its_host_memory() {
        assert_eq!(judge(Strategy::Offload, true, |found, _| found.written_bytes = Some(0)), "");
        assert_ne!(judge(Strategy::OffloadFile, true, |found, _| found.written_bytes = Some(0)), "");
    }

    #[test]
    fn a_wrong_plain_step_fails_and_excuses_nothing() {
        let wrong = Figures { gradient_error: Some(0.4), ..plain() };
        let check = list(false, &[Precision::Bf16], &[Strategy::Whole])[0];
        assert_eq!(failures(&check, &wrong, None, false), ["the gradient error is 4.0e-1, and the limit is 5.0e-2"]);
        assert!(Limits::of(Precision::Bf16, Some(&wrong)).gradient_limit <= 5e-2);
    }
}

//! What `anybatch demo` says around its run: one step plainly and within a budget before it, and the report after.

use std::path::Path;

use anybatch_core::{Bytes, Error, MIB, Result};
use anybatch_memory::host;
use anybatch_run::{Budget, Event, Job, Observer, Runtime, demo};
use serde::Deserialize;
use serde_json::json;

use crate::selftest::{SelfTest, StepPlan};

/// Large enough that activations outweigh PyTorch itself, which no strategy can shrink.
const BATCH: usize = 32;
const SIDE: u32 = 192;
/// Room for the plain step at that size.
const NEEDED: u64 = 3072 * MIB;
/// The bound of `docs/exactness.md` for fp32.
const ROUNDING: f64 = 1e-3;

#[derive(Clone, Copy, Deserialize)]
struct Plain {
    resting_bytes: u64,
    peak_bytes: u64,
}

#[derive(Deserialize)]
struct Limited {
    /// `None` if the plain step ran after all.
    error: Option<String>,
}

#[derive(Deserialize)]
struct Budgeted {
    peak_bytes: u64,
    gradient_error: Option<f64>,
    plan: StepPlan,
}

impl Plain {
    fn activations(self, peak_bytes: u64) -> u64 {
        peak_bytes.saturating_sub(self.resting_bytes)
    }

    fn budget(self) -> u64 {
        self.resting_bytes + self.activations(self.peak_bytes) / 3
    }

    fn need(self) -> String {
        let [peak, resting, activations] =
            [self.peak_bytes, self.resting_bytes, self.activations(self.peak_bytes)].map(Bytes);
        format!("needs {peak}: {resting} for PyTorch and the model, and {activations} of activations")
    }

    fn outcome_of(self, ours: &Budgeted) -> String {
        let activations = self.activations(ours.peak_bytes);
        let percent = 100.0 * activations as f64 / self.activations(self.peak_bytes) as f64;
        let verb = if ours.peak_bytes <= self.budget() { "runs in" } else { "passes the budget, and takes" };
        format!(
            "{verb} {}, with {} of activations: {percent:.0}% of the plain step's",
            Bytes(ours.peak_bytes),
            Bytes(activations)
        )
    }
}

impl Limited {
    fn outcome(&self) -> String {
        let Some(error) = &self.error else {
            return "runs anyway; this system does not enforce the limit".into();
        };
        // PyTorch's CPU allocator begins with its own source line, and CUDA's goes on with advice.
        let cause = error.rsplit_once("Allocator: ").map_or(&**error, |(_, cause)| cause);
        format!("fails in that budget: {}", cause.split(". ").next().unwrap_or(cause))
    }
}

fn gradient_verdict(error: Option<f64>) -> String {
    match error {
        Some(0.0) => "equals the plain step's exactly: the relative difference is 0".into(),
        Some(error @ ..=ROUNDING) => {
            format!("equals the plain step's within rounding: the relative difference is {error:.1e}")
        }
        _ => format!("differs from the plain step's by {:.1e}; run `anybatch doctor`", error.unwrap_or(f64::NAN)),
    }
}

/// Returns the budget.
fn show_comparison(job: &Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<u64> {
    let say = |heading, text: &str| observer.on(Event::Fact(heading, text));
    let (recipe, free) = (demo::recipe(job)?, host::available());
    if free < NEEDED {
        return Err(Error::Failed(format!(
            "the plain step needs about {}, and {} is free",
            Bytes(NEEDED),
            Bytes(free)
        )));
    }
    let mut selftest = SelfTest::on(&job.placement.device, runtime);
    say(
        "compare",
        &format!("one training step of SSD with SiLU on {BATCH} images of {SIDE}x{SIDE}, with measured memory"),
    );
    let data = job.data.to_string_lossy();
    let plain: Plain =
        selftest.ask(&json!({ "method": "plain", "recipe": recipe, "data": data, "batch": BATCH, "side": SIDE }))?;
    say("plain", &plain.need());
    let budget = plain.budget();
    say("budget", &format!("{}, which has room for a third of those activations", Bytes(budget)));
    say("plain", &selftest.ask::<Limited>(&json!({ "method": "plain_within", "budget": budget }))?.outcome());
    let ours: Budgeted = selftest.ask(&json!({ "method": "step_within", "budget": budget }))?;
    say("anybatch", &plain.outcome_of(&ours));
    say("plan", &ours.plan.summary);
    say("gradient", &gradient_verdict(ours.gradient_error));
    Ok(budget)
}

/// The job then keeps to the same budget. A machine that cannot run the plain step can still train.
pub(crate) fn compare(job: &mut Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<()> {
    match show_comparison(job, runtime, observer) {
        Err(Error::Failed(why)) => observer.on(Event::Warning(&format!("the comparison is left out: {why}"))),
        budget => job.placement.memory = Budget::Bytes(budget?),
    }
    observer.on(Event::Fact("train", "now the standard SSD, on smaller images, so that it learns quickly"));
    Ok(())
}

pub(crate) fn point_to_report(run: &Path, observer: &dyn Observer) {
    let text = format!("open {} for the curves and the model's boxes", demo::report(run).display());
    observer.on(Event::Fact("report", &text));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_is_a_third_of_the_activations_and_a_miss_is_said() {
        let plain = Plain { resting_bytes: 100 * MIB, peak_bytes: 1000 * MIB };
        assert_eq!(plain.budget(), 400 * MIB);
        let outcome = |peak: u64| {
            let (strategy, summary) = Default::default();
            let plan = StepPlan { strategy, summary, micro_batch: 1, rebuilt: 0, recomputed: 0, moved_bytes: 0 };
            plain.outcome_of(&Budgeted { peak_bytes: peak * MIB, gradient_error: None, plan })
        };
        assert_eq!(outcome(370), "runs in 370 MiB, with 270 MiB of activations: 30% of the plain step's");
        assert!(outcome(401).starts_with("passes the budget"));
    }

    #[test]
    fn only_what_happened_is_claimed() {
        let verdicts = [Some(0.0), Some(2e-6), Some(2e-2), None].map(gradient_verdict);
        for (verdict, words) in verdicts.iter().zip(["exactly", "is 2.0e-6", "differs", "differs"]) {
            assert!(verdict.contains(words), "{verdict}");
        }
        let outcome = |error: Option<&str>| Limited { error: error.map(String::from) }.outcome();
        assert!(outcome(None).starts_with("runs anyway"));
        assert_eq!(outcome(Some("CUDA out of memory. Tried to allocate")), "fails in that budget: CUDA out of memory");
    }
}

//! What a run would take, and what another recipe would buy.

use std::fmt;
use std::path::PathBuf;

use anybatch_core::{Bytes, duration};
use anybatch_dataset::counted;
use anybatch_memory::{ActivePlan, Plan, Strategy};
use anybatch_recipe::{Precision, Recipe, word};
use serde_json::{Value, json};

use super::WorkerPlans;

/// Past this slowdown, the way out comes first.
const PAINFUL: f64 = 2.0;
/// Up to this, a plan counts as full speed.
const FULL_SPEED: f64 = 1.1;
/// A change that saves less than this share of a step is not worth naming.
const LEAST_GAIN: f64 = 0.02;
/// Mixed precision keeps norms and losses in float32, so it does not quite halve the activations.
const MIXED_SHARE: f64 = 0.6;

#[derive(Clone, Debug)]
pub struct Forecast {
    plan: Plan,
    budget: u64,
    steps: u64,
    page_folder: PathBuf,
    alternatives: Vec<Alternative>,
    /// With several workers. The rest is then the leader's.
    workers: Option<WorkerPlans>,
}

/// A change to the recipe that would make the step cheaper to fit.
#[derive(Clone, Debug)]
struct Alternative {
    flags: String,
    /// What the flags change.
    effect: String,
    plan: Plan,
    /// `None` where the change is to arithmetic that has not been timed.
    step_seconds: Option<f64>,
    /// Whether that arithmetic may cost more than the plan saves.
    may_be_slower: bool,
}

impl Alternative {
    fn line(&self) -> (&'static str, String) {
        let (flags, effect, summary) = (&self.flags, &self.effect, self.plan.summary());
        let outcome = match self.step_seconds {
            Some(seconds) => format!("about {}", duration(seconds)),
            None => format!("about {:.2}x the plain step at that precision", self.plan.slowdown()),
        };
        let text = format!("but a different result: with {flags}, {effect} and a step takes {outcome} ({summary})");
        if self.may_be_slower {
            ("smaller", format!("Less memory, {text}. Most CPUs are several times slower at that precision"))
        } else {
            ("faster", format!("Faster, {text}"))
        }
    }
}

fn smaller_group(recipe: &Recipe, active: &ActivePlan) -> Option<Alternative> {
    if active.plan().slowdown() <= FULL_SPEED {
        return None;
    }
    let mut groups = (1..active.request().group).rev().filter(|group| recipe.batch.is_multiple_of(*group));
    let (group, plan) = groups.find_map(|group| {
        let plan = active.what_if(|request, _| (request.group, request.shared) = (group, false)).ok()?;
        (plan.slowdown() <= FULL_SPEED && plan.strategy <= Strategy::Split).then_some((group, plan))
    })?;
    let step_seconds = Some(plan.step_seconds).filter(|own| own * (1.0 + LEAST_GAIN) < active.plan().step_seconds);
    step_seconds.is_some().then(|| Alternative {
        flags: format!("--group {group}"),
        effect: format!("BatchNorm and the loss see {} at a time", counted(group, "image")),
        plan,
        step_seconds,
        may_be_slower: false,
    })
}

fn mixed_precision(recipe: &Recipe, active: &ActivePlan, half: Precision) -> Option<Alternative> {
    let plan = active.what_if(|_, measured| measured.train = measured.train.clone().scaled(MIXED_SHARE)).ok()?;
    let gains = plan.slowdown() + LEAST_GAIN < active.plan().slowdown();
    let is_on_cpu = active.request().backing.host.is_none();
    (gains && matches!(recipe.precision, Precision::Fp32 | Precision::Tf32)).then(|| Alternative {
        flags: format!("--precision {}", word(half)),
        effect: "activations take less memory".into(),
        plan,
        step_seconds: None,
        may_be_slower: is_on_cpu,
    })
}

impl Forecast {
    pub(crate) fn new(
        recipe: &Recipe,
        active: &ActivePlan,
        steps: u64,
        workers: Option<WorkerPlans>,
        half: Option<Precision>,
    ) -> Self {
        let (plan, page_folder) = (active.plan().clone(), active.request().backing.folder.clone());
        let mixed = half.and_then(|half| mixed_precision(recipe, active, half));
        let alternatives = smaller_group(recipe, active).into_iter().chain(mixed).collect();
        Self { plan, budget: active.budget(), steps, page_folder, alternatives, workers }
    }

    pub(crate) fn step_seconds(&self) -> f64 {
        self.workers.as_ref().map_or(self.plan.step_seconds, WorkerPlans::step_seconds)
    }

    /// Sentences under their headings.
    pub(crate) fn lines(&self) -> Vec<(&'static str, String)> {
        let Self { plan, budget, steps, .. } = self;
        let mut lines = vec![
            ("plan", plan.summary()),
            (
                "memory",
                format!(
                    "peak {} of a {} budget; the plain PyTorch step needs {}",
                    Bytes(plan.peak_bytes),
                    Bytes(*budget),
                    Bytes(plan.whole_peak_bytes)
                ),
            ),
        ];
        if let Some(workers) = &self.workers {
            lines = workers.lines().collect();
        }
        if plan.filed_bytes > 0 {
            lines.push((
                "disk",
                format!("offloading writes {} per step to {}", Bytes(plan.filed_bytes), self.page_folder.display()),
            ));
        }
        let (step, run) = (duration(self.step_seconds()), duration(self.step_seconds() * *steps as f64));
        let beside_plain = if plan.strategy == Strategy::Whole || self.workers.is_some() {
            String::new()
        } else {
            format!(" ({:.2}x the plain step)", plan.slowdown())
        };
        lines.push((
            "time",
            format!("about {step} per step{beside_plain}, and {run} for all steps, without evaluation"),
        ));
        lines.extend(plan.notes.iter().map(|note| ("note", note.clone())));
        lines.extend(self.workers.iter().filter_map(WorkerPlans::advice).map(|advice| ("faster", advice)));
        let at = if plan.slowdown() > PAINFUL { 0 } else { lines.len() };
        lines.splice(at..at, self.alternatives.iter().map(Alternative::line));
        lines
    }

    pub fn to_json(&self) -> Value {
        let plan = &self.plan;
        let alternatives = self.alternatives.iter().map(|Alternative { flags, plan, step_seconds, .. }| {
            let (strategy, slowdown) = (plan.strategy.to_string(), plan.slowdown());
            json!({"flags": flags, "strategy": strategy, "slowdown": slowdown, "step_seconds": step_seconds})
        });
        json!({
            "strategy": plan.strategy.to_string(),
            "micro_batch": plan.micro_batch,
            "group": plan.group,
            "rebuilt": plan.rebuilt,
            "recomputed": plan.recomputed,
            "offloaded": plan.offloaded,
            "budget_bytes": self.budget,
            "peak_bytes": plan.peak_bytes,
            "whole_peak_bytes": plan.whole_peak_bytes,
            "offloaded_bytes": plan.offloaded_bytes,
            "paged_bytes": plan.paged_bytes,
            "step_seconds": self.step_seconds(),
            "slowdown": plan.slowdown(),
            "steps": self.steps,
            "run_seconds": self.step_seconds() * self.steps as f64,
            "alternatives": alternatives.collect::<Vec<_>>(),
            "workers": self.workers.iter().flat_map(|workers| &workers.members).collect::<Vec<_>>(),
        })
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.lines().iter().map(|(heading, text)| format!("{heading:<8} {text}")).collect();
        f.write_str(&lines.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use anybatch_core::MIB;
    use anybatch_memory::pager::Backing;
    use anybatch_memory::{Coupling, Measurements, Profile, Request, Speeds, example};
    use anybatch_recipe::{Choices, Facts, Holds};

    use super::*;

    /// The advice for a batch of eight that does not fit, at a second per image.
    fn advice(host: Option<u64>, launch: f64) -> Vec<(&'static str, String)> {
        let mut choices = Choices::default();
        choices.set("batch", 8);
        let facts = Facts { data: "data".as_ref(), classes: &[], train_images: 8, holds: Holds::Boxes, on_gpu: false };
        let train = example::chain(10, 48 * MIB, Coupling::BatchNorm);
        let speeds = Speeds { launch, pace: 1.0, bus: 1e-9, cached_file: Some(2e-9), disk: Some(2e-9) };
        let measured = Measurements { fixed: 0, train, evaluate: Profile::default(), speeds, is_partial: false };
        let backing = Backing { host, folder: "pages".into() };
        let request = Request {
            may_page: true,
            batch: 8,
            group: 8,
            shared: false,
            budget: 3000 * MIB,
            set_aside: 0,
            backing,
            file_cache: 0,
            strategy: None,
            micro_batch: None,
        };
        let active = ActivePlan::new(request, measured, None).unwrap();
        let forecast = Forecast::new(&choices.resolve(&facts).unwrap(), &active, 1, None, Some(Precision::Bf16));
        forecast.alternatives.iter().map(Alternative::line).collect()
    }

    #[test]
    fn only_what_saves_seconds_is_called_faster() {
        let grouped = "Faster, but a different result: with --group 1, BatchNorm and the loss see 1 image at a time and a \
                       step takes about 8.0s";
        let (heading, text) = &advice(None, 0.0)[0];
        assert!(*heading == "faster" && text.starts_with(grouped), "{text}");
        // The other groups' launches cost more than the offloading that they avoid.
        let lines = advice(None, 0.1);
        let [(heading, text)] = &lines[..] else { panic!("{lines:?}") };
        assert!(*heading == "smaller" && text.contains("--precision bf16") && text.contains("slower"), "{text}");
        assert_eq!(advice(Some(0), 0.1)[0].0, "faster");
    }
}

//! What a run would take, and what another recipe would buy.

use std::fmt;
use std::path::PathBuf;

use anybatch_memory::{Bytes, Fitting, Plan, Strategy, duration};
use serde_json::{Value, json};

use crate::crew::Crew;
use crate::recipe::{Precision, Recipe};

/// Past this slowdown, the way out comes first.
const PAINFUL: f64 = 2.0;
/// Up to this, a plan counts as full speed.
const FULL_SPEED: f64 = 1.1;
/// A change that takes less than this off the slowdown is not worth naming.
const LEAST_GAIN: f64 = 0.02;
/// Mixed precision keeps norms and losses in float32, so it does not quite halve the activations.
const MIXED_SHARE: f64 = 0.6;

#[derive(Clone, Debug)]
pub struct Forecast {
    plan: Plan,
    budget: u64,
    steps: u64,
    page_folder: PathBuf,
    /// Changes to the recipe that would run faster, as flags, with their plans.
    alternatives: Vec<(String, Plan)>,
    /// With several workers. The rest is then the leader's.
    crew: Option<Crew>,
}

fn alternatives(recipe: &Recipe, fitting: &Fitting) -> Vec<(String, Plan)> {
    let mut groups = (1..fitting.request().group).rev().filter(|group| recipe.batch.is_multiple_of(*group));
    let grouped = groups.find_map(|group| {
        let plan = fitting.what_if(|request, _| (request.group, request.shared) = (group, false)).ok()?;
        (plan.slowdown() <= FULL_SPEED && plan.strategy <= Strategy::Split).then(|| (format!("--group {group}"), plan))
    });
    let mixed = fitting.what_if(|_, measured| measured.train = measured.train.clone().scaled(MIXED_SHARE)).ok();
    let mixed = mixed.filter(|_| matches!(recipe.precision, Precision::Fp32 | Precision::Tf32));
    let mut found: Vec<_> =
        grouped.into_iter().chain(mixed.map(|plan| ("--precision bf16".to_owned(), plan))).collect();
    found.retain(|(_, plan)| plan.slowdown() + LEAST_GAIN < fitting.plan().slowdown());
    found
}

impl Forecast {
    pub(crate) fn new(recipe: &Recipe, fitting: &Fitting, steps: u64, crew: Option<Crew>) -> Self {
        let (plan, page_folder) = (fitting.plan().clone(), fitting.request().backing.folder.clone());
        Self { plan, budget: fitting.budget(), steps, page_folder, alternatives: alternatives(recipe, fitting), crew }
    }

    pub(crate) fn step_seconds(&self) -> f64 {
        self.crew.as_ref().map_or(self.plan.step_seconds, Crew::step_seconds)
    }

    /// Sentences under their headings.
    pub(crate) fn lines(&self) -> Vec<(&'static str, String)> {
        let Self { plan, budget, steps, .. } = self;
        let mut lines = vec![
            ("plan", plan.summary()),
            (
                "memory",
                format!(
                    "{} of {}; the plain step needs {}",
                    Bytes(plan.peak_bytes),
                    Bytes(*budget),
                    Bytes(plan.whole_peak_bytes)
                ),
            ),
        ];
        if let Some(crew) = &self.crew {
            lines = crew.lines().collect();
        }
        if plan.filed_bytes > 0 {
            lines.push(("pages", format!("{} a step to {}", Bytes(plan.filed_bytes), self.page_folder.display())));
        }
        let (step, run) = (duration(self.step_seconds()), duration(self.step_seconds() * *steps as f64));
        let beside_plain = if plan.strategy == Strategy::Whole || self.crew.is_some() {
            String::new()
        } else {
            format!(" ({:.2}x the plain step)", plan.slowdown())
        };
        lines.push(("time", format!("about {step} a step{beside_plain}, and {run} for the run's steps")));
        lines.extend(plan.notes.iter().map(|note| ("note", note.clone())));
        lines.extend(self.crew.iter().filter_map(Crew::advice).map(|advice| ("faster", advice)));
        let faster = self.alternatives.iter().map(|(flags, plan)| {
            (
                "faster",
                format!(
                    "{flags} changes the result, and would take about {:.2}x its plain step: {}",
                    plan.slowdown(),
                    plan.summary()
                ),
            )
        });
        let at = if plan.slowdown() > PAINFUL { 0 } else { lines.len() };
        lines.splice(at..at, faster);
        lines
    }

    pub fn to_json(&self) -> Value {
        let plan = &self.plan;
        let alternatives = self.alternatives.iter().map(
            |(flags, plan)| json!({"flags": flags, "strategy": plan.strategy.to_string(), "slowdown": plan.slowdown()}),
        );
        json!({
            "strategy": plan.strategy.to_string(),
            "micro_batch": plan.micro_batch,
            "group": plan.group,
            "recomputed": plan.recomputed,
            "budget_bytes": self.budget,
            "peak_bytes": plan.peak_bytes,
            "whole_peak_bytes": plan.whole_peak_bytes,
            "paged_bytes": plan.paged_bytes,
            "step_seconds": self.step_seconds(),
            "slowdown": plan.slowdown(),
            "steps": self.steps,
            "run_seconds": self.step_seconds() * self.steps as f64,
            "alternatives": alternatives.collect::<Vec<_>>(),
            "workers": self.crew.iter().flat_map(|crew| &crew.members).collect::<Vec<_>>(),
        })
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.lines().iter().map(|(heading, text)| format!("{heading:<8} {text}")).collect();
        f.write_str(&lines.join("\n"))
    }
}

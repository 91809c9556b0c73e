//! What several workers' plans come to together.

use anybatch_core::{Bytes, Result, duration};
use anybatch_recipe::Recipe;
use serde::{Deserialize, Serialize};

use super::PlannedModel;
use crate::distributed::{Link, exchange};

/// All-reduces for BatchNorm that take this share of a step are worth a word.
const NOTABLE_SYNC: f64 = 0.1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WorkerPlan {
    device: String,
    images: usize,
    method: String,
    peak_bytes: u64,
    budget_bytes: u64,
    step_seconds: f64,
    /// 0 unless it has only part of a group.
    #[serde(rename = "meeting_seconds")]
    sync_seconds: f64,
    /// Its step with the whole batch, if that fits.
    alone_seconds: Option<f64>,
}

#[derive(Clone, Debug)]
pub(crate) struct WorkerPlans {
    pub(crate) members: Vec<WorkerPlan>,
    gradient_seconds: f64,
    batch: usize,
}

impl WorkerPlans {
    /// Every worker must call it.
    pub(crate) fn assemble(device: &str, recipe: &Recipe, planned: &mut PlannedModel) -> Result<Self> {
        let PlannedModel { backend, active, share, .. } = planned;
        let alone = active.what_if(|own, _| (own.batch, own.group, own.shared) = (recipe.batch, recipe.group, false));
        let (plan, images) = (active.plan(), share.of(recipe.batch, recipe.batch).len());
        let Link { syncing, gradient } = backend.measure_link()?;
        let own = WorkerPlan {
            device: device.to_owned(),
            images,
            method: plan.summary(),
            peak_bytes: plan.peak_bytes,
            budget_bytes: active.budget(),
            step_seconds: if images > 0 { plan.step_seconds } else { 0.0 },
            sync_seconds: syncing,
            alone_seconds: alone.ok().map(|plan| plan.step_seconds),
        };
        Ok(Self { members: exchange(backend.as_mut(), &own)?, gradient_seconds: gradient, batch: recipe.batch })
    }

    fn sync_seconds(&self) -> f64 {
        self.members.iter().map(|member| member.sync_seconds).fold(0.0, f64::max)
    }

    pub(crate) fn step_seconds(&self) -> f64 {
        let slowest = self.members.iter().map(|member| member.step_seconds).fold(0.0, f64::max);
        slowest + self.sync_seconds() + self.gradient_seconds
    }

    pub(crate) fn lines(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.members.iter().enumerate().map(|(rank, member)| {
            let WorkerPlan { device, images, method, peak_bytes, budget_bytes, .. } = member;
            let work = match images {
                0 => "no images".to_owned(),
                1 => format!("1 image, {method}"),
                _ => format!("{images} images, {method}"),
            };
            (
                "worker",
                format!("{rank} on {device}: {work}; peak {} of a {} budget", Bytes(*peak_bytes), Bytes(*budget_bytes)),
            )
        })
    }

    /// Says so if synchronising costs much, or if one device would be faster.
    pub(crate) fn advice(&self) -> Option<String> {
        let (step, syncing, ranks) = (self.step_seconds(), self.sync_seconds(), self.members.len());
        let alone = self.members.iter().filter_map(|member| member.alone_seconds).fold(f64::INFINITY, f64::min);
        let slower = (alone < step).then(|| format!("one device would take only {} per step", duration(alone)));
        let costly = (syncing > 0.0 && (slower.is_some() || syncing >= NOTABLE_SYNC * step)).then(|| {
            let (percent, group) = (100.0 * syncing / step, (self.batch / ranks).max(1));
            format!("synchronising BatchNorm between the workers takes {percent:.0}% of the step; --group {group} avoids that, and changes the result")
        });
        Some(slower.into_iter().chain(costly).collect::<Vec<_>>().join(": ")).filter(|advice| !advice.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_comes_only_when_synchronising_costs_much() {
        let advice = |sync_seconds| {
            let member = WorkerPlan {
                device: String::new(),
                images: 8,
                method: String::new(),
                peak_bytes: 0,
                budget_bytes: 0,
                step_seconds: 1.0,
                sync_seconds,
                alone_seconds: Some(2.0),
            };
            WorkerPlans { members: vec![member; 2], gradient_seconds: 0.0, batch: 16 }.advice()
        };
        assert_eq!((advice(0.05), advice(0.0)), (None, None));
        assert!(
            advice(0.25)
                .unwrap()
                .starts_with("synchronising BatchNorm between the workers takes 20% of the step; --group 8")
        );
        assert!(advice(3.0).unwrap().starts_with("one device would take only 2.0s per step: synchronising"));
    }
}

//! A plan as Python follows it, and a probe as Python reports it.

use anybatch_memory::pager::Backing;
use anybatch_memory::{Call, Coupling, Plan, Profile, blocks_among};
use pyo3::prelude::*;

use crate::pager::{PagerSettings, PyPager};

/// How a step runs. Printing it gives a sentence.
#[pyclass(name = "Plan", module = "anybatch", frozen)]
pub(crate) struct PyPlan {
    pub(crate) plan: Plan,
    pub(crate) backing: Backing,
}

#[pymethods]
impl PyPlan {
    /// `whole`, `split`, `recompute` or `page`.
    #[getter]
    fn strategy(&self) -> String {
        self.plan.strategy.to_string()
    }

    #[getter]
    fn group(&self) -> usize {
        self.plan.group
    }

    #[getter]
    fn micro_batch(&self) -> usize {
        self.plan.micro_batch
    }

    /// Whether micro-batches take turns and meet, or run one after another.
    #[getter]
    fn meets(&self) -> bool {
        self.plan.meets
    }

    /// The names of the modules that run again in backward.
    #[getter]
    fn recomputed(&self) -> Vec<String> {
        self.plan.recomputed.clone()
    }

    #[getter]
    fn peak_bytes(&self) -> u64 {
        self.plan.peak_bytes
    }

    /// What the plain step would need.
    #[getter]
    fn whole_peak_bytes(&self) -> u64 {
        self.plan.whole_peak_bytes
    }

    #[getter]
    fn paged_bytes(&self) -> u64 {
        self.plan.paged_bytes
    }

    #[getter]
    fn step_seconds(&self) -> f64 {
        self.plan.step_seconds
    }

    /// What a user should know about exactness.
    #[getter]
    fn notes(&self) -> Vec<String> {
        self.plan.notes.clone()
    }

    #[getter(_pager)]
    fn pager(&self) -> Option<PagerSettings> {
        self.plan.limits.map(|limits| PagerSettings { limits, backing: self.backing.clone(), metered: false })
    }

    fn __str__(&self) -> String {
        self.plan.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<Plan: {}>", self.plan)
    }
}

/// `anybatch.step.profile.Call`.
#[derive(FromPyObject)]
struct SeenCall {
    module: String,
    depth: u32,
    repeatable: bool,
    held: u64,
    live_after: u64,
    seconds: f64,
}

/// `anybatch.step.profile.Findings`.
#[derive(FromPyObject)]
pub(crate) struct Findings<'py> {
    pager: Bound<'py, PyPager>,
    images: u32,
    calls: Vec<SeenCall>,
    has_norms: bool,
    obstacle: Option<String>,
    random: bool,
}

impl From<Findings<'_>> for Profile {
    fn from(Findings { pager, images, calls, has_norms, obstacle, random }: Findings<'_>) -> Self {
        let metered = pager.borrow().0.reading().map(|(profile, _)| profile.clone()).unwrap_or_default();
        let calls = calls.into_iter().map(|SeenCall { module, depth, repeatable, held, live_after, seconds }| Call {
            module,
            depth,
            repeatable,
            held,
            live_after,
            seconds,
        });
        let coupling =
            obstacle.map_or(if has_norms { Coupling::BatchNorm } else { Coupling::Counts }, Coupling::Unknown);
        let blocks = blocks_among(calls.collect(), metered.peak);
        Self { coupling, random, blocks, ..metered }.scaled(1.0 / f64::from(images))
    }
}

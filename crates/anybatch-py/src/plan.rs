//! A plan as Python follows it.

use std::path::PathBuf;

use anybatch_memory::pager::{Backing, cache_folder};
use anybatch_memory::{Plan, Segment};
use pyo3::prelude::*;

use crate::pager::PagerSettings;

/// A [`Segment`]'s fields, in order.
type SegmentFields = (String, bool, bool, u64, u64);

/// How a step runs. Printing it gives a sentence.
#[pyclass(name = "Plan", module = "anybatch", frozen)]
pub(crate) struct PyPlan {
    pub(crate) plan: Plan,
    pub(crate) backing: Backing,
}

#[pymethods]
impl PyPlan {
    /// A plan that no planner made, and that forecasts nothing.
    #[staticmethod]
    #[pyo3(name = "_of", signature = (group, micro_batch, sync_batch_norm = false, *, network = vec![], recomputed = vec![], segments = vec![], pager = None, host = 0))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn of(
        group: usize,
        micro_batch: usize,
        sync_batch_norm: bool,
        network: Vec<String>,
        recomputed: Vec<String>,
        segments: Vec<SegmentFields>,
        pager: Option<PagerSettings>,
        host: u64,
    ) -> Self {
        let segment = |(module, rebuilds, offloads, forward_window, backward_window)| Segment {
            module,
            rebuilds,
            offloads,
            forward_window,
            backward_window,
        };
        let segments = segments.into_iter().map(segment).collect();
        let (limits, host_bytes, folder) =
            pager.map_or((None, host, cache_folder()), |pager| (Some(pager.limits), pager.host, pager.folder));
        let plan = Plan {
            group,
            micro_batch,
            sync_batch_norm,
            network,
            recomputed,
            segments,
            limits,
            host_bytes,
            ..Plan::default()
        };
        Self { plan, backing: Backing { host: None, folder } }
    }

    /// `whole`, `rebuild`, `recompute`, `offload`, `split` or `page`.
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

    /// Whether micro-batches take turns and synchronise BatchNorm, or run one after another.
    #[getter]
    fn sync_batch_norm(&self) -> bool {
        self.plan.sync_batch_norm
    }

    /// Another name for `sync_batch_norm`.
    #[getter]
    fn meets(&self) -> bool {
        self.plan.sync_batch_norm
    }

    /// The modules that run in micro-batches while the loss runs once. An empty name is the model itself. The list is
    /// empty if the loss is cut too, or nothing is.
    #[getter]
    fn network(&self) -> Vec<String> {
        self.plan.network.clone()
    }

    #[getter(_keys_draws)]
    fn keys_draws(&self) -> bool {
        self.plan.keys_draws
    }

    /// The modules from whose entry on activations are rebuilt. An empty name is the start of the forward pass.
    #[getter]
    fn rebuilt(&self) -> Vec<String> {
        self.plan.rebuilt.clone()
    }

    /// The same for offloading.
    #[getter]
    fn offloaded(&self) -> Vec<String> {
        self.plan.offloaded.clone()
    }

    #[getter]
    fn offloaded_bytes(&self) -> u64 {
        self.plan.offloaded_bytes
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
        let (host, folder) = (self.plan.host_bytes, self.backing.folder.clone());
        self.plan.limits.map(|limits| PagerSettings { limits, host, folder })
    }

    #[getter(_segments)]
    fn segments(&self) -> Vec<SegmentFields> {
        let fields = |Segment { module, rebuilds, offloads, forward_window, backward_window }| {
            (module, rebuilds, offloads, forward_window, backward_window)
        };
        self.plan.segments.iter().cloned().map(fields).collect()
    }

    /// For offloading: the bytes for host memory, the first so many that go to the file, and the file's folder.
    #[getter(_stores)]
    fn stores(&self) -> (u64, u64, PathBuf) {
        (self.plan.host_bytes, self.plan.file_bytes, self.backing.folder.clone())
    }

    /// How many images the equivalence check can run uncut, and its pager.
    #[getter(_check)]
    fn check(&self) -> (Option<usize>, PagerSettings) {
        (self.plan.check.images, PagerSettings::brief(self.plan.check.limits, &self.backing))
    }

    fn __str__(&self) -> String {
        self.plan.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<Plan: {}>", self.plan)
    }
}

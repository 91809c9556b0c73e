//! Planning for `anybatch.wrap` and `anybatch run`, inside the user's own loop.

use anybatch_core::Error;
use anybatch_memory::pager::Limits;
use anybatch_memory::{Gauge, LiveBudget, Shortage, Traces, host};
use anybatch_run::Budget;
use pyo3::prelude::*;

use crate::active_plan::{PyPlacement, in_keywords};
use crate::backend::describe;
use crate::errors::{in_python, to_python};
use crate::executor::profile_from;
use crate::pager::{PagerSettings, gauge};
use crate::plan::PyPlan;

#[pyclass(name = "Traces", module = "anybatch._engine")]
#[derive(Default)]
pub(crate) struct PyTraces(Traces);

#[pymethods]
impl PyTraces {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn add(&mut self, volume: u64, profile: &Bound<'_, PyAny>, micro_batch: usize) -> PyResult<()> {
        self.0.add(volume, profile_from(profile)?, micro_batch);
        Ok(())
    }

    fn plain_peak(&self, volume: u64) -> u64 {
        self.0.plain_peak(volume)
    }
}

#[pyclass(name = "LiveBudget", module = "anybatch._engine")]
pub(crate) struct PyLiveBudget {
    budget: LiveBudget,
    device: Py<PyAny>,
    gauge: Box<dyn Gauge>,
    /// Whether the user gave the command's flags, and not `wrap`'s keywords.
    has_flags: bool,
    /// A budget that the user gave for a GPU.
    #[pyo3(get)]
    cap: Option<u64>,
    /// What the user should be told at the start.
    #[pyo3(get)]
    warnings: Vec<String>,
}

impl PyLiveBudget {
    fn exception(&self, error: Error) -> PyErr {
        if self.has_flags { to_python(error) } else { in_keywords(error) }
    }
}

#[pymethods]
impl PyLiveBudget {
    #[new]
    fn new(placement: &PyPlacement, device: &Bound<'_, PyAny>, has_flags: bool) -> PyResult<Self> {
        let (PyPlacement(placement), info) = (placement, describe(device)?);
        let (bytes, lowered) = placement.budget(&info).map_err(to_python)?;
        let cap = (info.capacity.is_some() && placement.memory != Budget::Free).then_some(bytes);
        let budget = LiveBudget::new(placement.request(&info, bytes, 1, 1));
        let lowered = lowered.map(|text| if has_flags { text } else { text.replace("--memory", "memory") });
        let warnings = lowered.into_iter().chain(budget.warning()).collect();
        Ok(Self { budget, device: device.clone().unbind(), gauge: gauge(device)?, has_flags, cap, warnings })
    }

    fn usage(&mut self) -> PyResult<u64> {
        self.gauge.usage().map_err(to_python)
    }

    fn room(&mut self) -> PyResult<u64> {
        let usage = self.usage()?;
        Ok(self.budget.room(usage))
    }

    fn enforce(&self, enforced: bool) {
        self.budget.enforce(enforced);
    }

    /// Where a traced step offloads to.
    #[getter]
    fn stores(&self) -> PagerSettings {
        PagerSettings::brief(Limits::default(), &self.budget.request().backing)
    }

    /// A GPU's allocator cannot pass its cap, so only a CPU's peak is looked at.
    fn note_peak(&mut self) -> Option<String> {
        self.budget.request().backing.host.is_none().then(|| self.budget.note_peak(host::peak_resident()))?
    }

    /// `unallocated` is bytes that the step will take, and that the trace does not show.
    fn plan(&mut self, traces: &mut PyTraces, volume: u64, unallocated: u64, later: u64) -> PyResult<Option<PyPlan>> {
        let (usage, device) = (self.usage()? + unallocated, &self.device);
        let room = self.budget.room(usage);
        let speeds = || {
            in_python(|py| {
                let pace = device.call_method1(py, "memory_seconds_per_byte", (room,))?.extract(py)?;
                Ok((pace, device.call_method0(py, "bus_seconds_per_byte")?.extract(py)?))
            })
        };
        self.budget.enforce(false);
        let plan =
            self.budget.plan(&mut traces.0, volume, (usage, later), speeds).map_err(|error| self.exception(error))?;
        Ok(plan.map(|plan| PyPlan { plan: plan.clone(), backing: self.budget.request().backing.clone() }))
    }

    fn refusal(&mut self, subject: String, at_start: u64, largest: u64, unallocated: u64) -> PyResult<PyErr> {
        let shortage = Shortage { subject, at_start, usage: self.usage()?, largest, unallocated };
        Ok(self.exception(self.budget.refusal(&shortage)))
    }
}

//! Planning and recovery for `anybatch.Step`, around a user's own model.

use std::path::PathBuf;

use anybatch_core::{Bytes, Error, Result};
use anybatch_memory::pager::{Limits, check_folder};
use anybatch_memory::{ActivePlan, Executor, Lease, Phase, Plan, Probe, Profile, Request, Workload, measure};
use anybatch_run::{Budget, Placement, Worker};
use pyo3::prelude::*;

use crate::backend::describe;
use crate::errors::{in_python, out_of_memory, to_python};
use crate::executor::{PyExecutor, profile_from};
use crate::pager::PagerSettings;
use crate::plan::PyPlan;

#[derive(FromPyObject)]
enum Size {
    Bytes(u64),
    Text(String),
}

impl Size {
    fn bytes(self) -> Result<u64> {
        match self {
            Self::Bytes(few @ 1..=1024) => {
                Err(Error::Refused(format!("a memory size of {few} would be in bytes; write it like \"{few}GiB\"")))
            }
            Self::Bytes(bytes) => Ok(bytes),
            Self::Text(text) => text.parse().map(|Bytes(bytes)| bytes).map_err(Error::Refused),
        }
    }
}

#[pyclass(name = "Placement", module = "anybatch._engine", frozen)]
pub(crate) struct PyPlacement(pub(crate) Placement);

#[pymethods]
impl PyPlacement {
    #[new]
    fn new(
        memory: Option<Size>,
        host_memory: Option<Size>,
        strategy: &str,
        micro_batch: Option<usize>,
        page_dir: Option<PathBuf>,
    ) -> PyResult<Self> {
        let read = || {
            Ok(Self(Placement {
                memory: memory.map(Size::bytes).transpose()?.map_or(Budget::Free, Budget::Bytes),
                host_memory: host_memory.map(Size::bytes).transpose()?,
                strategy: (strategy != "auto").then(|| strategy.parse()).transpose().map_err(Error::Refused)?,
                micro_batch,
                page_dir,
                worker: Worker::from_environment()?.unwrap_or_default(),
                ..Placement::default()
            }))
        };
        read().map_err(to_python)
    }
}

struct UserModel<'a> {
    executor: &'a mut PyExecutor,
    /// `anybatch.step.step._Measuring`.
    measuring: Py<PyAny>,
}

impl Workload for UserModel<'_> {
    fn usage(&mut self) -> Result<u64> {
        self.executor.usage()
    }

    fn phases(&self) -> &'static [Phase] {
        &[Phase::Train]
    }

    fn pixels(&self, _: Phase, _: f64) -> u64 {
        1
    }

    fn profile(&mut self, probe: Probe, limits: Limits) -> Result<Profile> {
        let arguments = (probe.images, PagerSettings::brief(limits, &self.executor.backing));
        in_python(|py| profile_from(&self.measuring.bind(py).call_method1("profile", arguments)?))
    }

    fn time(&mut self, probe: Probe, plan: &Plan) -> Result<f64> {
        in_python(|py| self.measuring.call_method1(py, "time", (probe.images, self.executor.wrap(plan)))?.extract(py))
    }

    fn bus_seconds_per_byte(&mut self) -> Result<f64> {
        self.executor.bus_seconds_per_byte()
    }
}

/// Messages name the command's flags, which are the keywords of `Step` and `wrap`.
pub(crate) fn in_keywords(error: Error) -> PyErr {
    let reword = |message: String| {
        let flags = ["memory", "strategy", "micro-batch", "page-dir", "group"];
        flags.into_iter().fold(message, |message, flag| message.replace(&format!("--{flag}"), &flag.replace('-', "_")))
    };
    to_python(match error {
        Error::Refused(message) => Error::Refused(reword(message)),
        Error::Failed(message) => Error::Failed(reword(message)),
        other => other,
    })
}

/// Holds a GPU's allocator to `budget` for the time of `work`, if there is a budget.
fn capped<T>(device: &Bound<'_, PyAny>, budget: Option<u64>, work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    budget.map(|budget| device.call_method1("cap", (budget,))).transpose()?;
    let outcome = work();
    budget.map(|_| device.call_method0("uncap")).transpose()?;
    outcome.map_err(in_keywords)
}

#[pyclass(name = "ActivePlan", module = "anybatch._engine")]
pub(crate) struct PyActivePlan {
    active: ActivePlan,
    executor: PyExecutor,
    /// A budget that the user gave for a GPU.
    cap: Option<u64>,
    /// What the user has yet to be told.
    warnings: Vec<String>,
}

#[pymethods]
impl PyActivePlan {
    #[new]
    fn new(
        placement: &PyPlacement,
        executor: &Bound<'_, PyAny>,
        measuring: Py<PyAny>,
        batch: usize,
        group: usize,
        shared: bool,
        set_aside: u64,
    ) -> PyResult<Self> {
        let device = executor.getattr("device")?;
        let (PyPlacement(placement), info) = (placement, describe(&device)?);
        let (budget, _) = placement.budget(&info).map_err(to_python)?;
        let cap = (info.capacity.is_some() && placement.memory != Budget::Free).then_some(budget);
        let request = Request { shared, set_aside, ..placement.request(&info, budget, batch, group) };
        let mut executor = PyExecutor::new(executor, request.backing.clone())?;
        let mut warnings = Vec::new();
        let active = capped(&device, cap, || {
            request.check()?;
            let lease = request.lease();
            warnings.extend(lease.as_ref().and_then(Lease::warning));
            let measured = measure(&mut UserModel { executor: &mut executor, measuring }, &request)?;
            let active = ActivePlan::new(request, measured, lease)?;
            if active.plan().filed_bytes > 0 {
                check_folder(&active.request().backing.folder, active.plan().file_bytes)?;
            }
            Ok(active)
        })?;
        Ok(Self { active, executor, cap, warnings })
    }

    #[getter]
    fn plan(&self) -> PyPlan {
        self.executor.wrap(self.active.plan())
    }

    /// Calls `attempt` until it succeeds, replanning between calls. Returns its result, and any warnings.
    fn run(&mut self, attempt: &Bound<'_, PyAny>) -> PyResult<(Py<PyAny>, Vec<String>)> {
        let Self { active, executor, cap, warnings } = self;
        let result = capped(executor.device.clone_ref(attempt.py()).bind(attempt.py()), *cap, || {
            let work = |_: &mut PyExecutor, _: &Plan| in_python(|_| attempt.call0().map(Bound::unbind));
            active.run(executor, Phase::Train, work, |warning| warnings.push(warning))
        })?;
        Ok((result, std::mem::take(warnings)))
    }
}

/// What `error` says, if it says that an allocation failed.
#[pyfunction(name = "out_of_memory")]
pub(crate) fn py_out_of_memory(error: &Bound<'_, PyAny>) -> Option<String> {
    out_of_memory(error)
}

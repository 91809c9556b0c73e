//! Planning and recovery for `anybatch.Step`, around a user's own model.

use std::path::PathBuf;

use anybatch_memory::pager::{Backing, Limits, check_folder};
use anybatch_memory::{ActivePlan, Bytes, Error, Gauge, Phase, Probe, Profile, Request, Result, Workload, measure};
use anybatch_run::{Budget, Placement, Worker};
use pyo3::prelude::*;

use crate::backend::describe;
use crate::errors::{in_python, out_of_memory, to_python};
use crate::pager::{PagerSettings, gauge};
use crate::plan::{Findings, PyPlan};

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
pub(crate) struct PyPlacement(Placement);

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
    probe: Py<PyAny>,
    device: &'a Py<PyAny>,
    gauge: &'a mut dyn Gauge,
    backing: Backing,
}

impl Workload for UserModel<'_> {
    fn usage(&mut self) -> Result<u64> {
        self.gauge.usage()
    }

    fn pixel_share(&self, _: Phase, _: f64) -> f64 {
        1.0
    }

    fn probe(&mut self, Probe { phase, images, limits, .. }: Probe) -> Result<Profile> {
        if phase == Phase::Evaluate {
            return Ok(Profile::default());
        }
        let settings = PagerSettings { limits, backing: self.backing.clone(), metered: true };
        in_python(|py| Ok(self.probe.bind(py).call1((images, settings))?.extract::<Findings<'_>>()?.into()))
    }

    fn bus_seconds_a_byte(&mut self) -> Result<f64> {
        in_python(|py| self.device.call_method0(py, "bus_seconds_a_byte")?.extract(py))
    }
}

/// Messages name the command's flags, which are `Step`'s keywords.
fn in_keywords(error: Error) -> PyErr {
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

#[pyclass(name = "ActivePlan", module = "anybatch._engine")]
pub(crate) struct PyActivePlan {
    active: ActivePlan,
    gauge: Box<dyn Gauge>,
    /// A GPU that the user gave a budget for.
    capped: Option<Py<PyAny>>,
}

#[pymethods]
impl PyActivePlan {
    /// `probe` takes a number of images and a `PagerSettings`, and returns `Findings`.
    #[new]
    fn new(
        placement: &PyPlacement,
        device: &Bound<'_, PyAny>,
        probe: Py<PyAny>,
        batch: usize,
        group: usize,
        shared: bool,
        set_aside: u64,
    ) -> PyResult<Self> {
        let (PyPlacement(placement), info) = (placement, describe(device)?);
        let (budget, _) = placement.budget(&info).map_err(to_python)?;
        let gpu = info.capacity.map(|_| device.clone().unbind());
        let capped = gpu.as_ref().filter(|_| placement.memory != Budget::Free).map(|gpu| gpu.clone_ref(device.py()));
        let fit = || {
            let request = Request { shared, set_aside, ..placement.request(&info, budget, batch, group) };
            request.check()?;
            let (mut gauge, lease, backing) = (gauge(gpu)?, request.lease(), request.backing.clone());
            let mut model = UserModel { probe, device: device.as_unbound(), gauge: gauge.as_mut(), backing };
            let measured = measure(&mut model, &request)?;
            let active = ActivePlan::new(request, measured, lease)?;
            if active.plan().filed_bytes > 0 {
                check_folder(&active.request().backing.folder, active.plan().file_bytes)?;
            }
            Ok(Self { active, gauge, capped })
        };
        fit().map_err(in_keywords)
    }

    #[getter]
    fn plan(&self) -> PyPlan {
        PyPlan { plan: self.active.plan().clone(), backing: self.active.request().backing.clone() }
    }

    /// A pager that runs this many images at once within the budget, if one can.
    fn pager_for(&self, images: usize) -> Option<PagerSettings> {
        let (request, measured) = (self.active.request(), self.active.measured());
        let limits = Limits { ceiling: request.ceiling(), reserve: measured.train.surge_of(images) };
        let fits = measured.fixed + request.set_aside + measured.train.working_of(images) <= limits.ceiling;
        fits.then(|| PagerSettings { limits, backing: request.backing.clone(), metered: false })
    }

    fn enforce(&self, py: Python<'_>, enforced: bool) -> PyResult<()> {
        self.active.enforce(enforced);
        let budget = enforced.then(|| self.active.budget());
        self.capped.iter().try_for_each(|gpu| gpu.call_method1(py, "cap", (budget,)).map(drop))
    }

    fn succeeded(&mut self) {
        self.active.succeeded();
    }

    fn forbid_cutting(&mut self, why: String) -> PyResult<()> {
        self.active.forbid_cutting(why).map_err(in_keywords)
    }

    fn replan(&mut self, cause: &str) -> PyResult<()> {
        self.gauge.usage().and_then(|usage| self.active.replan(usage, cause)).map_err(in_keywords)
    }
}

/// What `error` says, if it says that an allocation failed.
#[pyfunction(name = "out_of_memory")]
pub(crate) fn py_out_of_memory(error: &Bound<'_, PyAny>) -> Option<String> {
    out_of_memory(error)
}

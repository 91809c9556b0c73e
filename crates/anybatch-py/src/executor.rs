//! `anybatch.step.executor.Executor`, which runs the steps of both `train` and `Step`.

use anybatch_core::Result;
use anybatch_memory::pager::Backing;
use anybatch_memory::{Executor, Gauge, Plan, Profile};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::in_python;
use crate::pager::gauge;
use crate::plan::PyPlan;

pub(crate) struct PyExecutor {
    executor: Py<PyAny>,
    pub(crate) device: Py<PyAny>,
    gauge: Box<dyn Gauge>,
    pub(crate) backing: Backing,
}

impl PyExecutor {
    pub(crate) fn new(executor: &Bound<'_, PyAny>, backing: Backing) -> PyResult<Self> {
        let device = executor.getattr("device")?;
        Ok(Self { executor: executor.clone().unbind(), gauge: gauge(&device)?, device: device.unbind(), backing })
    }

    pub(crate) fn wrap(&self, plan: &Plan) -> PyPlan {
        PyPlan { plan: plan.clone(), backing: self.backing.clone() }
    }

    pub(crate) fn bus_seconds_per_byte(&self) -> Result<f64> {
        in_python(|py| self.device.call_method0(py, "bus_seconds_per_byte")?.extract(py))
    }
}

impl Executor for PyExecutor {
    fn usage(&mut self) -> Result<u64> {
        self.gauge.usage()
    }

    fn free_caches(&mut self) -> Result<()> {
        in_python(|py| self.device.call_method0(py, "free_caches").map(drop))
    }

    fn adopt(&mut self, plan: &Plan) -> Result<()> {
        in_python(|py| self.executor.call_method1(py, "adopt", (self.wrap(plan),)).map(drop))
    }
}

/// From the JSON that a probe returns.
pub(crate) fn profile_from(json: &Bound<'_, PyAny>) -> PyResult<Profile> {
    serde_json::from_str(&json.extract::<String>()?).map_err(|error| PyValueError::new_err(error.to_string()))
}

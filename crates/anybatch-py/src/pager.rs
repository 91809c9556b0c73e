//! The pager, over storages and a gauge that Python provides.

use std::path::PathBuf;

use anybatch_core::{MIB, Result};
use anybatch_memory::pager::{self, Backing, Limits, PageId, Pager, Storages};
use anybatch_memory::{Gauge, HostGauge};
use pyo3::intern;
use pyo3::prelude::*;

use crate::errors::{in_python, to_python};

macro_rules! call {
    ($object:expr, $method:literal, $arguments:expr) => {
        in_python(|py| $object.call_method1(py, intern!(py, $method), $arguments)?.extract(py).map_err(Into::into))
    };
}

/// `anybatch.step.strategies.paging._Storages`.
struct PyStorages(Py<PyAny>);

impl Storages for PyStorages {
    fn write(&mut self, page: PageId) -> Result<bool> {
        call!(self.0, "write", (page,))
    }

    fn free(&mut self, page: PageId) -> Result<bool> {
        call!(self.0, "free", (page,))
    }

    fn read(&mut self, page: PageId) -> Result<bool> {
        call!(self.0, "read", (page,))
    }

    fn await_read(&mut self, page: PageId) -> Result<()> {
        call!(self.0, "await_read", (page,)).map(drop::<Py<PyAny>>)
    }

    fn drop_copy(&mut self, page: PageId) -> Result<()> {
        call!(self.0, "drop_copy", (page,)).map(drop::<Py<PyAny>>)
    }
}

/// A device with memory of its own.
struct PyGauge(Py<PyAny>);

impl Gauge for PyGauge {
    fn usage(&mut self) -> Result<u64> {
        call!(self.0, "usage", ())
    }
}

/// The gauge of `device`, or of this process if that is a CPU.
pub(crate) fn gauge(device: &Bound<'_, PyAny>) -> PyResult<Box<dyn Gauge>> {
    if device.getattr("unified")?.is_truthy()? {
        Ok(Box::new(HostGauge::new().map_err(to_python)?))
    } else {
        Ok(Box::new(PyGauge(device.clone().unbind())))
    }
}

#[pyclass(name = "HostGauge", module = "anybatch._engine")]
pub(crate) struct PyHostGauge(HostGauge);

#[pymethods]
impl PyHostGauge {
    #[new]
    fn new() -> PyResult<Self> {
        HostGauge::new().map(Self).map_err(to_python)
    }

    fn usage(&mut self) -> PyResult<u64> {
        self.0.usage().map_err(to_python)
    }

    fn mark(&mut self) -> PyResult<()> {
        self.0.mark().map_err(to_python)
    }

    fn rise(&mut self) -> PyResult<u64> {
        self.0.rise().map_err(to_python)
    }
}

/// Pinning memory is slow, so a pass that runs once pins no more than this.
const MOST_HOST_FOR_ONE_PASS: u64 = 256 * MIB;

#[pyclass(module = "anybatch._engine", frozen, from_py_object)]
#[derive(Clone)]
pub(crate) struct PagerSettings {
    pub(crate) limits: Limits,
    /// Bytes of host memory beside a GPU.
    #[pyo3(get)]
    pub(crate) host: u64,
    #[pyo3(get)]
    pub(crate) folder: PathBuf,
}

impl PagerSettings {
    /// For a probe or a check.
    pub(crate) fn brief(limits: Limits, Backing { host, folder }: &Backing) -> Self {
        Self { limits, host: host.unwrap_or(0).min(MOST_HOST_FOR_ONE_PASS), folder: folder.clone() }
    }
}

#[pymethods]
impl PagerSettings {
    #[new]
    #[pyo3(signature = (ceiling, reserve, *, host = 0, folder = None))]
    fn new(ceiling: u64, reserve: u64, host: u64, folder: Option<PathBuf>) -> Self {
        Self { limits: Limits { ceiling, reserve }, host, folder: folder.unwrap_or_else(pager::cache_folder) }
    }
}

#[pyclass(name = "Pager", module = "anybatch._engine")]
pub(crate) struct PyPager(Pager);

#[pymethods]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts lists as vectors")]
impl PyPager {
    #[new]
    fn new(settings: &PagerSettings, storages: Py<PyAny>, device: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(Pager::new(settings.limits, gauge(device)?, Box::new(PyStorages(storages)))))
    }

    fn before(&mut self, inputs: Vec<PageId>, written: Vec<PageId>) -> PyResult<()> {
        self.0.before(&inputs, &written).map_err(to_python)
    }

    fn after(&mut self, outputs: Vec<u64>) -> PageId {
        self.0.after(&outputs)
    }

    fn pin(&mut self, page: PageId) -> PyResult<()> {
        self.0.pin(page).map_err(to_python)
    }

    fn forget(&mut self, page: PageId) -> PyResult<()> {
        self.0.forget(page).map_err(to_python)
    }

    fn next_turn(&mut self) {
        self.0.next_turn();
    }

    /// Returns the bytes that left the device.
    fn finish(&mut self) -> PyResult<u64> {
        self.0.finish().map(|traffic| traffic.written).map_err(to_python)
    }
}

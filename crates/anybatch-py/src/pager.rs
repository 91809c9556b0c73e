//! The pager, over storages and a gauge that Python provides.

use std::path::PathBuf;

use anybatch_memory::pager::{self, Backing, Limits, PageId, Pager, SMALLEST_PAGE, Storages};
use anybatch_memory::{Gauge, HostGauge, Result};
use pyo3::intern;
use pyo3::prelude::*;

use crate::errors::{in_python, to_python};

macro_rules! call {
    ($object:expr, $method:literal, $arguments:expr) => {
        in_python(|py| $object.call_method1(py, intern!(py, $method), $arguments)?.extract(py).map_err(Into::into))
    };
}

/// `anybatch.step.paging._Storages`.
struct PyStorages(Py<PyAny>);

#[expect(unsafe_code)]
// SAFETY: the Python class keeps a reference to each held storage, and resizes one only when the pager says so.
unsafe impl Storages for PyStorages {
    fn hold(&mut self, page: PageId) -> Result<Option<usize>> {
        call!(self.0, "hold", (page,))
    }

    fn allocate(&mut self, page: PageId, bytes: u64) -> Result<Option<usize>> {
        call!(self.0, "allocate", (page, bytes))
    }

    fn let_go(&mut self, page: PageId) -> Result<()> {
        call!(self.0, "let_go", (page,)).map(drop::<Py<PyAny>>)
    }

    fn free(&mut self, page: PageId) -> Result<bool> {
        call!(self.0, "free", (page,))
    }

    fn to_host(&mut self, page: PageId) -> Result<bool> {
        call!(self.0, "to_host", (page,))
    }

    fn to_device(&mut self, page: PageId) -> Result<()> {
        call!(self.0, "to_device", (page,)).map(drop::<Py<PyAny>>)
    }
}

/// A device with memory of its own.
struct PyGauge(Py<PyAny>);

impl Gauge for PyGauge {
    fn usage(&mut self) -> Result<u64> {
        call!(self.0, "usage", ())
    }

    fn mark(&mut self) -> Result<()> {
        call!(self.0, "mark", ()).map(drop::<Py<PyAny>>)
    }

    fn rise(&mut self) -> Result<u64> {
        call!(self.0, "rise", ())
    }
}

/// The gauge of `device`, or of this process if there is none.
pub(crate) fn gauge(device: Option<Py<PyAny>>) -> Result<Box<dyn Gauge>> {
    Ok(match device {
        Some(device) => Box::new(PyGauge(device)),
        None => Box::new(HostGauge::new()?),
    })
}

#[pyclass(module = "anybatch._engine", frozen)]
pub(crate) struct PagerSettings {
    pub(crate) limits: Limits,
    pub(crate) backing: Backing,
    pub(crate) metered: bool,
}

#[pymethods]
impl PagerSettings {
    #[new]
    #[pyo3(signature = (ceiling, reserve, *, host = None, folder = None, metered = false))]
    fn new(ceiling: u64, reserve: u64, host: Option<u64>, folder: Option<PathBuf>, metered: bool) -> Self {
        let backing = Backing { host, folder: folder.unwrap_or_else(pager::cache_folder) };
        Self { limits: Limits { ceiling, reserve }, backing, metered }
    }
}

#[pyclass(name = "Pager", module = "anybatch._engine")]
pub(crate) struct PyPager(pub(crate) Pager);

#[pymethods]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts lists as vectors")]
impl PyPager {
    #[new]
    fn new(settings: &PagerSettings, storages: Py<PyAny>, device: Option<Py<PyAny>>) -> PyResult<Self> {
        let gauge = gauge(device).map_err(to_python)?;
        let pager = Pager::new(settings.limits, settings.backing.clone(), gauge, Box::new(PyStorages(storages)));
        Ok(Self(if settings.metered { pager.metered() } else { pager }))
    }

    /// The smallest storage to report, in bytes.
    #[getter]
    fn smallest(&self) -> u64 {
        if self.0.reading().is_some() { 1 } else { SMALLEST_PAGE }
    }

    fn before(&mut self, inputs: Vec<PageId>, written: Vec<PageId>) -> PyResult<()> {
        self.0.before(&inputs, &written).map_err(to_python)
    }

    /// A metering pager's seconds inside operations, and its bytes alive.
    fn reading(&self) -> (f64, u64) {
        self.0.reading().map_or((0.0, 0), |(profile, live)| (profile.seconds, live))
    }

    fn note_weights(&mut self, positions: Vec<usize>) {
        self.0.note_weights(&positions);
    }

    fn after(&mut self, outputs: Vec<u64>) -> PyResult<PageId> {
        self.0.after(&outputs).map_err(to_python)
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
        self.0.finish().map(|traffic| traffic.to_host.max(traffic.written)).map_err(to_python)
    }
}

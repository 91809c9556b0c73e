//! The CPU allocator by itself, so that a plain step can be measured under the one that `Step` uses.

use anybatch_memory::{Lease, host};
use anybatch_run::{DeviceInfo, Placement};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

/// A context manager. When the last user of the pool leaves, free memory goes back to the kernel.
#[pyclass(module = "anybatch._engine")]
pub(crate) struct TensorPool(Option<Lease>);

#[pymethods]
impl TensorPool {
    #[new]
    fn new() -> Self {
        Self(None)
    }

    fn __enter__(&mut self) {
        let (name, kind, software) = Default::default();
        let cpu = DeviceInfo { name, kind, software, integrated: false, capacity: None };
        self.0 = Placement::default().request(&cpu, host::total(), 1, 1).lease();
    }

    #[pyo3(signature = (*_failure))]
    fn __exit__(&mut self, _failure: &Bound<'_, PyTuple>) {
        self.0 = None;
    }
}

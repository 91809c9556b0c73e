//! Room for tensors that have left the device: ranges of pinned memory, and the page file.

use std::path::PathBuf;
use std::{ptr, slice};

use anybatch_memory::FreeRanges;
use anybatch_memory::pager::PageFile;
use pyo3::prelude::*;

use crate::errors::to_python;

#[pyclass(name = "Ranges", module = "anybatch._engine")]
pub(crate) struct PyRanges(FreeRanges);

#[pymethods]
impl PyRanges {
    #[new]
    fn new(length: u64) -> Self {
        let mut ranges = FreeRanges::default();
        ranges.insert(0, length);
        Self(ranges)
    }

    fn take(&mut self, length: u64) -> Option<u64> {
        self.0.take(length)
    }

    fn give_back(&mut self, start: u64, length: u64) {
        self.0.insert(start, length);
    }
}

/// Transfers release the interpreter. They take addresses, since a NumPy view would stop a storage from being resized.
#[pyclass(name = "PageFile", module = "anybatch._engine", frozen)]
pub(crate) struct PyPageFile(PageFile);

#[pymethods]
impl PyPageFile {
    #[new]
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn new(folder: PathBuf) -> PyResult<Self> {
        PageFile::create(&folder).map(Self).map_err(to_python)
    }

    fn take(&self, length: u64) -> u64 {
        self.0.take(length)
    }

    fn give_back(&self, offset: u64, length: u64) {
        self.0.give_back(offset, length);
    }

    #[expect(unsafe_code)]
    fn write(&self, py: Python<'_>, offset: u64, address: usize, length: usize) -> PyResult<()> {
        // SAFETY: `anybatch.step.host_store` holds the storage at this address until the call returns.
        let write =
            || self.0.write(offset, unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), length) });
        py.detach(write).map_err(to_python)
    }

    #[expect(unsafe_code)]
    fn read(&self, py: Python<'_>, offset: u64, address: usize, length: usize) -> PyResult<()> {
        let read = || {
            // SAFETY: as above, and nothing uses the storage until then.
            self.0.read(offset, unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), length) })
        };
        py.detach(read).map_err(to_python)
    }
}

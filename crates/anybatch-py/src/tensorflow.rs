//! TensorFlow's checkpoints, for `anybatch.weights.files`.

use std::path::PathBuf;

use anybatch_tensorflow::{Checkpoint, locate};
use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;

use crate::errors::to_python;

#[pyclass(frozen, name = "TensorFlowCheckpoint", module = "anybatch._engine")]
pub(crate) struct PyTensorFlowCheckpoint(Checkpoint);

#[pymethods]
impl PyTensorFlowCheckpoint {
    /// Reads the index. `None` if the path is nothing of TensorFlow's.
    #[staticmethod]
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Option<Self>> {
        Ok(py.detach(|| locate(&path)?.map(Checkpoint::open).transpose()).map_err(to_python)?.map(Self))
    }

    /// Each numeric tensor's name, type and shape.
    #[getter]
    fn entries(&self) -> Vec<(&str, &str, Vec<u64>)> {
        self.0.entries().iter().map(|entry| (entry.name.as_str(), entry.dtype, entry.shape.clone())).collect()
    }

    /// The bytes of each of `entries`. The arrays take over the buffers that were read into.
    fn read<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyArray1<u8>>>> {
        let tensors = py.detach(|| self.0.read()).map_err(to_python)?;
        Ok(tensors.into_iter().map(|bytes| bytes.into_pyarray(py)).collect())
    }
}

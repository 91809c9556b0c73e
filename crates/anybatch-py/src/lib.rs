//! `anybatch._engine`: the engine as Python sees it, and Python as the engine sees it.

mod active_plan;
mod backend;
mod callbacks;
mod errors;
mod executor;
mod feed;
mod host_store;
mod images;
mod live;
mod masks;
mod pager;
mod pairing;
mod plan;
mod predictor;
mod tensor_pool;
mod tensorflow;

#[pyo3::pymodule]
mod _engine {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::active_plan::{PyActivePlan, PyPlacement, py_out_of_memory};
    use crate::backend::PyRuntime;
    #[pymodule_export]
    use crate::backend::{PyRates, py_nms};
    use crate::callbacks::PyCallbacks;
    use crate::errors::to_python;
    #[pymodule_export]
    use crate::errors::{AnybatchError, DivergenceError, InexactError, RefusedError, RunError};
    #[pymodule_export]
    use crate::feed::{PyFeed, PyReport, PyStream};
    #[pymodule_export]
    use crate::host_store::{PyPageFile, PyRanges};
    #[pymodule_export]
    use crate::images::PyImages;
    #[pymodule_export]
    use crate::live::{PyLiveBudget, PyTraces};
    #[pymodule_export]
    use crate::masks::PyMasks;
    #[pymodule_export]
    use crate::pager::{PagerSettings, PyHostGauge, PyPager};
    #[pymodule_export]
    use crate::pairing::{pair_classes, some_of};
    #[pymodule_export]
    use crate::plan::PyPlan;
    #[pymodule_export]
    use crate::predictor::{PyPredictor, trained_recipe, write_image};
    #[pymodule_export]
    use crate::tensor_pool::TensorPool;
    #[pymodule_export]
    use crate::tensorflow::PyTensorFlowCheckpoint;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const SMALLEST_PAGE: u64 = anybatch_memory::pager::SMALLEST_PAGE;
    #[pymodule_export]
    const LONGEST_REBUILD: u32 = anybatch_memory::LONGEST_REBUILD;

    #[pyfunction]
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn main(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<u8> {
        py.detach(|| anybatch_cli::main(&arguments, &PyRuntime::default())).map_err(to_python)
    }

    /// This process's memory on the GPU `GPU-…`, or `None` where NVML cannot say.
    #[pyfunction]
    fn process_gpu_bytes(py: Python<'_>, uuid: &str) -> Option<u64> {
        py.detach(|| anybatch_cli::process_gpu_bytes(uuid))
    }

    /// `keywords` are those of `anybatch.train`, as a JSON object. Returns the run folder.
    #[pyfunction]
    fn train(py: Python<'_>, keywords: &str, callbacks: Py<PyAny>) -> PyResult<String> {
        let callbacks = PyCallbacks(callbacks);
        py.detach(|| anybatch_cli::train(keywords, &PyRuntime::default(), Some(&callbacks))).map_err(to_python)
    }

    /// Returns all free host memory to the kernel.
    #[pyfunction]
    fn trim_memory() {
        anybatch_memory::trim();
    }

    /// A text file in any encoding that people save one in.
    #[pyfunction]
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn read_text(file: PathBuf) -> PyResult<String> {
        anybatch_dataset::pbtxt::read_text(&file).map_err(|finding| RefusedError::new_err(finding.to_string()))
    }

    /// The built-in models' specs, as a JSON list.
    #[pyfunction]
    fn model_specs() -> String {
        serde_json::to_string(anybatch_recipe::built_in()).expect("a spec has string keys")
    }

    #[pyfunction(signature = (arguments, callbacks = None))]
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn call(py: Python<'_>, arguments: Vec<OsString>, callbacks: Option<Py<PyAny>>) -> PyResult<String> {
        let callbacks = callbacks.map(PyCallbacks);
        let callbacks = callbacks.as_ref().map(|callbacks| callbacks as _);
        py.detach(|| anybatch_cli::call(&arguments, &PyRuntime::default(), callbacks)).map_err(to_python)
    }
}

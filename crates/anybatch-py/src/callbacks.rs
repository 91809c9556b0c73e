//! The engine's `Callbacks`, answered by `anybatch.callbacks`.

use anybatch_cli::Callbacks;
use pyo3::prelude::*;

/// Its methods keep a callback's exception for later, so any other that comes can only stop the run.
pub(crate) struct PyCallbacks(pub(crate) Py<PyAny>);

impl Callbacks for PyCallbacks {
    fn has_screen(&self) -> bool {
        Python::attach(|py| self.0.bind(py).getattr("has_screen")?.is_truthy()).unwrap_or(false)
    }

    fn show(&self, line: &str) {
        Python::attach(|py| self.0.call_method1(py, "show", (line,)).map(drop)).ok();
    }

    fn on_row(&self, row: &str) -> bool {
        Python::attach(|py| self.0.bind(py).call_method1("on_row", (row,))?.is_truthy()).unwrap_or(true)
    }
}

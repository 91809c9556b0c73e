//! The engine's errors as exceptions, and back. Each keeps its kind on the way.

use anybatch_core::{Error, Result};
use anybatch_memory::out_of_memory_cause;
use pyo3::create_exception;
use pyo3::exceptions::{PyException, PyKeyboardInterrupt, PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;

create_exception!(anybatch, AnybatchError, PyException, "The base of anybatch's own exceptions.");
create_exception!(anybatch, RefusedError, AnybatchError, "The request cannot be met as given; nothing was begun.");
create_exception!(anybatch, RunError, AnybatchError, "A run failed after it began.");
create_exception!(anybatch, DivergenceError, RunError, "The loss or the weights are not finite.");
create_exception!(anybatch, InexactError, AnybatchError, "Cutting the batch would change the result.");

/// The line of an error that says that an allocation failed.
pub(crate) fn out_of_memory(error: &Bound<'_, PyAny>) -> Option<String> {
    let text = error.to_string();
    if error.is_instance_of::<PyMemoryError>() {
        return Some(text.lines().next().unwrap_or_default().to_owned());
    }
    out_of_memory_cause(&text).filter(|_| error.is_instance_of::<PyRuntimeError>()).map(str::to_owned)
}

/// The line of an error that reports a fault of the GPU. Before 2.8, PyTorch has no exception type for that.
fn device_fault(error: &Bound<'_, PyAny>) -> Option<String> {
    let text = error.is_instance_of::<PyRuntimeError>().then(|| error.to_string())?;
    text.lines().find(|line| line.contains("CUDA error")).map(str::to_owned)
}

pub(crate) fn to_python(error: Error) -> PyErr {
    match error {
        Error::Refused(message) => RefusedError::new_err(message),
        Error::Failed(message) | Error::DeviceFault(message) => RunError::new_err(message),
        Error::Diverged(message) => DivergenceError::new_err(message),
        Error::OutOfMemory(cause) => PyMemoryError::new_err(cause),
        Error::Inexact(why) => InexactError::new_err(why),
        Error::Interrupted => PyKeyboardInterrupt::new_err(()),
        Error::Foreign(cause) => {
            cause.downcast().map_or_else(|other| RunError::new_err(other.to_string()), |error| *error)
        }
    }
}

/// Runs `work` with the interpreter attached.
pub(crate) fn in_python<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        work(py).map_err(|error| match error {
            _ if error.is_instance_of::<RefusedError>(py) => Error::Refused(error.value(py).to_string()),
            _ if error.is_instance_of::<DivergenceError>(py) => Error::Diverged(error.value(py).to_string()),
            _ if error.is_instance_of::<RunError>(py) => Error::Failed(error.value(py).to_string()),
            _ if error.is_instance_of::<InexactError>(py) => Error::Inexact(error.value(py).to_string()),
            _ if error.is_instance_of::<PyKeyboardInterrupt>(py) => Error::Interrupted,
            _ => match (out_of_memory(error.value(py)), device_fault(error.value(py))) {
                (Some(cause), _) => Error::OutOfMemory(cause),
                (None, Some(fault)) => Error::DeviceFault(fault),
                (None, None) => Error::Foreign(Box::new(error)),
            },
        })
    })
}

//! What goes wrong with an image.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use anybatch_dataset::Sample;

/// An image that could not be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot load {}: {reason}. Replace the file, or remove it and its labels", path.display())]
pub struct LoadError {
    pub path: PathBuf,
    pub reason: String,
}

/// Runs `work` on a sample's image, and reports its failure or its panic against that file.
///
/// `work` may leave buffers half written, so whatever uses them next must overwrite them.
pub(crate) fn blame<T>(sample: Sample<'_>, work: impl FnOnce() -> Result<T, String>) -> Result<T, LoadError> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let message = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(format!("a bug stopped the loader on this image ({message})"))
        })
        .map_err(|reason| {
            let record = sample.record.map(|record| format!("record {}: ", record.number));
            LoadError { path: sample.path.to_owned(), reason: record.unwrap_or_default() + &reason }
        })
}

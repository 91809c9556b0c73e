//! What goes wrong with an image.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

/// An image that could not be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot load {}: {reason}. Replace the file, or remove it and its labels", path.display())]
pub struct LoadError {
    pub path: PathBuf,
    pub reason: String,
}

/// Runs `work` on the image at `path`, and reports its failure or its panic against that file.
///
/// `work` may leave buffers half written, so whatever uses them next must overwrite them.
pub(crate) fn blame<T>(path: &Path, work: impl FnOnce() -> Result<T, String>) -> Result<T, LoadError> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let message = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(format!("a bug stopped the loader on this image ({message})"))
        })
        .map_err(|reason| LoadError { path: path.to_owned(), reason })
}

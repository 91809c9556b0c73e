//! What the caller asks of a reader.

use std::ops::ControlFlow;
use std::path::Path;

use crate::types::Finding;

/// How to read a dataset. The default reads boxes, and keeps nothing.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Without this, masks take no memory and their faults are not found.
    pub masks: bool,
    /// Whether a folder holds clips of frames. With `None`, it does if it has Vimeo-90K's layout, or `HR` and
    /// `LR_bicubic`.
    pub clips: Option<bool>,
    /// A folder for what is slow to make from TFRecords. It is not used if it lies beside them.
    pub cache: Option<&'a Path>,
    /// Hears, on the calling thread, how much of a stage is done and its total. It may stop the reading.
    pub progress: Option<&'a dyn Fn(Stage, u64, u64) -> ControlFlow<()>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Counted in bytes.
    Labels,
    /// Counted in images.
    Headers,
}

impl Options<'_> {
    pub(crate) fn report(&self, file: &Path, stage: Stage, done: u64, total: u64) -> Result<(), Finding> {
        match self.progress.map(|progress| progress(stage, done, total)) {
            Some(ControlFlow::Break(())) => {
                Err(Finding::error("interrupted", file, "reading was stopped", "open it again"))
            }
            _ => Ok(()),
        }
    }
}

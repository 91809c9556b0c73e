//! A sequence of frames, for super-resolution.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use crate::types::Size;

/// A sample's frames, in order. The sample's own path and size are those of the first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Clip {
    pub high: Arc<[PathBuf]>,
    /// As many, with sides [`Clip::SCALE`] times shorter; or none.
    pub low: Arc<[PathBuf]>,
    /// The frames that evaluation upscales.
    pub scored: Range<usize>,
}

impl Clip {
    pub const SCALE: u32 = 4;
    /// The frames that a model sees at once.
    pub const WINDOW: usize = 5;

    /// What is left over of a side is cut off.
    pub fn low_size(high: Size) -> Size {
        Size::new(high.width / Self::SCALE, high.height / Self::SCALE)
    }
}

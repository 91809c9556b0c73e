//! The settings of video super-resolution.

use anybatch_dataset::{Clip, Size};

/// How small frames are made from large ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// MATLAB's `imresize`: a cubic, widened against aliasing.
    Bicubic,
    /// A Gaussian of 12×12 pixels, with a deviation of 1.6.
    Blur,
}

#[derive(Clone, Copy, Debug)]
pub struct Clips {
    /// If set, a random window and a random part of this size, which must fit. If not, all of the first scored frame.
    pub crop: Option<Size>,
    /// `None` reads the clip's own small frames.
    pub filter: Option<Filter>,
}

impl Clips {
    /// A sample has the bytes of this many small frames.
    pub const LAYERS: usize = Clip::WINDOW + (Clip::SCALE * Clip::SCALE) as usize;
}

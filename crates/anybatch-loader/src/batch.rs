//! What a loader yields.

use anybatch_dataset::Size;

use crate::geometry::{Rect, Transform};
use crate::masks::Mask;
use crate::pool::Pixels;

#[derive(Debug)]
pub struct Batch {
    /// N×H×W×3, RGB. In a ragged batch that is not padded, each image is the first `h×w×3` bytes of its share.
    /// So is a clip, with [`crate::Clips::LAYERS`] times the bytes.
    pub pixels: Pixels,
    pub canvas: Size,
    /// Each image's size: the canvas, unless the batch is ragged.
    pub sizes: Vec<Size>,
    /// Where these images begin in the batch of all ranks, and the sizes of all of those.
    pub first: usize,
    pub all_sizes: Vec<Size>,
    /// A seed for each image, for what a model draws at random.
    pub seeds: Vec<u64>,
    /// Indices into the split. For a mosaic, that of its top left image.
    pub samples: Vec<usize>,
    /// Left, top, right, bottom in canvas pixels, inside the canvas and with area; all images' concatenated.
    pub boxes: Vec<[f32; 4]>,
    /// The class of each box.
    pub labels: Vec<u32>,
    /// The mask of each box, where the split has one.
    pub masks: Vec<Option<Mask>>,
    /// The number of boxes in each image.
    pub counts: Vec<u32>,
    pub frames: Vec<Frame>,
}

/// The way back from the canvas to the image that [`Batch::samples`] names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame {
    pub(crate) canvas_to_source: Transform,
    pub(crate) source: Size,
}

impl Frame {
    pub fn source(&self) -> Size {
        self.source
    }

    /// From the source's pixels to the canvas's: the factors across and down, and then what is added. A flip gives a
    /// negative factor. Rotation, shear and perspective are left out.
    pub fn scale_and_offset(&self) -> ([f64; 2], [f64; 2]) {
        let [across, down] = self.canvas_to_source.inverse().0;
        ([across[0], down[1]], [across[2], down[2]])
    }

    /// Maps a box from canvas pixels to the source image's, and clips it to that image.
    pub fn to_source(&self, xyxy: [f32; 4]) -> [f32; 4] {
        Rect::of(self.source).clip(self.canvas_to_source.bounds(xyxy.map(f64::from))).map(|edge| edge as f32)
    }

    /// As [`Self::to_source`], but the box may reach beyond the image.
    pub fn to_source_plane(&self, xyxy: [f32; 4]) -> [f32; 4] {
        self.canvas_to_source.bounds(xyxy.map(f64::from)).map(|edge| edge as f32)
    }
}

//! The files around a prediction: the pictures and videos that a user names, and the annotated copies and COCO results
//! that are written of them. Pixels are 8-bit RGB, row after row.

mod draw;
mod ffmpeg;
mod ids;
mod inputs;
mod matroska;
mod picture;
mod results;
mod timeline;
mod video;

pub use draw::{Pen, colour_of};
pub use ids::Ids;
pub use inputs::{Input, Inputs};
pub use picture::Picture;
pub use results::{Results, Source};
pub use video::{FrameReader, FrameWriter, Video};

use anybatch_dataset::Size;

pub fn rgb_bytes(size: Size) -> usize {
    3 * size.pixels() as usize
}

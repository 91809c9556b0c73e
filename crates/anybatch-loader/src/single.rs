//! One image at a time, on the caller's thread: from a file, or from pixels in memory.

use anybatch_dataset::{Sample, Size};

use crate::batch::Frame;
use crate::config::Config;
use crate::decode::Decoder;
use crate::error::{LoadError, blame};
use crate::geometry::{Affine, Rect, rgb_bytes};
use crate::picture::{Layout, Picture};
use crate::render::{Scaler, Scaling, View};
use crate::report::Clocks;

/// Its buffers serve for one file after another.
#[derive(Default)]
pub struct ImageReader(Decoder);

impl ImageReader {
    pub fn read(&mut self, sample: Sample<'_>) -> Result<Decoded<'_>, LoadError> {
        let decoder = &mut self.0;
        blame(sample, move || decoder.decode(sample, &mut Clocks::default().start())).map(Decoded)
    }
}

#[derive(Clone, Copy)]
pub struct Decoded<'a>(Picture<'a>);

/// An image as a loader without augmentation gives it.
pub struct Fitted {
    pub rgb: Vec<u8>,
    pub size: Size,
    pub frame: Frame,
}

impl<'a> Decoded<'a> {
    /// # Panics
    ///
    /// Unless `rgb` has three bytes for each pixel of `size`.
    pub fn of_rgb(rgb: &'a [u8], size: Size) -> Self {
        assert_eq!(rgb.len(), rgb_bytes(size), "the pixels are not those of a {size} image");
        Self(Picture { bytes: rgb, layout: Layout::Rgb, size })
    }

    pub fn size(self) -> Size {
        self.0.size
    }

    fn paint(self, crop: Rect, place: Rect, canvas: Size, fill: u8) -> Vec<u8> {
        let (mut rgb, scaling) =
            (vec![fill; rgb_bytes(canvas)], Scaling { crop, place, shown: place, mirror: [false; 2] });
        Scaler::default().scale(self.0, &scaling, &mut View::whole(&mut rgb, canvas).part(place));
        rgb
    }

    /// The rectangle with this left, top, width and height, scaled to `size`.
    pub fn part(self, [left, top, width, height]: [u32; 4], size: Size) -> Vec<u8> {
        self.paint(Rect::at(left.into(), top.into(), Size::new(width, height)), Rect::of(size), size, 0)
    }

    pub fn fitted(self, config: &Config) -> Fitted {
        let (source, size) = (self.0.size, config.largest_size(self.0.size));
        let scaled = if config.ragged.is_some() { size } else { config.fit.fitted(source, size) };
        let place = Rect::centred(scaled, size);
        let frame = Frame { canvas_to_source: Affine::between(Rect::of(source), place).inverse(), source };
        Fitted { rgb: self.paint(Rect::of(source), place, size, config.fill), size, frame }
    }
}

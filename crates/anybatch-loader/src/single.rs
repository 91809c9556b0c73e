//! One image at a time, on the caller's thread: from a file, or from pixels in memory.

use anybatch_dataset::{Sample, Size, Split};

use crate::batch::Frame;
use crate::config::{Config, Window};
use crate::decode::{Decoder, Footprint};
use crate::error::{LoadError, blame};
use crate::geometry::{Rect, Transform, rgb_bytes};
use crate::masks::Mask;
use crate::picture::{Layout, Picture};
use crate::render::{Scaler, Scaling, View};
use crate::report::Clocks;
use crate::scene::{Scene, Tile};

/// Its buffers serve for one file after another.
#[derive(Default)]
pub struct ImageReader(Decoder);

impl ImageReader {
    /// The most that reading these images takes. It reads each one's header.
    pub fn memory_bytes(split: &Split) -> u64 {
        split.samples().map(Footprint::of).fold(Footprint::default(), Footprint::max).total() as u64
    }

    /// The same, for [`with_rgb`].
    pub fn memory_bytes_as_rgb(split: &Split) -> u64 {
        let bytes = |sample: Sample<'_>| {
            let (own, rgb) = (Footprint::of(sample), rgb_bytes(sample.size));
            own.total() + if own.is_planar() { rgb } else { 0 }
        };
        split.samples().map(bytes).max().unwrap_or(0) as u64
    }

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
    /// Each object's box, class and mask on the canvas, if there was a sample to take them from.
    pub objects: Vec<([f32; 4], u32, Option<Mask>)>,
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
        self.window(Window::whole(self.0.size), config, None)
    }

    /// With the labels of `sample`, as training would cut them.
    pub fn window(self, Window(window): Window, config: &Config, sample: Option<Sample<'_>>) -> Fitted {
        let size = config.largest_size(window.size());
        let scaled = if config.ragged.is_some() { size } else { config.fit.fitted(window.size(), size) };
        let tile = Tile::through(0, self.0.size, window, Rect::centred(scaled, size));
        let rgb = self.paint(tile.crop, tile.place, size, config.fill);
        let scene = Scene {
            tiles: vec![tile],
            plane: Rect::of(size),
            plane_to_canvas: Transform::IDENTITY,
            canvas: size,
            has_companions: false,
            is_tiled: true,
            sliver_zoom: None,
            recolour: None,
        };
        let objects = sample.into_iter().flat_map(|sample| scene.objects(|_| sample).0);
        let objects = objects.map(|object| (object.xyxy, object.class, object.mask)).collect();
        Fitted { rgb, size, frame: scene.frame(self.0.size), objects }
    }
}

/// Gives `work` the image's pixels, with no copy of them if the file has RGB.
pub fn with_rgb<T>(sample: Sample<'_>, work: impl FnOnce(&mut [u8]) -> T) -> Result<T, LoadError> {
    let mut held = blame(sample, || Decoder::default().into_held(sample, &mut Clocks::default().start()))?;
    if let Some(rgb) = held.rgb_mut() {
        return Ok(work(rgb));
    }
    let mut rgb = Decoded(held.picture()).part([0, 0, sample.size.width, sample.size.height], sample.size);
    drop(held);
    Ok(work(&mut rgb))
}

//! The shape of batches, and the resources that make them.

mod augment;
mod clips;
mod ragged;
mod tiles;

use std::ops::Range;

use anybatch_dataset::{Size, Split};

pub use self::augment::Augment;
pub use self::clips::{Clips, Filter};
pub use self::ragged::{Ragged, holding, is_wide};
pub use self::tiles::{Grid, Tiles, Window};
use crate::geometry::rgb_bytes;

/// How an image is scaled for the canvas. It is centred there, and never overflows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// Scale, up or down, to fit inside this size, keeping the aspect ratio.
    Inside(Size),
    /// No scaling, unless the image is larger than the canvas.
    Native,
    /// Fill the canvas.
    Stretch,
}

impl Fit {
    /// The size that `image` takes on `canvas`.
    pub(crate) fn fitted(self, image: Size, canvas: Size) -> Size {
        match self {
            Self::Native if image.width <= canvas.width && image.height <= canvas.height => image,
            Self::Stretch => canvas,
            Self::Native | Self::Inside(_) => {
                let limit = self.limit(canvas);
                let ratio = |limit, side| f64::from(limit) / f64::from(side);
                let scale = ratio(limit.width, image.width).min(ratio(limit.height, image.height));
                let scaled = |side| ((f64::from(side) * scale).round() as u32).max(1);
                Size::new(scaled(image.width), scaled(image.height))
            }
        }
    }

    /// The largest size that any image takes on `canvas`.
    pub(crate) fn limit(self, canvas: Size) -> Size {
        match self {
            Self::Inside(size) => Size::new(size.width.min(canvas.width), size.height.min(canvas.height)),
            Self::Native | Self::Stretch => canvas,
        }
    }
}

/// One process's part of every batch: the images from `start` to `end`, as far as a full batch goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub start: usize,
    pub end: usize,
}

impl Share {
    pub const ALL: Self = Self { start: 0, end: usize::MAX };

    /// The first ranks have one more if they do not divide `images` evenly, and the last may have none.
    pub fn even(rank: usize, ranks: usize, images: usize) -> Self {
        let start = |rank: usize| rank * (images / ranks) + rank.min(images % ranks);
        Self { start: start(rank), end: start(rank + 1) }
    }

    /// A batch with fewer `images` than a full one is shared in proportion.
    pub fn of(self, images: usize, full: usize) -> Range<usize> {
        let scaled = |place: usize| (place.min(full) * images).div_ceil(full);
        scaled(self.start)..scaled(self.end)
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    /// The size of every image in a batch; at least 1x1. With `ragged`, any size with the pixels of the largest
    /// image, or if that pads, of the largest padded one.
    pub canvas: Size,
    pub fit: Fit,
    pub ragged: Option<Ragged>,
    /// For a split of clips. `canvas` then holds their largest small frame, and `fit` and `ragged` have no say.
    pub clips: Option<Clips>,
    /// If set, each image of a batch is a window, which `fit` puts on the canvas. `ragged` must be `None`.
    pub tiles: Option<Tiles>,
    /// The pixel value of canvas that no image covers.
    pub fill: u8,
    /// Images per batch, over all ranks; at least 1.
    pub batch: usize,
    pub share: Share,
    /// The most worker threads; 0 means 1.
    pub threads: usize,
    /// The most batches made ahead of the one that the consumer holds. With 0 there is one pixel buffer in all.
    pub prefetch: usize,
}

impl Config {
    /// Images letterboxed to `canvas` on black, from one thread and with nothing made ahead.
    pub fn new(canvas: Size, batch: usize) -> Self {
        Self {
            canvas,
            fit: Fit::Inside(canvas),
            ragged: None,
            clips: None,
            tiles: None,
            fill: 0,
            batch,
            share: Share::ALL,
            threads: 1,
            prefetch: 0,
        }
    }

    /// The prefetch at which `threads` never run out of work while the consumer holds a batch of `images`.
    pub fn prefetch_for(threads: usize, images: usize) -> usize {
        (2 * threads).div_ceil(images.max(1)).max(2)
    }

    /// The images, or the windows, that make an epoch of training.
    pub fn an_epoch(&self, split: &Split) -> usize {
        self.tiles.map_or(split.len(), |tiles| tiles.windows_of(split))
    }

    /// From a file's pixels to the canvas's, without augmentation. Of a stretched image, the mean of its two factors.
    pub fn scale(&self, image: Size) -> f64 {
        let shown = self.tiles.map_or(image, |tiles| tiles.on_source(image));
        let placed = if self.ragged.is_some() { self.largest_size(image) } else { self.fit.fitted(shown, self.canvas) };
        (placed.pixels() as f64 / shown.pixels() as f64).sqrt()
    }

    pub(crate) fn own_images(&self) -> usize {
        self.share.of(self.batch, self.batch).len()
    }

    /// One image's room in a batch.
    pub(crate) fn image_bytes(&self, canvas: Size) -> usize {
        rgb_bytes(canvas) * self.clips.map_or(1, |_| Clips::LAYERS)
    }

    /// Whether an image is used whole, and at one size, every time.
    pub(crate) fn scales_alike(&self, augment: &Augment) -> bool {
        let is_steady = |ragged: &Ragged| ragged.short_sides.len() <= 1 && !augment.combines();
        !augment.reframes() && self.ragged.as_ref().is_none_or(is_steady)
    }

    pub(crate) fn batches_in_flight(&self) -> usize {
        self.prefetch + 1
    }

    /// Threads beyond one for each image in flight would hold buffers and do nothing.
    pub(crate) fn useful_threads(&self) -> usize {
        self.threads.min(self.own_images() * self.batches_in_flight()).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fitted_sizes() {
        let canvas = Size::new(320, 256);
        let inside = |width, height| Fit::Inside(Size::new(width, height));
        for (fit, image, expected) in [
            (inside(320, 256), (640, 480), (320, 240)),
            (inside(300, 250), (30, 10), (300, 100)),
            (inside(320, 320), (480, 640), (192, 256)),
            (inside(320, 256), (9000, 2), (320, 1)),
            (Fit::Native, (100, 256), (100, 256)),
            (Fit::Native, (100, 512), (50, 256)),
            (Fit::Stretch, (7, 900), (320, 256)),
        ] {
            let fitted = fit.fitted(Size::new(image.0, image.1), canvas);
            assert_eq!((fitted.width, fitted.height), expected, "{fit:?} of {image:?}");
        }
    }
}

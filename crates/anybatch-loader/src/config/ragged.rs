//! Batches whose images each keep a size of their own, for models that pad on the device.

use std::borrow::Cow;

use anybatch_dataset::Size;

use super::{Config, Fit};
use crate::random::{Key, Purpose};

const UNBOUNDED: Size = Size { width: u32::MAX, height: u32::MAX };

#[derive(Clone, Debug)]
pub struct Ragged {
    /// Each image's short side is drawn from these. If there are none, it takes the size that [`Config::fit`] gives.
    pub short_sides: Vec<u32>,
    /// Caps the long side, when there are `short_sides`.
    pub longest: u32,
    /// Whether a training batch holds only wide images or only tall ones, which saves padding.
    pub by_aspect: bool,
    /// If set, images are padded on the right and below to their batch's largest, rounded up to a multiple of this.
    pub pad_to: Option<u32>,
}

impl Ragged {
    fn scaled(&self, image: Size, short_side: u32) -> Size {
        let (short, long) = (f64::from(image.width.min(image.height)), f64::from(image.width.max(image.height)));
        let scale = (f64::from(short_side) / short).min(f64::from(self.longest) / long);
        let side = |side: u32| ((f64::from(side) * scale).round() as u32).max(1);
        Size::new(side(image.width), side(image.height))
    }
}

/// The smallest size that holds each of `sizes`, with sides that are multiples of `stride`.
pub fn holding(sizes: impl Iterator<Item = Size>, stride: u32) -> Size {
    let most =
        sizes.fold(Size::new(1, 1), |most, size| Size::new(most.width.max(size.width), most.height.max(size.height)));
    Size::new(most.width.next_multiple_of(stride), most.height.next_multiple_of(stride))
}

pub fn is_wide(image: Size) -> bool {
    image.width > image.height
}

impl Config {
    /// The most room that `image` can take in a batch.
    pub fn largest_size(&self, image: Size) -> Size {
        let Some(ragged) = &self.ragged else { return self.canvas };
        let short_side = ragged.short_sides.iter().max();
        // The canvas may be turned the other way from the image, so it sets no limit.
        let fitted = || self.fit.fitted(image, if self.fit == Fit::Stretch { self.canvas } else { UNBOUNDED });
        short_side.map_or_else(fitted, |&side| ragged.scaled(image, side))
    }

    /// The size that `image` has in its batch at this draw, before any padding.
    pub(crate) fn size_of(&self, image: Size, key: Key) -> Size {
        match &self.ragged {
            Some(ragged) if !ragged.short_sides.is_empty() => {
                let drawn = key.rng(Purpose::Scale).index(ragged.short_sides.len());
                ragged.scaled(image, ragged.short_sides[drawn])
            }
            _ => self.largest_size(image),
        }
    }

    /// This configuration with the canvas of one image, in a run that makes `mosaics` or none.
    pub(crate) fn narrowed(&self, image: Size, key: Key, mosaics: bool) -> Cow<'_, Self> {
        if self.ragged.is_none() {
            return Cow::Borrowed(self);
        }
        let canvas = self.size_of(image, key);
        // The canvas has the image's own shape, but a mosaic's other images must keep theirs.
        let fit = if mosaics { Fit::Inside(canvas) } else { Fit::Stretch };
        Cow::Owned(Self { canvas, fit, ragged: None, ..*self })
    }
}

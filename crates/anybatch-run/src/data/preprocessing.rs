//! How a split's images are resized and padded into the tensor that a model sees.

use std::fmt;

use anybatch_dataset::{Size, Split};
use anybatch_loader::{Batch, Clips, Config, Filter, Fit, Fitted, Ragged, Tiles, is_wide};
use anybatch_recipe::{Degradation, ImageSize, Input, Recipe, Resize};

use crate::backend::{Annotations, Images, padded};

#[derive(Clone, Debug)]
pub(crate) struct Preprocessing {
    /// The tensor's size. Where images keep sizes of their own, the largest that a group can be padded to.
    pub(crate) canvas: Size,
    input: Input,
    fit: Fit,
    ragged: Option<Ragged>,
    clips: Option<Clips>,
    tiles: Option<Tiles>,
}

pub(crate) fn tiles_of(recipe: &Recipe) -> Option<Tiles> {
    let (size, resized_to) = (recipe.tile?.limit()?, recipe.imgsz?.limit());
    Some(Tiles { size, resized_to, object_share: recipe.tile_objects, overlap: recipe.tile_overlap })
}

impl Preprocessing {
    pub(crate) fn of_clips(recipe: &Recipe, canvas: Size, crop: Option<Size>) -> Self {
        let filter = match recipe.degradation {
            Some(Degradation::Bicubic) | None => Some(Filter::Bicubic),
            Some(Degradation::Blur) => Some(Filter::Blur),
            Some(Degradation::Files) => None,
        };
        Self {
            canvas,
            input: recipe.spec.input,
            fit: Fit::Native,
            ragged: None,
            clips: Some(Clips { crop, filter }),
            tiles: None,
        }
    }

    /// `by_aspect` keeps wide and tall images in different batches.
    pub(crate) fn of_images(recipe: &Recipe, split: &Split, short_sides: Vec<u32>, by_aspect: bool) -> Self {
        let sizes = || split.samples().map(|sample| sample.size);
        let (input @ Input { stride, .. }, limit) = (recipe.spec.input, recipe.size_limit());
        let ragged = Ragged { short_sides, longest: recipe.max_size.unwrap_or(u32::MAX), by_aspect, pad_to: None };
        let fit = limit.map_or(Fit::Native, Fit::Inside);
        let own = Self {
            canvas: padded(sizes(), stride),
            input,
            fit,
            ragged: Some(ragged),
            clips: None,
            tiles: tiles_of(recipe),
        };
        if let Some(window) = limit.filter(|_| own.tiles.is_some() && input.resize != Resize::Stretch) {
            return Self { canvas: padded([window], stride), ragged: None, ..own };
        }
        let config = own.loader(1, 1, 0);
        let holding = |wanted: &dyn Fn(Size) -> bool| {
            padded(sizes().filter(|&size| wanted(size)).map(|size| config.largest_size(size)), stride)
        };
        match (input.resize, recipe.imgsz) {
            (Resize::Stretch, _) => {
                Self { canvas: limit.unwrap_or(own.canvas), fit: Fit::Stretch, ragged: None, ..own }
            }
            (Resize::Letterbox, Some(ImageSize::Inside(size))) => {
                Self { canvas: padded([size], stride), ragged: None, ..own }
            }
            (Resize::Letterbox, Some(_)) => Self { canvas: holding(&|_| true), ragged: None, ..own },
            (Resize::Letterbox, None) | (Resize::Pad, _) if by_aspect => {
                let [wide, tall] = [true, false].map(|wide| holding(&|size| is_wide(size) == wide));
                Self { canvas: if tall.pixels() > wide.pixels() { tall } else { wide }, ..own }
            }
            (Resize::Letterbox, None) | (Resize::Pad, _) => Self { canvas: holding(&|_| true), ..own },
        }
    }

    /// As in [`Images`].
    pub(crate) fn layers(&self) -> usize {
        self.clips.map_or(1, |_| Clips::LAYERS)
    }

    pub(crate) fn loader(&self, batch: usize, threads: usize, prefetch: usize) -> Config {
        let Self { canvas, input, fit, ragged, clips, tiles } = self.clone();
        Config { fit, ragged, clips, tiles, fill: input.pad_value, threads, prefetch, ..Config::new(canvas, batch) }
    }

    /// `batch` is from a loader with this one's config.
    pub(crate) fn images(&self, batch: Batch) -> Images {
        Images::new(batch, self.ragged_stride())
    }

    fn ragged_stride(&self) -> Option<u32> {
        self.ragged.is_some().then_some(self.input.stride)
    }

    /// `fitted` are of one size, and for this one's config.
    pub(crate) fn images_of(&self, fitted: &[Fitted]) -> Images {
        let pixels = fitted.iter().map(|own| &own.rgb[..]).collect::<Vec<_>>().concat();
        let annotations = fitted.iter().map(|own| {
            let (boxes, labels, masks) = own.objects.iter().cloned().collect();
            Annotations { boxes, labels, masks }
        });
        Images {
            ragged_stride: self.ragged_stride(),
            annotations: annotations.collect(),
            ..Images::unlabelled(pixels, fitted[0].size, 1, fitted.len())
        }
    }
}

impl fmt::Display for Preprocessing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.ragged.is_some() {
            "up to "
        } else if self.tiles.is_some() {
            "tiles of "
        } else {
            ""
        };
        write!(f, "{kind}{}", self.canvas)
    }
}

//! How a split's images are placed on the tensor that a model sees.

use std::fmt;

use anybatch_dataset::{Clip, Size, Split};
use anybatch_loader::{Clips, Config, Filter, Fit, Ragged, holding, is_wide};
use anybatch_metrics::Quality;

use crate::recipe::{Degradation, Family, ImageSize, Recipe};
use crate::{Error, Result};

/// The coarsest feature map of YOLO and of R-CNN's backbones.
pub(crate) const STRIDE: u32 = 32;
/// What the source tools pad images with.
pub(crate) const ULTRALYTICS_GREY: u8 = 114;
const SSD_GREY: u8 = 127;

#[derive(Clone, Debug)]
pub(crate) struct Framing {
    /// The tensor's size. Where images keep sizes of their own, the largest that a group can be padded to.
    pub(crate) canvas: Size,
    fit: Fit,
    ragged: Option<Ragged>,
    clips: Option<Clips>,
    fill: u8,
}

/// The smallest tensor that holds each of `sizes` and that a model can take.
pub(crate) fn padded(sizes: impl Iterator<Item = Size>) -> Size {
    holding(sizes.chain([Size::new(2 * STRIDE, 2 * STRIDE)]), STRIDE)
}

/// Refuses clips that are too small to be scored, or with `are_cropped`, for the recipe's crops.
pub(crate) fn check_clips(recipe: &Recipe, split: &Split, are_cropped: bool) -> Result<()> {
    let least = Quality::LEAST_SIDE.div_ceil(Clip::SCALE);
    let needed = match recipe.size_limit().filter(|_| are_cropped) {
        Some(crop) if recipe.augment.transpose == 0.0 => crop,
        Some(Size { width, height }) => Size::new(width.max(height), width.max(height)),
        None => Size::new(least, least),
    };
    let is_short = |small: Size| small.width < needed.width || small.height < needed.height;
    let Some(clip) = split.samples().find(|sample| sample.clip.is_some() && is_short(Clip::low_size(sample.size)))
    else {
        return Ok(());
    };
    let (small, remedy) =
        (Clip::low_size(clip.size), if are_cropped { "lower --imgsz" } else { "move it out of the dataset" });
    Err(Error::Refused(format!("the clip of {clip} is {small} once it is shrunk, and must be {needed}; {remedy}")))
}

impl Framing {
    pub(crate) fn for_training(recipe: &Recipe, split: &Split) -> Self {
        if let Some((degradation, crop)) = recipe.degradation.zip(recipe.size_limit()) {
            return Self::of_clips(degradation, crop, Some(crop));
        }
        Self::of(recipe, split, recipe.min_size.clone().unwrap_or_default(), recipe.aspect_grouping.unwrap_or(false))
    }

    /// At the largest of the short sides. Images of different shapes are never padded together.
    pub(crate) fn for_evaluation(recipe: &Recipe, split: &Split) -> Self {
        if let Some(degradation) = recipe.degradation {
            let largest = split.samples().map(|sample| Clip::low_size(sample.size)).max_by_key(|size| size.pixels());
            return Self::of_clips(degradation, largest.unwrap_or(Size::new(1, 1)), None);
        }
        Self::of(recipe, split, recipe.min_size.iter().flatten().copied().max().into_iter().collect(), true)
    }

    fn of_clips(degradation: Degradation, canvas: Size, crop: Option<Size>) -> Self {
        let filter = match degradation {
            Degradation::Bicubic => Some(Filter::Bicubic),
            Degradation::Blur => Some(Filter::Blur),
            Degradation::Files => None,
        };
        Self { canvas, fit: Fit::Native, ragged: None, clips: Some(Clips { crop, filter }), fill: 0 }
    }

    /// As in [`crate::Images`].
    pub(crate) fn layers(&self) -> usize {
        self.clips.map_or(1, |_| Clips::LAYERS)
    }

    fn of(recipe: &Recipe, split: &Split, short_sides: Vec<u32>, by_aspect: bool) -> Self {
        let sizes = || split.samples().map(|sample| sample.size);
        let family = recipe.model.family();
        let limit = recipe.size_limit();
        if family == Family::Ssd {
            return Self {
                canvas: limit.unwrap_or_else(|| padded(sizes())),
                fit: Fit::Stretch,
                ragged: None,
                clips: None,
                fill: SSD_GREY,
            };
        }
        let ragged = Ragged { short_sides, longest: recipe.max_size.unwrap_or(u32::MAX), by_aspect, pad_to: None };
        let own = Self {
            canvas: padded(sizes()),
            fit: limit.map_or(Fit::Native, Fit::Inside),
            ragged: Some(ragged),
            clips: None,
            fill: ULTRALYTICS_GREY,
        };
        let config = own.loader(1, 1, 0);
        let holding = |wanted: &dyn Fn(Size) -> bool| {
            padded(sizes().filter(|&size| wanted(size)).map(|size| config.largest_size(size)))
        };
        match (family, recipe.imgsz) {
            (Family::Yolo, Some(ImageSize::Inside(size))) => {
                Self { canvas: padded([size].into_iter()), ragged: None, ..own }
            }
            (Family::Yolo, Some(_)) => Self { canvas: holding(&|_| true), ragged: None, ..own },
            _ if !by_aspect => Self { canvas: holding(&|_| true), ..own },
            _ => {
                let [wide, tall] = [true, false].map(|wide| holding(&|size| is_wide(size) == wide));
                Self { canvas: if tall.pixels() > wide.pixels() { tall } else { wide }, ..own }
            }
        }
    }

    pub(crate) fn is_ragged(&self) -> bool {
        self.ragged.is_some()
    }

    pub(crate) fn loader(&self, batch: usize, threads: usize, prefetch: usize) -> Config {
        let Self { canvas, fit, ragged, clips, fill } = self.clone();
        Config { fit, ragged, clips, fill, threads, prefetch, ..Config::new(canvas, batch) }
    }
}

impl fmt::Display for Framing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_ragged() { "up to " } else { "" }, self.canvas)
    }
}

/// A hint when the size asked for is tall and most images are wide, or the reverse.
pub(crate) fn orientation_hint(recipe: &Recipe, split: &Split) -> Option<String> {
    let Some(ImageSize::Inside(size)) = recipe.imgsz.filter(|_| recipe.degradation.is_none()) else { return None };
    let shape = |size: Size| size.width.cmp(&size.height);
    let turned = split.samples().filter(|sample| shape(sample.size) == shape(size).reverse()).count();
    (shape(size).is_ne() && turned * 2 > split.len()).then(|| {
        format!(
            "--imgsz is width x height, and {turned} of {} images are turned the other way from {size}; did you mean {}?",
            split.len(),
            Size::new(size.height, size.width)
        )
    })
}

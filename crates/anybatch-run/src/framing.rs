//! How a split's images are placed on the tensor that a model sees.

use std::fmt;

use anybatch_dataset::{Size, Split};
use anybatch_loader::{Config, Fit, Ragged, holding, is_wide};

use crate::recipe::{Family, ImageSize, Recipe};

/// The coarsest feature map of YOLO and of R-CNN's backbones.
pub(crate) const STRIDE: u32 = 32;

#[derive(Clone, Debug)]
pub(crate) struct Framing {
    /// The tensor's size. Where images keep sizes of their own, the largest that a group can be padded to.
    pub(crate) canvas: Size,
    fit: Fit,
    ragged: Option<Ragged>,
    fill: u8,
}

/// The smallest tensor that holds each of `sizes` and that a model can take.
pub(crate) fn padded(sizes: impl Iterator<Item = Size>) -> Size {
    holding(sizes.chain([Size::new(2 * STRIDE, 2 * STRIDE)]), STRIDE)
}

impl Framing {
    pub(crate) fn for_training(recipe: &Recipe, split: &Split) -> Self {
        Self::of(recipe, split, recipe.min_size.clone().unwrap_or_default(), recipe.aspect_grouping.unwrap_or(false))
    }

    /// At the largest of the short sides. Images of different shapes are never padded together.
    pub(crate) fn for_evaluation(recipe: &Recipe, split: &Split) -> Self {
        Self::of(recipe, split, recipe.min_size.iter().flatten().copied().max().into_iter().collect(), true)
    }

    fn of(recipe: &Recipe, split: &Split, short_sides: Vec<u32>, by_aspect: bool) -> Self {
        let sizes = || split.samples().map(|sample| sample.size);
        let family = recipe.model.family();
        let limit = match recipe.imgsz {
            Some(ImageSize::Inside(size)) => Some(size),
            Some(ImageSize::LongSide(side)) => Some(Size::new(side, side)),
            Some(ImageSize::Native) | None => None,
        };
        // Each fill is the grey of the model's source tool.
        if family == Family::Ssd {
            return Self {
                canvas: limit.unwrap_or_else(|| padded(sizes())),
                fit: Fit::Stretch,
                ragged: None,
                fill: 127,
            };
        }
        let ragged = Ragged { short_sides, longest: recipe.max_size.unwrap_or(u32::MAX), by_aspect, pad_to: None };
        let own = Self {
            canvas: padded(sizes()),
            fit: limit.map_or(Fit::Native, Fit::Inside),
            ragged: Some(ragged),
            fill: 114,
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
        let Self { canvas, fit, ragged, fill } = self.clone();
        Config { fit, ragged, fill, threads, prefetch, ..Config::new(canvas, batch) }
    }
}

impl fmt::Display for Framing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_ragged() { "up to " } else { "" }, self.canvas)
    }
}

/// A hint when the size asked for is tall and most images are wide, or the reverse.
pub(crate) fn orientation_hint(recipe: &Recipe, split: &Split) -> Option<String> {
    let Some(ImageSize::Inside(size)) = recipe.imgsz else { return None };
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

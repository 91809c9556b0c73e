//! How a split's images are placed on the tensor that a model sees.

use anybatch_dataset::{Size, Split};
use anybatch_loader::{Config, Fit};

use crate::recipe::{Family, ImageSize, Recipe};

/// YOLO's coarsest feature map.
pub(crate) const STRIDE: u32 = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Framing {
    pub(crate) canvas: Size,
    fit: Fit,
    fill: u8,
}

fn enclosing(sizes: impl Iterator<Item = Size>) -> Size {
    let least = Size::new(2 * STRIDE, 2 * STRIDE);
    sizes.fold(least, |most, size| Size::new(most.width.max(size.width), most.height.max(size.height)))
}

impl Framing {
    pub(crate) fn of(recipe: &Recipe, split: &Split) -> Self {
        let sizes = split.samples().map(|sample| sample.size);
        let (size, fit) = match (recipe.imgsz, recipe.model.family()) {
            (ImageSize::Inside(size), _) => (size, Fit::Inside(size)),
            (ImageSize::Native, _) => (enclosing(sizes), Fit::Native),
            (ImageSize::LongSide(side), Family::Ssd) => (Size::new(side, side), Fit::Stretch),
            (ImageSize::LongSide(side), Family::Yolo) => {
                let square = Size::new(side, side);
                (enclosing(sizes.map(|size| Fit::Inside(square).fitted(size, square))), Fit::Inside(square))
            }
        };
        // Each fill is the grey of the model's source tool.
        match recipe.model.family() {
            Family::Ssd => Self { canvas: size, fit: Fit::Stretch, fill: 127 },
            Family::Yolo => {
                let canvas = Size::new(size.width.next_multiple_of(STRIDE), size.height.next_multiple_of(STRIDE));
                Self { canvas, fit, fill: 114 }
            }
        }
    }

    pub(crate) fn loader(self, batch: usize, threads: usize, prefetch: usize) -> Config {
        Config { canvas: self.canvas, fit: self.fit, fill: self.fill, batch, threads, prefetch }
    }
}

/// A hint when the size asked for is tall and most images are wide, or the reverse.
pub(crate) fn orientation_hint(recipe: &Recipe, split: &Split) -> Option<String> {
    let ImageSize::Inside(size) = recipe.imgsz else { return None };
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

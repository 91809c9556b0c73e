//! Whether objects are large enough to be learned, once their images are resized.

use serde::{Deserialize, Serialize};

/// An object with a side under this many pixels is half a cell of the finest feature map of most detectors, or less.
pub const TINY_SIDE: f32 = 4.0;
/// One cell of that feature map.
pub const LEARNABLE_SIDE: f32 = 8.0;
/// With a median under this, size is the likely reason why a class is missed.
const TOO_SMALL: f32 = 6.0;
const IMGSZ_STEP: u32 = 32;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Resizing {
    /// Of the image's file, in pixels.
    pub long_side: u32,
    /// From the file's pixels to the model's.
    pub scale: f32,
}

pub fn shorter_side([left, top, right, bottom]: [f32; 4]) -> f32 {
    (right - left).min(bottom - top)
}

/// Of some objects' shorter sides.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Sizes {
    /// In the pixels of the files, and of the model's input.
    pub median_side: f32,
    pub median_resized_side: f32,
    /// The objects under [`TINY_SIDE`] in the model's input.
    pub tiny: usize,
    /// The long side at which nine in ten objects reach [`LEARNABLE_SIDE`], or are at their file's own size.
    pub imgsz: u32,
}

impl Sizes {
    pub fn are_too_small(&self) -> bool {
        self.median_resized_side < TOO_SMALL
    }

    /// Whether a larger input would show more of them.
    pub fn are_shrunk(&self) -> bool {
        self.median_resized_side < self.median_side
    }

    /// `None` without objects.
    pub fn of(sides: &[(f32, Resizing)]) -> Option<Self> {
        let quantile = |tenths: usize, value: fn(f32, Resizing) -> f32| {
            let mut values: Vec<_> = sides.iter().map(|&(side, resizing)| value(side, resizing)).collect();
            let place = (values.len() * tenths).div_ceil(10).checked_sub(1)?;
            Some(*values.select_nth_unstable_by(place, f32::total_cmp).1)
        };
        let needed = quantile(9, |side, image| image.long_side as f32 * (LEARNABLE_SIDE / side).min(1.0))?;
        Some(Self {
            median_side: quantile(5, |side, _| side)?,
            median_resized_side: quantile(5, |side, image| side * image.scale)?,
            tiny: sides.iter().filter(|(side, image)| side * image.scale < TINY_SIDE).count(),
            imgsz: (needed.ceil() as u32).max(1).next_multiple_of(IMGSZ_STEP),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_object_in_ten_may_stay_small_and_no_image_is_enlarged() {
        let of = |sides: &[f32]| {
            let image = Resizing { long_side: 1920, scale: 1.0 / 3.0 };
            Sizes::of(&sides.iter().map(|&side| (side, image)).collect::<Vec<_>>())
        };
        let sizes = of(&[3.0, 16.0, 30.0, 30.0, 30.0, 30.0, 60.0, 60.0, 60.0, 60.0]).unwrap();
        assert_eq!(sizes, Sizes { median_side: 30.0, median_resized_side: 10.0, tiny: 1, imgsz: 960 });
        assert_eq!(of(&[3.0]).unwrap().imgsz, 1920);
        assert_eq!(of(&[]), None);
    }
}

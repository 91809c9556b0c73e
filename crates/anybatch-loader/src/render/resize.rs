//! Scaling, through `fast_image_resize`.

use std::error::Error;

use anybatch_dataset::Size;
use fast_image_resize::images::{TypedCroppedImageMut, TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};

use super::view::View;
use crate::geometry::{Rect, Xyxy};

/// The resizer keeps its first pass for all the rows that it is asked for, so it is asked for this many at a time.
const STRIP_ROWS: usize = 128;
/// The resizer's weights and bounds for one output column or row.
const WEIGHT_BYTES: usize = 128;

/// Bilinear without antialiasing, like the `cv2.INTER_LINEAR` that Ultralytics and pytorch-ssd train with.
const ALGORITHM: ResizeAlg = ResizeAlg::Interpolation(FilterType::Bilinear);

/// Fills `target` with `part` of `source`, which is a whole image.
pub(super) fn resize(
    resizer: &mut Resizer,
    source: &View<'_>,
    part: Xyxy,
    target: &mut View<'_>,
) -> Result<(), String> {
    resize_in_strips(resizer, source, part, target).map_err(|error| format!("scaling failed ({error})"))
}

fn resize_in_strips(
    resizer: &mut Resizer,
    source: &View<'_>,
    part: Xyxy,
    target: &mut View<'_>,
) -> Result<(), Box<dyn Error>> {
    let image = TypedImageRef::<U8x3>::from_buffer(source.size.width, source.size.height, source.rows)?;
    let row_height = (part[3] - part[1]) / f64::from(target.size.height);
    for (index, strip) in target.rows.chunks_mut(STRIP_ROWS * target.stride).enumerate() {
        let (first_row, rows) = (index * STRIP_ROWS, strip.len() / target.stride);
        let [top, bottom] = [first_row, first_row + rows].map(|row| part[1] + row as f64 * row_height);
        // The resizer refuses a crop that rounding has put outside the image. On this grid its sums are exact.
        let on_grid = [part[0], top, part[2], bottom].map(|edge| (edge * 65536.0).round() / 65536.0);
        let [left, top, right, bottom] = Rect::of(source.size).clip(on_grid);
        let options = ResizeOptions::new().resize_alg(ALGORITHM).crop(left, top, right - left, bottom - top);

        let strip = TypedImage::<U8x3>::from_buffer(target.stride as u32 / 3, rows as u32, strip)?;
        let mut strip = TypedCroppedImageMut::new(strip, target.left as u32, 0, target.size.width, rows as u32)?;
        resizer.resize_typed(&image, &mut strip, &options)?;
    }
    Ok(())
}

/// An upper bound on what the resizer allocates. Its buffer may double as it grows.
pub(crate) fn resize_bytes(source: Size, target: Size) -> usize {
    let rows = STRIP_ROWS.min(target.height as usize);
    2 * rows * source.width as usize * 3 + WEIGHT_BYTES * (target.width as usize + rows)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Bilinear interpolation reproduces a ramp, so every output level tells where it was read from.
        #[test]
        fn every_strip_reads_from_the_right_place(
            (left, top, right, bottom) in (1.0..20.0, 1.0..20.0, 30.0..63.0, 30.0..63.0),
            (width, height) in (1..80_u32, 1..3 * STRIP_ROWS as u32),
        ) {
            let mut ramps: Vec<u8> = (0..64).flat_map(|y| (0..64).flat_map(move |x| [4 * x, 4 * y, 0])).collect();
            let (source, size) = (View::whole(&mut ramps, Size::new(64, 64)), Size::new(width, height));
            let mut scaled = vec![0; size.pixels() as usize * 3];
            let part = [left, top, right, bottom];
            resize(&mut Resizer::new(), &source, part, &mut View::whole(&mut scaled, size)).unwrap();
            for (index, pixel) in (0..).zip(scaled.chunks(3)) {
                let x = left + (right - left) * (f64::from(index % width) + 0.5) / f64::from(width);
                let y = top + (bottom - top) * (f64::from(index / width) + 0.5) / f64::from(height);
                for (&level, centre) in pixel.iter().zip([x, y]) {
                    prop_assert!((f64::from(level) - 4.0 * (centre - 0.5)).abs() < 0.6, "{pixel:?} at ({x}, {y})");
                }
            }
        }
    }
}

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

/// Bilinear without antialiasing, like `cv2.INTER_LINEAR`, which Ultralytics' and pytorch-ssd's weights were trained on.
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

//! An annotation's box, in the form that its `bbox_mode` states, or else in COCO's own.

use super::json::{Annotation, Id};
use super::segmentation::Segmentation;
use crate::io::text::quoted;
use crate::types::geometry;

/// The forms of Detectron2's `BoxMode` that are in pixels.
#[derive(Clone, Copy)]
enum Mode {
    /// Left, top, right and bottom.
    Corners,
    /// Left, top, width and height.
    Coco,
    /// The centre's x and y, width, height and degrees.
    Rotated,
}

impl Mode {
    fn of(written: &Id) -> Result<Self, String> {
        let written = written.to_string();
        match written.trim_start_matches("BoxMode.") {
            "0" | "XYXY_ABS" => Ok(Self::Corners),
            "1" | "XYWH_ABS" => Ok(Self::Coco),
            "4" | "XYWHA_ABS" => Ok(Self::Rotated),
            _ => {
                Err(format!("the `bbox_mode` {}, but only the pixel modes are supported: 0, 1 and 4", quoted(&written)))
            }
        }
    }
}

/// Left, top, width and height of the stated box, or else of the one around the mask. An error follows "it has".
pub(super) fn xywh(annotation: &Annotation<'_>, mask: Option<&Segmentation>) -> Result<[f64; 4], String> {
    let numbers = annotation.bbox.as_deref().unwrap_or_default();
    if numbers.is_empty() {
        return Ok(of_corners(mask.ok_or("no `bbox` and no mask")?.shape.bounds().unwrap_or_default()));
    }
    match (annotation.bbox_mode.as_ref().map_or(Ok(Mode::Coco), Mode::of)?, numbers) {
        (Mode::Coco, [x, y, width, height]) => upright([x.0, y.0, width.0, height.0], annotation.degrees()),
        // Detectron2 ignores the key in a COCO file, so it can be wrong without anyone having noticed.
        (Mode::Corners, [x1, y1, x2, y2]) if x2.0 < x1.0 || y2.0 < y1.0 => {
            let written = [x1.0, y1.0, x2.0, y2.0];
            Err(format!(
                "a `bbox_mode` that says two corners, but the `bbox` {written:?} looks like a corner and a size"
            ))
        }
        (Mode::Corners, [x1, y1, x2, y2]) => upright(of_corners([x1.0, y1.0, x2.0, y2.0]), annotation.degrees()),
        (Mode::Rotated, [x, y, width, height, degrees]) => {
            upright([x.0 - width.0 / 2.0, y.0 - height.0 / 2.0, width.0, height.0], Some(degrees.0))
        }
        _ => Err(format!("a `bbox` of {} numbers", numbers.len())),
    }
}

pub(super) fn is_rotated(annotation: &Annotation<'_>) -> bool {
    let own = annotation.bbox.as_ref().and_then(|bbox| bbox.get(4)).map(|degrees| degrees.0);
    own.or_else(|| annotation.degrees()).is_some_and(|degrees| degrees != 0.0)
}

/// A box that is not turned keeps its numbers to the last bit, as scoring needs.
fn upright(xywh @ [x, y, width, height]: [f64; 4], degrees: Option<f64>) -> Result<[f64; 4], String> {
    match degrees.filter(|&degrees| degrees != 0.0) {
        Some(degrees) => geometry::rotated([x, y, x + width, y + height], degrees).map(of_corners),
        None => Ok(xywh),
    }
}

fn of_corners([left, top, right, bottom]: [f64; 4]) -> [f64; 4] {
    [left, top, right - left, bottom - top]
}

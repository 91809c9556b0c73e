//! Polygons to pixels, by COCO's rule.
//!
//! The rule: vertices are rounded to a grid five times finer than the pixels, and each edge is traced on it one step
//! at a time along its longer axis. Where a trace passes the middle of a column, the column toggles between outside
//! and inside. Only those passes are computed here, so the work follows the columns and not the length of the outline.

use super::{Runs, Span};
use crate::types::Size;

const FINE: i64 = 5;
/// A column's middle lies between this fine step and the next.
const MIDDLE: i64 = 2;

/// Rounds halves up, and negative values as C's cast does.
fn rounded(value: f64) -> i64 {
    i64::from((value + 0.5) as i32)
}

fn on_grid(coordinate: f64) -> i64 {
    rounded(coordinate * FINE as f64)
}

/// An `f32` beside `coordinate` that has the same place on the grid. The nearest may not: 12.3 is a tie.
pub(super) fn narrow(coordinate: f64) -> f32 {
    let nearest = coordinate as f32;
    let agrees = |near: &f32| on_grid((*near).into()) == on_grid(coordinate);
    if agrees(&nearest) {
        nearest
    } else {
        [nearest.next_up(), nearest.next_down()].into_iter().find(agrees).unwrap_or(nearest)
    }
}

/// The shortest decimal that [`narrow`] takes back to `coordinate`.
pub(crate) fn widen(coordinate: f32) -> f64 {
    let near = [coordinate, coordinate.next_up(), coordinate.next_down()].map(|each| each.to_string());
    let faithful = near.iter().filter_map(|text| Some((text.len(), text.parse::<f64>().ok()?)));
    let faithful = faithful.filter(|(_, decimal)| narrow(*decimal).to_bits() == coordinate.to_bits());
    faithful.min_by_key(|(length, _)| *length).map_or(coordinate.into(), |(_, decimal)| decimal)
}

/// The union of `rings` in an image of `size`, after `place` has moved each point.
pub fn rasterise<'a>(
    rings: impl Iterator<Item = &'a [[f32; 2]]>,
    place: impl Fn([f32; 2]) -> [f64; 2],
    size: Size,
) -> Runs {
    let (mut spans, mut toggles) = (Vec::new(), Vec::new());
    for ring in rings {
        let mut vertices = ring.last().into_iter().chain(ring).map(|&point| place(point).map(on_grid));
        let Some(mut from) = vertices.next() else { continue };
        toggles.clear();
        for to in vertices {
            trace(std::mem::replace(&mut from, to), to, size, &mut toggles);
        }
        toggles.sort_unstable();
        // A closed ring passes each column's middle an even number of times.
        spans.extend(toggles.as_chunks().0.iter().map(|&[(x, top), (_, bottom)]| Span { x, top, bottom }));
    }
    Runs::union_of(spans)
}

/// Adds the column and the row of each toggle along one edge.
fn trace(from: [i64; 2], to: [i64; 2], size: Size, toggles: &mut Vec<(u32, u32)>) {
    let is_steep = (to[0] - from[0]).abs() < (to[1] - from[1]).abs();
    let (along, across) = if is_steep { (1, 0) } else { (0, 1) };
    let (start, end) = if from[along] <= to[along] { (from, to) } else { (to, from) };
    let steps = end[along] - start[along];
    let slope = (end[across] - start[across]) as f64 / steps as f64;
    let across_at = |step: i64| rounded(start[across] as f64 + slope * step as f64);

    let first_column_from = |fine: i64| (fine - MIDDLE + FINE - 1).div_euclid(FINE).clamp(0, size.width.into());
    for x in first_column_from(from[0].min(to[0]))..first_column_from(from[0].max(to[0])) {
        let before_middle = x * FINE + MIDDLE;
        let fine_y = if is_steep {
            let has_passed = |step| (across_at(step) > before_middle) == (slope > 0.0);
            // Division finds the last step before the middle to within rounding, which the trace itself settles.
            let mut step = ((((before_middle - start[0]) as f64 + 0.5) / slope) as i64).clamp(0, steps - 1);
            while step > 0 && has_passed(step) {
                step -= 1;
            }
            while step + 1 < steps && !has_passed(step + 1) {
                step += 1;
            }
            start[1] + step
        } else {
            across_at(before_middle - start[0]).min(across_at(before_middle + 1 - start[0]))
        };
        let y = (fine_y - MIDDLE + FINE - 1).div_euclid(FINE).clamp(0, size.height.into());
        toggles.push((x as u32, y as u32));
    }
}

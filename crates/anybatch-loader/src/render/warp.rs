//! The warp, a tile at a time.
//!
//! Interpolation is linear, so warping the plane equals starting from the fill and adding each tile's difference from
//! it. That blends the seams between tiles without the plane, or two tiles, ever being in memory.

use std::ops::Range;

use super::bilinear::{self, Line, ONE, ROUNDING, WEIGHT_BITS};
use super::view::{Patch, View};
use crate::geometry::{Rect, Transform};

/// Under perspective, a row is taken as straight pieces of this many pixels.
const STRAIGHT_PIXELS: usize = 16;

/// Adds `tile`, which covers `place` on the plane, to a canvas that began as `fill`.
pub(super) fn add_tile(tile: Patch<'_>, place: Rect, plane_to_canvas: Transform, fill: u8, canvas: &mut View<'_>) {
    let to_plane = plane_to_canvas.inverse();
    let fixed = |coordinate: f64| (coordinate * ONE as f64).round() as i64;
    let step = to_plane.0.map(|row| fixed(row[0]));
    let (width, height) = (i64::from(tile.size.width), i64::from(tile.size.height));
    let (is_affine, columns) = (to_plane.is_affine(), canvas.size.width as usize);
    let length = if is_affine { columns } else { STRAIGHT_PIXELS };
    let pieces = canvas.rows_mut().enumerate().flat_map(|(y, row)| {
        (0..).step_by(length).zip(row.as_chunks_mut::<3>().0.chunks_mut(length)).map(move |(x, piece)| (x, y, piece))
    });
    for (x, y, row) in pieces {
        let [start, end] = [x, x + length].map(|x| to_plane.point(x as f64 + 0.5, y as f64 + 0.5));
        let step = if is_affine { step } else { [0, 1].map(|axis| fixed((end[axis] - start[axis]) / length as f64)) };
        // Rounded on the plane and then shifted by whole pixels, so that neighbouring tiles' weights add up to one.
        let [u, v] = start.map(|centre| fixed(centre - 0.5) + ROUNDING);
        let line = Line { start: [u - place.left * ONE, v - place.top * ONE], step };

        let touching = columns_within(line, [-1..width, -1..height], 0..row.len());
        let inside = columns_within(line, [0..width - 1, 0..height - 1], touching.clone());
        for x in (touching.start..inside.start).chain(inside.end..touching.end) {
            add_edge_pixel(tile, line.at(x), fill, &mut row[x]);
        }
        bilinear::sample(tile.bytes, tile.stride, line.from(inside.start), &mut row[inside]);
    }
}

/// Those of `columns` at which the top left of the four pixels read is within `limits`, along x and y.
fn columns_within(line: Line, limits: [Range<i64>; 2], columns: Range<usize>) -> Range<usize> {
    let (mut first, mut end) = (columns.start as i64, columns.end as i64);
    for ((start, step), limit) in line.start.into_iter().zip(line.step).zip(limits) {
        // Solves `low <= step * x <= high` in integers: a column too many would read outside the tile.
        let (low, high) = (limit.start * ONE - start, limit.end * ONE - 1 - start);
        let (low, high, step) = if step < 0 { (-high, -low, -step) } else { (low, high, step) };
        if step > 0 {
            first = first.max(-(-low).div_euclid(step));
            end = end.min(high.div_euclid(step) + 1);
        } else if low > 0 || high < 0 {
            end = first;
        }
    }
    if first < end { first as usize..end as usize } else { columns.start..columns.start }
}

fn add_edge_pixel(tile: Patch<'_>, point: [i64; 2], fill: u8, pixel: &mut [u8; 3]) {
    let [columns, rows] = point.map(|coordinate| {
        let (index, weight) = (coordinate.div_euclid(ONE), bilinear::weight(coordinate as u32) as i32);
        [(index, (1 << WEIGHT_BITS) - weight), (index + 1, weight)]
    });
    let within = |side: u32| move |&(index, _): &(i64, i32)| (0..i64::from(side)).contains(&index);
    let mut sums = [1 << (2 * WEIGHT_BITS - 1); 3];
    for (y, y_weight) in rows.into_iter().filter(within(tile.size.height)) {
        for (x, x_weight) in columns.into_iter().filter(within(tile.size.width)) {
            let source = &tile.bytes[y as usize * tile.stride + x as usize * 3..];
            for (sum, &value) in sums.iter_mut().zip(source) {
                *sum += x_weight * y_weight * (i32::from(value) - i32::from(fill));
            }
        }
    }
    for (value, sum) in pixel.iter_mut().zip(sums) {
        *value = (i32::from(*value) + (sum >> (2 * WEIGHT_BITS))).clamp(0, 255) as u8;
    }
}

#[cfg(test)]
mod tests {
    use anybatch_dataset::Size;
    use proptest::prelude::*;

    use super::*;

    const PLANE: Size = Size { width: 24, height: 16 };
    const CANVAS: Size = Size { width: 37, height: 21 };
    const FILL: u8 = 114;

    /// Interpolates a plane that is all in memory, in floating point.
    fn reference(plane: &[u8], [x, y]: [f64; 2], channel: usize) -> f64 {
        let value = |x: f64, y: f64| {
            let inside = Rect::of(PLANE).holds_centre_of([x, y, x + 1.0, y + 1.0]);
            f64::from(if inside { plane[(y as usize * PLANE.width as usize + x as usize) * 3 + channel] } else { FILL })
        };
        let (left, top) = ((x - 0.5).floor(), (y - 0.5).floor());
        let across = |row| value(left, row) + (x - 0.5 - left) * (value(left + 1.0, row) - value(left, row));
        across(top) + (y - 0.5 - top) * (across(top + 1.0) - across(top))
    }

    proptest! {
        #[test]
        fn four_tiles_warp_as_the_whole_plane_does(
            plane in prop::collection::vec(any::<u8>(), 24 * 16 * 3),
            (seam_x, seam_y) in (1..24_i64, 1..16_i64),
            degrees in prop_oneof![Just(0.0), Just(90.0), -180.0..180.0],
            (zoom, mirror) in (prop_oneof![Just(1.0), 0.3..3.0], prop_oneof![Just(1.0), Just(-1.0)]),
            (shift_x, shift_y) in (0.0..37.0, 0.0..21.0),
            tilt in prop_oneof![Just(0.0), -2e-5..2e-5],
        ) {
            let warp = Transform::translation(-12.0, -8.0)
                .then(Transform::perspective(tilt, -tilt))
                .then(Transform::scaling(zoom * mirror, zoom))
                .then(Transform::rotation(degrees))
                .then(Transform::translation(shift_x, shift_y));
            let mut canvas = vec![FILL; 37 * 21 * 3];
            for (left, right) in [(0, seam_x), (seam_x, 24)] {
                for (top, bottom) in [(0, seam_y), (seam_y, 16)] {
                    let place = Rect { left, top, right, bottom };
                    let tile = Patch::of(&plane, PLANE, place);
                    add_tile(tile, place, warp, FILL, &mut View::whole(&mut canvas, CANVAS));
                }
            }
            for (index, &value) in canvas.iter().enumerate() {
                let (x, y) = (index / 3 % 37, index / 3 / 37);
                let exact = reference(&plane, warp.inverse().point(x as f64 + 0.5, y as f64 + 0.5), index % 3);
                // Each axis's weight is off by 1/128 at most, and each of four tiles rounds once. Perspective is
                // followed in straight pieces.
                prop_assert!((f64::from(value) - exact).abs() <= if tilt == 0.0 { 6.0 } else { 16.0 }, "({x}, {y}) is {value}, not {exact}");
            }
        }
    }
}

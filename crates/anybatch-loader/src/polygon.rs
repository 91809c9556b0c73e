//! Points, edges and rings against rectangles.

use crate::geometry::Xyxy;

pub(crate) type Point = [f64; 2];

pub(crate) fn corners([left, top, right, bottom]: Xyxy) -> [Point; 4] {
    [[left, top], [right, top], [right, bottom], [left, bottom]]
}

pub(crate) fn is_inside([x, y]: Point, [left, top, right, bottom]: Xyxy) -> bool {
    left <= x && x <= right && top <= y && y <= bottom
}

/// Sutherland and Hodgman's clipping of a ring to a rectangle. A concave ring may gain edges that enclose nothing.
pub(crate) fn clip(mut ring: Vec<Point>, window: Xyxy) -> Vec<Point> {
    for (side, limit) in window.into_iter().enumerate() {
        let (axis, sign) = (side % 2, if side < 2 { 1.0 } else { -1.0 });
        let depth = |point: &Point| (point[axis] - limit) * sign;
        if ring.iter().all(|point| depth(point) >= 0.0) {
            continue;
        }
        let mut kept = Vec::with_capacity(ring.len() + 2);
        for (from, to) in ring.last().into_iter().chain(&ring).zip(&ring) {
            if (depth(from) < 0.0) != (depth(to) < 0.0) {
                let along = depth(from) / (depth(from) - depth(to));
                kept.push(
                    [0, 1].map(|each| if each == axis { limit } else { from[each] + along * (to[each] - from[each]) }),
                );
            }
            kept.extend((depth(to) >= 0.0).then_some(*to));
        }
        ring = kept;
    }
    ring
}

/// The part of an edge that is in a rectangle, by Liang and Barsky's method.
pub(crate) fn clip_edge([from, to]: [Point; 2], window: Xyxy) -> Option<[Point; 2]> {
    if is_inside(from, window) && is_inside(to, window) {
        return Some([from, to]);
    }
    let (mut enters, mut leaves) = (0.0_f64, 1.0_f64);
    for axis in 0..2 {
        // For an edge that runs level with two sides these are infinite, with the signs that keep or drop all of it.
        let [first, second] =
            [window[axis], window[axis + 2]].map(|side| (side - from[axis]) / (to[axis] - from[axis]));
        (enters, leaves) = (enters.max(first.min(second)), leaves.min(first.max(second)));
    }
    let at = |along: f64| [0, 1].map(|axis| from[axis] + along * (to[axis] - from[axis]));
    (enters < leaves).then(|| [at(enters), at(leaves)])
}

pub(crate) fn edges(ring: &[[f32; 2]]) -> impl Iterator<Item = [Point; 2]> {
    ring.last().into_iter().chain(ring).zip(ring).map(|(from, to)| [from.map(f64::from), to.map(f64::from)])
}

/// By the even-odd rule.
pub(crate) fn encloses(ring: &[[f32; 2]], [x, y]: Point) -> bool {
    let crosses =
        |&[[x0, y0], [x1, y1]]: &[Point; 2]| (y0 > y) != (y1 > y) && x < x0 + (y - y0) / (y1 - y0) * (x1 - x0);
    edges(ring).filter(crosses).count() % 2 == 1
}

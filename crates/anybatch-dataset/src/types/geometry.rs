//! Boxes around points, and around rotated boxes.

pub(crate) fn around(points: impl Iterator<Item = [f64; 2]>) -> [f64; 4] {
    let nothing = [f64::INFINITY, f64::INFINITY, f64::NEG_INFINITY, f64::NEG_INFINITY];
    let grow = |[x1, y1, x2, y2]: [f64; 4], [x, y]: [f64; 2]| [x1.min(x), y1.min(y), x2.max(x), y2.max(y)];
    points.fold(nothing, grow)
}

/// The upright box around one that is turned about its centre.
pub(crate) fn rotated(xyxy @ [left, top, right, bottom]: [f64; 4], degrees: f64) -> Result<[f64; 4], String> {
    if degrees == 0.0 {
        return Ok(xyxy);
    }
    let ((sin, cos), [width, height]) = (degrees.to_radians().sin_cos(), [right - left, bottom - top]);
    let [dx, dy] = [[cos, sin], [sin, cos]].map(|[a, b]| (width * a).abs().midpoint((height * b).abs()));
    let (x, y) = (left.midpoint(right), top.midpoint(bottom));
    let upright = [x - dx, y - dy, x + dx, y + dy];
    if upright.iter().all(|side| side.is_finite()) {
        Ok(upright)
    } else {
        Err("a rotated box that is too large".into())
    }
}

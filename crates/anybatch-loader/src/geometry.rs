//! Rectangles and maps of the plane. Coordinates are continuous: pixel `i` spans `i..i + 1`.

use anybatch_dataset::Size;

/// Left, top, right, bottom.
pub(crate) type Xyxy = [f64; 4];

/// The bytes of an 8-bit RGB image.
pub(crate) fn rgb_bytes(size: Size) -> usize {
    size.pixels() as usize * 3
}

/// Whole pixels, right and bottom excluded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rect {
    pub left: i64,
    pub top: i64,
    pub right: i64,
    pub bottom: i64,
}

impl Rect {
    pub(crate) fn at(left: i64, top: i64, size: Size) -> Self {
        Self { left, top, right: left + i64::from(size.width), bottom: top + i64::from(size.height) }
    }

    pub(crate) fn of(size: Size) -> Self {
        Self::at(0, 0, size)
    }

    pub(crate) fn centred(size: Size, canvas: Size) -> Self {
        let margin = |outer: u32, inner: u32| (i64::from(outer) - i64::from(inner)) / 2;
        Self::at(margin(canvas.width, size.width), margin(canvas.height, size.height), size)
    }

    /// The pixels that `xyxy` touches, and `margin` more on every side.
    pub(crate) fn around([left, top, right, bottom]: Xyxy, margin: f64) -> Self {
        let (below, above) = (|edge: f64| (edge - margin).floor() as i64, |edge: f64| (edge + margin).ceil() as i64);
        Self { left: below(left), top: below(top), right: above(right), bottom: above(bottom) }
    }

    pub(crate) fn size(self) -> Size {
        Size::new((self.right - self.left) as u32, (self.bottom - self.top) as u32)
    }

    pub(crate) fn xyxy(self) -> Xyxy {
        [self.left, self.top, self.right, self.bottom].map(|edge| edge as f64)
    }

    pub(crate) fn intersection(self, other: Self) -> Option<Self> {
        let (left, top) = (self.left.max(other.left), self.top.max(other.top));
        let (right, bottom) = (self.right.min(other.right), self.bottom.min(other.bottom));
        (left < right && top < bottom).then_some(Self { left, top, right, bottom })
    }

    /// Its whole pixels that are nearest to `xyxy`; at least one.
    pub(crate) fn snap(self, xyxy: Xyxy) -> Self {
        let [left, top, right, bottom] = xyxy.map(|edge| edge.round() as i64);
        let (left, top) = (left.min(self.right - 1), top.min(self.bottom - 1));
        Self { left, top, right: right.max(left + 1), bottom: bottom.max(top + 1) }
    }

    pub(crate) fn holds_centre_of(self, xyxy: Xyxy) -> bool {
        let [left, top, right, bottom] = self.xyxy();
        let (x, y) = (xyxy[0].midpoint(xyxy[2]), xyxy[1].midpoint(xyxy[3]));
        left < x && x < right && top < y && y < bottom
    }

    pub(crate) fn clip(self, xyxy: Xyxy) -> Xyxy {
        let [left, top, right, bottom] = self.xyxy();
        [xyxy[0].clamp(left, right), xyxy[1].clamp(top, bottom), xyxy[2].clamp(left, right), xyxy[3].clamp(top, bottom)]
    }
}

pub(crate) fn sides([left, top, right, bottom]: Xyxy) -> (f64, f64) {
    (right - left, bottom - top)
}

/// The box around no points, from which [`including`] starts.
pub(crate) const NO_BOUNDS: Xyxy = [f64::MAX, f64::MAX, f64::MIN, f64::MIN];

/// The smallest box around a box and a point.
pub(crate) fn including([left, top, right, bottom]: Xyxy, [x, y]: [f64; 2]) -> Xyxy {
    [left.min(x), top.min(y), right.max(x), bottom.max(y)]
}

/// An affine map, or one with perspective. Each row gives one output coordinate, as weights on the input's x, y and 1.
/// Both are then divided by what the last row gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Transform(pub [[f64; 3]; 2], [f64; 3]);

const NO_PERSPECTIVE: [f64; 3] = [0.0, 0.0, 1.0];
/// A point near the horizon or beyond it is put far away, but not infinitely far.
const LEAST_DIVISOR: f64 = 0.05;

impl Transform {
    pub(crate) const IDENTITY: Self = Self::affine([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]);

    const fn affine(rows: [[f64; 3]; 2]) -> Self {
        Self(rows, NO_PERSPECTIVE)
    }

    pub(crate) fn perspective(x: f64, y: f64) -> Self {
        Self(Self::IDENTITY.0, [x, y, 1.0])
    }

    pub(crate) fn is_affine(self) -> bool {
        self.1 == NO_PERSPECTIVE
    }

    pub(crate) fn translation(x: f64, y: f64) -> Self {
        Self::affine([[1.0, 0.0, x], [0.0, 1.0, y]])
    }

    pub(crate) fn scaling(x: f64, y: f64) -> Self {
        Self::affine([[x, 0.0, 0.0], [0.0, y, 0.0]])
    }

    pub(crate) fn rotation(degrees: f64) -> Self {
        let (sin, cos) = degrees.to_radians().sin_cos();
        Self::affine([[cos, sin, 0.0], [-sin, cos, 0.0]])
    }

    pub(crate) fn shear(x_degrees: f64, y_degrees: f64) -> Self {
        Self::affine([[1.0, x_degrees.to_radians().tan(), 0.0], [y_degrees.to_radians().tan(), 1.0, 0.0]])
    }

    /// Stretches `from` onto `to`.
    pub(crate) fn between(from: Rect, to: Rect) -> Self {
        let (from_sides, to_sides) = (sides(from.xyxy()), sides(to.xyxy()));
        Self::translation(-from.left as f64, -from.top as f64)
            .then(Self::scaling(to_sides.0 / from_sides.0, to_sides.1 / from_sides.1))
            .then(Self::translation(to.left as f64, to.top as f64))
    }

    pub(crate) fn then(self, next: Self) -> Self {
        let Self([x, y], w) = self;
        let combined = |[a, b, c]: [f64; 3]| [0, 1, 2].map(|column| a * x[column] + b * y[column] + c * w[column]);
        Self(next.0.map(combined), combined(next.1))
    }

    pub(crate) fn inverse(self) -> Self {
        if !self.is_affine() {
            let rows = [self.0[0], self.0[1], self.1];
            let at = |row: usize, column: usize| rows[row % 3][column % 3];
            let cofactor = |row: usize, column: usize| {
                at(row + 1, column + 1) * at(row + 2, column + 2) - at(row + 1, column + 2) * at(row + 2, column + 1)
            };
            let determinant: f64 = (0..3).map(|column| at(0, column) * cofactor(0, column)).sum();
            let [x, y, w] = [0, 1, 2].map(|row| [0, 1, 2].map(|column| cofactor(column, row) / determinant));
            return Self([x, y], w);
        }
        let [[xx, xy, x_offset], [yx, yy, y_offset]] = self.0;
        let determinant = xx * yy - xy * yx;
        let linear = [[yy, -xy, 0.0], [-yx, xx, 0.0]].map(|row| row.map(|weight| weight / determinant));
        Self::translation(-x_offset, -y_offset).then(Self::affine(linear))
    }

    /// Whether it takes each pixel onto a pixel: a mirror at most, and a shift by whole ones.
    #[expect(clippy::float_cmp, reason = "anything short of exact resamples")]
    pub(crate) fn keeps_pixels(self) -> bool {
        let [[xx, xy, x_offset], [yx, yy, y_offset]] = self.0;
        self.is_affine() && [xx.abs(), yy.abs()] == [1.0; 2] && [xy, yx, x_offset.fract(), y_offset.fract()] == [0.0; 4]
    }

    /// Whether it takes a box onto a box.
    pub(crate) fn keeps_axes(self) -> bool {
        self.is_affine() && self.0[0][1] == 0.0 && self.0[1][0] == 0.0
    }

    pub(crate) fn point(self, x: f64, y: f64) -> [f64; 2] {
        let apply = |row: [f64; 3]| row[0] * x + row[1] * y + row[2];
        let divisor = if self.is_affine() { 1.0 } else { apply(self.1).max(LEAST_DIVISOR) };
        self.0.map(|row| apply(row) / divisor)
    }

    /// The smallest box around the four mapped corners.
    pub(crate) fn bounds(self, [left, top, right, bottom]: Xyxy) -> Xyxy {
        let corners = [(left, top), (right, top), (left, bottom), (right, bottom)].map(|(x, y)| self.point(x, y));
        corners.into_iter().fold(NO_BOUNDS, including)
    }
}

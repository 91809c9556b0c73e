//! The shapes that labelling tools draw, as a box and perhaps a mask.

use crate::types::draft::{Label, WrittenMask};
use crate::types::mask::{RowScanner, Runs, Shape, Span};
use crate::types::part::{Part, Parts};
use crate::types::{Size, geometry, limits};

/// The sides of the polygon that stands for an ellipse.
const ELLIPSE_SIDES: u32 = 64;

/// In pixels. Angles are in degrees, clockwise on the screen.
pub(crate) struct Outline {
    pub(crate) xyxy: [f64; 4],
    pub(crate) shape: Option<Shape>,
    is_rotated: bool,
}

/// `Ok(None)` is for a shape without area, such as a line or a point.
pub(crate) type Drawn = Result<Option<Outline>, String>;

/// The point at `offset` from `pivot`, turned about it.
pub(crate) fn turned([x, y]: [f64; 2], [dx, dy]: [f64; 2], degrees: f64) -> [f64; 2] {
    let (sin, cos) = degrees.to_radians().sin_cos();
    [x + dx * cos - dy * sin, y + dx * sin + dy * cos]
}

impl Outline {
    /// Turned about its centre.
    pub(crate) fn rectangle(xyxy: [f64; 4], degrees: f64) -> Drawn {
        if !xyxy.iter().all(|side| side.is_finite()) {
            return Err("it is too large".into());
        }
        Ok(Some(Self { xyxy: geometry::rotated(xyxy, degrees)?, shape: None, is_rotated: degrees != 0.0 }))
    }

    /// The upright box around the corners of a rotated one.
    pub(crate) fn around(corners: &[[f64; 2]]) -> Drawn {
        let xyxy @ [left, top, right, bottom] = geometry::around(corners.iter().copied());
        let is_rotated = corners.iter().any(|[x, y]| ![left, right].contains(x) || ![top, bottom].contains(y));
        Ok(Self::rectangle(xyxy, 0.0)?.map(|upright| Self { is_rotated, ..upright }))
    }

    /// From `x y x y ...`.
    pub(crate) fn polygon(points: Vec<f64>) -> Drawn {
        limits::check_vertices(points.len() / 2)?;
        Ok(Shape::of_written(&[points])?.and_then(Self::of_shape))
    }

    pub(crate) fn ellipse(centre: [f64; 2], [rx, ry]: [f64; 2], degrees: f64) -> Drawn {
        let angles = (0..ELLIPSE_SIDES).map(|side| std::f64::consts::TAU * f64::from(side) / f64::from(ELLIPSE_SIDES));
        Self::polygon(angles.flat_map(|angle| turned(centre, [rx * angle.cos(), ry * angle.sin()], degrees)).collect())
    }

    /// A mask of `size` whose top left pixel is at `[left, top]`. Its `runs` of equal pixels go along its rows.
    pub(crate) fn mask([left, top]: [i64; 2], size: Size, runs: impl Iterator<Item = (bool, u64)>) -> Drawn {
        let is_too_far = |start: i64| start.unsigned_abs() > limits::LONGEST_MASK_SIDE.into();
        if size.pixels() > limits::PIXELS_PER_IMAGE
            || size.width.max(size.height) > limits::LONGEST_MASK_SIDE
            || is_too_far(left)
            || is_too_far(top)
        {
            let (pixels, side) = (limits::PIXELS_PER_IMAGE, limits::LONGEST_MASK_SIDE);
            return Err(format!(
                "the mask is {size} at ({left}, {top}), over the limit of {pixels} pixels, or of {side} to a side"
            ));
        }
        let (mut scanner, mut row, width) = (RowScanner::new(size.width), Vec::new(), size.width as usize);
        let mut total = 0_u64;
        for (is_inside, count) in runs {
            total = total.saturating_add(count);
            let mut rest = if total <= size.pixels() { count as usize } else { 0 };
            while rest > 0 {
                let taken = rest.min(width - row.len());
                row.resize(row.len() + taken, u8::from(is_inside));
                rest -= taken;
                if row.len() == width {
                    scanner.push(&row);
                    row.clear();
                }
            }
        }
        if total != size.pixels() {
            return Err(format!("its runs add up to {total} pixels, but {size} is {}", size.pixels()));
        }
        let placed = |span: &Span| {
            let [top, bottom] = [span.top, span.bottom].map(|y| (i64::from(y) + top).max(0) as u32);
            Some(Span { x: (i64::from(span.x) + left).try_into().ok()?, top, bottom }).filter(|_| top < bottom)
        };
        let spans = scanner.finish().spans().iter().filter_map(placed).collect();
        Ok(Self::of_shape(Shape::of_runs(&Runs::union_of(spans))))
    }

    /// One object that was drawn in several pieces, on an image of this size.
    pub(crate) fn union(mut pieces: Vec<Self>, image: Size) -> Option<Self> {
        if pieces.len() < 2 {
            return pieces.pop();
        }
        let corners = pieces.iter().flat_map(|piece| piece.xyxy.as_chunks::<2>().0.iter().copied());
        let (xyxy, is_rotated) = (geometry::around(corners), pieces.iter().any(|piece| piece.is_rotated));
        if pieces.iter().all(|piece| piece.shape.is_none()) {
            return Some(Self { xyxy, shape: None, is_rotated });
        }
        let filled = |Self { xyxy: [x1, y1, x2, y2], shape, .. }| {
            shape.or_else(|| Shape::of_polygons(&[[x1, y1, x2, y1, x2, y2, x1, y2]]))
        };
        let shapes: Vec<_> = pieces.into_iter().filter_map(filled).collect();
        let shape = if shapes.iter().all(|shape| shape.rings().is_some()) {
            let widened = |ring: &[[f32; 2]]| ring.as_flattened().iter().copied().map(f64::from).collect::<Vec<_>>();
            Shape::of_polygons(&shapes.iter().filter_map(Shape::rings).flatten().map(widened).collect::<Vec<_>>())
        } else {
            let spans = shapes.iter().flat_map(|shape| shape.runs(image).spans().to_vec());
            Some(Shape::of_runs(&Runs::union_of(spans.collect())))
        };
        Some(Self { xyxy, shape, is_rotated })
    }

    pub(crate) fn of_shape(shape: Shape) -> Option<Self> {
        Some(Self { xyxy: shape.bounds()?, shape: Some(shape), is_rotated: false })
    }

    /// Of class 0. `masks` says whether its mask is kept.
    pub(crate) fn into_label(self, line: u32, masks: bool) -> Label {
        let mask = self.shape.filter(|_| masks).map(|shape| WrittenMask::Pixels(shape, None));
        let ignored = Parts::default().with(Part::Rotation, self.is_rotated);
        Label { mask, ignored, ..Label::new(self.xyxy, 0, line) }
    }
}

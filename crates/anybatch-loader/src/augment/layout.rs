//! Where images go on the plane, and how the plane meets the canvas.

use anybatch_dataset::Size;

use crate::config::Augment;
use crate::geometry::{Affine, Rect, Xyxy, sides};
use crate::random::Rng;

/// Keeps the warp invertible when `scale` is 1 or more.
const LEAST_ZOOM: f64 = 0.01;

/// Places an image whose size is not yet known.
pub(super) enum Anchor {
    CentreOf(Size),
    /// One corner of the image touches this point.
    Corner {
        x: i64,
        y: i64,
        leftwards: bool,
        upwards: bool,
    },
}

impl Anchor {
    pub(super) fn place(&self, size: Size) -> Rect {
        let (width, height) = (i64::from(size.width), i64::from(size.height));
        match *self {
            Self::CentreOf(canvas) => Rect::centred(size, canvas),
            Self::Corner { x, y, leftwards, upwards } => {
                Rect::at(if leftwards { x - width } else { x }, if upwards { y - height } else { y }, size)
            }
        }
    }
}

/// A plane of the canvas's size, with one image in its middle.
pub(super) fn single(canvas: Size) -> (Rect, Vec<Anchor>) {
    (Rect::of(canvas), vec![Anchor::CentreOf(canvas)])
}

/// A plane of twice the canvas's sides, with four images that touch at a point in its middle half.
pub(super) fn mosaic(canvas: Size, rng: &mut Rng) -> (Rect, Vec<Anchor>) {
    let [x, y] = [canvas.width, canvas.height].map(|side| (f64::from(side) * rng.between(0.5, 1.5)) as i64);
    let corners = [(true, true), (false, true), (true, false), (false, false)];
    let anchors = corners.map(|(leftwards, upwards)| Anchor::Corner { x, y, leftwards, upwards });
    (Rect::of(Size::new(2 * canvas.width, 2 * canvas.height)), anchors.into())
}

/// The whole pixels of `within` that are nearest to `xyxy`; at least one.
pub(super) fn snap(xyxy: Xyxy, within: Rect) -> Rect {
    let [left, top, right, bottom] = xyxy.map(|edge| edge.round() as i64);
    let (left, top) = (left.min(within.right - 1), top.min(within.bottom - 1));
    Rect { left, top, right: right.max(left + 1), bottom: bottom.max(top + 1) }
}

/// Rotates, zooms and shears the plane about its centre, and puts that near the canvas's. Also returns the zoom.
pub(super) fn warp(augment: &Augment, plane: Rect, canvas: Size, rng: &mut Rng) -> (Affine, f64) {
    let (plane_width, plane_height) = sides(plane.xyxy());
    let zoom = (1.0 + rng.within(augment.scale)).max(LEAST_ZOOM);
    let [x, y] = [canvas.width, canvas.height].map(|side| f64::from(side) * (0.5 + rng.within(augment.translate)));
    let warp = Affine::translation(-plane_width / 2.0, -plane_height / 2.0)
        .then(Affine::scaling(zoom, zoom))
        .then(Affine::rotation(rng.within(augment.degrees)))
        .then(Affine::shear(rng.within(augment.shear), rng.within(augment.shear)))
        .then(Affine::translation(x, y));
    (warp, zoom)
}

pub(super) fn flips(augment: &Augment, canvas: Size, rng: &mut Rng) -> Affine {
    let mut axis = |probability, side| if rng.chance(probability) { (-1.0, f64::from(side)) } else { (1.0, 0.0) };
    let (x_sign, x_shift) = axis(augment.flip, canvas.width);
    let (y_sign, y_shift) = axis(augment.flip_vertical, canvas.height);
    Affine::scaling(x_sign, y_sign).then(Affine::translation(x_shift, y_shift))
}

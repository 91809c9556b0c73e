//! Where images go on the plane, and how the plane meets the canvas.

use anybatch_dataset::Size;

use crate::config::Augment;
use crate::geometry::{Rect, Transform, sides};
use crate::random::Rng;

/// Keeps the warp invertible when `scale` is 1 or more.
const LEAST_ZOOM: f64 = 0.01;
/// The perspective's divisor stays this near to 1 at the plane's corners, so that the horizon is not on the plane.
const MOST_TILT: f64 = 0.7;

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

/// Tilts, zooms, rotates and shears the plane about its centre, and puts that near the canvas's. Also returns the zoom.
pub(super) fn warp(augment: &Augment, plane: Rect, canvas: Size, rng: &mut Rng) -> (Transform, f64) {
    let (plane_width, plane_height) = sides(plane.xyxy());
    let zoom = (1.0 + rng.within(augment.scale)).max(LEAST_ZOOM);
    let [x, y] = [canvas.width, canvas.height].map(|side| f64::from(side) * (0.5 + rng.within(augment.translate)));
    let rotation = Transform::rotation(rng.within(augment.degrees));
    let shear = Transform::shear(rng.within(augment.shear), rng.within(augment.shear));
    let tilt = augment.perspective.min(2.0 * MOST_TILT / (plane_width + plane_height));
    let warp = Transform::translation(-plane_width / 2.0, -plane_height / 2.0)
        .then(Transform::perspective(rng.within(tilt), rng.within(tilt)))
        .then(Transform::scaling(zoom, zoom))
        .then(rotation)
        .then(shear)
        .then(Transform::translation(x, y));
    (warp, zoom)
}

pub(super) fn flips(augment: &Augment, canvas: Size, rng: &mut Rng) -> Transform {
    let mut axis = |probability, side| if rng.chance(probability) { (-1.0, f64::from(side)) } else { (1.0, 0.0) };
    let (x_sign, x_shift) = axis(augment.flip, canvas.width);
    let (y_sign, y_shift) = axis(augment.flip_vertical, canvas.height);
    Transform::scaling(x_sign, y_sign).then(Transform::translation(x_shift, y_shift))
}

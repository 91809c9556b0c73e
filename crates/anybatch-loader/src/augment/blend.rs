//! The augmentations that change a finished canvas: mixup, copy-paste, and erasing what has no label.

use anybatch_dataset::Size;

use crate::geometry::{Rect, Transform, Xyxy, sides};
use crate::masks::Mask;
use crate::random::Rng;
use crate::render::View;
use crate::scene::CanvasObject;

/// Ultralytics': a copy may cover less than this share of any object's box.
const MOST_COVERED: f64 = 0.3;
/// Mixup's weight is Beta(32, 32), which is the median of this many uniform numbers.
const BETA_DRAWS: usize = 63;

fn corners(object: &CanvasObject) -> Xyxy {
    object.xyxy.map(f64::from)
}

/// The pixels of `canvas` that a box touches.
fn pixels_of(xyxy: Xyxy, canvas: Size) -> Option<Rect> {
    Rect::around(xyxy, 0.0).intersection(Rect::of(canvas))
}

/// `other` has the canvas's size.
pub(crate) fn mix(canvas: &mut View<'_>, other: &[u8], rng: &mut Rng) {
    let mut draws = [(); BETA_DRAWS].map(|()| rng.between(0.0, 256.0));
    let weight = draws.select_nth_unstable_by(BETA_DRAWS / 2, f64::total_cmp).1.round() as u16;
    let row_bytes = 3 * canvas.size.width as usize;
    for (row, other) in canvas.rows_mut().zip(other.chunks_exact(row_bytes)) {
        for (own, &other) in row.iter_mut().zip(other) {
            *own = ((u16::from(*own) * weight + u16::from(other) * (256 - weight) + 128) >> 8) as u8;
        }
    }
}

/// Fills the boxes of `unlabelled`, apart from the boxes of `objects`.
pub(crate) fn erase(canvas: &mut View<'_>, unlabelled: &[Xyxy], objects: &[CanvasObject], fill: u8) {
    let size = canvas.size;
    for part in unlabelled.iter().filter_map(|&xyxy| pixels_of(xyxy, size)) {
        let kept: Vec<_> = objects.iter().filter_map(|own| pixels_of(corners(own), size)?.intersection(part)).collect();
        for (y, row) in (part.top..).zip(canvas.part(part).rows_mut()) {
            for (x, pixel) in (part.left..).zip(row.as_chunks_mut::<3>().0) {
                if !kept.iter().any(|kept| (kept.left..kept.right).contains(&x) && (kept.top..kept.bottom).contains(&y))
                {
                    *pixel = [fill; 3];
                }
            }
        }
    }
}

fn covers_too_much(copy: Xyxy, other: Xyxy) -> bool {
    let (across, down) =
        sides([copy[0].max(other[0]), copy[1].max(other[1]), copy[2].min(other[2]), copy[3].min(other[3])]);
    let (width, height) = sides(other);
    across.max(0.0) * down.max(0.0) >= MOST_COVERED * width * height
}

/// With `probability`, pastes each object's mirror image where that hides no other. Without a mask, the box is copied.
pub(crate) fn copy_paste(canvas: &mut View<'_>, objects: &mut Vec<CanvasObject>, probability: f64, rng: &mut Rng) {
    let size = canvas.size;
    let mirror = Transform::scaling(-1.0, 1.0).then(Transform::translation(size.width.into(), 0.0));
    let mut pastes = Vec::new();
    for index in 0..objects.len() {
        let (object, xyxy) = (&objects[index], mirror.bounds(corners(&objects[index])));
        let is_free = || !objects.iter().any(|other| covers_too_much(xyxy, corners(other)));
        let Some(from) = pixels_of(corners(object), size).filter(|_| rng.chance(probability) && is_free()) else {
            continue;
        };
        let mut inside = vec![u8::from(object.mask.is_none()); from.size().pixels() as usize];
        object.mask.iter().for_each(|mask| mask.cut(from.xyxy(), from.size(), &mut inside));
        let pixels: Vec<u8> = canvas.part(from).rows_mut().flat_map(|row| row.iter().copied()).collect();
        pastes.push((from, pixels, inside));
        let mask = object.mask.clone().map(|mask| Mask { to_canvas: mask.to_canvas.then(mirror), ..mask });
        objects.push(CanvasObject { xyxy: xyxy.map(|edge| edge as f32), class: object.class, mask });
    }
    for (from, pixels, inside) in pastes {
        let to = Rect::at(i64::from(size.width) - from.right, from.top, from.size());
        let (mut target, copied) = (canvas.part(to), pixels.as_chunks::<3>().0.iter().zip(inside));
        let places = target.rows_mut().flat_map(|row| row.as_chunks_mut::<3>().0.iter_mut().rev());
        places
            .zip(copied)
            .filter(|(_, (_, is_inside))| *is_inside != 0)
            .for_each(|(place, (pixel, _))| *place = *pixel);
    }
}

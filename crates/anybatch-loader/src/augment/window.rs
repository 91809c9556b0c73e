//! jetson-inference's expansion and random crop, which together choose one window on the source image.

use anybatch_dataset::{Sample, Size};

use crate::config::Augment;
use crate::geometry::{Rect, sides};
use crate::random::Rng;
use crate::scene::ordinary_objects;

/// The sampler has six modes, of which one keeps everything. The others name a minimum IoU with the objects, but
/// jetson-inference's test of it can never reject a crop, so they are all alike.
const CHANCE_OF_NO_CROP: f64 = 1.0 / 6.0;
const TRIES_PER_MODE: usize = 50;
const LEAST_SIDE_FRACTION: f64 = 0.3;

/// In source pixels, from `whole`, which is the image or a tile of it. It may reach beyond the image, and always shows some of it.
pub(super) fn draw(augment: &Augment, sample: Sample<'_>, whole: Rect, rng: &mut Rng) -> Rect {
    let whole = if rng.chance(augment.expand) { expand(whole, augment.expand_max, rng) } else { whole };
    if rng.chance(augment.crop) { crop(whole, sample, rng) } else { whole }
}

fn expand(whole: Rect, most: f64, rng: &mut Rng) -> Rect {
    let (image, ratio) = (whole.size(), rng.between(1.0, most.max(1.0)));
    let [(left, width), (top, height)] = [image.width, image.height].map(f64::from).map(|side| {
        let margin_before = rng.between(0.0, side * ratio - side);
        (-(margin_before as i64), (side * ratio) as u32)
    });
    Rect::at(whole.left + left, whole.top + top, Size::new(width, height))
}

/// A part of `whole` that holds the centre of some object, or all of it.
fn crop(whole: Rect, sample: Sample<'_>, rng: &mut Rng) -> Rect {
    while !rng.chance(CHANCE_OF_NO_CROP) {
        let mut tries = (0..TRIES_PER_MODE).filter_map(|_| propose(whole, rng));
        let shows_an_object =
            |crop: &Rect| ordinary_objects(sample).any(|object| crop.holds_centre_of(object.xyxy.map(f64::from)));
        if let Some(crop) = tries.find(shows_an_object) {
            return crop;
        }
    }
    whole
}

fn propose(whole: Rect, rng: &mut Rng) -> Option<Rect> {
    let (whole_width, whole_height) = sides(whole.xyxy());
    let [width, height] = [whole_width, whole_height].map(|side| side * rng.between(LEAST_SIDE_FRACTION, 1.0));
    let (x, y) = (rng.between(0.0, whole_width - width), rng.between(0.0, whole_height - height));
    (0.5..=2.0).contains(&(height / width)).then_some(Rect {
        left: whole.left + x as i64,
        top: whole.top + y as i64,
        right: whole.left + (x + width) as i64,
        bottom: whole.top + (y + height) as i64,
    })
}

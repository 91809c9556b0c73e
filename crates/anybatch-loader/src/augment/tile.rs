//! Where a training window lies on a large image.

use anybatch_dataset::{Sample, Size, Split};

use crate::config::Tiles;
use crate::geometry::Rect;
use crate::random::Rng;
use crate::scene::ordinary_objects;

/// It holds all of a chosen object, if that fits. Otherwise its centre is anywhere, so that borders are seen too.
pub(super) fn draw(tiles: &Tiles, sample: Sample<'_>, rng: &mut Rng) -> Rect {
    let (window, objects) = (tiles.on_source(sample.size), ordinary_objects(sample).count());
    let wants_object = rng.chance(tiles.object_share) && objects > 0;
    let chosen = wants_object.then(|| ordinary_objects(sample).nth(rng.index(objects))).flatten();
    let mut start = |axis: usize, window: u32, image: u32| {
        let side = f64::from(window);
        let wanted = match chosen.map(|object| object.xyxy.map(f64::from)) {
            Some(xyxy) => rng.between(xyxy[axis + 2].ceil() - side, xyxy[axis].floor()),
            None => rng.between(0.0, image.into()) - side / 2.0,
        };
        Tiles::start(wanted.round() as i64, window, image)
    };
    Rect::at(start(0, window.width, sample.size.width), start(1, window.height, sample.size.height), window)
}

/// An upper bound on the objects that a window touches, if its sides are multiplied by `growth`.
pub(super) fn most_objects(tiles: &Tiles, split: &Split, growth: f64) -> usize {
    let in_image = |sample: Sample<'_>| {
        // A window lies within two by two cells of its own size. Each count is of the block that begins at a cell.
        let Size { width, height } = tiles.on_source(sample.size);
        let cell = |edge: f32, side: u32| (f64::from(edge) / (f64::from(side) * growth)) as usize;
        let columns = cell(sample.size.width as f32, width) + 1;
        let mut counts = vec![0; columns * (cell(sample.size.height as f32, height) + 1)];
        for [left, top, right, bottom] in ordinary_objects(sample).map(|object| object.xyxy) {
            for row in cell(top, height).saturating_sub(1)..=cell(bottom, height) {
                for column in cell(left, width).saturating_sub(1)..=cell(right, width) {
                    counts[row * columns + column] += 1;
                }
            }
        }
        counts.into_iter().max().unwrap_or(0)
    };
    split.samples().map(in_image).max().unwrap_or(0)
}

//! The random policy: from a seed and a sample to a [`Scene`].

mod colour;
mod layout;
mod window;

use anybatch_dataset::Split;

use crate::config::{Augment, Config};
use crate::geometry::{Affine, Rect};
use crate::random::{Key, Purpose};
use crate::scene::{Scene, Tile, ordinary_objects};

/// An upper bound on the objects in one training image.
pub fn most_objects(split: &Split, augment: &Augment) -> usize {
    let densest = split.samples().map(|sample| ordinary_objects(sample).count()).max().unwrap_or(0);
    // A mosaic may draw the densest image four times.
    if augment.makes_mosaics() { 4 * densest } else { densest }
}

impl Augment {
    pub(crate) fn draw(&self, split: &Split, config: &Config, key: Key) -> Scene {
        let canvas = config.canvas;
        let step = key.position / config.batch as u64;
        let mut mosaic_rng = key.rng(Purpose::Mosaic);
        let mosaic = step < self.mosaic_until_step && mosaic_rng.chance(self.mosaic);
        let (plane, anchors) = if mosaic { layout::mosaic(canvas, &mut mosaic_rng) } else { layout::single(canvas) };
        let samples = std::iter::once(key.sample).chain(key.companions);

        let (mut window_rng, mut photometric_rng) = (key.rng(Purpose::Window), key.rng(Purpose::Photometric));
        let tiles = anchors.iter().zip(samples).map(|(anchor, index)| {
            let sample = split.sample(index);
            let window = window::draw(self, sample, &mut window_rng);
            let window_place = anchor.place(config.fit.fitted(window.size(), canvas));
            let crop = window.intersection(Rect::of(sample.size)).expect("a window shows some of its image");
            let crop_place = layout::snap(Affine::between(window, window_place).bounds(crop.xyxy()), window_place);
            Tile { sample: index, crop, place: crop_place, recolour: colour::photometric(self, &mut photometric_rng) }
        });

        let (warp, zoom) = layout::warp(self, plane, canvas, &mut key.rng(Purpose::Warp));
        Scene {
            tiles: tiles.collect(),
            plane,
            plane_to_canvas: warp.then(layout::flips(self, canvas, &mut key.rng(Purpose::Flip))),
            canvas,
            sliver_zoom: (mosaic || self.jitters()).then_some(zoom),
            recolour: colour::hsv(self, &mut key.rng(Purpose::Hsv)),
        }
    }
}

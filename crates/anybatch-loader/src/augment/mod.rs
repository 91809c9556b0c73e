//! The random policy: from a seed and a sample to a [`Scene`].

pub(crate) mod blend;
mod colour;
mod layout;
mod tile;
mod window;

use anybatch_dataset::Split;

use crate::config::{Augment, Config};
use crate::geometry::Rect;
use crate::random::{Key, Purpose};
use crate::scene::{Scene, Tile, ordinary_objects};

/// An upper bound on the objects in one training image.
pub fn most_objects(split: &Split, config: &Config, augment: &Augment) -> usize {
    let densest = match &config.tiles {
        Some(tiles) => tile::most_objects(tiles, split, if augment.expand > 0.0 { augment.expand_max } else { 1.0 }),
        None => split.samples().map(|sample| ordinary_objects(sample).count()).max().unwrap_or(0),
    };
    // A mosaic may draw the densest image four times.
    let copies = [(augment.makes_mosaics(), 4), (augment.mixup > 0.0, 2), (augment.copy_paste > 0.0, 2)];
    copies.into_iter().filter(|(is_on, _)| *is_on).fold(densest, |objects, (_, copies)| objects * copies)
}

impl Augment {
    /// Whether it is early enough for mosaic, mixup and copy-paste.
    pub(crate) fn is_open(&self, config: &Config, key: Key) -> bool {
        key.position / (config.batch as u64) < self.mosaic_until_step
    }

    pub(crate) fn draw(&self, split: &Split, config: &Config, key: Key) -> Scene {
        let canvas = config.canvas;
        let mut mosaic_rng = key.rng(Purpose::Mosaic);
        let mosaic = self.is_open(config, key) && mosaic_rng.chance(self.mosaic);
        let (plane, anchors) = if mosaic { layout::mosaic(canvas, &mut mosaic_rng) } else { layout::single(canvas) };
        let samples = std::iter::once(key.sample).chain(key.companions);

        let (mut window_rng, mut photometric_rng) = (key.rng(Purpose::Window), key.rng(Purpose::Photometric));
        let mut tile_rng = key.rng(Purpose::Tile);
        let tiles = anchors.iter().zip(samples).map(|(anchor, index)| {
            let sample = split.sample(index);
            let whole = config.tiles.map_or(Rect::of(sample.size), |tiles| tile::draw(&tiles, sample, &mut tile_rng));
            let window = window::draw(self, sample, whole, &mut window_rng);
            let place = anchor.place(config.fit.fitted(window.size(), canvas));
            Tile {
                recolour: colour::photometric(self, &mut photometric_rng),
                ..Tile::through(index, sample.size, window, place)
            }
        });

        let (warp, zoom) = layout::warp(self, plane, canvas, &mut key.rng(Purpose::Warp));
        Scene {
            tiles: tiles.collect(),
            plane,
            plane_to_canvas: warp.then(layout::flips(self, canvas, &mut key.rng(Purpose::Flip))),
            canvas,
            has_companions: mosaic || self.mixup > 0.0,
            is_tiled: config.tiles.is_some(),
            sliver_zoom: (mosaic || self.jitters()).then_some(zoom),
            recolour: colour::hsv(self, &mut key.rng(Purpose::Hsv)),
        }
    }
}

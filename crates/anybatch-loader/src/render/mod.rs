//! Paints a scene onto its canvas, holding one source image at a time.

mod bilinear;
mod recolour;
mod scale;
mod view;
mod warp;

use anybatch_dataset::{Sample, Size};

pub(crate) use recolour::{Overflow, Recolour};
pub(crate) use scale::scaler_bytes;
use scale::{Scaler, Scaling};
use view::Patch;
pub(crate) use view::View;

use crate::cache::Stamp;
use crate::config::rgb_bytes;
use crate::decode::Decoder;
use crate::error::{LoadError, blame};
use crate::geometry::Rect;
use crate::picture::{Layout, Picture};
use crate::pool::Scratch;
use crate::report::{Stage, Stopwatch};
use crate::scene::{Scene, Tile};
use crate::workers::Source;

/// One thread's buffers.
#[derive(Default)]
pub(crate) struct Renderer {
    decoder: Decoder,
    painter: Painter,
}

#[derive(Default)]
struct Painter {
    scaler: Scaler,
    /// A tile between scaling and warping.
    staging: Scratch,
}

impl Renderer {
    pub(crate) fn render(
        &mut self,
        scene: &Scene,
        source: &Source,
        canvas: &mut View<'_>,
        watch: &mut Stopwatch<'_>,
    ) -> Result<(), LoadError> {
        // Interpolation reaches a pixel beyond what the canvas covers.
        let in_sight = Rect::around(scene.plane_to_canvas.inverse().bounds(Rect::of(scene.canvas).xyxy()), 1.0);
        let covered = scene.mirroring().map(|_| scene.on_canvas(scene.tiles[0].place));
        canvas.fill_around(covered, source.config.fill);
        for (index, tile) in scene.tiles.iter().enumerate() {
            let shown = tile.place.intersection(scene.plane).and_then(|part| part.intersection(in_sight));
            // Later mosaics will want this step's own image, even if it is out of sight here.
            let is_wanted_soon = index == 0 && scene.tiles.len() > 1 && source.cache.holds_recent();
            if shown.is_some() || is_wanted_soon {
                let sample = source.split.sample(tile.sample);
                let target = shown.map(|shown| Target { scene, tile, shown, fill: source.config.fill });
                blame(sample, || self.fetch_and_paint(source, tile, is_wanted_soon, target, canvas, watch))?;
            }
        }
        if let Some(recolour) = &scene.recolour {
            canvas.rows_mut().for_each(|row| recolour.apply(row));
        }
        watch.lap(Stage::Augment);
        Ok(())
    }

    /// A whole image at its own size.
    pub(crate) fn rgb(&mut self, sample: Sample<'_>, watch: &mut Stopwatch<'_>) -> Result<&[u8], String> {
        let Picture { bytes, layout, size } = self.decoder.decode(sample, watch)?;
        if layout == Layout::Rgb {
            return Ok(bytes);
        }
        let (rgb, picture) = (self.painter.staging.take(rgb_bytes(size)), Picture { bytes, layout, size });
        self.painter.scaler.scale(picture, &Scaling::whole(size, size), &mut View::whole(rgb, size));
        Ok(rgb)
    }

    /// A picture from the cache paints the bytes that a decoded one does.
    fn fetch_and_paint(
        &mut self,
        source: &Source,
        tile: &Tile,
        is_wanted_soon: bool,
        target: Option<Target<'_>>,
        canvas: &mut View<'_>,
        watch: &mut Stopwatch<'_>,
    ) -> Result<(), String> {
        let Self { decoder, painter } = self;
        let sample: Sample<'_> = source.split.sample(tile.sample);
        let (cache, fitted) = (&source.cache, source.lasting_size(tile));
        let stamp = cache.is_open().then(|| Stamp::of(sample)).flatten();
        let mut held = stamp.and_then(|stamp| cache.get(tile.sample, fitted, stamp, is_wanted_soon));
        if held.is_none() {
            let picture = decoder.decode(sample, watch)?;
            let (layout, size) = fitted.map_or((picture.layout, picture.size), |size| (Layout::Rgb, size));
            held = stamp.and_then(|stamp| {
                cache.offer(tile.sample, fitted, stamp, layout.bytes(size), is_wanted_soon, |held| match fitted {
                    Some(size) => {
                        let mut whole = View::whole(held.prepare(layout, size), size);
                        painter.scaler.scale(picture, &Scaling::whole(picture.size, size), &mut whole);
                    }
                    None => held.prepare(layout, size).copy_from_slice(picture.bytes),
                })
            });
            watch.lap(Stage::Scale);
            if held.is_none() {
                target.inspect(|target| painter.paint(picture, tile.crop, target, canvas, watch));
            }
        }
        if let Some((held, target)) = held.zip(target) {
            painter.paint(held.picture(), fitted.map_or(tile.crop, Rect::of), &target, canvas, watch);
        }
        Ok(())
    }
}

/// The part of a tile that lies in `shown`, a rectangle of the plane.
#[derive(Clone, Copy)]
struct Target<'a> {
    scene: &'a Scene,
    tile: &'a Tile,
    shown: Rect,
    fill: u8,
}

impl Painter {
    /// `crop` is the part of `picture` that fills the tile's place.
    fn paint(
        &mut self,
        picture: Picture<'_>,
        crop: Rect,
        target: &Target<'_>,
        canvas: &mut View<'_>,
        watch: &mut Stopwatch<'_>,
    ) {
        let Target { scene, tile, shown, fill } = *target;
        let mut scale_into = |view: &mut View<'_>, mirror| {
            self.scaler.scale(picture, &Scaling { crop, place: tile.place, shown, mirror }, view);
            watch.lap(Stage::Scale);
            if let Some(recolour) = &tile.recolour {
                view.rows_mut().for_each(|row| recolour.apply(row));
            }
        };
        if let Some(mirror) = scene.mirroring() {
            return scale_into(&mut canvas.part(scene.on_canvas(shown)), mirror);
        }
        let patch = if picture.layout == Layout::Rgb && crop.size() == tile.place.size() && tile.recolour.is_none() {
            let (left, top) = (crop.left + shown.left - tile.place.left, crop.top + shown.top - tile.place.top);
            Patch::of(picture.bytes, picture.size, Rect::at(left, top, shown.size()))
        } else {
            let size: Size = shown.size();
            let staged = self.staging.take(rgb_bytes(size));
            scale_into(&mut View::whole(staged, size), [false; 2]);
            Patch::of(staged, size, Rect::of(size))
        };
        warp::add_tile(patch, shown, scene.plane_to_canvas, fill, canvas);
        watch.lap(Stage::Augment);
    }
}

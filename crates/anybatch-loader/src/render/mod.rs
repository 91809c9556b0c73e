//! Paints a scene onto its canvas, holding one source image at a time.

mod bilinear;
mod scale;
mod view;
mod warp;

use anybatch_dataset::Sample;

pub(crate) use scale::{Scaler, Scaling, scaler_bytes};
use view::Patch;
pub(crate) use view::View;

use crate::cache::{Name, Stamp};
use crate::decode::Decoder;
use crate::error::{LoadError, blame};
use crate::geometry::{Rect, rgb_bytes};
use crate::picture::{Held, Layout, Picture};
use crate::pool::Scratch;
use crate::report::{Stage, Stopwatch};
use crate::scene::{Scene, Tile};
use crate::source::Source;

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
        let in_sight = if scene.plane_to_canvas.is_affine() { in_sight } else { scene.plane };
        let covered = scene.mirroring().map(|_| scene.on_canvas(scene.tiles[0].place));
        canvas.fill_around(covered, source.config.fill);
        for (index, tile) in scene.tiles.iter().enumerate() {
            let shown = tile.place.intersection(scene.plane).and_then(|part| part.intersection(in_sight));
            // Later mosaics will want this step's own image, even if it is out of sight here.
            let is_wanted_soon = index == 0 && scene.has_companions && source.cache.holds_recent();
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
        let picture = self.decoder.decode(sample, watch)?;
        if picture.layout == Layout::Rgb {
            return Ok(picture.bytes);
        }
        let rgb = self.painter.staging.take(rgb_bytes(picture.size));
        self.painter.scaler.scale_whole(picture, picture.size, rgb);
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
        let Source { split, cache, .. } = source;
        let sample = split.sample(tile.sample);
        if let (Some(decoded), Some(target)) = (&source.decoded, &target) {
            let slot = decoded.slot(tile.sample, sample.size.pixels());
            let held = slot.get_or_init(|| Decoder::default().into_held(sample, watch)).as_ref()?;
            painter.paint(held.picture(), tile.crop, target, canvas, watch);
            return Ok(());
        }
        let scaled_to = source.lasting_size(tile);
        let name = Name { sample: tile.sample, scaled_to };
        let stamp = cache.is_open().then(|| Stamp::of(sample)).flatten();
        let mut held = stamp.and_then(|stamp| cache.get(name, stamp, is_wanted_soon));
        if held.is_none() {
            let picture = decoder.decode(sample, watch)?;
            let bytes = scaled_to.map_or(picture.layout.bytes(picture.size), rgb_bytes);
            let fill = |held: &mut Held| match scaled_to {
                Some(size) => painter.scaler.scale_whole(picture, size, held.prepare(Layout::Rgb, size)),
                None => held.prepare(picture.layout, picture.size).copy_from_slice(picture.bytes),
            };
            held = stamp.and_then(|stamp| cache.offer(name, stamp, bytes, is_wanted_soon, fill));
            watch.lap(Stage::Scale);
            if let (None, Some(target)) = (&held, &target) {
                painter.paint(picture, tile.crop, target, canvas, watch);
            }
        }
        if let (Some(held), Some(target)) = (&held, &target) {
            painter.paint(held.picture(), scaled_to.map_or(tile.crop, Rect::of), target, canvas, watch);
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
            let size = shown.size();
            let staged = self.staging.take(rgb_bytes(size));
            scale_into(&mut View::whole(staged, size), [false; 2]);
            Patch::of(staged, size, Rect::of(size))
        };
        warp::add_tile(patch, shown, scene.plane_to_canvas, fill, canvas);
        watch.lap(Stage::Augment);
    }
}

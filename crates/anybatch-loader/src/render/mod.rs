//! Paints a scene onto its canvas, holding one source image at a time.

mod bilinear;
mod recolour;
mod resize;
mod view;
mod warp;

use anybatch_dataset::{Sample, Split};
use fast_image_resize::Resizer;

pub(crate) use recolour::{Overflow, Recolour};
pub(crate) use resize::resize_bytes;
use view::View;

use crate::config::rgb_bytes;
use crate::decode::Decoder;
use crate::error::{LoadError, blame};
use crate::geometry::{Affine, Rect};
use crate::pool::Scratch;
use crate::scene::{Scene, Tile};

/// One thread's buffers.
#[derive(Default)]
pub(crate) struct Renderer {
    decoder: Decoder,
    resizer: Resizer,
    /// A tile between scaling and warping.
    staging: Scratch,
}

impl Renderer {
    pub(crate) fn render(
        &mut self,
        scene: &Scene,
        split: &Split,
        fill: u8,
        canvas: &mut [u8],
    ) -> Result<(), LoadError> {
        canvas.fill(fill);
        // Interpolation reaches a pixel beyond what the canvas covers.
        let in_sight = Rect::around(scene.plane_to_canvas.inverse().bounds(Rect::of(scene.canvas).xyxy()), 1.0);
        for tile in &scene.tiles {
            if let Some(shown) = tile.place.intersection(scene.plane).and_then(|part| part.intersection(in_sight)) {
                let sample = split.sample(tile.sample);
                blame(sample.path, || self.paint(scene, tile, sample, shown, fill, canvas))?;
            }
        }
        if let Some(recolour) = &scene.recolour {
            recolour.apply(canvas);
        }
        Ok(())
    }

    /// Paints the part of `tile` that lies in `shown`, a rectangle of the plane.
    fn paint(
        &mut self,
        scene: &Scene,
        tile: &Tile,
        sample: Sample<'_>,
        shown: Rect,
        fill: u8,
        canvas: &mut [u8],
    ) -> Result<(), String> {
        let source = View::whole(self.decoder.decode(sample)?, sample.size);
        let source_part = Affine::between(tile.place, tile.crop).bounds(shown.xyxy());
        let mut canvas = View::whole(canvas, scene.canvas);
        let recolour = |view: &mut View<'_>| {
            if let Some(recolour) = &tile.recolour {
                view.rows_mut().for_each(|row| recolour.apply(row));
            }
        };

        if scene.plane_to_canvas == Affine::IDENTITY {
            let mut target = canvas.part(shown);
            resize::resize(&mut self.resizer, &source, source_part, &mut target)?;
            recolour(&mut target);
            return Ok(());
        }
        let mut scaled = if tile.crop.size() == tile.place.size() {
            source.part(Rect::around(source_part, 0.0))
        } else {
            let mut staged = View::whole(self.staging.take(rgb_bytes(shown.size())), shown.size());
            resize::resize(&mut self.resizer, &source, source_part, &mut staged)?;
            staged
        };
        recolour(&mut scaled);
        warp::add_tile(&scaled, shown, scene.plane_to_canvas, fill, &mut canvas);
        Ok(())
    }
}

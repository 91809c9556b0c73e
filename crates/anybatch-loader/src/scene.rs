//! The deterministic transform that an image's pixels and annotations share.
//!
//! Source images are laid side by side on a *plane*, and one map takes the plane to the canvas. The plane is
//! only a coordinate system: a mosaic or an expansion costs no memory for its empty parts.

use anybatch_dataset::{Object, Role, Sample, Size};

use crate::batch::Frame;
use crate::geometry::{Rect, Transform, Xyxy, sides};
use crate::masks::Mask;
use crate::recolour::Recolour;

/// A box whose edge is further than this many pixels from where it would be uncut has been cut, and not just rounded.
const LEAST_CUT: f64 = 1e-3;
/// In a tile, an object keeps its label if this share of each side shows, or this many pixels of it.
const LEAST_SHARE_SHOWN: f64 = 0.25;
const ENOUGH_SHOWN: f64 = 16.0;

/// One source image on the plane.
#[derive(Clone, Debug)]
pub(crate) struct Tile {
    /// The index into the split.
    pub sample: usize,
    /// The part of the source image that is used.
    pub crop: Rect,
    /// Where `crop` lands on the plane.
    pub place: Rect,
    /// Applies to the tile and not to the fill around it.
    pub recolour: Option<Recolour>,
}

impl Tile {
    /// What a `window` shows of an image of this size, if the window lands on `place`.
    pub(crate) fn through(sample: usize, image: Size, window: Rect, place: Rect) -> Self {
        let crop = window.intersection(Rect::of(image)).expect("a window shows some of its image");
        Self { sample, crop, place: place.snap(Transform::between(window, place).bounds(crop.xyxy())), recolour: None }
    }

    pub(crate) fn source_to_plane(&self) -> Transform {
        Transform::between(self.crop, self.place)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Scene {
    /// They never overlap. The first is the sample that the scene was drawn for.
    pub tiles: Vec<Tile>,
    /// Tiles are cut off outside this.
    pub plane: Rect,
    pub plane_to_canvas: Transform,
    pub canvas: Size,
    /// Whether later scenes may want the first tile's image.
    pub has_companions: bool,
    /// Whether the tiles are windows of large images. An object then has a label wherever enough of it shows.
    pub is_tiled: bool,
    /// Where objects that the warp leaves as slivers are dropped: the factor by which it scales lengths.
    pub sliver_zoom: Option<f64>,
    /// Applies to the whole canvas, fill included.
    pub recolour: Option<Recolour>,
}

/// An object that shows on the canvas.
pub(crate) struct CanvasObject {
    pub xyxy: [f32; 4],
    pub class: u32,
    pub mask: Option<Mask>,
}

impl Scene {
    /// Whether the canvas is reversed across and down, if it is the plane and no more than that is done to it.
    pub(crate) fn mirroring(&self) -> Option<[bool; 2]> {
        let is_plain = self.plane_to_canvas.keeps_pixels() && self.sliver_zoom.is_none();
        is_plain.then(|| [0, 1].map(|axis| self.plane_to_canvas.0[axis][axis] < 0.0))
    }

    /// The pixels that a rectangle of the plane touches.
    pub(crate) fn on_canvas(&self, on_plane: Rect) -> Rect {
        Rect::around(self.plane_to_canvas.bounds(on_plane.xyxy()), 0.0)
    }

    /// With tiles, also the boxes of what shows of objects, but too little for a label.
    pub(crate) fn objects<'a>(&self, sample_of: impl Fn(usize) -> Sample<'a>) -> (Vec<CanvasObject>, Vec<Xyxy>) {
        let (mut objects, mut slivers) = (Vec::new(), Vec::new());
        for tile in &self.tiles {
            let sample = sample_of(tile.sample);
            let to_plane = tile.source_to_plane();
            let to_canvas = to_plane.then(self.plane_to_canvas);
            let window = tile.crop.clip(to_plane.inverse().bounds(self.plane.xyxy()));
            let place_mask = |shape| Mask { shape, source: sample.size, window, to_canvas, canvas: self.canvas };
            for (index, object) in sample.objects.iter().enumerate() {
                let source = object.xyxy.map(f64::from);
                let (width, height) = sides(tile.crop.clip(source));
                let shows = if self.is_tiled { width * height > 0.0 } else { tile.crop.holds_centre_of(source) };
                if object.role != Role::Ordinary || !shows {
                    continue;
                }
                let (mask, uncut) = (sample.mask(index).cloned().map(place_mask), to_canvas.bounds(source));
                let on_plane = self.plane.clip(to_plane.bounds(tile.crop.clip(source)));
                let Some(on_canvas) = self.box_on_canvas(on_plane, uncut, mask.as_ref()) else { continue };
                let (width, height) = sides(on_plane);
                // A turned box is larger than its mask's bounds, so it is compared with what shows of the box.
                let turned = || Rect::of(self.canvas).clip(self.plane_to_canvas.bounds(on_plane));
                let shown = if self.plane_to_canvas.keeps_axes() { on_canvas } else { turned() };
                if self.is_tiled && shows_too_little(shown, uncut) {
                    slivers.push(on_canvas);
                } else if self.is_tiled
                    || !self.sliver_zoom.is_some_and(|zoom| is_sliver(on_canvas, width * height * zoom * zoom))
                {
                    objects.push(CanvasObject { xyxy: on_canvas.map(|edge| edge as f32), class: object.class, mask });
                }
            }
        }
        (objects, slivers)
    }

    /// `uncut` is where the whole box would be.
    fn box_on_canvas(&self, on_plane: Xyxy, uncut: Xyxy, mask: Option<&Mask>) -> Option<Xyxy> {
        let (width, height) = sides(on_plane);
        let mut on_canvas = Rect::of(self.canvas).clip(self.plane_to_canvas.bounds(on_plane));
        let has_area = |[left, top, right, bottom]: Xyxy| (left as f32) < right as f32 && (top as f32) < bottom as f32;
        // A rotation gives area to a box that the plane's edge had flattened, so both are checked.
        let shows = width * height > 0.0 && has_area(on_canvas);
        if !shows {
            return None;
        }
        // A box that is turned or cut is looser than its object, which a mask knows.
        let is_cut = on_canvas.iter().zip(uncut).any(|(edge, uncut)| (edge - uncut).abs() > LEAST_CUT);
        if let Some(mask) = mask.filter(|_| is_cut || !self.plane_to_canvas.keeps_axes()) {
            on_canvas = mask.bounds().filter(|&bounds| has_area(bounds))?;
        }
        Some(on_canvas)
    }

    pub(crate) fn frame(&self, source: Size) -> Frame {
        let tile = &self.tiles[0];
        let canvas_to_source = tile.source_to_plane().then(self.plane_to_canvas).inverse();
        Frame { canvas_to_source, source }
    }
}

pub(crate) fn ordinary_objects(sample: Sample<'_>) -> impl Iterator<Item = &Object> {
    sample.objects.iter().filter(|object| object.role == Role::Ordinary)
}

fn shows_too_little(shown: Xyxy, uncut: Xyxy) -> bool {
    let [shown, whole] = [shown, uncut].map(|xyxy| <[f64; 2]>::from(sides(xyxy)));
    shown.into_iter().zip(whole).any(|(shown, whole)| shown < (LEAST_SHARE_SHOWN * whole).min(ENOUGH_SHOWN))
}

/// Too thin, too elongated or too much cut off to learn from, by Ultralytics' thresholds.
fn is_sliver(xyxy: Xyxy, uncut_area: f64) -> bool {
    let (width, height) = sides(xyxy);
    let (short, long) = (width.min(height), width.max(height));
    short <= 2.0 || long >= 100.0 * short || width * height <= 0.1 * uncut_area
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slivers_are_thin_elongated_or_mostly_cut_off() {
        for (width, height, uncut_area, expected) in [
            (2.0, 10.0, 20.0, true),
            (2.1, 10.0, 21.0, false),
            (300.0, 3.0, 900.0, true),
            (299.0, 3.0, 897.0, false),
            (10.0, 10.0, 1001.0, true),
            (10.0, 10.0, 999.0, false),
        ] {
            assert_eq!(is_sliver([0.0, 0.0, width, height], uncut_area), expected, "{width}x{height} of {uncut_area}");
        }
    }
}

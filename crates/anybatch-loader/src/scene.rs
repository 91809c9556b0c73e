//! The deterministic transform that an image's pixels and annotations share.
//!
//! Source images are laid side by side on a *plane*, and one affine map takes the plane to the canvas. The plane is
//! only a coordinate system: a mosaic or an expansion costs no memory for its empty parts.

use anybatch_dataset::{Object, Role, Sample, Size, Split};

use crate::batch::Frame;
use crate::geometry::{Affine, Rect, Xyxy, sides};
use crate::masks::Mask;
use crate::recolour::Recolour;

/// A box whose edge is further than this many pixels from where it would be uncut has been cut, and not just rounded.
const LEAST_CUT: f64 = 1e-3;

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
    pub(crate) fn source_to_plane(&self) -> Affine {
        Affine::between(self.crop, self.place)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Scene {
    /// They never overlap. The first is the sample that the scene was drawn for.
    pub tiles: Vec<Tile>,
    /// Tiles are cut off outside this.
    pub plane: Rect,
    pub plane_to_canvas: Affine,
    pub canvas: Size,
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

    pub(crate) fn objects(&self, split: &Split) -> Vec<CanvasObject> {
        let mut objects = Vec::new();
        for tile in &self.tiles {
            let sample = split.sample(tile.sample);
            let to_plane = tile.source_to_plane();
            let to_canvas = to_plane.then(self.plane_to_canvas);
            let window = tile.crop.clip(to_plane.inverse().bounds(self.plane.xyxy()));
            let place_mask = |shape| Mask { shape, source: sample.size, window, to_canvas, canvas: self.canvas };
            for (index, object) in sample.objects.iter().enumerate() {
                let source = object.xyxy.map(f64::from);
                if object.role != Role::Ordinary || !tile.crop.holds_centre_of(source) {
                    continue;
                }
                let mask = sample.mask(index).cloned().map(place_mask);
                let on_plane = self.plane.clip(to_plane.bounds(tile.crop.clip(source)));
                let xyxy = self.box_on_canvas(on_plane, to_canvas.bounds(source), mask.as_ref());
                objects.extend(xyxy.map(|xyxy| CanvasObject { xyxy, class: object.class, mask }));
            }
        }
        objects
    }

    /// `uncut` is where the whole box would be.
    fn box_on_canvas(&self, on_plane: Xyxy, uncut: Xyxy, mask: Option<&Mask>) -> Option<[f32; 4]> {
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
        let sliver = self.sliver_zoom.is_some_and(|zoom| is_sliver(on_canvas, width * height * zoom * zoom));
        (!sliver).then(|| on_canvas.map(|edge| edge as f32))
    }

    pub(crate) fn frame(&self, split: &Split) -> Frame {
        let tile = &self.tiles[0];
        let canvas_to_source = tile.source_to_plane().then(self.plane_to_canvas).inverse();
        Frame { canvas_to_source, source: split.sample(tile.sample).size }
    }
}

pub(crate) fn ordinary_objects(sample: Sample<'_>) -> impl Iterator<Item = &Object> {
    sample.objects.iter().filter(|object| object.role == Role::Ordinary)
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

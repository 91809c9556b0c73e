//! The deterministic transform that an image's pixels and annotations share.
//!
//! Source images are laid side by side on a *plane*, and one affine map takes the plane to the canvas. The plane is
//! only a coordinate system: a mosaic or an expansion costs no memory for its empty parts.

use anybatch_dataset::{Object, Role, Sample, Size, Split};

use crate::batch::Frame;
use crate::geometry::{Affine, Rect, Xyxy, sides};
use crate::render::Recolour;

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

impl Scene {
    /// Each object that shows, as its box in canvas pixels and its class.
    pub(crate) fn objects(&self, split: &Split) -> Vec<([f32; 4], u32)> {
        let mut objects = Vec::new();
        for tile in &self.tiles {
            let to_plane = tile.source_to_plane();
            for object in ordinary_objects(split.sample(tile.sample)) {
                let source = object.xyxy.map(f64::from);
                if tile.crop.holds_centre_of(source) {
                    let on_plane = self.plane.clip(to_plane.bounds(tile.crop.clip(source)));
                    objects.extend(self.box_on_canvas(on_plane).map(|xyxy| (xyxy, object.class)));
                }
            }
        }
        objects
    }

    fn box_on_canvas(&self, on_plane: Xyxy) -> Option<[f32; 4]> {
        let (width, height) = sides(on_plane);
        let on_canvas = Rect::of(self.canvas).clip(self.plane_to_canvas.bounds(on_plane));
        let sliver = self.sliver_zoom.is_some_and(|zoom| is_sliver(on_canvas, width * height * zoom * zoom));
        let xyxy = on_canvas.map(|edge| edge as f32);
        // A rotation gives area to a box that the plane's edge had flattened, so both are checked.
        (width * height > 0.0 && xyxy[0] < xyxy[2] && xyxy[1] < xyxy[3] && !sliver).then_some(xyxy)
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

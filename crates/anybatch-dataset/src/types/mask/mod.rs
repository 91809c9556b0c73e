//! Instance masks, in forms whose size follows an object's outline and not its image.
//!
//! A [`Shape`] is what a dataset keeps. [`Runs`] are its pixels, made when they are needed.

mod raster;
pub mod rle;
mod runs;
mod scan;

use std::sync::Arc;

pub use raster::rasterise;
pub(crate) use raster::widen;
pub use runs::{Runs, Span};
pub(crate) use scan::RowScanner;
use xxhash_rust::xxh3::xxh3_64;

use crate::types::{Size, geometry};

/// Far outside any image, and within what the rasteriser's grid counts.
const LARGEST_COORDINATE: f64 = 1e8;
/// Ends each ring of a shape's points.
const END_OF_RING: [f32; 2] = [f32::NAN; 2];

/// One object's mask, in the pixels of its image. Clones share their contents.
#[derive(Clone, Debug)]
pub struct Shape(Form);

#[derive(Clone, Debug)]
enum Form {
    Polygons(Arc<[[f32; 2]]>),
    Packed(Arc<[u8]>),
}

impl Shape {
    /// The union of `rings`, each given as `x y x y ...`. Those of under three points enclose nothing, and if all are
    /// so there is no shape.
    pub fn of_polygons(rings: &[impl AsRef<[f64]>]) -> Option<Self> {
        let mut points = Vec::with_capacity(rings.iter().map(|ring| ring.as_ref().len() / 2 + 1).sum());
        for ring in rings.iter().map(|ring| ring.as_ref().as_chunks::<2>().0).filter(|ring| ring.len() >= 3) {
            points.extend(ring.iter().map(|point| point.map(raster::narrow)));
            points.push(END_OF_RING);
        }
        points.pop().map(|_| Self(Form::Polygons(points.into())))
    }

    /// As [`Shape::of_polygons`], for numbers from a file.
    pub(crate) fn of_written(rings: &[Vec<f64>]) -> Result<Option<Self>, String> {
        if let Some(ring) = rings.iter().find(|ring| ring.len() % 2 == 1) {
            return Err(format!("a polygon has {} numbers, which are not pairs of x and y", ring.len()));
        }
        match rings.iter().flatten().find(|coordinate| coordinate.is_nan() || coordinate.abs() > LARGEST_COORDINATE) {
            Some(far) => Err(format!("a polygon has the coordinate {far:e}")),
            None => Ok(Self::of_polygons(rings)),
        }
    }

    pub fn of_runs(runs: &Runs) -> Self {
        Self::of_packed(&runs.pack())
    }

    pub(crate) fn of_packed(packed: &[u8]) -> Self {
        Self(Form::Packed(packed.into()))
    }

    pub(crate) fn packed(&self) -> Option<&[u8]> {
        if let Form::Packed(packed) = &self.0 { Some(packed) } else { None }
    }

    /// Checkpoints depend on it, and so on the packed form.
    pub(crate) fn digest(&self) -> u64 {
        match &self.0 {
            Form::Packed(packed) => xxh3_64(packed),
            Form::Polygons(points) => {
                xxh3_64(&points.as_flattened().iter().flat_map(|each| each.to_le_bytes()).collect::<Vec<_>>())
            }
        }
    }

    /// `None` for a mask that was given as pixels.
    pub fn rings(&self) -> Option<impl Iterator<Item = &[[f32; 2]]>> {
        match &self.0 {
            Form::Polygons(points) => Some(points.split(|point| point[0].is_nan())),
            Form::Packed(_) => None,
        }
    }

    /// The pixels that pycocotools gives it in an image of this size.
    pub fn runs(&self, image: Size) -> Runs {
        match &self.0 {
            Form::Packed(packed) => Runs::unpack(packed),
            Form::Polygons(_) => rasterise(self.rings().into_iter().flatten(), |point| point.map(f64::from), image),
        }
    }

    /// Square pixels. Polygons are measured as they are drawn, each by itself.
    pub(crate) fn area(&self) -> f64 {
        let enclosed = |ring: &[[f32; 2]]| {
            let edges =
                ring.last().into_iter().chain(ring).zip(ring).map(|(a, b)| [a, b].map(|point| point.map(f64::from)));
            edges.map(|[[x0, y0], [x1, y1]]| x0 * y1 - x1 * y0).sum::<f64>().abs() / 2.0
        };
        self.rings().map_or_else(|| self.runs(Size::default()).area() as f64, |rings| rings.map(enclosed).sum())
    }

    /// Left, top, right and bottom; `None` if it is empty.
    pub fn bounds(&self) -> Option<[f64; 4]> {
        match &self.0 {
            Form::Packed(packed) => Runs::unpack(packed).bounds().map(|bounds| bounds.map(f64::from)),
            // `min` and `max` skip the ends of rings.
            Form::Polygons(points) => Some(geometry::around(points.iter().map(|point| point.map(f64::from)))),
        }
    }
}

impl PartialEq for Shape {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Form::Packed(own), Form::Packed(other)) => own == other,
            _ => self.rings().zip(other.rings()).is_some_and(|(own, other)| own.eq(other)),
        }
    }
}

//! Windows of large images.

use anybatch_dataset::{Size, Split};

use super::Fit;
use crate::geometry::Rect;

#[derive(Clone, Copy, Debug)]
pub struct Tiles {
    /// A window, in the pixels of the resized image.
    pub size: Size,
    /// Images are first resized to fit in this. With `None` they keep their size.
    pub resized_to: Option<Size>,
    /// The share of training windows that are drawn around an object.
    pub object_share: f64,
    /// The least share of a window's side that a neighbour has too, when a whole image is covered.
    pub overlap: f64,
}

impl Tiles {
    /// From the file's pixels to the resized image's.
    pub fn scale(&self, image: Size) -> f64 {
        let resized = self.resized_to.map_or(image, |limit| Fit::Inside(limit).fitted(image, limit));
        f64::from(resized.width.max(resized.height)) / f64::from(image.width.max(image.height))
    }

    /// A window's size in the file's pixels.
    pub(crate) fn on_source(&self, image: Size) -> Size {
        let side = |side: u32| ((f64::from(side) / self.scale(image)).round() as u32).max(1);
        Size::new(side(self.size.width), side(self.size.height))
    }

    /// The training windows of an image in an epoch. Together they have at least its area.
    pub(crate) fn an_epoch(&self, image: Size) -> usize {
        let window = self.on_source(image);
        image.pixels().div_ceil(Size::new(window.width.min(image.width), window.height.min(image.height)).pixels())
            as usize
    }

    pub fn windows_of(&self, split: &Split) -> usize {
        split.samples().map(|sample| self.an_epoch(sample.size)).sum()
    }

    /// Where a window that is as near to `wanted` as it can be begins. A short image lies in the window's middle.
    pub(crate) fn start(wanted: i64, window: u32, image: u32) -> i64 {
        let spare = i64::from(image) - i64::from(window);
        if spare < 0 { spare / 2 } else { wanted.clamp(0, spare) }
    }

    /// Windows that cover the image, row by row. The last of a row or column ends with the image.
    pub fn grid(&self, image: Size) -> Grid {
        let window = self.on_source(image);
        let starts = |window: u32, image: u32| {
            let step = (window - (f64::from(window) * self.overlap) as u32).max(1);
            let places = (0..=image.saturating_sub(window).div_ceil(step)).map(|place| i64::from(place * step));
            places.map(|wanted| Self::start(wanted, window, image)).collect()
        };
        Grid { lefts: starts(window.width, image.width), tops: starts(window.height, image.height), window }
    }
}

/// In the file's pixels.
pub struct Grid {
    lefts: Vec<i64>,
    tops: Vec<i64>,
    window: Size,
}

/// It reaches beyond an image that is smaller.
#[derive(Clone, Copy, Debug)]
pub struct Window(pub(crate) Rect);

impl Window {
    pub fn whole(image: Size) -> Self {
        Self(Rect::of(image))
    }

    pub fn xyxy(self) -> [f32; 4] {
        self.0.xyxy().map(|edge| edge as f32)
    }
}

impl Grid {
    pub fn count(&self) -> usize {
        self.lefts.len() * self.tops.len()
    }

    pub fn windows(&self) -> impl Iterator<Item = Window> {
        self.tops
            .iter()
            .flat_map(move |&top| self.lefts.iter().map(move |&left| Window(Rect::at(left, top, self.window))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_overlap_and_end_with_the_image() {
        let tiles = Tiles { size: Size::new(100, 100), resized_to: None, object_share: 0.0, overlap: 0.2 };
        let grid = tiles.grid(Size::new(250, 60));
        assert_eq!((grid.lefts, grid.tops, tiles.an_epoch(Size::new(250, 60))), (vec![0, 80, 150], vec![-20], 3));
        let halved = Tiles { resized_to: Some(Size::new(200, 200)), ..tiles }.grid(Size::new(400, 200));
        assert_eq!((halved.lefts, halved.tops), (vec![0, 160, 200], vec![0]));
    }
}

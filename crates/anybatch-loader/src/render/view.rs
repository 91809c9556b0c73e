//! A rectangle of RGB pixels in someone else's buffer.

use anybatch_dataset::Size;

use crate::geometry::Rect;

pub(crate) struct View<'a> {
    /// Whole rows of the underlying image, from the view's top row to its bottom one.
    rows: &'a mut [u8],
    /// Bytes from one row to the next.
    stride: usize,
    /// The view's first column in `rows`.
    left: usize,
    pub size: Size,
}

impl<'a> View<'a> {
    pub(crate) fn whole(pixels: &'a mut [u8], size: Size) -> Self {
        Self { rows: pixels, stride: size.width as usize * 3, left: 0, size }
    }

    pub(crate) fn part(&mut self, rect: Rect) -> View<'_> {
        let rows = &mut self.rows[rect.top as usize * self.stride..rect.bottom as usize * self.stride];
        View { rows, stride: self.stride, left: self.left + rect.left as usize, size: rect.size() }
    }

    pub(crate) fn rows_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let columns = self.left * 3..(self.left + self.size.width as usize) * 3;
        self.rows.chunks_exact_mut(self.stride).map(move |row| &mut row[columns.clone()])
    }

    /// Fills all but `kept`, which is about to be painted.
    pub(crate) fn fill_around(&mut self, kept: Option<Rect>, value: u8) {
        for (y, row) in (0..).zip(self.rows_mut()) {
            let kept = kept.filter(|kept| (kept.top..kept.bottom).contains(&y));
            let (left, right) = kept.map_or((0, 0), |kept| (kept.left as usize * 3, kept.right as usize * 3));
            row[..left].fill(value);
            row[right..].fill(value);
        }
    }
}

/// A rectangle of RGB pixels to read.
#[derive(Clone, Copy)]
pub(super) struct Patch<'a> {
    /// From its first pixel on.
    pub bytes: &'a [u8],
    /// Bytes from one row to the next.
    pub stride: usize,
    pub size: Size,
}

impl<'a> Patch<'a> {
    pub(super) fn of(image: &'a [u8], size: Size, part: Rect) -> Self {
        let stride = size.width as usize * 3;
        Self { bytes: &image[part.top as usize * stride + part.left as usize * 3..], stride, size: part.size() }
    }
}

//! A rectangle of RGB pixels in someone else's buffer.

use anybatch_dataset::Size;

use crate::geometry::Rect;

pub(super) struct View<'a> {
    /// Whole rows of the underlying image, from the view's top row to its bottom one.
    pub rows: &'a mut [u8],
    /// Bytes from one row to the next.
    pub stride: usize,
    /// The view's first column in `rows`.
    pub left: usize,
    pub size: Size,
}

impl<'a> View<'a> {
    pub(super) fn whole(pixels: &'a mut [u8], size: Size) -> Self {
        Self { rows: pixels, stride: size.width as usize * 3, left: 0, size }
    }

    pub(super) fn part(self, rect: Rect) -> Self {
        let rows = &mut self.rows[rect.top as usize * self.stride..rect.bottom as usize * self.stride];
        Self { rows, stride: self.stride, left: self.left + rect.left as usize, size: rect.size() }
    }

    /// The bytes from the view's first pixel on.
    pub(super) fn bytes(&self) -> &[u8] {
        &self.rows[self.left * 3..]
    }

    pub(super) fn rows_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let columns = self.left * 3..(self.left + self.size.width as usize) * 3;
        self.rows.chunks_exact_mut(self.stride).map(move |row| &mut row[columns.clone()])
    }
}

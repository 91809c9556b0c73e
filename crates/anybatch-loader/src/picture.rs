//! A decoded image, in the layout that its codec gives most cheaply.

use anybatch_dataset::Size;

use crate::geometry::rgb_bytes;
use crate::pool::Scratch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Layout {
    #[default]
    Rgb,
    /// JPEG's Y, Cb and Cr, one after another. A chroma sample covers this many pixels across and down.
    Planar([u32; 2]),
}

impl Layout {
    /// A plane's samples across and down.
    pub(crate) fn plane(image: Size, coarseness: [u32; 2]) -> Size {
        Size::new(image.width.div_ceil(coarseness[0]), image.height.div_ceil(coarseness[1]))
    }

    pub(crate) fn bytes(self, image: Size) -> usize {
        match self {
            Self::Rgb => rgb_bytes(image),
            Self::Planar(coarseness) => (image.pixels() + 2 * Self::plane(image, coarseness).pixels()) as usize,
        }
    }
}

/// Upright pixels, with no padding between rows.
#[derive(Clone, Copy)]
pub(crate) struct Picture<'a> {
    pub bytes: &'a [u8],
    pub layout: Layout,
    pub size: Size,
}

/// A picture that owns its bytes, and whose buffer can take another.
#[derive(Default)]
pub(crate) struct Held {
    buffer: Scratch,
    layout: Layout,
    size: Size,
}

impl Held {
    pub(crate) fn new(buffer: Scratch, layout: Layout, size: Size) -> Self {
        Self { buffer, layout, size }
    }

    /// Room for a picture, which may hold an earlier one's bytes.
    pub(crate) fn prepare(&mut self, layout: Layout, size: Size) -> &mut [u8] {
        (self.layout, self.size) = (layout, size);
        self.buffer.take(layout.bytes(size))
    }

    /// `None` unless it is RGB.
    pub(crate) fn rgb_mut(&mut self) -> Option<&mut [u8]> {
        (self.layout == Layout::Rgb).then(|| self.buffer.take(rgb_bytes(self.size)))
    }

    pub(crate) fn picture(&self) -> Picture<'_> {
        Picture { bytes: &self.buffer.bytes()[..self.layout.bytes(self.size)], layout: self.layout, size: self.size }
    }
}

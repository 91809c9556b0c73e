//! What an image's header says.

use crate::types::{PixelFormat, Size};

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub stored: Size,
    /// EXIF's 1 to 8.
    pub orientation: u8,
    pub format: PixelFormat,
    /// Equal for copies of one file, and seldom otherwise.
    pub(crate) fingerprint: u64,
}

impl Header {
    pub fn upright(self) -> Size {
        if self.orientation >= 5 { Size::new(self.stored.height, self.stored.width) } else { self.stored }
    }
}

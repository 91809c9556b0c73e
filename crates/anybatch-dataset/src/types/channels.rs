//! What an image's pixels hold, and how they become the three 8-bit channels that a model sees.

use std::fmt;
use std::str::FromStr;

/// As the file stores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PixelFormat {
    /// Whether a value has more than eight bits, or a sign.
    pub is_deep: bool,
    /// Of one page, without alpha.
    pub bands: u16,
    /// Pages like the first, which may be further bands. Overviews and thumbnails are not among them.
    pub pages: u16,
    /// Of one pixel of one page, decoded.
    pub bytes: u32,
    /// The end marker of a JPEG or PNG is missing, though all pixels are there.
    pub lacks_end: bool,
}

impl Default for PixelFormat {
    fn default() -> Self {
        Self { is_deep: false, bands: 3, pages: 1, bytes: 3, lacks_end: false }
    }
}

/// The values that become 0 and 255. `low` is below `high`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Levels {
    pub low: f64,
    pub high: f64,
}

impl Levels {
    /// The whole range of an image's type. For floats that is 0 to 1.
    pub const FULL: &str = "full";
    /// Measured on the data. A recipe stores the result.
    pub const AUTO: &str = "auto";

    /// NaN becomes 0.
    pub fn narrow(self, value: f64) -> u8 {
        ((value - self.low) * (255.0 / (self.high - self.low)) + 0.5) as u8
    }
}

impl FromStr for Levels {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| text.trim().parse().ok().filter(|value: &f64| value.is_finite());
        match text.split_once(':').map(|(low, high)| (number(low), number(high))) {
            Some((Some(low), Some(high))) if low < high => Ok(Self { low, high }),
            _ => Err(format!("`levels` is `{text}`; give LOW:HIGH with LOW below HIGH, such as 0:4095, or auto")),
        }
    }
}

impl fmt::Display for Levels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.low, self.high)
    }
}

/// The default takes the first three bands, or the first as grey, over the whole range of their type.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Channels {
    /// For images of more than eight bits.
    pub levels: Option<Levels>,
    /// The bands for red, green and blue, from 0. They count on through an image's pages.
    pub bands: Option<[u16; 3]>,
}

impl Channels {
    /// From a recipe's keys, where bands count from 1. [`Levels::AUTO`] is left for the caller to measure.
    pub fn parse(levels: &str, bands: &[u16]) -> Result<Self, String> {
        let bands = match *bands {
            [] => None,
            [grey @ 1..=u16::MAX] => Some([grey - 1; 3]),
            [red @ 1..=u16::MAX, green @ 1..=u16::MAX, blue @ 1..=u16::MAX] => Some([red - 1, green - 1, blue - 1]),
            _ => return Err(format!("`bands` is {bands:?}; give one band or three, counted from 1, such as 4,3,2")),
        };
        let is_numbers = ![Levels::FULL, Levels::AUTO].contains(&levels);
        Ok(Self { levels: is_numbers.then(|| levels.parse()).transpose()?, bands })
    }
}

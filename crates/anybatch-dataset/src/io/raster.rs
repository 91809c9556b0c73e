//! An image's values as they are stored, of any type and in any number of bands.

use std::io::Cursor;
use std::path::Path;

use image::{ImageDecoder, ImageReader};

use crate::io::tiff::{self, Tiff};
use crate::types::{Levels, Size};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Number {
    Unsigned,
    Signed,
    Float,
}

/// What a palette image gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Palette {
    Colours,
    Indices,
}

/// One page, in its stored orientation.
pub struct Raster {
    pub size: Size,
    /// Values to a pixel, with any alpha.
    pub bands: usize,
    /// Without alpha.
    pub data_bands: usize,
    /// Whether a value has more than eight bits, or a sign.
    pub is_deep: bool,
    /// Whether 0 is white.
    pub is_inverted: bool,
    /// The value of pixels where nothing was measured, as GDAL declares it.
    pub no_data: Option<f64>,
    /// Pixel after pixel, in this machine's byte order. Each value has whole bytes.
    pub(crate) bytes: Vec<u8>,
    pub(crate) number: Number,
    pub(crate) bits: u16,
}

const DAMAGED: &str = "the image is truncated or damaged";

/// An image's file.
#[derive(Clone, Copy)]
pub enum Stored<'a> {
    Bytes(&'a [u8]),
    Tiff(&'a Path),
}

impl Stored<'_> {
    /// Calls `take` with some rows of the page at a time, and with the index of their first pixel.
    pub fn for_each_piece(
        self,
        page: usize,
        mut take: impl FnMut(usize, &Raster) -> Result<(), String>,
    ) -> Result<(), String> {
        match self {
            Self::Tiff(path) => Tiff::open(path)?.for_each_piece(page, take),
            Self::Bytes(file) if tiff::is_tiff(file) => Tiff::of_bytes(file)?.for_each_piece(page, take),
            Self::Bytes(file) => take(0, &Raster::decode(file, page, Palette::Colours)?),
        }
    }
}

/// The most pixels that [`Stored::for_each_piece`] gives at once. `None` if the file is no TIFF.
pub fn tiff_piece_pixels(path: &Path) -> Option<u64> {
    Tiff::open(path).ok()?.piece_pixels()
}

impl Raster {
    /// The caller has checked the image's size. Only a TIFF has a `page` other than 0.
    pub fn decode(file: &[u8], page: usize, palette: Palette) -> Result<Self, String> {
        if tiff::is_tiff(file) {
            return Tiff::of_bytes(file)?.decode(page, palette);
        } else if let Some(indices) = (palette == Palette::Indices).then(|| png_indices(file)).flatten() {
            return Ok(indices);
        }
        let mut reader = ImageReader::new(Cursor::new(file)).with_guessed_format().map_err(|_| DAMAGED)?;
        reader.no_limits();
        let decoder = reader.into_decoder().map_err(|_| DAMAGED)?;
        let ((width, height), colour) = (decoder.dimensions(), decoder.color_type());
        let mut bytes = vec![0; decoder.total_bytes() as usize];
        decoder.read_image(&mut bytes).map_err(|_| DAMAGED)?;
        let bands = usize::from(colour.channel_count());
        let bits = colour.bits_per_pixel() / bands as u16;
        let data_bands = bands - usize::from(colour.has_alpha());
        Ok(Self { bands, data_bands, bits, is_deep: bits > 8, ..Self::grey(Size::new(width, height), bytes) })
    }

    pub(crate) fn grey(size: Size, bytes: Vec<u8>) -> Self {
        let (number, no_data) = (Number::Unsigned, None);
        Self { size, bands: 1, data_bands: 1, is_deep: false, is_inverted: false, no_data, bytes, number, bits: 8 }
    }

    pub fn is_float(&self) -> bool {
        self.number == Number::Float
    }

    /// From 0 to the largest value of the type, or to 1 for floats.
    pub fn full_levels(&self) -> Levels {
        let high = match self.number {
            Number::Unsigned => 2_f64.powi(self.bits.into()) - 1.0,
            Number::Signed => 2_f64.powi(i32::from(self.bits) - 1) - 1.0,
            Number::Float => 1.0,
        };
        Levels { low: 0.0, high }
    }

    /// The pixels, if they are 8-bit RGB already.
    pub fn as_rgb(&self) -> Option<&[u8]> {
        let is_rgb = (self.number, self.bits, self.bands, self.is_inverted) == (Number::Unsigned, 8, 3, false);
        is_rgb.then_some(&self.bytes)
    }

    /// Calls `take` with each pixel's index and its value in `band`.
    pub fn for_each(&self, band: usize, mut take: impl FnMut(usize, f64)) {
        macro_rules! read {
            ($type:ty, $widen:expr) => {
                for (index, value) in self.bytes.as_chunks().0.iter().skip(band).step_by(self.bands).enumerate() {
                    take(index, $widen(<$type>::from_ne_bytes(*value)));
                }
            };
        }
        match (self.number, self.bytes.len() as u64 / (self.size.pixels() * self.bands as u64)) {
            (Number::Unsigned, 1) => read!(u8, f64::from),
            (Number::Unsigned, 2) => read!(u16, f64::from),
            (Number::Unsigned, 4) => read!(u32, f64::from),
            (Number::Unsigned, _) => read!(u64, |value| value as f64),
            (Number::Signed, 1) => read!(i8, f64::from),
            (Number::Signed, 2) => read!(i16, f64::from),
            (Number::Signed, 4) => read!(i32, f64::from),
            (Number::Signed, _) => read!(i64, |value| value as f64),
            (Number::Float, 2) => read!(half::f16, f64::from),
            (Number::Float, 4) => read!(f32, f64::from),
            (Number::Float, _) => read!(f64, f64::from),
        }
    }
}

/// `None` unless the file is a whole PNG with a palette. The image crate gives only its colours.
fn png_indices(file: &[u8]) -> Option<Raster> {
    let mut reader = png::Decoder::new(Cursor::new(file)).read_info().ok()?;
    let (png::ColorType::Indexed, depth) = reader.output_color_type() else { return None };
    let mut packed = vec![0; reader.output_buffer_size()?];
    let (frame, bits) = (reader.next_frame(&mut packed).ok()?, depth as usize);
    let index = |row: &[u8], x: usize| row[x * bits / 8] << (x * bits % 8) >> (8 - bits);
    let indices = packed.chunks(frame.line_size).flat_map(|row| (0..frame.width as usize).map(move |x| index(row, x)));
    Some(Raster::grey(Size::new(frame.width, frame.height), indices.collect()))
}

//! From a file to an upright picture, in buffers that are reused.

mod bands;
mod jpeg;
mod raster;
mod upright;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use anybatch_dataset::raster::Stored;
use anybatch_dataset::{Sample, Size, header, is_tiff};
pub use bands::ValueRange;
use image::ColorType;

use crate::error::blame;
use crate::geometry::rgb_bytes;
use crate::picture::{Held, Layout, Picture};
use crate::pool::Scratch;
use crate::report::{Stage, Stopwatch};

/// A smaller TIFF is read from the disk at once, which is faster.
const LEAST_STREAMED_PIXELS: u64 = 1 << 22;

#[derive(Default)]
pub(crate) struct Decoder {
    file: Scratch,
    stored: Scratch,
    upright: Scratch,
}

impl Decoder {
    /// The sample's pixels, or the reason that there are none.
    pub(crate) fn decode(&mut self, sample: Sample<'_>, watch: &mut Stopwatch<'_>) -> Result<Picture<'_>, String> {
        let file = read_unless_streamed(sample, &mut self.file).map_err(|error| error.to_string())?;
        watch.lap(Stage::Read);
        let (layout, (mut bytes, colour)) = match file {
            Stored::Bytes([]) => return Err("the file is empty".to_owned()),
            Stored::Bytes(file) if !needs_bands(file, sample) && jpeg::is_jpeg(file) => {
                let layout = jpeg::decode(file, sample, &mut self.stored)?;
                (layout, (self.stored.take(layout.bytes(sample.size)), ColorType::Rgb8))
            }
            Stored::Bytes(file) if !needs_bands(file, sample) => {
                (Layout::Rgb, raster::decode(Cursor::new(file), sample, &mut self.stored)?)
            }
            _ => {
                let rgb = self.stored.take(rgb_bytes(sample.size));
                bands::decode(file, sample, rgb)?;
                (Layout::Rgb, (rgb, ColorType::Rgb8))
            }
        };
        if !is_upright_rgb(colour, sample) {
            let upright = self.upright.take(rgb_bytes(sample.size));
            upright::convert(bytes, colour, sample, upright)?;
            bytes = upright;
        }
        watch.lap(Stage::Decode);
        Ok(Picture { bytes, layout, size: sample.size })
    }

    /// As [`Self::decode`], without a copy, and with every other buffer freed.
    pub(crate) fn into_held(mut self, sample: Sample<'_>, watch: &mut Stopwatch<'_>) -> Result<Held, String> {
        self.upright = Scratch::default();
        let layout = self.decode(sample, watch)?.layout;
        Ok(Held::new(if self.upright.bytes().is_empty() { self.stored } else { self.upright }, layout, sample.size))
    }
}

/// Whether the image that begins so takes the general way to RGB, which is slower and allocates.
fn needs_bands(start: &[u8], sample: Sample<'_>) -> bool {
    is_tiff(start) || sample.channels.bands.is_some() || sample.channels.levels.is_some() && sample.format.is_deep
}

/// `None` if the image cannot be decoded, or has no data.
pub fn value_range(sample: Sample<'_>) -> Option<ValueRange> {
    let mut buffer = Scratch::default();
    blame(sample, || {
        bands::range(read_unless_streamed(sample, &mut buffer).map_err(|error| error.to_string())?, sample)
    })
    .ok()?
}

/// The file from the image's first byte on, and the image's length.
fn open(sample: Sample<'_>) -> io::Result<(File, usize)> {
    if let Some(record) = sample.record {
        return Ok((record.open()?, record.length));
    }
    let file = File::open(sample.path)?;
    let length = file.metadata()?.len() as usize;
    Ok((file, length))
}

fn read<'a>(sample: Sample<'_>, buffer: &'a mut Scratch) -> io::Result<&'a [u8]> {
    if let Some(record) = sample.record {
        let bytes = buffer.take(record.length);
        return record.read(bytes).map(|()| &*bytes);
    }
    let (mut file, length) = open(sample)?;
    let bytes = buffer.take(length);
    file.read_exact(bytes).map(|()| &*bytes)
}

/// Whether the file that begins so is read a few rows at a time.
fn is_streamed(sample: Sample<'_>, start: &[u8]) -> bool {
    sample.record.is_none() && sample.size.pixels() > LEAST_STREAMED_PIXELS && is_tiff(start)
}

fn read_unless_streamed<'a>(sample: Sample<'a>, buffer: &'a mut Scratch) -> io::Result<Stored<'a>> {
    let mut start = [0; 4];
    if sample.size.pixels() > LEAST_STREAMED_PIXELS {
        open(sample)?.0.read_exact(&mut start).ok();
    }
    if is_streamed(sample, &start) { Ok(Stored::Tiff(sample.path)) } else { read(sample, buffer).map(Stored::Bytes) }
}

fn is_upright_rgb(colour: ColorType, sample: Sample<'_>) -> bool {
    colour == ColorType::Rgb8 && sample.orientation == 1
}

fn upright_bytes(colour: ColorType, sample: Sample<'_>) -> usize {
    if is_upright_rgb(colour, sample) { 0 } else { rgb_bytes(sample.size) }
}

/// Comes before any allocation for pixels, so a header cannot ask for more than was planned.
fn check_size(stored: Size, sample: Sample<'_>) -> Result<(), String> {
    let found = if upright::transposes(sample.orientation) { Size::new(stored.height, stored.width) } else { stored };
    if found == sample.size {
        Ok(())
    } else {
        Err(format!("the image is {found}, but its annotations are for {}", sample.size))
    }
}

/// The bytes that decoding takes. Each buffer keeps its largest size, whichever image that was for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Footprint {
    file: usize,
    stored: usize,
    upright: usize,
    /// What the codec allocates, and frees again.
    codec: usize,
    is_planar: bool,
}

impl Footprint {
    pub(crate) fn of(sample: Sample<'_>) -> Self {
        // A file that cannot be opened, or has a bad header, fails as early when it is decoded.
        let Ok((file, length)) = open(sample) else { return Self::default() };
        let mut reader = BufReader::new(file);
        let start = reader.fill_buf().unwrap_or_default();
        if is_streamed(sample, start) {
            return Self::of_bands(0, sample).unwrap_or_default();
        }
        let decoding = if needs_bands(start, sample) {
            Self::of_bands(length, sample)
        } else if jpeg::is_jpeg(start) {
            Self::of_jpeg(reader, sample)
        } else {
            Self::of_raster(reader, length, sample)
        };
        Self { file: if sample.format.lacks_end { 2 * length } else { length }, ..decoding.unwrap_or_default() }
    }

    fn of_bands(length: usize, sample: Sample<'_>) -> Option<Self> {
        let header = match sample.record {
            Some(_) => header::of_bytes(read(sample, &mut Scratch::default()).ok()?, sample.path),
            None => header::read(sample.path),
        };
        let (codec, upright) =
            (bands::codec_bytes(header.ok()?, sample, length), upright_bytes(ColorType::Rgb8, sample));
        Some(Self { stored: rgb_bytes(sample.size), upright, codec, ..Self::default() })
    }

    fn of_jpeg(reader: BufReader<File>, sample: Sample<'_>) -> Option<Self> {
        let (layout, codec) = jpeg::layout_and_codec_bytes(reader, sample)?;
        let upright = upright_bytes(ColorType::Rgb8, sample);
        Some(Self {
            stored: layout.bytes(sample.size),
            upright,
            codec,
            is_planar: layout != Layout::Rgb,
            ..Self::default()
        })
    }

    fn of_raster(reader: BufReader<File>, length: usize, sample: Sample<'_>) -> Option<Self> {
        let (colour, codec) = if sample.record.is_some() {
            // These codecs seek from the start of the file, where a record's image is not.
            let mut image = Scratch::default();
            raster::colour_and_codec_bytes(Cursor::new(read(sample, &mut image).ok()?), length)?
        } else {
            raster::colour_and_codec_bytes(reader, length)?
        };
        let stored = sample.size.pixels() as usize * usize::from(colour.bytes_per_pixel());
        Some(Self { stored, upright: upright_bytes(colour, sample), codec, ..Self::default() })
    }

    /// The bytes of one image's picture.
    pub(crate) fn picture(self) -> usize {
        if self.upright > 0 { self.upright } else { self.stored }
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            file: self.file.max(other.file),
            stored: self.stored.max(other.stored),
            upright: self.upright.max(other.upright),
            codec: self.codec.max(other.codec),
            is_planar: self.is_planar || other.is_planar,
        }
    }

    pub(crate) fn is_planar(self) -> bool {
        self.is_planar
    }

    pub(crate) fn total(self) -> usize {
        self.file + self.stored + self.upright + self.codec
    }
}

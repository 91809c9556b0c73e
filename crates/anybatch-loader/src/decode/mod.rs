//! From a file to upright 8-bit RGB, in buffers that are reused.

mod jpeg;
mod raster;
mod upright;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use anybatch_dataset::{Sample, Size};
use image::ColorType;

use crate::config::rgb_bytes;
use crate::pool::Scratch;

#[derive(Default)]
pub(crate) struct Decoder {
    file: Scratch,
    stored: Scratch,
    upright: Scratch,
}

impl Decoder {
    /// The sample's pixels, in rows of `sample.size.width`; or the reason that there are none.
    pub(crate) fn decode(&mut self, sample: Sample<'_>) -> Result<&mut [u8], String> {
        let file = read(sample, &mut self.file).map_err(|error| error.to_string())?;
        if file.is_empty() {
            return Err("the file is empty".to_owned());
        }
        let (stored, colour) = if jpeg::is_jpeg(file) {
            (jpeg::decode(file, sample, &mut self.stored)?, ColorType::Rgb8)
        } else {
            raster::decode(Cursor::new(file), sample, &mut self.stored)?
        };
        if is_ready(colour, sample) {
            return Ok(stored);
        }
        let upright = self.upright.take(rgb_bytes(sample.size));
        upright::convert(stored, colour, sample, upright)?;
        Ok(upright)
    }
}

fn read<'a>(sample: Sample<'_>, buffer: &'a mut Scratch) -> io::Result<&'a [u8]> {
    let mut file = File::open(sample.path)?;
    let bytes = buffer.take(file.metadata()?.len() as usize);
    file.read_exact(bytes)?;
    Ok(bytes)
}

fn is_ready(colour: ColorType, sample: Sample<'_>) -> bool {
    colour == ColorType::Rgb8 && sample.orientation == 1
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
}

impl Footprint {
    pub(crate) fn of(sample: Sample<'_>) -> Self {
        // A file that cannot be opened, or has a bad header, fails as early when it is decoded.
        let Ok(file) = File::open(sample.path) else { return Self::default() };
        let file_bytes = file.metadata().map_or(0, |metadata| metadata.len() as usize);
        let mut reader = BufReader::new(file);
        let header = if reader.fill_buf().is_ok_and(jpeg::is_jpeg) {
            jpeg::codec_bytes(reader).map(|bytes| (ColorType::Rgb8, bytes))
        } else {
            raster::colour_and_codec_bytes(reader, file_bytes)
        };
        let Some((colour, codec)) = header else { return Self { file: file_bytes, ..Self::default() } };
        Self {
            file: file_bytes,
            stored: sample.size.pixels() as usize * usize::from(colour.bytes_per_pixel()),
            upright: if is_ready(colour, sample) { 0 } else { rgb_bytes(sample.size) },
            codec,
        }
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            file: self.file.max(other.file),
            stored: self.stored.max(other.stored),
            upright: self.upright.max(other.upright),
            codec: self.codec.max(other.codec),
        }
    }

    pub(crate) fn total(self) -> usize {
        self.file + self.stored + self.upright + self.codec
    }
}

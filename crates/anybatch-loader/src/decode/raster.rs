//! PNG, WebP and BMP, through the image crate.

use std::io::{BufRead, Seek};

use anybatch_dataset::{Sample, Size};
use image::{ColorType, ImageDecoder, ImageFormat, ImageReader};

use super::check_size;
use crate::pool::Scratch;

/// Entropy tables, the inflate window and ancillary chunks.
const TABLE_BYTES: usize = 512 << 10;
/// A few unfiltered rows at the widest pixel, for each column.
const COLUMN_BYTES: usize = 128;
const DAMAGED: &str = "the image is truncated or damaged";

fn open<'a>(reader: impl BufRead + Seek + 'a) -> Result<(ImageFormat, impl ImageDecoder + 'a), String> {
    let reader = ImageReader::new(reader).with_guessed_format().map_err(|error| error.to_string())?;
    match reader.format() {
        Some(format @ (ImageFormat::Png | ImageFormat::WebP | ImageFormat::Bmp)) => {
            Ok((format, reader.into_decoder().map_err(|_| DAMAGED)?))
        }
        _ => Err("the file is not a JPEG, PNG, WebP, BMP or TIFF image".to_owned()),
    }
}

pub(super) fn decode<'a>(
    reader: impl BufRead + Seek,
    sample: Sample<'_>,
    buffer: &'a mut Scratch,
) -> Result<(&'a mut [u8], ColorType), String> {
    let (format, decoder) = open(reader)?;
    let (width, height) = decoder.dimensions();
    check_size(Size::new(width, height), sample)?;
    let (pixels, colour) = (buffer.take(decoder.total_bytes() as usize), decoder.color_type());
    if format == ImageFormat::Bmp {
        // Run-length coding may skip pixels, which must not show the image that this thread decoded before.
        pixels.fill(0);
    }
    decoder.read_image(pixels).map_err(|_| DAMAGED)?;
    Ok((pixels, colour))
}

/// The stored pixels' type, and an upper bound on what the codec allocates for this file.
pub(super) fn colour_and_codec_bytes(reader: impl BufRead + Seek, file_bytes: usize) -> Option<(ColorType, usize)> {
    let (format, decoder) = open(reader).ok()?;
    let (colour, (width, height)) = (decoder.color_type(), decoder.dimensions());
    // PNG and BMP stream by rows. WebP holds the coded data and a whole RGBA or YUV frame, and codes alpha as another.
    let frame_bytes = match format {
        ImageFormat::WebP => 2 * file_bytes + width as usize * height as usize * if colour.has_alpha() { 8 } else { 5 },
        _ => 0,
    };
    Some((colour, TABLE_BYTES + COLUMN_BYTES * width as usize + frame_bytes))
}

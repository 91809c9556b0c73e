//! JPEG, through zune-jpeg.

use std::io::{BufRead, Seek};

use anybatch_dataset::{Sample, Size};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::check_size;
use crate::config::rgb_bytes;
use crate::pool::Scratch;

const START_OF_SCAN: [u8; 2] = [0xFF, 0xDA];
const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];
const TRUNCATED: &str = "the JPEG is truncated";

/// Entropy tables and their snapshots.
const TABLE_BYTES: usize = 128 << 10;
/// A row of blocks in 16 bits, before and after upsampling, for each column of pixels.
const COLUMN_BYTES: usize = 256;

pub(super) fn is_jpeg(file: &[u8]) -> bool {
    file.starts_with(&[0xFF, 0xD8])
}

fn options(strict: bool) -> DecoderOptions {
    DecoderOptions::default()
        .jpeg_set_out_colorspace(ColorSpace::RGB)
        .set_max_width(u16::MAX.into())
        .set_max_height(u16::MAX.into())
        .set_strict_mode(strict)
}

/// Strict decoding also refuses flaws that cameras produce and libjpeg forgives, such as padding between segments.
/// Lenient decoding forgives truncation too, so it is the second try, and only for a file that reaches its end.
pub(super) fn decode<'a>(file: &[u8], sample: Sample<'_>, buffer: &'a mut Scratch) -> Result<&'a mut [u8], String> {
    if attempt(file, sample, buffer, true).is_err() {
        let mut pairs_from_end = file.windows(2).rev();
        if pairs_from_end.find(|&pair| pair == START_OF_SCAN || pair == END_OF_IMAGE) != Some(&END_OF_IMAGE) {
            return Err(TRUNCATED.to_owned());
        }
        attempt(file, sample, buffer, false)?;
    }
    Ok(buffer.take(rgb_bytes(sample.size)))
}

fn attempt(file: &[u8], sample: Sample<'_>, buffer: &mut Scratch, strict: bool) -> Result<(), String> {
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options(strict));
    decoder.decode_headers().map_err(|error| describe(&error))?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    check_size(Size::new(width as u32, height as u32), sample)?;
    let pixels = buffer.take(rgb_bytes(sample.size));
    if !strict {
        // Whatever the decoder skips must not show the image that this thread decoded before.
        pixels.fill(128);
    }
    decoder.decode_into(pixels).map_err(|error| describe(&error))
}

fn describe(error: &DecodeErrors) -> String {
    if error.is_recoverable_eof() {
        TRUNCATED.to_owned()
    } else {
        format!("the JPEG is damaged ({})", error.to_string().trim())
    }
}

/// An upper bound on what zune-jpeg allocates for this file.
pub(super) fn codec_bytes(mut reader: impl BufRead + Seek) -> Option<usize> {
    let mut decoder = JpegDecoder::new_with_options(&mut reader, options(false));
    decoder.decode_headers().ok()?;
    let (width, _) = decoder.dimensions()?;
    let mut coefficient_bytes = 0;
    if decoder.buffers_all_coefficients()? {
        let coefficients: usize = decoder.raw_output().layout()?.iter().map(|plane| plane.byte_size).sum();
        // Two bytes each, a bit each to mark those that are not zero, and room for padding to whole blocks.
        coefficient_bytes = coefficients * 9 / 4;
    }
    drop(decoder);
    // Metadata is copied out of the header, and once more when its parts are joined.
    let header_bytes = reader.stream_position().ok()? as usize;
    Some(TABLE_BYTES + COLUMN_BYTES * width + 2 * header_bytes + coefficient_bytes)
}

//! JPEG, through zune-jpeg.

use std::io::{BufRead, Seek};

use anybatch_dataset::{Sample, Size};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::{ZByteReaderTrait, ZCursor};
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::check_size;
use crate::picture::Layout;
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
pub(super) fn decode(file: &[u8], sample: Sample<'_>, buffer: &mut Scratch) -> Result<Layout, String> {
    if sample.format.lacks_end {
        return attempt(&[file.strip_suffix(&[0xFF]).unwrap_or(file), &END_OF_IMAGE].concat(), sample, buffer, false);
    }
    attempt(file, sample, buffer, true).or_else(|_| {
        let mut pairs_from_end = file.windows(2).rev();
        if pairs_from_end.find(|&pair| pair == START_OF_SCAN || pair == END_OF_IMAGE) != Some(&END_OF_IMAGE) {
            return Err(TRUNCATED.to_owned());
        }
        attempt(file, sample, buffer, false)
    })
}

/// Planes for an upright YCbCr image whose chroma libjpeg would interpolate, as the scaler does; else RGB.
fn layout_of(decoder: &mut JpegDecoder<impl ZByteReaderTrait>, sample: Sample<'_>) -> Layout {
    let is_plain = decoder.input_colorspace() == Some(ColorSpace::YCbCr) && sample.orientation == 1;
    let factors = decoder.raw_output().layout().filter(|_| is_plain).map(|planes| {
        planes.map(|plane| [plane.horizontal_sampling_factor as u32, plane.vertical_sampling_factor as u32])
    });
    match factors {
        Some([luma @ [1..=2, 1..=2], [1, 1], [1, 1], [0, 0]]) => Layout::Planar(luma),
        _ => Layout::Rgb,
    }
}

fn attempt(file: &[u8], sample: Sample<'_>, buffer: &mut Scratch, strict: bool) -> Result<Layout, String> {
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options(strict));
    decoder.decode_headers().map_err(|error| describe(&error))?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    check_size(Size::new(width as u32, height as u32), sample)?;
    let layout = layout_of(&mut decoder, sample);
    let bytes = buffer.take(layout.bytes(sample.size));
    if !strict {
        // Whatever the decoder skips must not show the image that this thread decoded before.
        bytes.fill(128);
    }
    let decoded = match layout {
        Layout::Rgb => decoder.decode_into(bytes),
        Layout::Planar(coarseness) => {
            let (luma, chroma) = bytes.split_at_mut(width * height);
            let (blue, red) = chroma.split_at_mut(chroma.len() / 2);
            let stride = Layout::plane(sample.size, coarseness).width as usize;
            decoder.raw_output().decode_into_planes_strided(&mut [luma, blue, red], &[width, stride, stride])
        }
    };
    decoded.map(|()| layout).map_err(|error| describe(&error))
}

fn describe(error: &DecodeErrors) -> String {
    if error.is_recoverable_eof() { TRUNCATED } else { "the JPEG is damaged, or of a kind that is not supported" }
        .to_owned()
}

/// The picture's layout, and an upper bound on what zune-jpeg allocates for this image.
pub(super) fn layout_and_codec_bytes(mut reader: impl BufRead + Seek, sample: Sample<'_>) -> Option<(Layout, usize)> {
    let start = reader.stream_position().ok()?;
    let mut decoder = JpegDecoder::new_with_options(&mut reader, options(false));
    decoder.decode_headers().ok()?;
    let (width, _) = decoder.dimensions()?;
    let mut coefficient_bytes = 0;
    if decoder.buffers_all_coefficients()? {
        let coefficients: usize = decoder.raw_output().layout()?.iter().map(|plane| plane.byte_size).sum();
        // Two bytes each, a bit each to mark those that are not zero, and room for padding to whole blocks.
        coefficient_bytes = coefficients * 9 / 4;
    }
    let layout = layout_of(&mut decoder, sample);
    drop(decoder);
    // Metadata is copied out of the header, and once more when its parts are joined.
    let header_bytes = reader.stream_position().ok()?.saturating_sub(start) as usize;
    Some((layout, TABLE_BYTES + COLUMN_BYTES * width + 2 * header_bytes + coefficient_bytes))
}

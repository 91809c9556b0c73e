//! `image/object/mask`: a full-size PNG for each object, or objects × height × width floats.

use std::io::Cursor;

use png::{BitDepth, ColorType, Decoder, DecodingError};
use prost::bytes::Bytes;

use super::cache::MaskCache;
use super::example::Example;
use crate::types::Size;
use crate::types::mask::{RowScanner, Runs, Shape};

const KEY: &str = "image/object/mask";

/// One for each of `objects`, or none at all. A fault in one PNG is that object's alone.
pub(super) fn read(
    example: &Example,
    objects: usize,
    image: Size,
    cache: &MaskCache,
) -> Result<Vec<Result<Shape, String>>, String> {
    if example.has_floats(KEY) {
        return Ok(of_floats(&example.float_pieces(KEY)?, objects, image)?.into_iter().map(Ok).collect());
    }
    let pngs = example.bytes(KEY)?;
    if !pngs.is_empty() && pngs.len() != objects {
        return Err(format!("it has {objects} boxes and {} masks", pngs.len()));
    }
    let shape = |(index, png): (usize, &[u8])| {
        cache.shape(png, image, || of_png(png, image)).map_err(|why| format!("mask {} {why}", index + 1))
    };
    Ok(pngs.into_iter().enumerate().map(shape).collect())
}

/// The size of the first mask, if it is a PNG.
pub(super) fn stated_size(example: &Example) -> Option<Size> {
    let mut decoder = Decoder::new(Cursor::new(*example.bytes(KEY).ok()?.first()?));
    decoder.read_header_info().ok().map(|info| Size::new(info.width, info.height))
}

fn of_floats(pieces: &[Bytes], objects: usize, image: Size) -> Result<Vec<Shape>, String> {
    let count: usize = pieces.iter().map(|piece| piece.len() / 4).sum();
    if count as u64 != objects as u64 * image.pixels() {
        return Err(format!("it has {count} mask values, which are not {objects} masks of {image}"));
    }
    let mut values =
        pieces.iter().flat_map(|piece| piece.as_chunks().0).map(|&bytes| u8::from(f32::from_le_bytes(bytes) > 0.0));
    let mut row = Vec::new();
    let shapes = (0..objects).map(|_| {
        let mut scanner = RowScanner::new(image.width);
        for _ in 0..image.height {
            row.clear();
            row.extend(values.by_ref().take(image.width as usize));
            scanner.push(&row);
        }
        Shape::of_runs(&scanner.finish())
    });
    Ok(shapes.collect())
}

/// A pixel is inside if its palette index or any of its colour channels is not 0. Rows stream through.
fn of_png(png: &[u8], image: Size) -> Result<Runs, String> {
    let damaged = |_: DecodingError| "is not a valid PNG".to_owned();
    let mut reader = Decoder::new(Cursor::new(png)).read_info().map_err(damaged)?;
    let size = Size::new(reader.info().width, reader.info().height);
    if size != image {
        return Err(format!("is {size}, but the image is {image}"));
    }
    let (colour, depth) = reader.output_color_type();
    let (mut scanner, mut values) = (RowScanner::new(size.width), vec![0; size.width as usize]);
    let mut scan = |row: &[u8]| scanner.push(pixel_values(row, colour, depth, &mut values));
    if reader.info().interlaced {
        let mut frame = vec![0; reader.output_buffer_size().ok_or("is too large")?];
        let row_bytes = reader.next_frame(&mut frame).map_err(damaged)?.line_size;
        frame.chunks(row_bytes).for_each(scan);
    } else {
        while let Some(row) = reader.next_row().map_err(damaged)? {
            scan(row.data());
        }
    }
    Ok(scanner.finish())
}

/// A byte for each pixel, which is 0 outside the mask.
fn pixel_values<'a>(row: &'a [u8], colour: ColorType, depth: BitDepth, values: &'a mut [u8]) -> &'a [u8] {
    let (bits, samples) = (depth as usize, colour.samples());
    if (bits, samples) == (8, 1) {
        return row;
    }
    let colour_bytes = if samples < 3 { 1 } else { 3 } * bits / 8;
    for (x, value) in values.iter_mut().enumerate() {
        let (byte, bit) = (x * samples * bits / 8, x * bits % 8);
        *value = match bits {
            ..8 => row[byte] << bit >> (8 - bits),
            _ => row[byte..byte + colour_bytes].iter().fold(0, |any, byte| any | byte),
        };
    }
    values
}

//! Stored pixels of any type and EXIF orientation, to upright 8-bit RGB in one pass.

use anybatch_dataset::Sample;
use image::ColorType;

/// Transposing in strips this wide keeps the stored rows that are being read in cache.
const STRIP_PIXELS: usize = 64;

pub(super) fn transposes(orientation: u8) -> bool {
    (5..=8).contains(&orientation)
}

/// Alpha is dropped rather than blended, as in Pillow's `convert("RGB")`.
pub(super) fn convert(stored: &[u8], colour: ColorType, sample: Sample<'_>, rgb: &mut [u8]) -> Result<(), String> {
    match colour {
        ColorType::L8 => turn(stored, sample, rgb, |[grey]| [grey; 3]),
        ColorType::La8 => turn(stored, sample, rgb, |[grey, _]| [grey; 3]),
        ColorType::Rgb8 => turn(stored, sample, rgb, |pixel| pixel),
        ColorType::Rgba8 => turn(stored, sample, rgb, |[red, green, blue, _]| [red, green, blue]),
        ColorType::L16 => turn::<2>(stored, sample, rgb, |pixel| [narrow(&pixel, 0); 3]),
        ColorType::La16 => turn::<4>(stored, sample, rgb, |pixel| [narrow(&pixel, 0); 3]),
        ColorType::Rgb16 => turn::<6>(stored, sample, rgb, |pixel| [0, 1, 2].map(|channel| narrow(&pixel, channel))),
        ColorType::Rgba16 => turn::<8>(stored, sample, rgb, |pixel| [0, 1, 2].map(|channel| narrow(&pixel, channel))),
        _ => return Err(format!("{colour:?} pixels are not supported")),
    }
    Ok(())
}

/// Scales a 16-bit channel to 8 bits.
fn narrow(pixel: &[u8], channel: usize) -> u8 {
    let value = u16::from_ne_bytes([pixel[2 * channel], pixel[2 * channel + 1]]);
    ((u32::from(value) + 128) / 257) as u8
}

fn turn<const BYTES: usize>(stored: &[u8], sample: Sample<'_>, rgb: &mut [u8], read: impl Fn([u8; BYTES]) -> [u8; 3]) {
    let (stored, rgb) = (stored.as_chunks::<BYTES>().0, rgb.as_chunks_mut::<3>().0);
    let (width, height) = (sample.size.width as usize, sample.size.height as usize);
    let transposed = transposes(sample.orientation);
    // Steps through the stored pixels for one step right, and one step down, in the upright image.
    let (right, down, strip) = if transposed { (height, 1, STRIP_PIXELS) } else { (1, width, width) };
    let (mirror_x, mirror_y) =
        (matches!(sample.orientation, 2 | 3 | 6 | 7), matches!(sample.orientation, 3 | 4 | 7 | 8));
    for left in (0..width).step_by(strip) {
        for (y, row) in rgb.chunks_exact_mut(width).enumerate() {
            let row_start = down * if mirror_y { height - 1 - y } else { y };
            for (x, pixel) in (left..).zip(&mut row[left..width.min(left + strip)]) {
                *pixel = read(stored[row_start + right * if mirror_x { width - 1 - x } else { x }]);
            }
        }
    }
}

//! The kernels in plain Rust: the reference, and what runs where there is no AVX2.

use super::Kernels;
use super::taps::{Columns, WEIGHT_BITS, WHOLE};

pub(super) const KERNELS: Kernels = Kernels { blend, gather, to_rgb };

/// JFIF's weights of Cb and Cr in each of red, green and blue, in 16,384ths.
pub(super) const CHROMA_WEIGHTS: [[i16; 2]; 3] = [[0, 22_970], [-5638, -11_700], [29_032, 0]];
/// Products with those weights keep this many bits after the point.
pub(super) const FRACTION_BITS: i32 = 6;

#[inline]
fn mix(first: u8, second: u8, weight: u8) -> u8 {
    let sum = u16::from(first) * u16::from(WHOLE - weight) + u16::from(second) * u16::from(weight);
    ((sum + u16::from(WHOLE / 2)) >> WEIGHT_BITS) as u8
}

/// Mixes two rows.
pub(super) fn blend(upper: &[u8], lower: &[u8], weight: u8, output: &mut [u8]) {
    for ((value, &upper), &lower) in output.iter_mut().zip(upper).zip(lower) {
        *value = mix(upper, lower, weight);
    }
}

/// Mixes neighbours along a row.
pub(super) fn gather(row: &[u8], columns: &Columns, output: &mut [u8]) {
    for (value, tap) in output.iter_mut().zip(&columns.taps) {
        *value = mix(row[tap.first as usize], row[tap.first as usize + columns.channels], tap.weight);
    }
}

pub(super) fn to_rgb([luma, blue, red]: [&[u8]; 3], output: &mut [u8]) {
    for (((pixel, &luma), &blue), &red) in output.as_chunks_mut::<3>().0.iter_mut().zip(luma).zip(blue).zip(red) {
        let product = |chroma: u8, weight: i16| ((i32::from(chroma) - 128) * 256 * i32::from(weight)) >> 16;
        *pixel = CHROMA_WEIGHTS.map(|[of_blue, of_red]| {
            let offset = product(blue, of_blue) + product(red, of_red) + (1 << (FRACTION_BITS - 1));
            (i32::from(luma) + (offset >> FRACTION_BITS)).clamp(0, 255) as u8
        });
    }
}

//! The kernels with AVX2.

#![expect(unsafe_code, reason = "run-time dispatch, and vectors as bytes")]

#[allow(clippy::wildcard_imports)]
use std::arch::x86_64::*;
use std::mem::transmute;

use super::Kernels;
use super::portable::{self, CHROMA_WEIGHTS, FRACTION_BITS};
use super::taps::{Columns, WEIGHT_BITS, WHOLE, WINDOW};

pub(super) fn kernels() -> Option<Kernels> {
    is_x86_feature_detected!("avx2").then_some(Kernels {
        // SAFETY: the processor has AVX2.
        blend: |upper, lower, weight, output| unsafe { blend(upper, lower, weight, output) },
        gather: |row, columns, output| match columns.windows {
            // SAFETY: as above.
            1 => unsafe { gather::<1>(row, columns, output) },
            // SAFETY: as above.
            2 => unsafe { gather::<2>(row, columns, output) },
            _ => portable::gather(row, columns, output),
        },
        // SAFETY: as above.
        to_rgb: |planes, output| unsafe { to_rgb(planes, output) },
    })
}

#[inline]
fn vector(bytes: [u8; 32]) -> __m256i {
    // SAFETY: both are 32 bytes, and any bits are valid in either.
    unsafe { transmute(bytes) }
}

#[inline]
fn half_vector(bytes: &[u8]) -> __m128i {
    // SAFETY: both are 16 bytes, and any bits are valid in either.
    unsafe { transmute(*bytes.first_chunk::<16>().expect("rows have slack")) }
}

#[inline]
fn halves(vector: __m256i) -> [[u8; 16]; 2] {
    // SAFETY: both are 32 bytes, and any bits are valid in either.
    unsafe { transmute(vector) }
}

/// Mixes each pair of pixel values into a 16-bit lane. The multiplication wants one signed side, and a whole weight
/// does not fit a signed byte, so the values are lowered by 128 and raised again.
#[inline]
#[target_feature(enable = "avx2")]
fn mix(pairs: __m256i, weights: __m256i) -> __m256i {
    let sums = _mm256_maddubs_epi16(weights, _mm256_xor_si256(pairs, _mm256_set1_epi8(i8::MIN)));
    let raised = _mm256_add_epi16(sums, _mm256_set1_epi16(128 * i16::from(WHOLE) + i16::from(WHOLE / 2)));
    _mm256_srli_epi16::<{ WEIGHT_BITS as i32 }>(raised)
}

#[target_feature(enable = "avx2")]
fn blend(upper: &[u8], lower: &[u8], weight: u8, output: &mut [u8]) {
    if weight == 0 {
        return output.copy_from_slice(upper);
    }
    let weights = _mm256_set1_epi16(i16::from_le_bytes([WHOLE - weight, weight]));
    let ((upper, upper_rest), (lower, lower_rest)) = (upper.as_chunks(), lower.as_chunks());
    let (output, output_rest) = output.as_chunks_mut::<32>();
    for ((output, &upper), &lower) in output.iter_mut().zip(upper).zip(lower) {
        let (upper, lower) = (vector(upper), vector(lower));
        let (low, high) = (_mm256_unpacklo_epi8(upper, lower), _mm256_unpackhi_epi8(upper, lower));
        output.copy_from_slice(halves(_mm256_packus_epi16(mix(low, weights), mix(high, weights))).as_flattened());
    }
    portable::blend(upper_rest, lower_rest, weight, output_rest);
}

#[target_feature(enable = "avx2")]
fn gather<const WINDOWS: usize>(row: &[u8], columns: &Columns, output: &mut [u8]) {
    for (output, group) in output.as_chunks_mut::<WINDOW>().0.iter_mut().zip(&columns.groups) {
        let (first, second) = (group.starts[0] as usize, group.starts[1] as usize);
        let (first, second) = (&row[first..first + WINDOWS * WINDOW], &row[second..second + WINDOWS * WINDOW]);
        let mut pairs = _mm256_setzero_si256();
        for window in 0..WINDOWS {
            let bytes =
                _mm256_setr_m128i(half_vector(&first[window * WINDOW..]), half_vector(&second[window * WINDOW..]));
            pairs = _mm256_or_si256(pairs, _mm256_shuffle_epi8(bytes, vector(group.places[window])));
        }
        let values = mix(pairs, vector(group.weights));
        *output = halves(_mm256_permute4x64_epi64::<0b1000>(_mm256_packus_epi16(values, values)))[0];
    }
}

/// For each third of 16 RGB pixels and each channel, the shuffle that puts that channel's bytes in their places.
const INTERLEAVE: [[[u8; 32]; 3]; 3] = {
    let (mut shuffles, mut byte) = ([[[0x80; 32]; 3]; 3], 0);
    while byte < 48 {
        shuffles[byte / 16][byte % 3][byte % 16] = (byte / 3) as u8;
        shuffles[byte / 16][byte % 3][byte % 16 + 16] = (byte / 3) as u8;
        byte += 1;
    }
    shuffles
};

#[target_feature(enable = "avx2")]
fn to_rgb(planes: [&[u8]; 3], output: &mut [u8]) {
    let (output, rest) = output.as_chunks_mut::<96>();
    portable::to_rgb(planes.map(|plane| &plane[32 * output.len()..]), rest);
    let [luma, blue, red] = planes.map(|plane| plane.as_chunks::<32>().0);
    let (zero, middle) = (_mm256_setzero_si256(), _mm256_set1_epi8(i8::MIN));
    let channel = |luma, blue, red, [of_blue, of_red]: [i16; 2]| {
        let product = |chroma, weight| _mm256_mulhi_epi16(chroma, _mm256_set1_epi16(weight));
        let offset = _mm256_add_epi16(product(blue, of_blue), product(red, of_red));
        _mm256_add_epi16(luma, _mm256_mulhrs_epi16(offset, _mm256_set1_epi16(1 << (15 - FRACTION_BITS))))
    };
    for (((output, &luma), &blue), &red) in output.iter_mut().zip(luma).zip(blue).zip(red) {
        let (luma, blue, red) =
            (vector(luma), _mm256_xor_si256(vector(blue), middle), _mm256_xor_si256(vector(red), middle));
        // Chroma goes into the high byte of a lane, which multiplies it by 256.
        let low = (_mm256_unpacklo_epi8(luma, zero), _mm256_unpacklo_epi8(zero, blue), _mm256_unpacklo_epi8(zero, red));
        let high =
            (_mm256_unpackhi_epi8(luma, zero), _mm256_unpackhi_epi8(zero, blue), _mm256_unpackhi_epi8(zero, red));
        let mut rgb = [zero; 3];
        for (values, weights) in rgb.iter_mut().zip(CHROMA_WEIGHTS) {
            *values =
                _mm256_packus_epi16(channel(low.0, low.1, low.2, weights), channel(high.0, high.1, high.2, weights));
        }
        let output = output.as_chunks_mut::<16>().0;
        for (third, shuffles) in INTERLEAVE.iter().enumerate() {
            let placed = |channel: usize| _mm256_shuffle_epi8(rgb[channel], vector(shuffles[channel]));
            [output[third], output[third + 3]] =
                halves(_mm256_or_si256(_mm256_or_si256(placed(0), placed(1)), placed(2)));
        }
    }
}

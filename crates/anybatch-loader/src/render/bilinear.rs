//! Bilinear sampling along a line: the warp's inner loop. It is all integers, so every path gives the same bytes.

/// Coordinates are fixed-point, with 16 bits after the point, and count from the centre of the first pixel.
pub(super) const ONE: i64 = 1 << 16;
/// The most that lets a whole weight fit the signed byte that AVX2 multiplies by.
pub(super) const WEIGHT_BITS: u32 = 6;
/// Added to a coordinate, makes [`weight`] round to the nearest.
pub(super) const ROUNDING: i64 = ONE >> (WEIGHT_BITS + 1);

/// The weight of the second of the two pixels around a coordinate.
pub(super) fn weight(coordinate: u32) -> u32 {
    (coordinate & 0xFFFF) >> (16 - WEIGHT_BITS)
}

/// Evenly spaced points, as x and y.
#[derive(Clone, Copy, Debug)]
pub(super) struct Line {
    pub start: [i64; 2],
    pub step: [i64; 2],
}

impl Line {
    pub(super) fn at(self, index: usize) -> [i64; 2] {
        [0, 1].map(|axis| self.start[axis] + self.step[axis] * index as i64)
    }

    pub(super) fn from(self, index: usize) -> Self {
        Self { start: self.at(index), ..self }
    }
}

/// Fills `output` from an RGB image, which must hold all four pixels around every point.
pub(super) fn sample(image: &[u8], stride: usize, line: Line, output: &mut [[u8; 3]]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[expect(unsafe_code, reason = "run-time dispatch")]
        // SAFETY: the processor has AVX2.
        return unsafe { avx2::sample(image, stride, line, output) };
    }
    sample_portably(image, stride, line, output);
}

/// The two pixels above a point in the low six bytes of a word, and the two below it in the high six of another.
/// The spare bytes lie between the pairs, so they are never outside the image.
#[inline]
fn neighbours(image: &[u8], stride: usize, [x, y]: [i64; 2]) -> [u64; 2] {
    let span = &image[(y >> 16) as usize * stride + (x >> 16) as usize * 3..][..stride + 6];
    [span.first_chunk(), span.last_chunk()].map(|word| u64::from_le_bytes(*word.expect("a row has two pixels")))
}

/// Works on the three channels at once, in 21-bit lanes of a word.
fn sample_portably(image: &[u8], stride: usize, line: Line, output: &mut [[u8; 3]]) {
    const HALVES: u64 = (1 | 1 << 21 | 1 << 42) << (2 * WEIGHT_BITS - 1);
    let spread = |rgb: u64| (rgb & 0xFF) | (rgb & 0xFF00) << 13 | (rgb & 0xFF_0000) << 26;
    let mix = |first: u64, second: u64, weight: u64| first * ((1 << WEIGHT_BITS) - weight) + second * weight;
    for (index, pixel) in output.iter_mut().enumerate() {
        let point = line.at(index);
        let [x_weight, y_weight] = point.map(|coordinate| u64::from(weight(coordinate as u32)));
        let [upper, lower] = neighbours(image, stride, point);
        let [upper, lower] = [upper, lower >> 16].map(|pair| mix(spread(pair), spread(pair >> 24), x_weight));
        let lanes = (mix(upper, lower, y_weight) + HALVES) >> (2 * WEIGHT_BITS);
        *pixel = [lanes as u8, (lanes >> 21) as u8, (lanes >> 42) as u8];
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    #[allow(clippy::wildcard_imports)]
    use std::arch::x86_64::*;

    use super::{Line, WEIGHT_BITS, neighbours, sample_portably};

    /// Four points at a time, one in each 64-bit lane. Plain loads beat gathers on most processors.
    #[target_feature(enable = "avx2")]
    pub(super) fn sample(image: &[u8], stride: usize, line: Line, output: &mut [[u8; 3]]) {
        let both_halves = |low: i64, high: i64| _mm256_setr_epi64x(low, high, low, high);
        let pair_up_channels = [
            both_halves(0x0000_0502_0401_0300, 0x0000_0D0A_0C09_0B08),
            both_halves(0x0000_0704_0603_0502, 0x0000_0F0C_0E0B_0D0A),
        ];
        let repeat_low_pair = both_halves(0x0100_0100_0100_0100, 0x0908_0908_0908_0908);
        let drop_fourth_channel = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
        let whole = _mm256_set1_epi64x(1 << WEIGHT_BITS);
        let half = _mm256_set1_epi32(1 << (2 * WEIGHT_BITS - 1));
        let lanes =
            |axis: usize| _mm256_setr_epi64x(line.at(0)[axis], line.at(1)[axis], line.at(2)[axis], line.at(3)[axis]);
        let weights = |coordinates| {
            let fraction = _mm256_and_si256(coordinates, _mm256_set1_epi64x(0xFFFF));
            let second = _mm256_srli_epi64::<{ 16 - WEIGHT_BITS as i32 }>(fraction);
            (_mm256_sub_epi64(whole, second), second)
        };

        let (mut xs, mut ys) = (lanes(0), lanes(1));
        let (groups, rest) = output.as_chunks_mut::<4>();
        let mut point = line.start;
        let mut next_neighbours = || {
            let words = neighbours(image, stride, point);
            point = [point[0] + line.step[0], point[1] + line.step[1]];
            words
        };
        for group in groups {
            let words = [next_neighbours(), next_neighbours(), next_neighbours(), next_neighbours()];
            let ((left, right), (above, below)) = (weights(xs), weights(ys));
            let x_weights = _mm256_shuffle_epi8(_mm256_or_si256(left, _mm256_slli_epi64::<8>(right)), repeat_low_pair);
            let y_weights = _mm256_or_si256(above, _mm256_slli_epi64::<16>(below));
            let mix_across = |row: usize| {
                let word = |point: usize| words[point][row] as i64;
                let pairs = _mm256_setr_epi64x(word(0), word(1), word(2), word(3));
                _mm256_maddubs_epi16(_mm256_shuffle_epi8(pairs, pair_up_channels[row]), x_weights)
            };
            let mix_down = |rows, weights| {
                let sums = _mm256_add_epi32(_mm256_madd_epi16(rows, weights), half);
                _mm256_srli_epi32::<{ 2 * WEIGHT_BITS as i32 }>(sums)
            };
            let (upper, lower) = (mix_across(0), mix_across(1));
            let even = mix_down(_mm256_unpacklo_epi16(upper, lower), _mm256_shuffle_epi32::<0x00>(y_weights));
            let odd = mix_down(_mm256_unpackhi_epi16(upper, lower), _mm256_shuffle_epi32::<0xAA>(y_weights));
            let values = _mm256_packs_epi32(even, odd);
            let bytes = _mm_packus_epi16(_mm256_castsi256_si128(values), _mm256_extracti128_si256::<1>(values));
            let rgb = _mm_shuffle_epi8(bytes, drop_fourth_channel);

            let group = group.as_flattened_mut();
            group[..8].copy_from_slice(&_mm_cvtsi128_si64(rgb).to_le_bytes());
            group[8..].copy_from_slice(&_mm_extract_epi32::<2>(rgb).to_le_bytes());
            xs = _mm256_add_epi64(xs, _mm256_set1_epi64x(4 * line.step[0]));
            ys = _mm256_add_epi64(ys, _mm256_set1_epi64x(4 * line.step[1]));
        }
        sample_portably(image, stride, Line { start: point, ..line }, rest);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn dispatched_and_portable_paths_agree(
            image in prop::collection::vec(any::<u8>(), 32 * 32 * 3),
            start in prop_oneof![Just([15 * ONE; 2]), [15 * ONE..16 * ONE, 15 * ONE..16 * ONE]],
            step in prop_oneof![Just([ONE, 0]), Just([-ONE, 0]), [-ONE..ONE, -ONE..ONE]],
            len in 0..16_usize,
        ) {
            let (mut dispatched, mut portable) = (vec![[0; 3]; len], vec![[0; 3]; len]);
            sample(&image, 32 * 3, Line { start, step }, &mut dispatched);
            sample_portably(&image, 32 * 3, Line { start, step }, &mut portable);
            prop_assert_eq!(dispatched, portable);
        }
    }
}

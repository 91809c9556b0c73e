//! COCO's run-length encoding: the lengths of alternate runs outside and inside the mask, down each column in turn.

use super::{Runs, Span};
use crate::types::Size;
use crate::types::limits::LONGEST_MASK_SIDE;

/// A count has 32 bits and a sign, which seven digits of five bits hold.
const MOST_DIGITS: usize = 7;

/// The counts of the compressed form.
///
/// Each is a little-endian, two's complement number in characters from `0`, which hold five bits and a sixth to say
/// that more follow. From the fourth on, it is the difference from the count before last.
pub fn expand(text: &str) -> Result<Vec<u64>, String> {
    if let Some(stray) = text.chars().find(|character| !('0'..='o').contains(character)) {
        return Err(format!("`counts` has the character {stray:?}, which compressed RLE does not use"));
    }
    let is_last = |byte: &u8| (byte - b'0') & 0x20 == 0;
    let mut counts: Vec<u64> = Vec::new();
    for digits in text.as_bytes().split_inclusive(is_last) {
        if digits.len() > MOST_DIGITS || !digits.last().is_some_and(is_last) {
            return Err(format!("run {} of `counts` is truncated or too long", counts.len() + 1));
        }
        let unsigned = digits.iter().rev().fold(0, |value, digit| value << 5 | i64::from((digit - b'0') & 0x1F));
        let spare_bits = 64 - 5 * digits.len();
        let base = if counts.len() > 2 { counts[counts.len() - 2] } else { 0 };
        let count = base.checked_add_signed(unsigned << spare_bits >> spare_bits);
        counts.push(count.ok_or_else(|| format!("run {} of `counts` is negative", counts.len() + 1))?);
    }
    Ok(counts)
}

pub(crate) fn decode(counts: &[u64], size: Size) -> Result<Runs, String> {
    if size.width.max(size.height) > LONGEST_MASK_SIDE {
        return Err(format!("its `size` is {size}, and the longest supported side is {LONGEST_MASK_SIDE}"));
    }
    let total = counts.iter().fold(0, |total: u64, &count| total.saturating_add(count));
    if total != size.pixels() {
        return Err(format!("its runs add up to {total} pixels, but {size} is {}", size.pixels()));
    }
    let (height, mut spans, mut end) = (u64::from(size.height), Vec::new(), 0);
    for &[outside, inside] in counts.as_chunks::<2>().0 {
        let mut at = end + outside;
        end = at + inside;
        while at < end {
            let (x, top) = (at / height, at % height);
            let bottom = height.min(top + end - at);
            spans.push(Span { x: x as u32, top: top as u32, bottom: bottom as u32 });
            at += bottom - top;
        }
    }
    Ok(Runs::union_of(spans))
}

/// Undoes [`expand`].
pub fn compress(counts: &[u64]) -> String {
    let mut text = String::new();
    for (index, count) in counts.iter().enumerate() {
        let mut rest = count.wrapping_sub(if index > 2 { counts[index - 2] } else { 0 }).cast_signed();
        while !(-16..16).contains(&rest) {
            text.push(char::from(b'0' + (rest & 0x1F | 0x20) as u8));
            rest >>= 5;
        }
        text.push(char::from(b'0' + (rest & 0x1F) as u8));
    }
    text
}

/// The counts of a mask that lies in an image of `size`.
pub fn counts(runs: &Runs, size: Size) -> Vec<u64> {
    let (mut counts, mut end) = (Vec::new(), 0);
    for span in runs.spans() {
        let start = u64::from(span.x) * u64::from(size.height) + u64::from(span.top);
        let length = u64::from(span.bottom - span.top);
        match counts.last_mut() {
            Some(inside) if start == end => *inside += length,
            _ => counts.extend([start - end, length]),
        }
        end = start + length;
    }
    counts.extend((end < size.pixels()).then(|| size.pixels() - end));
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_that_rise_and_fall_across_each_digit_are_read_back() {
        let counts = [0, 15, 16, 31, 0, 14, 512, 526, 1, 13, u64::from(u32::MAX), 3, 0];
        assert_eq!(expand(&compress(&counts)).unwrap(), counts);
    }
}

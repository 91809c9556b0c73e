//! A mask's pixels as vertical spans.

use crate::types::Size;

/// Pixels `top..bottom` of column `x`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub x: u32,
    pub top: u32,
    pub bottom: u32,
}

/// Spans from left to right and then downwards, as COCO orders pixels. None is empty, and none touches another in its
/// column.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Runs(Vec<Span>);

impl Runs {
    /// The pixels that are in any of `spans`.
    pub fn union_of(mut spans: Vec<Span>) -> Self {
        spans.retain(|span| span.top < span.bottom);
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let joins = next.x == kept.x && next.top <= kept.bottom;
            kept.bottom = if joins { kept.bottom.max(next.bottom) } else { kept.bottom };
            joins
        });
        Self(spans)
    }

    /// The pixels that are not 0 in `rows`, an image of this width.
    pub fn of_rows(rows: &[u8], width: u32) -> Self {
        let mut scanner = super::RowScanner::new(width);
        rows.chunks(width as usize).for_each(|row| scanner.push(row));
        scanner.finish()
    }

    /// Its pixels within a left, top, right and bottom.
    pub fn within(&self, [left, top, right, bottom]: [u32; 4]) -> Self {
        let cut = |span: &Span| Span { x: span.x, top: span.top.max(top), bottom: span.bottom.min(bottom) };
        Self(self.0.iter().map(cut).filter(|span| (left..right).contains(&span.x) && span.top < span.bottom).collect())
    }

    pub fn spans(&self) -> &[Span] {
        &self.0
    }

    pub fn area(&self) -> u64 {
        self.0.iter().map(|span| u64::from(span.bottom - span.top)).sum()
    }

    /// Left, top, right and bottom; `None` if there are no pixels.
    pub fn bounds(&self) -> Option<[u32; 4]> {
        let (top, bottom) = (self.0.iter().map(|span| span.top).min()?, self.0.iter().map(|span| span.bottom).max()?);
        Some([self.0.first()?.x, top, self.0.last()?.x + 1, bottom])
    }

    /// The number of pixels that are in both.
    pub fn shared_area(&self, other: &Self) -> u64 {
        let (mut own, mut other, mut area) = (&self.0[..], &other.0[..], 0);
        while let ([first, own_rest @ ..], [second, other_rest @ ..]) = (own, other) {
            if first.x == second.x {
                area += u64::from(first.bottom.min(second.bottom).saturating_sub(first.top.max(second.top)));
            }
            if (first.x, first.bottom) < (second.x, second.bottom) { own = own_rest } else { other = other_rest }
        }
        area
    }

    /// Sets its pixels to 1 in `rows`, an image of `size` that holds them all.
    pub fn paint(&self, rows: &mut [u8], size: Size) {
        for span in &self.0 {
            for y in span.top..span.bottom {
                rows[y as usize * size.width as usize + span.x as usize] = 1;
            }
        }
    }

    /// Each span as its differences from the one before, zigzagged and in LEB128: three bytes along a smooth outline.
    pub(crate) fn pack(&self) -> Vec<u8> {
        let (mut packed, mut last) = (Vec::with_capacity(3 * self.0.len() + 6), [0; 3]);
        for &Span { x, top, bottom } in &self.0 {
            for (value, last) in [x, top, bottom].into_iter().zip(&mut last) {
                let difference = value.wrapping_sub(std::mem::replace(last, value)).cast_signed();
                let mut rest = (difference << 1 ^ difference >> 31).cast_unsigned();
                while rest >= 0x80 {
                    packed.push(rest as u8 | 0x80);
                    rest >>= 7;
                }
                packed.push(rest as u8);
            }
        }
        packed
    }

    pub(crate) fn unpack(packed: &[u8]) -> Self {
        let mut differences = packed.split_inclusive(|byte| byte & 0x80 == 0).map(|digits| {
            let zigzag = digits.iter().rev().fold(0_u32, |value, digit| value << 7 | u32::from(digit & 0x7F));
            zigzag >> 1 ^ (zigzag & 1).wrapping_neg()
        });
        let (mut spans, mut last) = (Vec::with_capacity(packed.len() / 3), Span::default());
        while let (Some(x), Some(top), Some(bottom)) = (differences.next(), differences.next(), differences.next()) {
            last.x = last.x.wrapping_add(x);
            last.top = last.top.wrapping_add(top);
            last.bottom = last.bottom.wrapping_add(bottom);
            spans.push(last);
        }
        Self(spans)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::rle;
    use super::*;

    const SIZE: Size = Size { width: 70, height: 5 };

    fn scanned(rows: &[u8]) -> Runs {
        Runs::of_rows(rows, SIZE.width)
    }

    proptest! {
        #[test]
        fn runs_agree_with_the_dense_array(
            [own, other] in [(); 2].map(|()| prop::collection::vec(prop_oneof![Just(0_u8), 0..4_u8], 350)),
        ) {
            let (runs, mut painted) = (scanned(&own), vec![0; 350]);
            runs.paint(&mut painted, SIZE);
            prop_assert_eq!(painted, own.iter().map(|&value| value.min(1)).collect::<Vec<_>>());
            let shared = own.iter().zip(&other).filter(|(own, other)| **own > 0 && **other > 0).count();
            prop_assert_eq!(runs.shared_area(&scanned(&other)), shared as u64);
            let counts = rle::expand(&rle::compress(&rle::counts(&runs, SIZE))).unwrap();
            prop_assert_eq!(&rle::decode(&counts, SIZE).unwrap(), &runs);
        }

        #[test]
        fn packing_loses_nothing(spans in prop::collection::vec(any::<[u32; 3]>(), 0..20)) {
            let runs = Runs::union_of(spans.into_iter().map(|[x, top, bottom]| Span { x, top, bottom }).collect());
            prop_assert_eq!(Runs::unpack(&runs.pack()), runs);
        }
    }
}

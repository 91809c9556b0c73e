//! From a mask head's grid of probabilities to pixels, a column at a time.

use anybatch_dataset::Size;
use anybatch_dataset::mask::{Runs, Span};

/// A grid of probabilities that is stretched over a rectangle, such as a detection's box.
#[derive(Clone, Copy, Debug)]
pub struct SoftMask<'a> {
    pub rows: &'a [f32],
    pub grid: Size,
}

impl SoftMask<'_> {
    /// The pixels of `image` whose centres interpolate to a half or more, with zeros around the grid, as in Detectron2.
    /// Only pixels whose top left corner is `within` a box count, as in Ultralytics.
    pub fn paste(self, [left, top, right, bottom]: [f32; 4], within: Option<[f32; 4]>, image: Size) -> Runs {
        let [x0, y0, x1, y1] = within.unwrap_or([0.0, 0.0, f32::INFINITY, f32::INFINITY]);
        let rows = Self::taps(top, bottom, self.grid.height, image.height);
        let rows: Vec<_> = rows.filter(|&(y, ..)| (y0..y1).contains(&(y as f32))).collect();
        let columns = Self::taps(left, right, self.grid.width, image.width);
        let mut spans = Vec::<Span>::new();
        // The grid at one column of pixels, with the zero above it and the one below.
        let mut column = vec![0.0; self.grid.height as usize + 2];
        for (x, before, weight) in columns.filter(|&(x, ..)| (x0..x1).contains(&(x as f32))) {
            for (value, row) in column[1..].iter_mut().zip(self.rows.chunks(self.grid.width.max(1) as usize)) {
                let cell = |index: usize| index.checked_sub(1).and_then(|index| row.get(index)).unwrap_or(&0.0);
                *value = cell(before) * (1.0 - weight) + cell(before + 1) * weight;
            }
            for &(y, above, weight) in &rows {
                if column[above] * (1.0 - weight) + column[above + 1] * weight >= 0.5 {
                    match spans.last_mut() {
                        Some(span) if (span.x, span.bottom) == (x, y) => span.bottom += 1,
                        _ => spans.push(Span { x, top: y, bottom: y + 1 }),
                    }
                }
            }
        }
        Runs::union_of(spans)
    }

    /// Each pixel that the box touches, the cell before its centre, counting the zero border, and the next one's weight.
    fn taps(from: f32, to: f32, cells: u32, pixels: u32) -> impl Iterator<Item = (u32, usize, f32)> {
        let cells = cells as f32;
        (from.floor() as u32..(to.ceil() as u32).min(pixels)).filter_map(move |pixel| {
            let place = (pixel as f32 + 0.5 - from) / (to - from) * cells + 0.5;
            (0.0..cells + 1.0).contains(&place).then_some((pixel, place as usize, place.fract()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawn(rows: &[f32], xyxy: [f32; 4]) -> Vec<String> {
        let (size, mut pixels) = (Size::new(8, 5), [0; 40]);
        SoftMask { rows, grid: Size::new(2, 2) }.paste(xyxy, None, size).paint(&mut pixels, size);
        pixels.chunks(8).map(|row| row.iter().map(|&pixel| if pixel == 1 { '#' } else { '.' }).collect()).collect()
    }

    /// The pictures are those of PyTorch's `grid_sample`.
    #[test]
    fn a_grid_is_interpolated_over_its_box_and_cut_at_the_image() {
        assert_eq!(
            drawn(&[1.0, 0.9, 0.0, 0.8], [0.7, 0.2, 7.1, 4.6]),
            ["..####..", ".######.", "...####.", "....###.", "........"]
        );
        assert_eq!(
            drawn(&[0.6, 1.0, 1.0, 0.1], [-3.0, 1.0, 11.0, 7.0]),
            ["........", "...#####", "########", "########", "######.."]
        );
        assert_eq!(drawn(&[1.0; 4], [f32::NAN, 1.0, 2.0, 1.0]), ["........"; 5]);
    }
}

//! From an image's rows to runs, holding one row.

use super::{Runs, Span};

/// Rows are compared in pieces of this many pixels, and only a piece that changed is looked into.
const PIECE: usize = 32;

pub(crate) struct RowScanner {
    above: Vec<u8>,
    /// The row at which each column last entered the mask.
    tops: Vec<u32>,
    y: u32,
    spans: Vec<Span>,
}

impl RowScanner {
    pub(crate) fn new(width: u32) -> Self {
        Self { above: vec![0; width as usize], tops: vec![0; width as usize], y: 0, spans: Vec::new() }
    }

    /// Any pixel value but 0 is inside the mask.
    pub(crate) fn push(&mut self, row: &[u8]) {
        if row != self.above {
            let pieces = (0..).step_by(PIECE).zip(row.chunks(PIECE).zip(self.above.chunks(PIECE)));
            for (left, (piece, above)) in pieces.filter(|(_, (piece, above))| piece != above) {
                for (x, (&value, &above)) in (left..).zip(piece.iter().zip(above)) {
                    match (above, value) {
                        (0, 1..) => self.tops[x] = self.y,
                        (1.., 0) => self.spans.push(Span { x: x as u32, top: self.tops[x], bottom: self.y }),
                        _ => {}
                    }
                }
            }
            self.above.copy_from_slice(row);
        }
        self.y += 1;
    }

    pub(crate) fn finish(mut self) -> Runs {
        self.push(&vec![0; self.above.len()]);
        Runs::union_of(self.spans)
    }
}

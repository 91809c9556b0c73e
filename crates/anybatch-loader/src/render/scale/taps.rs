//! Which two samples each output lies between, and with what weight.

use std::ops::Range;

/// Weights are in 128ths.
pub(super) const WEIGHT_BITS: u32 = 7;
pub(super) const WHOLE: u8 = 1 << WEIGHT_BITS;
/// A byte shuffle reads this many bytes, and makes half as many outputs.
pub(super) const WINDOW: usize = 16;
/// What the tables hold for an output byte.
pub(super) const OUTPUT_BYTES: usize = size_of::<Tap>() + size_of::<Group>().div_ceil(WINDOW);

pub(super) struct Axis {
    /// Output coordinate `c` lies at `origin + step * c` in the plane.
    pub step: f64,
    pub origin: f64,
    pub outputs: Range<i64>,
    pub mirror: bool,
    /// The plane's length.
    pub samples: usize,
}

impl Axis {
    /// The sample before an output, and the weight of the one after, which is 0 at the plane's end.
    pub(super) fn tap(&self, index: usize) -> (usize, u8) {
        let output = if self.mirror { self.outputs.end - 1 - index as i64 } else { self.outputs.start + index as i64 };
        let position = (self.origin + self.step * (output as f64 + 0.5) - 0.5).clamp(0.0, (self.samples - 1) as f64);
        let fixed = (position * f64::from(WHOLE) + 0.5) as usize;
        (fixed >> WEIGHT_BITS, fixed as u8 % WHOLE)
    }
}

/// One output byte: the index of its first byte in the row, and the weight of the same channel of the next pixel.
#[derive(Clone, Copy)]
pub(super) struct Tap {
    pub first: u32,
    pub weight: u8,
}

/// Sixteen outputs for byte shuffles: two halves, each read from a near window and perhaps a far one after it.
pub(super) struct Group {
    pub starts: [u32; 2],
    /// For each window, each output's two places in it; where a byte is in the other window, one that gives 0.
    pub places: [[u8; 2 * WINDOW]; 2],
    pub weights: [u8; 2 * WINDOW],
}

/// The taps along a row.
#[derive(Default)]
pub(super) struct Columns {
    pub taps: Vec<Tap>,
    pub channels: usize,
    /// The bytes of the row that have weight.
    pub used: Range<usize>,
    pub groups: Vec<Group>,
    /// How many windows the widest half of a group spans. `groups` are of no use beyond two.
    pub windows: usize,
}

impl Columns {
    pub(super) fn fill(&mut self, axis: &Axis, channels: usize) {
        self.taps.clear();
        for index in 0..(axis.outputs.end - axis.outputs.start) as usize {
            let (sample, weight) = axis.tap(index);
            self.taps.extend((0..channels).map(|channel| Tap { first: (sample * channels + channel) as u32, weight }));
        }
        let least = |taps: &[Tap]| taps.iter().map(|tap| tap.first).min().unwrap_or(0);
        let last = self.taps.iter().map(|tap| tap.first).max().unwrap_or(0) as usize;
        self.used = least(&self.taps) as usize..(last + channels + 1).min(axis.samples * channels);
        (self.channels, self.windows) = (channels, 1);

        self.groups.clear();
        for taps in self.taps.chunks(WINDOW) {
            let mut group = Group { starts: [0; 2], places: [[0x80; 2 * WINDOW]; 2], weights: [0; 2 * WINDOW] };
            for (half, taps) in taps.chunks(WINDOW / 2).enumerate() {
                group.starts[half] = least(taps);
                for (lane, tap) in (half * WINDOW..).step_by(2).zip(taps) {
                    group.weights[lane..lane + 2].copy_from_slice(&[WHOLE - tap.weight, tap.weight]);
                    for second in 0..2 {
                        let place = (tap.first - group.starts[half]) as usize + second * channels;
                        self.windows = self.windows.max(place / WINDOW + 1);
                        group.places[(place / WINDOW).min(1)][lane + second] = (place % WINDOW) as u8;
                    }
                }
            }
            self.groups.push(group);
        }
    }
}

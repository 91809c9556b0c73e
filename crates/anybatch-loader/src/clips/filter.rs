//! Downscaling and upscaling by four, with the filters of the super-resolution literature.

use anybatch_dataset::{Clip, Size};

use crate::config::Filter;
use crate::geometry::Rect;

const SCALE: i64 = Clip::SCALE as i64;
/// Keys' kernel reaches two pixels each way.
const CUBIC_TAPS: f64 = 4.0;
const BLUR_SIGMA: f64 = 1.6;
const BLUR_TAPS: f64 = 12.0;

/// Keys' kernel with a = -0.5.
fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        near @ ..=1.0 => (1.5 * near - 2.5) * near * near + 1.0,
        far @ ..=2.0 => ((-0.5 * far + 2.5) * far - 4.0) * far + 2.0,
        _ => 0.0,
    }
}

/// Along one axis: for each output, `count` pairs of a source pixel and its weight.
struct Taps {
    pairs: Vec<(usize, f32)>,
    count: usize,
}

struct Kernel {
    /// Source pixels per output pixel.
    step: f64,
    /// In source pixels, as is the distance that `weight` takes.
    width: f64,
    weight: fn(f64) -> f64,
}

impl Kernel {
    /// Beyond its edges the image is mirrored, edge pixel included, as MATLAB does.
    fn taps(&self, outputs: std::ops::Range<i64>, side: i64) -> Taps {
        let count = self.width as usize;
        let mut pairs = Vec::new();
        for output in outputs {
            let centre = (output as f64 + 0.5) * self.step - 0.5;
            let sources = ((centre - self.width / 2.0).ceil() as i64..).take(count);
            let weight = |source: i64| (self.weight)(source as f64 - centre);
            let total: f64 = sources.clone().map(weight).sum();
            let mirrored = |source: i64| source.rem_euclid(2 * side).min((-1 - source).rem_euclid(2 * side));
            pairs.extend(sources.map(|source| (mirrored(source) as usize, (weight(source) / total) as f32)));
        }
        Taps { pairs, count }
    }

    /// `part` of the resampled image, from the top left `used` pixels of one that is `width` wide. It rounds once.
    fn apply(&self, rgb: &[u8], width: u32, used: Size, part: Rect, output: &mut [u8]) {
        let across = self.taps(part.left..part.right, used.width.into());
        let down = self.taps(part.top..part.bottom, used.height.into());
        let columns = || across.pairs.iter().map(|&(column, _)| column);
        let (first, last) = (columns().min().unwrap_or(0), columns().max().unwrap_or(0));
        let mut blended = vec![0.0_f32; 3 * (last + 1 - first)];
        for (row, taps) in output.chunks_mut(3 * part.size().width as usize).zip(down.pairs.chunks(down.count)) {
            blended.fill(0.0);
            for &(y, weight) in taps {
                let values = &rgb[3 * (y * width as usize + first)..];
                blended.iter_mut().zip(values).for_each(|(sum, &value)| *sum += weight * f32::from(value));
            }
            for (pixel, taps) in row.as_chunks_mut::<3>().0.iter_mut().zip(across.pairs.chunks(across.count)) {
                let value = |channel: usize| {
                    taps.iter().map(|(x, weight)| weight * blended[3 * (x - first) + channel]).sum::<f32>()
                };
                *pixel = [0, 1, 2].map(|channel| value(channel).round() as u8);
            }
        }
    }
}

impl Filter {
    /// `part` of the small frame of `rgb`, which has the pixels that the whole one would.
    pub(super) fn downscale(self, rgb: &[u8], size: Size, part: Rect, output: &mut [u8]) {
        let step = SCALE as f64;
        let kernel = match self {
            Self::Bicubic => {
                Kernel { step, width: CUBIC_TAPS * step, weight: |distance| cubic(distance / SCALE as f64) }
            }
            Self::Blur => {
                Kernel { step, width: BLUR_TAPS, weight: |distance| (-0.5 * (distance / BLUR_SIGMA).powi(2)).exp() }
            }
        };
        kernel.apply(rgb, size.width, enlarged(Clip::low_size(size)), part, output);
    }
}

pub fn enlarged(size: Size) -> Size {
    Size::new(size.width * Clip::SCALE, size.height * Clip::SCALE)
}

/// MATLAB's bicubic upscaling, which a model is scored beside.
pub fn enlarge(rgb: &[u8], size: Size) -> Vec<u8> {
    let mut output = vec![0; rgb.len() * (SCALE * SCALE) as usize];
    let kernel = Kernel { step: 1.0 / SCALE as f64, width: CUBIC_TAPS, weight: cubic };
    kernel.apply(rgb, size.width, size, Rect::of(enlarged(size)), &mut output);
    output
}

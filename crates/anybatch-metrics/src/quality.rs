//! PSNR and SSIM of an upscaled frame's luma, as super-resolution is scored.

use anybatch_dataset::{Clip, Size};
use serde::{Deserialize, Serialize};

/// Pixels at each side that are not scored.
const BORDER: usize = Clip::SCALE as usize;
const PEAK: f64 = 255.0;
/// What equal frames score, in place of infinity.
const BEST_PSNR: f64 = 100.0;
/// Wang et al.'s Gaussian window and constants.
const WINDOW: usize = 11;
const SIGMA: f64 = 1.5;
const STEADY_MEANS: f64 = 0.01 * 0.01 * PEAK * PEAK;
const STEADY_VARIANCES: f64 = 0.03 * 0.03 * PEAK * PEAK;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quality {
    /// Decibels.
    pub psnr: f64,
    pub ssim: f64,
}

/// BT.601, from 16 to 235, without the border.
fn luma(rgb: &[u8], size: Size) -> Vec<f64> {
    let (width, height) = (size.width as usize, size.height as usize);
    let rows = rgb.as_chunks::<3>().0.chunks(width).take(height - BORDER).skip(BORDER);
    let pixels = rows.flat_map(|row| &row[BORDER..width - BORDER]).map(|pixel| pixel.map(f64::from));
    pixels.map(|[red, green, blue]| 16.0 + (65.481 * red + 128.553 * green + 24.966 * blue) / PEAK).collect()
}

/// The mean over every place where the window fits whole.
fn ssim(first: &[f64], second: &[f64], width: usize) -> f64 {
    let bell: [f64; WINDOW] = std::array::from_fn(|at| (-0.5 * (at.abs_diff(WINDOW / 2) as f64 / SIGMA).powi(2)).exp());
    let weights = bell.map(|weight| weight / bell.iter().sum::<f64>());
    let blend = |moments: &dyn Fn(usize) -> [f64; 5]| {
        (0..WINDOW).fold([0.0; 5], |sums, at| {
            let moments = moments(at);
            std::array::from_fn(|each| sums[each] + weights[at] * moments[each])
        })
    };
    let tops = first.len() / width + 1 - WINDOW;
    let mut columns = Vec::new();
    let mut total = 0.0;
    for top in 0..tops {
        columns.clear();
        columns.extend((0..width).map(|x| {
            blend(&|down| {
                let (a, b) = (first[(top + down) * width + x], second[(top + down) * width + x]);
                [a, b, a * a, b * b, a * b]
            })
        }));
        for window in columns.windows(WINDOW) {
            let [a, b, aa, bb, ab] = blend(&|across| window[across]);
            let squares = a * a + b * b;
            total += (2.0 * a * b + STEADY_MEANS) * (2.0 * (ab - a * b) + STEADY_VARIANCES)
                / ((squares + STEADY_MEANS) * (aa + bb - squares + STEADY_VARIANCES));
        }
    }
    total / (tops * (width + 1 - WINDOW)) as f64
}

impl Quality {
    /// The shortest side that can be scored.
    pub const LEAST_SIDE: u32 = (WINDOW + 2 * BORDER) as u32;

    pub fn of(found: &[u8], truth: &[u8], size: Size) -> Self {
        let (found, truth) = (luma(found, size), luma(truth, size));
        let error = found.iter().zip(&truth).map(|(a, b)| (a - b) * (a - b)).sum::<f64>() / truth.len() as f64;
        let psnr = (10.0 * (PEAK * PEAK / error).log10()).min(BEST_PSNR);
        Self { psnr, ssim: ssim(&found, &truth, size.width as usize - 2 * BORDER) }
    }

    /// What scoring a frame of this size allocates.
    pub fn memory_bytes(size: Size) -> u64 {
        // Two planes, in vectors that may have doubled.
        size.pixels() * 4 * size_of::<f64>() as u64
    }
}

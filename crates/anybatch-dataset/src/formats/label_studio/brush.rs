//! Label Studio's run-length coding of a brush's canvas, which is RGBA. The alpha is the mask.

use bitstream_io::{BigEndian, BitRead, BitReader};

use crate::types::Size;
use crate::types::outline::{Drawn, Outline};

/// Edges are anti-aliased. As in Label Studio's own export, any paint counts.
const CLEAR: u32 = 0;

pub(super) fn outline(coded: &[u8], size: Size) -> Drawn {
    let runs = alpha_runs(coded, size.pixels()).map_err(|_| format!("its `rle` is not a mask of the {size} image"))?;
    Outline::mask([0, 0], size, runs.into_iter())
}

/// The stream has the count of values, their bits, and four widths for a run's length. Each run then has a bit that
/// says whether one value repeats, a choice of width, its length, and its value or values.
fn alpha_runs(coded: &[u8], pixels: u64) -> std::io::Result<Vec<(bool, u64)>> {
    let mut bits = BitReader::endian(coded, BigEndian);
    let mut read = |count: u32| bits.read_var::<u32>(count);
    let (total, value_bits) = (u64::from(read(32)?), read(5)? + 1);
    let widths = [read(4)?, read(4)?, read(4)?, read(4)?].map(|width| width + 1);
    if total != pixels.saturating_mul(4) {
        return Err(std::io::ErrorKind::InvalidData.into());
    }
    let (mut runs, mut done) = (Vec::<(bool, u64)>::new(), 0);
    while done < total {
        let (repeats, width) = (read(1)? == 1, widths[read(2)? as usize]);
        let end = total.min(done + u64::from(read(width)?) + 1);
        while done < end {
            let (is_inside, next) = (read(value_bits)? != CLEAR, if repeats { end } else { done + 1 });
            // Every fourth value is an alpha.
            match (runs.last_mut(), next / 4 - done / 4) {
                (_, 0) => {}
                (Some((last, count)), alphas) if *last == is_inside => *count += alphas,
                (_, alphas) => runs.push((is_inside, alphas)),
            }
            done = next;
        }
    }
    Ok(runs)
}

//! Changes of hue, saturation and brightness, in one pass over RGB pixels.
//!
//! The loop is written without branches so that the compiler vectorises it: with NEON on aarch64, and with AVX2 on
//! x86-64 where the processor has it. Rust never fuses or reorders float operations, so all give the same bytes.

/// What happens to colours that a change takes out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Overflow {
    /// Saturation and value stop at their limits, which keeps the hue.
    ClipHsv,
    /// Each channel of the result stops at its limits.
    ClipRgb,
}

/// Changes that apply in the order of the fields.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Recolour {
    /// A pixel value added to every channel.
    pub brightness: f32,
    /// The fraction of the colour circle added to the hue.
    pub hue_turns: f32,
    /// Multiplies the saturation.
    pub saturation: f32,
    /// Multiplies the value.
    pub gain: f32,
    pub overflow: Overflow,
    /// The channel that each output channel is taken from.
    pub channels: [usize; 3],
}

impl Recolour {
    pub(crate) fn apply(&self, rgb: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[expect(unsafe_code, reason = "run-time dispatch")]
            // SAFETY: the processor has AVX2.
            return unsafe { self.apply_with_avx2(rgb) };
        }
        self.apply_portably(rgb);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn apply_with_avx2(&self, rgb: &mut [u8]) {
        self.apply_portably(rgb);
    }

    #[expect(clippy::inline_always, reason = "only inlined code takes on its caller's instruction set")]
    #[inline(always)]
    fn apply_portably(&self, rgb: &mut [u8]) {
        // Hue is measured in sixths of the circle, with red at 0, green at 2 and blue at 4.
        let shift = 6.0 * self.hue_turns.rem_euclid(1.0);
        // How far the hue is from each output channel's own, offset so that it stays positive.
        let offsets = self.channels.map(|channel| (shift - 2.0 * channel as f32 + 3.0).rem_euclid(6.0));
        // Lifts the limits on saturation and value out of reach.
        let headroom = if self.overflow == Overflow::ClipRgb { f32::MAX / 2.0 } else { 0.0 };
        let Self { brightness, saturation, gain, .. } = *self;

        for pixel in rgb.as_chunks_mut::<3>().0 {
            let (red, green, blue) = (f32::from(pixel[0]), f32::from(pixel[1]), f32::from(pixel[2]));
            let brightest = max(red, max(green, blue));
            let chroma = brightest - min(red, min(green, blue));
            let (base, rise) = if red >= brightest {
                (0.0, green - blue)
            } else if green >= brightest {
                (2.0, blue - red)
            } else {
                (4.0, red - green)
            };
            let hue = base + rise / max(chroma, 1.0);

            let value = brightest + brightness;
            let gain = min(gain, 255.0 / max(value, 1.0) + headroom);
            let chroma = gain * min(chroma * saturation, value + headroom);
            for (channel, offset) in pixel.iter_mut().zip(offsets) {
                *channel = pixel_value(hue + offset, gain * value, chroma);
            }
        }
    }
}

/// A channel is at `value` within a sixth of its own hue, and falls by `chroma` over the next sixth.
///
/// `angle` is -1 to 11 sixths, and the channel's own hue is at 3 and 9. Below 0 the distance is overstated, but the
/// fall is complete there either way.
#[inline]
fn pixel_value(angle: f32, value: f32, chroma: f32) -> u8 {
    // Adding this leaves the rounded integer in a float's low bits. A saturating cast would not vectorise.
    const ROUNDER: f32 = (1 << 23) as f32;
    let distance = ((angle - 6.0).abs() - 3.0).abs();
    let exact = value - chroma * min(max(distance - 1.0, 0.0), 1.0);
    (min(max(exact, 0.0), 255.0) + ROUNDER).to_bits() as u8
}

// One instruction each, where `f32::min` and `f32::max` spend more on NaN.
#[inline]
fn min(first: f32, second: f32) -> f32 {
    if first < second { first } else { second }
}

#[inline]
fn max(first: f32, second: f32) -> f32 {
    if first > second { first } else { second }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The textbook route through HSV.
    fn reference(change: &Recolour, pixel: [u8; 3]) -> [f64; 3] {
        let [red, green, blue] = pixel.map(|byte| f64::from(byte) + f64::from(change.brightness));
        let (value, least) = (red.max(green).max(blue), red.min(green).min(blue));
        if value <= 0.0 {
            return [0.0; 3];
        }
        let chroma = value - least;
        let hue = match pixel.iter().position(|byte| Some(byte) == pixel.iter().max()) {
            _ if chroma == 0.0 => 0.0,
            Some(0) => (green - blue) / chroma,
            Some(1) => 2.0 + (blue - red) / chroma,
            _ => 4.0 + (red - green) / chroma,
        };
        let hue = (hue + 6.0 * f64::from(change.hue_turns)).rem_euclid(6.0);
        let (mut saturation, mut value) =
            (chroma / value * f64::from(change.saturation), value * f64::from(change.gain));
        if change.overflow == Overflow::ClipHsv {
            (saturation, value) = (saturation.min(1.0), value.min(255.0));
        }
        let [low, falling, rising] =
            [1.0, hue.fract(), 1.0 - hue.fract()].map(|part| value * (1.0 - saturation * part));
        let rgb = match hue as u8 {
            0 => [value, rising, low],
            1 => [falling, value, low],
            2 => [low, value, rising],
            3 => [low, falling, value],
            4 => [rising, low, value],
            _ => [value, low, falling],
        };
        change.channels.map(|channel| rgb[channel].clamp(0.0, 255.0))
    }

    proptest! {
        #[test]
        fn every_path_matches_the_textbook(
            pixels in prop::collection::vec(any::<[u8; 3]>(), 1..200),
            (brightness, overflow) in prop_oneof![
                Just((0.0, Overflow::ClipHsv)),
                (-32.0..32.0_f32, Just(Overflow::ClipRgb)),
            ],
            (hue_turns, saturation, gain) in (-1.0..1.0_f32, 0.0..2.0_f32, 0.0..2.0_f32),
            channels in Just([0, 1, 2]).prop_shuffle(),
        ) {
            let change = Recolour { brightness, hue_turns, saturation, gain, overflow, channels };
            let (mut dispatched, mut portable) = (pixels.clone(), pixels.clone());
            change.apply(dispatched.as_flattened_mut());
            change.apply_portably(portable.as_flattened_mut());
            prop_assert_eq!(&dispatched, &portable);
            for (before, after) in pixels.into_iter().zip(dispatched) {
                let expected = reference(&change, before);
                let close = after.iter().zip(expected).all(|(&byte, exact)| (f64::from(byte) - exact).abs() < 0.51);
                prop_assert!(close, "{before:?} became {after:?}, not {expected:?}");
            }
        }
    }
}

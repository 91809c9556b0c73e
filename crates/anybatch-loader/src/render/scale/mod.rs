//! Scaling, mirroring and colour conversion in one pass, a row at a time.
//!
//! It is bilinear without antialiasing, like the `cv2.INTER_LINEAR` that the source tools train with. A JPEG
//! is scaled in its own planes, so its chroma is never upscaled to full size and only output pixels become RGB. Every
//! output pixel depends on its coordinates alone, so a part of a scaled image has the bytes that the whole would.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;
mod taps;

use anybatch_dataset::Size;

use self::taps::{Axis, Columns};
use super::view::View;
use crate::geometry::{Rect, Transform};
use crate::picture::{Layout, Picture};

/// Rows that kernels read and write have this much room after their end, so that no kernel needs a tail.
const SLACK: usize = 64;

/// Which part of which scaled image to make.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scaling {
    /// The part of the picture that is used, and where it lands.
    pub crop: Rect,
    pub place: Rect,
    /// The part of `place` to make.
    pub shown: Rect,
    /// Whether the result is reversed across, and down.
    pub mirror: [bool; 2],
}

impl Scaling {
    fn whole(from: Size, to: Size) -> Self {
        Self { crop: Rect::of(from), place: Rect::of(to), shown: Rect::of(to), mirror: [false; 2] }
    }

    /// For a plane of `samples`, each of which covers `coarseness` pixels.
    fn axes(&self, samples: Size, coarseness: [u32; 2]) -> [Axis; 2] {
        let (rows, shown) = (Transform::between(self.place, self.crop).0, self.shown);
        [0, 1].map(|axis| Axis {
            step: rows[axis][axis] / f64::from(coarseness[axis]),
            origin: rows[axis][2] / f64::from(coarseness[axis]),
            outputs: [shown.left..shown.right, shown.top..shown.bottom][axis].clone(),
            mirror: self.mirror[axis],
            samples: [samples.width, samples.height][axis] as usize,
        })
    }
}

/// The inner loops. All are in integers, so every set gives the same bytes.
#[derive(Clone, Copy)]
struct Kernels {
    blend: fn(&[u8], &[u8], u8, &mut [u8]),
    gather: fn(&[u8], &Columns, &mut [u8]),
    to_rgb: fn([&[u8]; 3], &mut [u8]),
}

impl Default for Kernels {
    fn default() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(kernels) = avx2::kernels() {
            return kernels;
        }
        portable::KERNELS
    }
}

/// One thread's tables and rows.
#[derive(Default)]
pub(crate) struct Scaler {
    kernels: Kernels,
    /// For luma or RGB, and for chroma.
    columns: [Columns; 2],
    blended: Vec<u8>,
    gathered: [Vec<u8>; 3],
}

impl Scaler {
    /// Fills `rgb`, an image of `size`, with all of `picture`.
    pub(super) fn scale_whole(&mut self, picture: Picture<'_>, size: Size, rgb: &mut [u8]) {
        self.scale(picture, &Scaling::whole(picture.size, size), &mut View::whole(rgb, size));
    }

    /// `target` has the size of `scaling.shown`.
    pub(crate) fn scale(&mut self, picture: Picture<'_>, scaling: &Scaling, target: &mut View<'_>) {
        let Self { kernels, columns, blended, gathered } = self;
        let channels = if picture.layout == Layout::Rgb { 3 } else { 1 };
        let [across, down] = scaling.axes(picture.size, [1, 1]);
        let (full, chroma) = picture.bytes.split_at(picture.size.pixels() as usize * channels);
        columns[0].fill(&across, channels);
        let lengthen = |row: &mut Vec<u8>, length: usize| {
            row.reserve_exact((length + SLACK).saturating_sub(row.len()));
            row.resize(length + SLACK, 0);
        };
        lengthen(blended, across.samples * channels);
        for row in &mut *gathered {
            lengthen(row, target.size.width as usize * channels);
        }
        let mut resample = |plane: &[u8], down: &Axis, y: usize, columns: &Columns, output: &mut [u8]| {
            let stride = plane.len() / down.samples;
            let (upper, weight) = down.tap(y);
            let used = columns.used.clone();
            let [upper, lower] =
                [upper, (upper + 1).min(down.samples - 1)].map(|row| &plane[row * stride..][used.clone()]);
            (kernels.blend)(upper, lower, weight, &mut blended[used]);
            (kernels.gather)(blended, columns, output);
        };

        let Layout::Planar(coarseness) = picture.layout else {
            for (y, row) in target.rows_mut().enumerate() {
                resample(full, &down, y, &columns[0], &mut gathered[0]);
                row.copy_from_slice(&gathered[0][..row.len()]);
            }
            return;
        };
        let [chroma_across, chroma_down] = scaling.axes(Layout::plane(picture.size, coarseness), coarseness);
        columns[1].fill(&chroma_across, 1);
        let (blue, red) = chroma.split_at(chroma.len() / 2);
        for (y, row) in target.rows_mut().enumerate() {
            resample(full, &down, y, &columns[0], &mut gathered[0]);
            resample(blue, &chroma_down, y, &columns[1], &mut gathered[1]);
            resample(red, &chroma_down, y, &columns[1], &mut gathered[2]);
            (kernels.to_rgb)([&gathered[0], &gathered[1], &gathered[2]], row);
        }
    }
}

/// An upper bound on what a scaler allocates. Its tables may double as they grow.
pub(crate) fn scaler_bytes(source: Size, target: Size) -> usize {
    let (source, target) = (source.width as usize + SLACK, target.width as usize + SLACK);
    let blended = 3 * source;
    let gathered = 3 * 3 * target;
    // Three output bytes per pixel in the table for RGB, and one in that for chroma.
    let tables = (3 + 1) * target * taps::OUTPUT_BYTES;
    blended + gathered + 2 * tables
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LAYOUTS: &[Layout] = &[Layout::Rgb, Layout::Planar([1, 1]), Layout::Planar([2, 1]), Layout::Planar([2, 2])];

    fn scaled(kernels: Kernels, picture: Picture<'_>, scaling: &Scaling) -> Vec<u8> {
        let mut rgb = vec![0; scaling.shown.size().pixels() as usize * 3];
        Scaler { kernels, ..Scaler::default() }.scale(
            picture,
            scaling,
            &mut View::whole(&mut rgb, scaling.shown.size()),
        );
        rgb
    }

    /// Interpolates and converts in floating point, by JFIF's equations.
    fn reference(Picture { bytes, layout, size }: Picture<'_>, [x, y]: [f64; 2]) -> [f64; 3] {
        let interpolate = |start: usize, channels: usize, coarseness: [u32; 2]| {
            let Size { width, height } = Layout::plane(size, coarseness);
            let place = |at: f64, by: u32, side: u32| (at / f64::from(by) - 0.5).clamp(0.0, f64::from(side - 1));
            let (x, y) = (place(x, coarseness[0], width), place(y, coarseness[1], height));
            let value =
                |x: f64, y: f64| f64::from(bytes[start + (y as usize * width as usize + x as usize) * channels]);
            let across = |y| value(x.floor(), y) * (1.0 - x.fract()) + value(x.ceil(), y) * x.fract();
            across(y.floor()) * (1.0 - y.fract()) + across(y.ceil()) * y.fract()
        };
        let Layout::Planar(coarseness) = layout else {
            return [0, 1, 2].map(|channel| interpolate(channel, 3, [1, 1]));
        };
        let (luma, pixels) = (interpolate(0, 1, [1, 1]), size.pixels() as usize);
        let [blue, red] = [pixels, pixels.midpoint(bytes.len())].map(|start| interpolate(start, 1, coarseness) - 128.0);
        [1.402 * red, -0.344_136 * blue - 0.714_136 * red, 1.772 * blue].map(|offset| (luma + offset).clamp(0.0, 255.0))
    }

    proptest! {
        #[test]
        fn every_path_interpolates_and_a_part_is_as_the_whole(
            noise in prop::collection::vec(any::<u8>(), 200 * 9 * 3),
            layout in prop::sample::select(LAYOUTS),
            [from, to] in [(); 2].map(|()| (prop_oneof![1..4_u32, 1..200_u32], 1..9_u32)),
            mirror in any::<[bool; 2]>(),
            cut in any::<prop::sample::Index>(),
        ) {
            let [from, to] = [from, to].map(|(width, height)| Size::new(width, height));
            let picture = Picture { bytes: &noise[..layout.bytes(from)], layout, size: from };
            let scaling = Scaling { mirror, ..Scaling::whole(from, to) };
            let whole = scaled(Kernels::default(), picture, &scaling);
            prop_assert_eq!(&whole, &scaled(portable::KERNELS, picture, &scaling));
            for (index, pixel) in (0..).zip(whole.chunks(3)) {
                let centre = |at: u32, to: u32, from: u32, mirror| {
                    (f64::from(if mirror { to - 1 - at } else { at }) + 0.5) * f64::from(from) / f64::from(to)
                };
                let x = centre(index % to.width, to.width, from.width, mirror[0]);
                let exact = reference(picture, [x, centre(index / to.width, to.height, from.height, mirror[1])]);
                // On noise, each pass is off by 1 for its weight and a half for rounding, and chroma counts 1.8 times.
                let limit = if layout == Layout::Rgb { 3.0 } else { 9.0 };
                let close = pixel.iter().zip(exact).all(|(&value, exact)| (f64::from(value) - exact).abs() <= limit);
                prop_assert!(close, "{pixel:?} is not {exact:?}");
            }

            let left = cut.index(to.width as usize);
            let shown = Rect { left: left as i64, ..scaling.shown };
            let kept = if mirror[0] { 0..3 * (to.width as usize - left) } else { 3 * left..3 * to.width as usize };
            let expected: Vec<u8> = whole.chunks(3 * to.width as usize).flat_map(|row| row[kept.clone()].to_vec()).collect();
            prop_assert_eq!(scaled(Kernels::default(), picture, &Scaling { shown, ..scaling }), expected);
        }
    }
}

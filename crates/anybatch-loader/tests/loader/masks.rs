//! Masks stay on their objects' pixels, and in their boxes, under every augmentation.

use std::sync::Arc;

use anybatch_dataset::mask::Shape;
use anybatch_dataset::{Object, Role, Sample, Size, Split};
use anybatch_loader::{Config, Mask};
use image::{Rgb, RgbImage};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use crate::alignment::{FITS, augments};
use crate::fixtures::{LIT, config, covers, one_batch};

/// In twentieths: a triangle, a concave arrow, and an object in two parts. None is its own mirror image.
const OBJECTS: [&[&[f64]]; 3] = [
    &[&[1.0, 2.0, 10.0, 1.0, 3.0, 9.0]],
    &[&[11.0, 3.0, 19.0, 9.0, 12.0, 18.0, 14.0, 9.0]],
    &[&[1.0, 11.0, 5.0, 11.0, 5.0, 15.0, 1.0, 16.0], &[6.0, 14.0, 10.0, 13.0, 9.0, 19.0, 6.0, 18.0]],
];

/// The even-odd rule, apart from the rasteriser.
fn encloses(ring: &[f64], x: f64, y: f64) -> bool {
    let points = ring.as_chunks::<2>().0;
    let edges = points.iter().zip(points.iter().cycle().skip(1));
    edges.filter(|([x0, y0], [x1, y1])| (*y0 > y) != (*y1 > y) && x < x0 + (y - y0) / (y1 - y0) * (x1 - x0)).count() % 2
        == 1
}

/// Class `c` lights channel `c`. Every other image has its masks as pixels.
fn shapes(folder: &TempDir) -> Arc<Split> {
    let mut split = Split::default();
    for (index, (width, height)) in [(200, 150), (130, 210), (160, 160), (100, 90)].into_iter().enumerate() {
        let (size, path) = (Size::new(width, height), folder.path().join(format!("{index}.bmp")));
        // The offset keeps level edges off the centres of pixels, where rules differ.
        let scaled = |ring: &&[f64]| {
            ring.iter()
                .zip([width, height].iter().cycle())
                .map(|(at, &side)| at * f64::from(side) / 20.0 + 0.25)
                .collect()
        };
        let rings: [Vec<Vec<f64>>; 3] = OBJECTS.map(|rings| rings.iter().map(scaled).collect());
        let lit = |x, y, rings: &Vec<Vec<f64>>| {
            rings.iter().any(|ring| encloses(ring, f64::from(x) + 0.5, f64::from(y) + 0.5))
        };
        RgbImage::from_fn(width, height, |x, y| Rgb(rings.each_ref().map(|rings| LIT * u8::from(lit(x, y, rings)))))
            .save(&path)
            .unwrap();
        let polygons = rings.map(|rings| Shape::of_polygons(&rings).unwrap());
        let masks = polygons.map(|shape| Some(if index % 2 == 0 { shape } else { Shape::of_runs(&shape.runs(size)) }));
        let objects = [0, 1, 2].map(|class| {
            let xyxy = masks[class].as_ref().unwrap().bounds().unwrap().map(|side| side as f32);
            Object { xyxy, class: class as u32, area: 1.0, role: Role::Ordinary }
        });
        split.push(Sample { masks: &masks, ..Sample::new(&path, size, &objects) });
    }
    Arc::new(split)
}

/// Whether `test` holds for a pixel within `reach` of this one.
fn near(size: Size, index: usize, reach: u32, test: impl Fn(usize) -> bool) -> bool {
    let (x, y) = (index as u32 % size.width, index as u32 / size.width);
    let around = |at: u32, side: u32| at.saturating_sub(reach)..side.min(at + reach + 1);
    around(y, size.height).any(|y| around(x, size.width).any(|x| test((y * size.width + x) as usize)))
}

fn painted(mask: &Mask, size: Size) -> Vec<u8> {
    let mut dense = vec![0; size.pixels() as usize];
    mask.paint(&mut dense, size);
    dense
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::with_cases(120) })]

    #[test]
    fn masks_follow_pixels_and_boxes(
        augment in augments(),
        fit in prop::sample::select(FITS),
        (width, height) in (90..140_u32, 90..140_u32),
        seed in any::<u64>(),
    ) {
        let (folder, size) = (TempDir::new().unwrap(), Size::new(width, height));
        // Unless objects are cut away, every lit pixel has a mask.
        let keeps_all = [augment.mosaic, augment.translate, augment.scale, augment.crop, augment.degrees, augment.shear].iter().all(|&limit| limit == 0.0);
        // A crop enlarges each source pixel, and with it the difference between a polygon and its drawing.
        let reach = if augment.crop > 0.0 { 6 } else { 2 };
        let batch = one_batch(&shapes(&folder), Config { fit, ..config(width, height, 4) }, augment, seed);
        let mut objects = batch.masks.iter().zip(&batch.boxes).zip(&batch.labels);
        for (image, &count) in batch.pixels.chunks(size.pixels() as usize * 3).zip(&batch.counts) {
            prop_assert!(!keeps_all || count == 3);
            for ((mask, &xyxy), &class) in objects.by_ref().take(count as usize) {
                let (mask, level) = (mask.as_ref().unwrap(), |index: usize| image[3 * index + class as usize]);
                let dense = painted(mask, size);
                for index in 0..dense.len() {
                    let (x, y) = (index as u32 % width, index as u32 / width);
                    prop_assert!(dense[index] == 0 || covers(xyxy, x, y, reach as f32 / 2.0), "({x}, {y}) is outside {xyxy:?}");
                    let is_deep = dense[index] == 1 && !near(size, index, reach, |other| dense[other] == 0);
                    let is_at_border = x < reach || y < reach || x + reach >= width || y + reach >= height;
                    prop_assert!(!is_deep || is_at_border || level(index) > LIT / 2, "({x}, {y}) is dark inside a mask");
                    if keeps_all && level(index) > LIT / 2 {
                        let is_broad = !near(size, index, 1, |other| level(other) < LIT / 2);
                        prop_assert!(!is_broad || dense[index] == 1, "({x}, {y}) is lit outside its mask");
                    }
                }
                // A polygon's box is tight. Grids along its sides find the tips and slivers that have no pixel of their own.
                let whole = xyxy.map(f64::from);
                for side in (0..4).filter(|_| mask.polygons().is_some()) {
                    let touches = |depth: f64| {
                        let (mut strip, mut cells) = (whole, vec![0; 32 * 2048]);
                        let grid = [Size::new(32, 2048), Size::new(2048, 32)][side % 2];
                        strip[(side + 2) % 4] = whole[side] + if side < 2 { depth } else { -depth };
                        mask.cut(strip, grid, &mut cells);
                        cells.contains(&1)
                    };
                    prop_assert!(touches(4.0) || touches(0.1), "side {side} of {xyxy:?} is loose");
                }

                // A target cut over whole pixels is that part of the dense mask, but for how its outline rounds.
                let mut cut = vec![0; 64 * 64];
                mask.cut([20.0, 10.0, 84.0, 74.0], Size::new(64, 64), &mut cut);
                let place = |at: usize| (at / 64 + 10) * width as usize + at % 64 + 20;
                let differing = (0..cut.len()).filter(|&at| cut[at] != dense[place(at)]).count();
                prop_assert!(differing <= 40, "{differing} cells differ");
            }
        }
    }
}

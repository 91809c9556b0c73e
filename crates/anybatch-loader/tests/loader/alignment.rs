//! Boxes stay on their objects' pixels under every augmentation.

use anybatch_dataset::Size;
use anybatch_loader::{Augment, Config, Fit, most_objects};
use proptest::prelude::*;

use crate::fixtures::{LIT, config, covers, one_batch, scenes};

/// The last fits on some canvases unscaled, and so is warped straight from the decoder's buffer.
const SIZES: [(u32, u32); 4] = [(400, 300), (260, 420), (333, 333), (120, 100)];

pub(crate) const FITS: &[Fit] = &[Fit::Inside(Size { width: 110, height: 110 }), Fit::Native, Fit::Stretch];

fn sometimes(limit: f64) -> impl Strategy<Value = f64> {
    prop_oneof![Just(0.0), 0.0..limit]
}

prop_compose! {
    pub(crate) fn augments()(
        [mosaic, flip, flip_vertical, expand, crop] in [(); 5].map(|()| prop_oneof![Just(0.0), Just(1.0)]),
        (degrees, shear) in prop_oneof![2 => Just((0.0, 0.0)), 1 => (sometimes(180.0), sometimes(15.0))],
        (translate, scale) in (sometimes(0.3), sometimes(0.5)),
        (hue, saturation, value) in (sometimes(0.015), sometimes(0.02), sometimes(0.02)),
    ) -> Augment {
        Augment {
            mosaic, mosaic_until_step: 1, degrees, translate, scale, shear, hue, saturation, value, flip, flip_vertical,
            photometric: 0.0, transpose: 0.0, expand, expand_max: 3.0, crop, ..Augment::default()
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn boxes_follow_pixels(
        augment in augments(),
        fit in prop::sample::select(FITS),
        (width, height) in (90..140_u32, 90..140_u32),
        seed in any::<u64>(),
    ) {
        let data = scenes(&SIZES);
        let draw = |augment| one_batch(&data.split, Config { fit, ..config(width, height, 4) }, augment, seed);
        let batch = draw(augment.clone());
        let mut objects = batch.boxes.iter().copied().zip(batch.labels.iter().copied());
        for (image, &count) in batch.pixels.chunks((width * height * 3) as usize).zip(&batch.counts) {
            prop_assert!(count as usize <= most_objects(&data.split, &config(width, height, 4), &augment));
            let objects: Vec<_> = objects.by_ref().take(count as usize).collect();
            check(&Picture { image, width, height }, &objects, &augment)?;
        }

        // The photometric chain shuffles the channels that tell classes apart, so it is held to the batch without it.
        let distorted = draw(Augment { photometric: 1.0, ..augment });
        prop_assert_eq!(&distorted.boxes, &batch.boxes);
        for (plain, distorted) in batch.pixels.chunks(3).zip(distorted.pixels.chunks(3)) {
            let levels = [plain, distorted].map(|pixel| *pixel.iter().max().unwrap());
            prop_assert!(!matches!(levels, [0, 60..=255] | [190..=255, 0..60]), "{plain:?} became {distorted:?}");
        }
    }
}

struct Picture<'a> {
    image: &'a [u8],
    width: u32,
    height: u32,
}

impl Picture<'_> {
    fn points(&self) -> impl Iterator<Item = (u32, u32)> {
        (0..self.height).flat_map(|y| (0..self.width).map(move |x| (x, y)))
    }

    fn is_lit(&self, x: u32, y: u32, class: u32) -> bool {
        self.image[((y * self.width + x) * 3 + class) as usize] > LIT / 2
    }
}

fn check(picture: &Picture<'_>, objects: &[([f32; 4], u32)], augment: &Augment) -> Result<(), TestCaseError> {
    let upright = augment.degrees == 0.0 && augment.shear == 0.0;
    // Crops can bring two objects of one class together at a mosaic's seam.
    let apart = augment.mosaic == 0.0 || augment.crop == 0.0;
    // Sampling moves an edge by up to half a pixel in each of two passes, and the second may enlarge the first's.
    let margin = 1.3;
    for &(xyxy @ [left, top, right, bottom], class) in objects {
        let (width, height) = (picture.width as f32, picture.height as f32);
        prop_assert!(0.0 <= left && left < right && right <= width && 0.0 <= top && top < bottom && bottom <= height);
        if upright {
            for (x, y) in picture.points() {
                let (inside, near) = (covers(xyxy, x, y, -margin), covers(xyxy, x, y, margin));
                prop_assert!(!inside || picture.is_lit(x, y, class), "({x}, {y}) is dark inside {xyxy:?}");
                let beside = apart && !near && covers(xyxy, x, y, margin + 0.5);
                prop_assert!(!beside || !picture.is_lit(x, y, class), "({x}, {y}) is lit beside {xyxy:?}");
            }
        } else if left > 0.0 && top > 0.0 && right < width && bottom < height && (right - left).min(bottom - top) > 12.0
        {
            // A turned rectangle still covers its box's centre, and has a corner on each side of it.
            prop_assert!(picture.is_lit(left.midpoint(right) as u32, top.midpoint(bottom) as u32, class), "{xyxy:?}");
            let sides = [
                [left, top, left, bottom],
                [right, top, right, bottom],
                [left, top, right, top],
                [left, bottom, right, bottom],
            ];
            for side in sides {
                let touched = picture.points().any(|(x, y)| covers(side, x, y, 4.0) && picture.is_lit(x, y, class));
                prop_assert!(touched, "nothing is lit along {side:?}");
            }
        }
    }
    // Where nothing can cut an object off, none may be lost.
    if upright && [augment.mosaic, augment.translate, augment.scale, augment.crop].iter().all(|&x| x == 0.0) {
        prop_assert_eq!(objects.len(), 3);
    }
    Ok(())
}

//! What each augmentation does, apart from keeping boxes on pixels.

use anybatch_loader::{Augment, Config, Fit, Loader};

use crate::fixtures::{config, one_batch, scenes};

#[test]
fn flips_move_pixels_exactly() {
    let data = scenes(&[(45, 31)]);
    let plain = one_batch(&data.split, config(45, 31, 1), Augment::default(), 0);
    let both = Augment { flip: 1.0, flip_vertical: 1.0, ..Augment::default() };
    let turned = one_batch(&data.split, config(45, 31, 1), both, 0);
    assert!(turned.pixels.chunks(3).eq(plain.pixels.chunks(3).rev()));
}

#[test]
fn mosaic_stops_at_its_step() {
    let data = scenes(&[(64, 48), (60, 40)]);
    let pixels = |augment| -> Vec<_> {
        let loader = Loader::training(data.split.clone(), config(64, 48, 2), augment, 0, 0..5);
        loader.map(|batch| batch.unwrap().pixels.to_vec()).collect()
    };
    let plain = pixels(Augment::default());
    let mosaics = pixels(Augment { mosaic: 1.0, mosaic_until_step: 3, ..Augment::default() });
    assert_eq!(plain.iter().zip(&mosaics).map(|(a, b)| a == b).collect::<Vec<_>>(), [false, false, false, true, true]);
}

#[test]
fn hsv_changes_the_fill_and_the_photometric_chain_does_not() {
    let data = scenes(&[(40, 20)]);
    let levels_at = |augment, row: usize| -> Vec<u8> {
        let batch = one_batch(&data.split, Config { fill: 114, ..config(40, 40, 200) }, augment, 0);
        batch.pixels.chunks(40 * 40 * 3).map(|image| image[row * 40 * 3]).collect()
    };
    let range = |levels: Vec<u8>| (*levels.iter().min().unwrap(), *levels.iter().max().unwrap());
    // 114 times 0.6 is 68, and times 1.4 is 160.
    assert!(matches!(range(levels_at(Augment { value: 0.4, ..Augment::default() }, 0)), (68..72, 156..=160)));
    let photometric = Augment { photometric: 1.0, ..Augment::default() };
    assert_eq!(range(levels_at(photometric.clone(), 0)), (114, 114));
    // The image's black corner gains up to 32 levels, times a contrast of up to 1.5.
    assert!(matches!(range(levels_at(photometric, 10)), (0, 28..=48)));
}

#[test]
fn expansion_shrinks_half_of_the_images_up_to_four_times() {
    let data = scenes(&[(200, 200)]);
    let augment = Augment { expand: 0.5, expand_max: 4.0, ..Augment::default() };
    let batch = one_batch(&data.split, Config { fit: Fit::Stretch, ..config(200, 200, 200) }, augment, 0);
    let ratios: Vec<f32> = batch.boxes.iter().step_by(3).map(|xyxy| 80.0 / (xyxy[2] - xyxy[0])).collect();
    assert!((80..120).contains(&ratios.iter().filter(|&&ratio| ratio > 1.001).count()));
    assert!((3.8..4.1).contains(&ratios.iter().copied().fold(0.0, f32::max)));
}

#[test]
fn a_crop_keeps_the_objects_whose_centres_it_holds() {
    let data = scenes(&[(100, 80)]);
    let augment = Augment { crop: 1.0, ..Augment::default() };
    let batch = one_batch(&data.split, Config { fit: Fit::Stretch, ..config(30, 30, 600) }, augment, 0);
    let mut uncropped = 0;
    for (frame, &count) in batch.frames.iter().zip(&batch.counts) {
        let [left, top, right, bottom] = frame.to_source([0.0, 0.0, 30.0, 30.0]).map(f32::round);
        let held = data.split.objects().iter().filter(|object| {
            let (x, y) = (object.xyxy[0].midpoint(object.xyxy[2]), object.xyxy[1].midpoint(object.xyxy[3]));
            left < x && x < right && top < y && y < bottom
        });
        assert_eq!(held.count(), count as usize);
        assert!(count > 0 && right - left >= 29.0 && bottom - top >= 23.0);
        uncropped += usize::from((right - left) * (bottom - top) >= 8000.0);
    }
    assert!((75..125).contains(&uncropped), "{uncropped} of 600, where a sixth is expected");
}

#[test]
fn slivers_are_dropped_only_after_a_warp() {
    // Scaled by a fiftieth, every object is under two pixels on some side.
    let data = scenes(&[(200, 200)]);
    let count = |augment| one_batch(&data.split, config(4, 4, 1), augment, 0).boxes.len();
    assert_eq!(count(Augment { flip: 1.0, ..Augment::default() }), 3);
    assert_eq!(count(Augment { translate: 0.01, ..Augment::default() }), 0);
}

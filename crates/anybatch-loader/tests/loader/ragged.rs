//! Images that keep sizes of their own.

use std::collections::BTreeSet;
use std::sync::Arc;

use anybatch_dataset::Size;
use anybatch_loader::{Augment, Batch, Config, Loader, Ragged, is_wide};

use crate::fixtures::{LIT, config, scenes};

fn batches(sizes: &[(u32, u32)], batch: usize, steps: std::ops::Range<u64>) -> Vec<Batch> {
    let ragged = Ragged { short_sides: vec![40, 50, 60], longest: 100, by_aspect: true, pad_to: None };
    let (config, scenes) = (Config { ragged: Some(ragged), ..config(100, 60, batch) }, scenes(sizes));
    let augment = Augment { flip: 0.5, ..Augment::default() };
    Loader::training(Arc::clone(&scenes.split), config, augment, 7, steps).map(Result::unwrap).collect()
}

#[test]
fn each_image_draws_a_short_side_and_its_boxes_follow() {
    let mut sizes = BTreeSet::new();
    for batch in batches(&[(200, 100), (120, 160)], 2, 0..20) {
        let shares = batch.pixels.chunks(batch.canvas.pixels() as usize * 3);
        let objects = batch.boxes.chunks(3).zip(batch.labels.chunks(3));
        for ((&Size { width, height }, pixels), (boxes, labels)) in batch.sizes.iter().zip(shares).zip(objects) {
            sizes.insert((width, height));
            for ([left, top, right, bottom], &label) in boxes.iter().zip(labels) {
                let (x, y) = (left.midpoint(*right) as u32, top.midpoint(*bottom) as u32);
                assert_eq!(pixels[((y * width + x) * 3 + label) as usize], LIT);
            }
        }
    }
    assert_eq!(Vec::from_iter(sizes), [(40, 53), (50, 67), (60, 80), (80, 40), (100, 50)]);
}

#[test]
fn a_batch_has_one_shape_and_a_rare_shape_waits_for_its_turn() {
    let sizes = [(90, 60), (90, 60), (90, 60), (90, 60), (90, 60), (60, 90)];
    let (mut times, all) = ([0; 6], batches(&sizes, 3, 0..12));
    for batch in &all {
        assert!(batch.sizes.iter().all(|&size| is_wide(size) == is_wide(batch.sizes[0])));
        batch.samples.iter().for_each(|&sample| times[sample] += 1);
    }
    assert_eq!(times, [6; 6]);
    assert_eq!(all.iter().flat_map(|batch| &batch.seeds).collect::<BTreeSet<_>>().len(), 36);

    let resumed = &batches(&sizes, 3, 7..8)[0];
    assert_eq!((&resumed.samples, &resumed.sizes, &resumed.seeds), (&all[7].samples, &all[7].sizes, &all[7].seeds));
}

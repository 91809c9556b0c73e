//! Order, determinism, buffers and threads.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anybatch_dataset::{Object, Role, Sample, Split};
use anybatch_loader::{Augment, Batch, Cache, Config, Fit, Loader, Pixels, Reuse, Share, Stage, Stream, most_objects};

use crate::fixtures::{config, everything, scenes};

const SIZES: [(u32, u32); 5] = [(64, 48), (40, 90), (121, 33), (50, 50), (200, 160)];

fn contents(batch: &Batch) -> impl PartialEq + use<> {
    let Batch { pixels, samples, boxes, labels, counts, frames, .. } = batch;
    (pixels.to_vec(), samples.clone(), boxes.clone(), labels.clone(), counts.clone(), frames.clone())
}

#[test]
fn batches_depend_on_the_seed_and_step_alone() {
    let data = scenes(&SIZES);
    let run = |threads, prefetch, seed, steps: Range<u64>| -> Vec<_> {
        let config = Config { threads, prefetch, ..config(75, 41, 3) };
        Loader::training(data.split.clone(), config, everything(), seed, steps).map(|b| contents(&b.unwrap())).collect()
    };
    let reference = run(1, 0, 7, 0..20);
    assert_eq!(reference.len(), 20);
    for (threads, prefetch) in [(0, 3), (2, 0), (5, 2), (64, 30)] {
        assert!(run(threads, prefetch, 7, 0..20) == reference, "{threads} threads, prefetch {prefetch}");
    }
    assert!(run(3, 1, 7, 13..20) == reference[13..]);
    assert!(run(1, 0, 8, 0..20).iter().zip(&reference).all(|(other, batch)| other != batch));
}

#[test]
fn no_cache_changes_a_batch() {
    let data = scenes(&SIZES);
    let flip = Augment { flip: 0.5, ..Augment::default() };
    for augment in [everything(), Augment { expand: 0.0, crop: 0.0, ..everything() }, flip] {
        let run = |recent_images, lasting_bytes| -> Vec<_> {
            let (stream, cache) =
                (Stream { seed: 3, shuffled: true, steps: 0..20 }, Reuse { recent_images, lasting_bytes });
            let loader =
                Loader::new(data.split.clone(), config(75, 41, 3), augment.clone(), &stream, Cache::new(cache));
            loader.map(|batch| contents(&batch.unwrap())).collect()
        };
        for (recent_images, lasting_bytes) in [(1, 0), (4, 0), (2, 15_000), (0, 1 << 30)] {
            assert!(run(recent_images, lasting_bytes) == run(0, 0), "{recent_images} recent, {lasting_bytes} bytes");
        }
    }
}

#[test]
fn a_cached_image_is_decoded_once_unless_its_file_changes() {
    let (data, cache) = (scenes(&[(40, 40), (40, 40)]), Cache::new(Reuse { recent_images: 0, lasting_bytes: 1 << 20 }));
    let epoch = || {
        let stream = Stream { seed: 0, shuffled: false, steps: 0..1 };
        let mut loader = Loader::new(data.split.clone(), config(40, 40, 2), Augment::default(), &stream, cache.clone());
        (loader.next().unwrap().unwrap().pixels.to_vec(), !loader.report().stages[Stage::Decode as usize].is_zero())
    };
    let (first, decoded) = epoch();
    assert!(decoded && epoch() == (first.clone(), false));

    // The same length and the same modification time.
    let [changed, other] = [0, 1].map(|index| data.split.sample(index).path);
    let modified = changed.metadata().unwrap().modified().unwrap();
    std::thread::sleep(Duration::from_millis(20));
    std::fs::copy(other, changed).unwrap();
    std::fs::File::open(changed).unwrap().set_modified(modified).unwrap();
    assert!(epoch() == (first[4800..].repeat(2), true));
}

#[test]
fn the_ranks_shares_make_up_the_batch() {
    let data = scenes(&SIZES);
    let run = |share| -> Vec<Batch> {
        let loader = Loader::training(data.split.clone(), Config { share, ..config(30, 20, 4) }, everything(), 2, 0..5);
        loader.map(Result::unwrap).collect()
    };
    for ranks in [2, 3, 6] {
        let shares: Vec<_> = (0..ranks).map(|rank| run(Share::even(rank, ranks, 4))).collect();
        for (step, whole) in run(Share::ALL).iter().enumerate() {
            assert!(shares.iter().flat_map(|share| share[step].pixels.iter()).eq(whole.pixels.iter()));
            assert!(shares.iter().flat_map(|share| &share[step].boxes).eq(&whole.boxes));
        }
    }
}

#[test]
fn steps_cut_one_endless_sequence_of_shuffles() {
    let data = scenes(&SIZES);
    let order = |batch, steps| -> Vec<usize> {
        let loader = Loader::training(data.split.clone(), config(8, 8, batch), Augment::default(), 0, 0..u64::MAX);
        loader.take(steps).flat_map(|batch| batch.unwrap().samples).collect()
    };
    let sequence = order(3, 20);
    assert_eq!(sequence, order(12, 5));
    for pass in sequence.chunks(5) {
        assert!((0..5).all(|sample| pass.contains(&sample)), "{pass:?}");
    }
    // Pinned, since a dependency that shuffled otherwise would change every seeded run.
    assert_eq!(sequence[..10], [3, 2, 0, 4, 1, 1, 4, 2, 3, 0]);
}

#[test]
fn evaluation_is_in_order_and_maps_boxes_back() {
    let data = scenes(&SIZES);
    for fit in [config(96, 64, 1).fit, Fit::Native, Fit::Stretch] {
        let loader = Loader::evaluation(data.split.clone(), Config { fit, ..config(96, 64, 2) });
        let batches: Vec<Batch> = loader.map(Result::unwrap).collect();
        assert_eq!(batches.iter().map(|batch| &batch.samples[..]).collect::<Vec<_>>(), [&[0, 1][..], &[2, 3], &[4]]);
        for batch in &batches {
            assert_eq!(batch.pixels.len(), batch.samples.len() * 96 * 64 * 3);
            for ((&index, frame), boxes) in batch.samples.iter().zip(&batch.frames).zip(batch.boxes.chunks(3)) {
                let Sample { size, objects, .. } = data.split.sample(index);
                let whole = [0.0, 0.0, size.width as f32, size.height as f32];
                let beyond = [-5.0, -5.0, 100.0, 100.0];
                let pairs = boxes.iter().zip(objects.iter().map(|object| object.xyxy)).chain([(&beyond, whole)]);
                for (&xyxy, expected) in pairs {
                    let found = frame.to_source(xyxy);
                    assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3), "{found:?} {expected:?}");
                }
            }
        }
    }
}

#[test]
fn only_ordinary_objects_are_batched() {
    let data = scenes(&[(40, 40)]);
    let sample = data.split.sample(0);
    let roles = [Role::Crowd, Role::Ordinary, Role::Difficult];
    let objects: Vec<_> = sample.objects.iter().zip(roles).map(|(&object, role)| Object { role, ..object }).collect();
    let split: Arc<Split> = Arc::new([Sample { objects: &objects, ..sample }].into_iter().collect());
    let batch = Loader::evaluation(split.clone(), config(40, 40, 4)).next().unwrap().unwrap();
    assert_eq!((batch.boxes, batch.labels, batch.counts), (vec![objects[1].xyxy], vec![1], vec![1]));
    assert_eq!(most_objects(&split, &config(40, 40, 4), &Augment::default()), 1);
    assert_eq!(most_objects(&split, &config(40, 40, 4), &everything()), 4);
}

#[test]
fn kept_batches_neither_block_the_loader_nor_change() {
    fn crosses_threads<L: Send, P: Send + Sync + 'static>() {}
    crosses_threads::<Loader, Pixels>();

    let data = scenes(&SIZES);
    let start =
        || Loader::training(data.split.clone(), Config { prefetch: 0, ..config(32, 32, 2) }, everything(), 1, 0..6);
    let dropped: Vec<_> = start().map(|batch| contents(&batch.unwrap())).collect();
    let kept: Vec<Batch> = start().map(Result::unwrap).collect();
    assert!(kept.iter().map(contents).eq(dropped));
}

#[test]
fn dropping_a_loader_abandons_its_queue() {
    let data = scenes(&[(2000, 1500)]);
    // Three batches are queued at once. The limit is far above two of their images, and far below all 3,000.
    let config = Config { prefetch: 100, ..config(8, 8, 1000) };
    let loader = Loader::training(data.split.clone(), config, Augment::default(), 0, 0..u64::MAX);
    let began = Instant::now();
    drop(loader);
    assert!(began.elapsed() < Duration::from_secs(5));
    assert_eq!(Arc::strong_count(&data.split), 1, "a thread still holds the split");
}

#[test]
fn a_panic_in_a_worker_is_an_error() {
    let data = scenes(&[(40, 40)]);
    // Geometry panics on a window with no area.
    let broken = Sample { size: anybatch_dataset::Size::new(0, 0), ..data.split.sample(0) };
    let split = Arc::new([broken, data.split.sample(0)].into_iter().collect());
    let mut loader = Loader::evaluation(split, Config { threads: 1, ..config(16, 16, 1) });
    assert!(loader.next().unwrap().unwrap_err().reason.contains("a bug stopped the loader"));
    assert_eq!(loader.next().unwrap().unwrap().samples, [1]);
}

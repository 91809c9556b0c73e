//! A small generated dataset, for training with nothing to download: shapes on a mottled ground.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anybatch_core::{Error, Result};
use anybatch_recipe::{AugmentPreset, Choices, Facts, Holds, Interval, Recipe, Span};
use image::{Rgb, RgbImage};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::{Job, destination};
use crate::placement::Placement;
use crate::store;

const SIDE: u32 = 128;
const SPLITS: [(&str, usize); 2] = [("train", 640), ("val", 96)];
const CLASSES: [&str; 3] = ["disc", "square", "triangle"];
/// Each class's colour, before jitter.
const COLOURS: [[u8; 3]; 3] = [[200, 50, 40], [40, 170, 70], [50, 90, 210]];

/// Whether a point of the unit square is in the class's shape.
fn covers(class: usize, x: f32, y: f32) -> bool {
    match class {
        0 => (x - 0.5).hypot(y - 0.5) <= 0.5,
        1 => true,
        _ => (x - 0.5).abs() * 2.0 <= y,
    }
}

/// An image and its YOLO labels.
fn scene(random: &mut ChaCha8Rng) -> (RgbImage, String) {
    let ground: u8 = random.random_range(40..180);
    let mut image = RgbImage::from_fn(SIDE, SIDE, |_, _| Rgb([ground + random.random_range(0..40); 3]));
    let (mut labels, mut placed) = (String::new(), Vec::<(u32, u32, u32)>::new());
    for _ in 0..4 {
        let side = random.random_range(SIDE / 5..SIDE / 2);
        let (left, top) = (random.random_range(0..SIDE - side), random.random_range(0..SIDE - side));
        if placed.iter().any(|&(x, y, other)| left < x + other && x < left + side && top < y + other && y < top + side)
        {
            continue;
        }
        placed.push((left, top, side));
        let class = random.random_range(0..CLASSES.len());
        let colour = Rgb(COLOURS[class].map(|channel| channel - 40 + random.random_range(0..80)));
        let unit = |pixel: u32| (pixel as f32 + 0.5) / side as f32;
        for (x, y) in (0..side * side).map(|index| (index % side, index / side)) {
            if covers(class, unit(x), unit(y)) {
                image.put_pixel(left + x, top + y, colour);
            }
        }
        let [x, y, size] =
            [2 * left + side, 2 * top + side, 2 * side].map(|doubled| doubled as f32 / (2 * SIDE) as f32);
        writeln!(labels, "{class} {x} {y} {size} {size}").expect("writing to a string");
    }
    (image, labels)
}

fn write(folder: &Path) -> io::Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for (split, count) in SPLITS {
        let [images, labels] = ["images", "labels"].map(|kind| folder.join(kind).join(split));
        fs::create_dir_all(&images).and_then(|()| fs::create_dir_all(&labels))?;
        for index in 0..count {
            let (image, text) = scene(&mut random);
            image.save(images.join(format!("{index:04}.png"))).map_err(io::Error::other)?;
            fs::write(labels.join(format!("{index:04}.txt")), text)?;
        }
    }
    fs::write(folder.join("data.yaml"), format!("train: images/train\nval: images/val\nnames: {CLASSES:?}\n"))
}

/// The scenes' folder in the user's cache. It appears whole or not at all.
fn cached() -> io::Result<PathBuf> {
    let cache = anybatch_memory::pager::cache_folder();
    let folder = cache.join("scenes-1");
    if !folder.exists() {
        fs::create_dir_all(&cache)?;
        let draft = tempfile::tempdir_in(&cache)?;
        write(draft.path())?;
        fs::rename(draft.path(), &folder).or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(folder)
}

/// A run that learns the scenes in about two minutes on two cores.
pub fn job(out: Option<PathBuf>, placement: Placement) -> Result<Job> {
    let data = cached().map_err(|error| {
        Error::Refused(format!(
            "cannot write the demo's scenes to the cache: {error}; set XDG_CACHE_HOME to a writable folder"
        ))
    })?;
    let mut choices = Choices::default();
    choices.set_augment(AugmentPreset::Flip);
    for setting in ["model=ssd-mobilenet", "weights=none", "imgsz=96", "batch=24", "epochs=6", "lr=0.003"] {
        choices.assign(setting)?;
    }
    let out = out.or_else(|| Some(store::next_vacant(destination::RUNS.as_ref(), "demo")));
    let (eval_every, checkpoint_every) = (Interval::Every(Span::Epochs(1.0)), Interval::Never);
    Ok(Job { data, choices, placement, out, eval_every, checkpoint_every, resume: false, trusts_code: false })
}

/// The recipe of the job that [`job`] made, without reading its data.
pub fn recipe(job: &Job) -> Result<Recipe> {
    let (classes, [(_, train_images), _]) = (&CLASSES.map(String::from), SPLITS);
    let on_gpu = job.placement.is_on_gpu();
    job.choices.resolve(&Facts { data: &job.data, classes, train_images, holds: Holds::Boxes, on_gpu })
}

pub fn report(run: &Path) -> PathBuf {
    run.join(store::REPORT)
}

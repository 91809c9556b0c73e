//! Datasets and settings that the tests share.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anybatch_dataset::{Object, Role, Sample, Size, Split};
use anybatch_loader::{Augment, Batch, Config, Loader};
use image::{Rgb, RgbImage};
use tempfile::TempDir;

/// An object of class `c` is a rectangle in which channel `c` is this, on black.
pub(crate) const LIT: u8 = 200;

pub(crate) struct Scenes {
    pub split: Arc<Split>,
    _folder: TempDir,
}

/// Images of these sizes, each with one object of each of three classes.
pub(crate) fn scenes(sizes: &[(u32, u32)]) -> Scenes {
    let folder = TempDir::new().unwrap();
    let mut split = Split::default();
    for (index, &(width, height)) in sizes.iter().enumerate() {
        // In twentieths. Same-class objects stay apart in a mosaic, and no flip maps the set to itself.
        let boxes = [[1, 2, 9, 8], [11, 4, 18, 17], [3, 11, 8, 16]];
        let objects = [0, 1, 2].map(|class| {
            let [left, top, right, bottom] = boxes[(class + index) % 3];
            let xyxy = [left * width, top * height, right * width, bottom * height].map(|edge| (edge / 20) as f32);
            Object { xyxy, class: class as u32, area: 1.0, role: Role::Ordinary }
        });
        let image = RgbImage::from_fn(width, height, |x, y| {
            Rgb(objects.map(|object| if covers(object.xyxy, x, y, 0.0) { LIT } else { 0 }))
        });
        let path = folder.path().join(format!("{index}.bmp"));
        image.save(&path).unwrap();
        split.push(Sample::new(&path, Size::new(width, height), &objects));
    }
    Scenes { split: Arc::new(split), _folder: folder }
}

/// Whether the centre of a pixel is in a box that is grown by `margin`.
pub(crate) fn covers([left, top, right, bottom]: [f32; 4], x: u32, y: u32, margin: f32) -> bool {
    (left - margin..right + margin).contains(&(x as f32 + 0.5))
        && (top - margin..bottom + margin).contains(&(y as f32 + 0.5))
}

pub(crate) fn unlabelled(path: &Path, width: u32, height: u32) -> Sample<'_> {
    Sample::new(path, Size::new(width, height), &[])
}

pub(crate) fn config(width: u32, height: u32, batch: usize) -> Config {
    Config { threads: 2, prefetch: 1, ..Config::new(Size::new(width, height), batch) }
}

pub(crate) fn everything() -> Augment {
    Augment {
        mosaic: 0.5,
        mosaic_until_step: u64::MAX,
        mixup: 0.0,
        copy_paste: 0.0,
        perspective: 0.0,
        degrees: 20.0,
        translate: 0.1,
        scale: 0.5,
        shear: 5.0,
        hue: 0.015,
        saturation: 0.7,
        value: 0.4,
        flip: 0.5,
        transpose: 0.0,
        flip_vertical: 0.5,
        photometric: 0.5,
        expand: 0.5,
        expand_max: 4.0,
        crop: 0.5,
    }
}

pub(crate) fn one_batch(split: &Arc<Split>, config: Config, augment: Augment, seed: u64) -> Batch {
    Loader::training(Arc::clone(split), config, augment, seed, 0..1).next().unwrap().unwrap()
}

/// A folder of real data, or `None` after saying that the test is skipped.
#[expect(clippy::explicit_write, reason = "the test harness would hide `eprintln!`")]
pub(crate) fn real_data(name: &str) -> Option<PathBuf> {
    use std::io::Write;

    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data").join(name);
    if path.exists() {
        return Some(path);
    }
    assert!(std::env::var_os("CI").is_none(), "{} is missing", path.display());
    writeln!(std::io::stderr(), "skipped: {} is missing", path.display()).unwrap();
    None
}

//! `LoaderMemory::bytes` against what is really allocated. The allocator counts the whole process, so this binary
//! has one test.

#[allow(dead_code, reason = "shared with the other test binary")]
#[path = "loader/fixtures.rs"]
mod fixtures;

use std::alloc::{GlobalAlloc, Layout, System};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anybatch_dataset::{Sample, Split};
use anybatch_loader::{Augment, Cache, Config, Fit, Loader, LoaderMemory, Stream};
use fixtures::{config, everything, real_data, unlabelled};
use image::{ColorType, DynamicImage, Rgb, RgbImage};
use jpeg_encoder::{Encoder, SamplingFactor};
use tempfile::TempDir;

/// Only buffers of whole images are larger.
const LARGE: usize = 2 << 20;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static LARGE_ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[expect(unsafe_code, reason = "an allocator")]
// SAFETY: every request goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        LARGE_ALLOCATIONS.fetch_add(usize::from(layout.size() > LARGE), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Checks the bound, and that it overstates the peak by `slack` at most. Returns the number of large allocations.
fn check(sample: Sample<'_>, config: &Config, augment: &Augment, steps: u64, slack: f64) -> usize {
    check_with_cache(sample, config, augment, steps, slack, (0, false))
}

/// `cache` is its room, and whether it keeps images between epochs.
fn check_with_cache(
    sample: Sample<'_>,
    config: &Config,
    augment: &Augment,
    steps: u64,
    slack: f64,
    cache: (u64, bool),
) -> usize {
    let split: Arc<Split> = Arc::new([sample; 20].into_iter().collect());
    let appetite = LoaderMemory::of(&split, config, augment);
    let reuse = appetite.reuse_within(cache.0, config, cache.1);
    let bound = appetite.bytes(config, reuse) as f64;
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    LARGE_ALLOCATIONS.store(0, Relaxed);
    for batch in Loader::new(
        split,
        config.clone(),
        augment.clone(),
        &Stream { seed: 0, shuffled: true, steps: 0..steps },
        Cache::new(reuse),
    ) {
        batch.unwrap();
    }
    let peak = (PEAK.load(Relaxed) - before) as f64;
    let case = format!("{}, {config:?}: bound {bound}, peak {peak}", sample.path.display());
    assert!(peak <= bound && bound <= peak * slack, "{case}");
    LARGE_ALLOCATIONS.load(Relaxed)
}

fn pattern(width: u32, height: u32) -> DynamicImage {
    RgbImage::from_fn(width, height, |x, y| Rgb([x as u8, y as u8, (x ^ y) as u8])).into()
}

fn save(path: &Path, width: u32, height: u32, colour: ColorType) -> Sample<'_> {
    let image = pattern(width, height);
    match colour {
        ColorType::Rgba8 => image.to_rgba8().save(path),
        ColorType::Rgba16 => image.to_rgba16().save(path),
        _ => image.save(path),
    }
    .unwrap();
    unlabelled(path, width, height)
}

#[test]
fn the_bound_holds_and_is_tight_and_buffers_are_reused() {
    let folder = TempDir::new().unwrap();
    let (none, mosaic) = (Augment::default(), Augment { expand: 0.0, crop: 0.0, ..everything() });
    let frugal = |width, height| Config { threads: 1, prefetch: 0, ..config(width, height, 1) };

    let path = folder.path().join("full-hd.jpg");
    let full_hd = save(&path, 1920, 1080, ColorType::Rgb8);
    assert_eq!(check(full_hd, &frugal(1920, 1088), &none, 4, 1.1), 2, "one batch and one decoded image");
    assert_eq!(check(full_hd, &config(1920, 1088, 2), &none, 8, 1.1), 4, "two batches and two decoded images");
    check(full_hd, &frugal(1920, 1088), &mosaic, 4, 1.1);
    let recycled = check_with_cache(full_hd, &frugal(1280, 720), &mosaic, 60, 1.3, (1 << 30, false));
    assert!(recycled <= 11, "{recycled} buffers for a batch, a decoded image, staging and seven recent images");
    check_with_cache(full_hd, &frugal(1280, 720), &mosaic, 60, 1.3, (40 << 20, true));
    check_with_cache(full_hd, &frugal(640, 640), &everything(), 40, 1.2, (1 << 30, true));
    check(full_hd, &frugal(1333, 750), &none, 2, 1.2);
    check(full_hd, &frugal(1333, 750), &everything(), 12, 1.2);
    check(full_hd, &Config { fit: Fit::Stretch, ..frugal(300, 300) }, &everything(), 12, 1.2);
    let size = anybatch_dataset::Size::new(1080, 1920);
    check(Sample { size, orientation: 6, ..full_hd }, &frugal(640, 640), &none, 1, 1.2);

    let progressive = folder.path().join("progressive.jpg");
    for sampling in [SamplingFactor::R_4_4_4, SamplingFactor::R_4_2_0] {
        let mut encoder = Encoder::new_file(&progressive, 90).unwrap();
        encoder.set_progressive(true);
        encoder.set_sampling_factor(sampling);
        encoder.encode(pattern(1000, 700).as_bytes(), 1000, 700, jpeg_encoder::ColorType::Rgb).unwrap();
        check(unlabelled(&progressive, 1000, 700), &frugal(1000, 700), &none, 1, 1.2);
    }
    for (name, colour) in [
        ("deep.png", ColorType::Rgba16),
        ("plain.bmp", ColorType::Rgb8),
        ("opaque.webp", ColorType::Rgb8),
        ("alpha.webp", ColorType::Rgba8),
    ] {
        check(save(&folder.path().join(name), 800, 600, colour), &frugal(800, 600), &none, 1, 2.1);
    }

    let Some(odd) = real_data("odd-images") else { return };
    for name in ["app13-multiple.jpg", "pil_sample_cmyk.jpg", "pil123p.png", "hopper.webp", "transparent.webp"] {
        let path = odd.join(name);
        let (width, height) = image::image_dimensions(&path).unwrap();
        // In images this small, the allowance for a codec's tables is most of the bound.
        check(unlabelled(&path, width, height), &frugal(width, height), &none, 1, 8.0);
    }
}

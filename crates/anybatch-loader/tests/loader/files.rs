//! Odd and bad image files. `tests/test_decode.py`, at the repository's root, compares pixels with Pillow's.

use std::fs;
use std::io::Cursor;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use anybatch_dataset::{Sample, Split};
use anybatch_loader::{Augment, Config, LoadError, Loader, verify};
use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer, ImageFormat, Luma, Rgb, RgbImage};
use tempfile::TempDir;

use crate::fixtures::{config, real_data, scenes, unlabelled};

fn pattern() -> DynamicImage {
    RgbImage::from_fn(150, 70, |x, y| Rgb([x as u8, (3 * y) as u8, (x * y) as u8])).into()
}

fn encode(image: &DynamicImage, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// The file is named `.jpg` whatever it holds.
fn load(file: &[u8], width: u32, height: u32, orientation: u8) -> Result<Vec<u8>, LoadError> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("image.jpg");
    fs::write(&path, file).unwrap();
    let split = [Sample { orientation, ..unlabelled(&path, width, height) }].into_iter().collect();
    Loader::evaluation(Arc::new(split), config(width, height, 1)).next().unwrap().map(|batch| batch.pixels.to_vec())
}

#[test]
fn every_orientation_of_every_lossless_format() {
    for format in [ImageFormat::Png, ImageFormat::WebP, ImageFormat::Bmp] {
        for orientation in 1..=8 {
            let mut upright = pattern();
            upright.apply_orientation(Orientation::from_exif(orientation).unwrap());
            let pixels = load(&encode(&pattern(), format), upright.width(), upright.height(), orientation).unwrap();
            assert!(pixels == upright.as_bytes(), "{format:?} at orientation {orientation}");
        }
    }
}

#[test]
fn sixteen_bits_are_scaled() {
    let image = ImageBuffer::<Luma<u16>, _>::from_raw(3, 1, vec![255, 100 * 257, 65535]).unwrap();
    let pixels = load(&encode(&image.into(), ImageFormat::Png), 3, 1, 1).unwrap();
    assert_eq!(pixels, [1, 1, 1, 100, 100, 100, 255, 255, 255]);
}

#[test]
fn truncated_and_misdeclared_files_are_errors() {
    for format in [ImageFormat::Jpeg, ImageFormat::Png, ImageFormat::WebP, ImageFormat::Bmp] {
        let file = encode(&pattern(), format);
        assert_eq!(
            load(&file, 70, 150, 1).unwrap_err().reason,
            "the image is 150x70, but its annotations are for 70x150"
        );
        for len in [30, file.len() / 2, file.len() - 40] {
            let reason = load(&file[..len], 150, 70, 1).unwrap_err().reason;
            assert!(reason.contains("truncated"), "{format:?} cut at {len}: {reason}");
        }
    }
    assert_eq!(load(b"", 1, 1, 1).unwrap_err().reason, "the file is empty");
    assert!(load(b"<html>Not found</html>", 1, 1, 1).unwrap_err().reason.contains("not a JPEG"));
}

#[test]
fn real_jpegs_cut_anywhere_are_errors() {
    let Some(folder) = real_data("odd-images") else { return };
    for (name, width, height) in [("app13-multiple.jpg", 256, 160), ("hopper.jpg", 128, 128)] {
        let file = fs::read(folder.join(name)).unwrap();
        load(&file, width, height, 1).unwrap();
        // A progressive file that ends between two scans looks the most complete.
        let at_markers = (2..file.len() - 2).filter(|&at| file[at] == 0xFF && matches!(file[at + 1], 0xC4 | 0xDA));
        for len in at_markers.chain((2..file.len() - 8).step_by(file.len() / 50)) {
            let outcome = load(&file[..len], width, height, 1).map(|_| ());
            assert!(outcome.is_err_and(|error| error.reason.contains("truncated")), "{name} cut at {len}");
        }
    }
}

#[test]
fn padding_around_jpeg_segments_is_forgiven() {
    let clean = encode(&pattern(), ImageFormat::Jpeg);
    let tables = clean.windows(2).position(|pair| pair == [0xFF, 0xDB]).unwrap();
    let padded = [&clean[..tables], &[1, 2, 3, 4, 5, 6], &clean[tables..], b"trailer"].concat();
    assert!(load(&padded, 150, 70, 1).unwrap() == load(&clean, 150, 70, 1).unwrap());
}

#[test]
fn a_bad_image_is_named_even_as_part_of_a_mosaic() {
    let data = scenes(&[(40, 30), (40, 30)]);
    let missing = data.split.sample(1).path;
    fs::remove_file(missing).unwrap();
    let augment = Augment { mosaic: 1.0, mosaic_until_step: 20, ..Augment::default() };
    let loader = Loader::training(data.split.clone(), Config { prefetch: 0, ..config(40, 30, 1) }, augment, 0, 0..20);
    let errors: Vec<_> = loader.filter_map(Result::err).collect();
    assert!(errors.len() > 10, "the image leads only 10 of the mosaics");
    assert!(errors.iter().all(|error| error.path == missing && error.to_string().contains("Replace the file")));
}

#[test]
fn verify_lists_failures_in_order_and_reports_on_the_calling_thread() {
    let data = scenes(&[(20, 20); 9]);
    let bad = [2, 3, 8].map(|index| data.split.sample(index).path);
    for path in bad {
        fs::write(path, "text").unwrap();
    }
    let (caller, seen) = (std::thread::current().id(), Mutex::new(Vec::new()));
    let failures = verify(&data.split, &(0..9).collect::<Vec<_>>(), 3, &|done| {
        assert_eq!(std::thread::current().id(), caller);
        seen.lock().unwrap().push(done);
        ControlFlow::Continue(())
    });
    assert_eq!(failures.iter().map(|(_, failure)| &failure.path).collect::<Vec<_>>(), bad);
    assert!(seen.into_inner().unwrap().into_iter().eq(1..=9));

    let all_bad: Split = std::iter::repeat_n(data.split.sample(2), 100).collect();
    let stop_at_five = |done| if done < 5 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
    assert_eq!(verify(&all_bad, &(0..100).collect::<Vec<_>>(), 3, &stop_at_five).len(), 5);
}

#[test]
fn a_jpeg_that_ends_early_never_shows_the_image_before_it() {
    let folder = TempDir::new().unwrap();
    let paths = ["black.bmp", "white.bmp", "early.jpg"].map(|name| folder.path().join(name));
    RgbImage::from_pixel(150, 70, Rgb([0; 3])).save(&paths[0]).unwrap();
    RgbImage::from_pixel(150, 70, Rgb([255; 3])).save(&paths[1]).unwrap();
    let whole = encode(&pattern(), ImageFormat::Jpeg);
    fs::write(&paths[2], [&whole[..whole.len() / 2], &[0xFF, 0xD9]].concat()).unwrap();

    let split = [0, 2, 1, 2].iter().map(|&index| unlabelled(&paths[index], 150, 70)).collect();
    let loader = Loader::evaluation(Arc::new(split), Config { threads: 1, ..config(150, 70, 1) });
    let images: Vec<_> = loader.map(|batch| batch.unwrap().pixels.to_vec()).collect();
    assert!(images[1] == images[3]);
}

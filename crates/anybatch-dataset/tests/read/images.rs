use anybatch_dataset::Size;
use image::ImageFormat::{Bmp, Jpeg, Png, WebP};

use crate::scratch::{Scratch, assert_says, boxes, encoded, sizes, warnings};
use crate::{voc, yolo};

const ROW: &str = "0 0.5 0.5 0.2 0.4";

/// A JPEG with `payload` in an EXIF segment.
fn with_exif(payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u16 + 8).to_be_bytes();
    [b"\xff\xd8\xff\xe1", &length[..], b"Exif\0\0", payload, &encoded(Jpeg, "a")[2..]].concat()
}

/// Stored as 200x100 with orientation 6.
pub(crate) fn turned_jpeg() -> Vec<u8> {
    with_exif(b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0")
}

#[test]
fn a_photo_is_upright_unless_its_labels_say_otherwise() {
    let dataset = yolo::with_rows(ROW).write("train/images/a.png", turned_jpeg()).open("");
    assert_eq!(boxes(&dataset.train), [(0, [40, 60, 60, 140])]);

    for (width, height, orientation, codes) in [(100, 200, 6, vec![]), (200, 100, 1, vec!["exif-ignored"])] {
        let body = format!("<size><width>{width}</width><height>{height}</height></size>{}", voc::object("cat"));
        let dataset = Scratch::new().write("a.jpg", turned_jpeg()).write("a.xml", voc::xml(&body)).open("");
        let sample = dataset.train.sample(0);
        assert_eq!(
            (sample.size, sample.orientation, warnings(&dataset)),
            (Size::new(width, height), orientation, codes)
        );
    }
}

#[test]
fn a_truncated_image_is_found_in_every_format() {
    let set = yolo::with_rows(ROW);
    let with_thumbnail = with_exif(&encoded(Jpeg, "thumbnail"));
    for whole in [Jpeg, Png, WebP, Bmp].map(|format| encoded(format, "a")).into_iter().chain([with_thumbnail]) {
        let with_trailer = [&whole[..], &[7; 2000]].concat();
        for bytes in [&whole, &with_trailer] {
            assert_eq!(set.write("train/images/a.png", bytes).open("").train.sample(0).size, Size::new(200, 100));
        }
        for kept in [0, whole.len() - 20] {
            assert_says(&set.write("train/images/a.png", &whole[..kept]).error(""), "truncated-image", None, "a.png");
        }
    }
}

#[test]
fn what_is_no_image_is_named() {
    let set = yolo::with_rows(ROW);
    assert_says(
        &set.write("train/images/a.png", "<html>Not found</html>").error(""),
        "unreadable-image",
        None,
        "a web page",
    );
    assert_says(&set.write("train/images/a.png", b"GIF89a".repeat(9)).error(""), "unreadable-image", None, "GIF");
}

#[test]
fn odd_names_work_and_litter_is_passed_over() {
    let set = yolo::with_rows(ROW);
    set.image("train/images/猫 №1 [x].JPG").write("train/labels/猫 №1 [x].txt", ROW);
    for litter in ["images/.DS_Store", "images/._a.png", "labels/._a.txt", "images/Thumbs.db", "images/__MACOSX/a.png"]
    {
        set.write(&format!("train/{litter}"), "\0\x05\x16\x07");
    }
    let dataset = set.open("");
    assert_eq!((dataset.train.len(), dataset.train.objects().len(), warnings(&dataset)), (2, 2, vec![]));
}

#[cfg(unix)]
#[test]
fn links_are_followed_but_not_round_a_loop() {
    let set = yolo::with_rows(ROW);
    let link = |target: &str, name: &str| std::os::unix::fs::symlink(set.path(target), set.path(name)).unwrap();
    set.image("../store/1.png").image("../more/c.png").write("train/labels/b.txt", ROW);
    link("../store/1.png", "train/images/b.png");
    link("../more", "train/images/more");
    link("train", "train/images/loop");
    let dataset = set.open("");
    assert_eq!((dataset.train.len(), dataset.train.objects().len()), (3, 2));
    assert!(dataset.folders.contains(&set.path("../more").canonicalize().unwrap()));

    link("gone.png", "train/images/d.png");
    assert_says(&set.error(""), "missing-image", None, "d.png");
}

#[test]
fn copies_in_train_and_val_are_counted_by_content() {
    let set = yolo::with_rows(ROW);
    set.write("data.yaml", "train: train/images\nval: val/images\nnc: 1").write("val/labels/a.txt", ROW);
    let bitmap = encoded(Bmp, "b");
    let mut retouched = bitmap.clone();
    retouched[100] ^= 1;
    set.write("train/images/b.bmp", &bitmap).write("val/images/b.bmp", retouched).image("val/images/a.png");
    assert_eq!(warnings(&set.open("")), [""; 0]);

    let dataset = set.write("val/images/copy.bmp", &bitmap).write("val/images/copy 2.bmp", &bitmap).open("");
    assert_eq!(sizes(&dataset), [2, 4, 0]);
    assert_says(&dataset.warnings[0], "split-overlap", None, "val shares 2 images with train");
}

pub(crate) fn tiff() -> Vec<u8> {
    let mut file = std::io::Cursor::new(Vec::new());
    let mut encoder = tiff::encoder::TiffEncoder::new(&mut file).unwrap();
    encoder.write_image::<tiff::encoder::colortype::RGB16>(8, 4, &[300; 96]).unwrap();
    file.into_inner()
}

#[test]
fn a_missing_end_marker_is_told_from_missing_pixels() {
    let set = yolo::with_rows(ROW);
    let whole = encoded(Jpeg, "a");
    for cut in 1..=2 {
        let dataset = set.write("train/images/a.png", &whole[..whole.len() - cut]).open("");
        assert_eq!(warnings(&dataset), ["end-marker-missing"]);
    }
    for cut in (4..whole.len() / 2).step_by(97) {
        assert_says(
            &set.write("train/images/a.png", &whole[..whole.len() - cut]).error(""),
            "truncated-image",
            None,
            "a.png",
        );
    }
    let whole = encoded(Png, "a");
    assert_eq!(warnings(&set.write("train/images/a.png", &whole[..whole.len() - 4]).open("")), ["end-marker-missing"]);
}

#[test]
fn other_types_are_named_with_a_command_and_no_raw_bytes() {
    let set = yolo::with_rows(ROW);
    for (start, name) in
        [(&b"\0\0\0\x1cftypheic\0\0\0\0"[..], "HEIC"), (b"\0\0\0\x1cftypmif1\0\0\0\0avif", "AVIF"), (b"GIF89a", "GIF")]
    {
        let error = set.write("train/images/a.png", start).error("");
        assert!(error.message.contains(name) && error.remedy.contains("mogrify"), "{error}");
    }
    assert!(!set.write("train/images/a.png", [1, 2, 3, 0, 200]).error("").to_string().contains('\\'));
}

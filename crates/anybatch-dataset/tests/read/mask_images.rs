//! Folders of mask images.

use std::collections::BTreeSet;
use std::io::Cursor;

use anybatch_dataset::{Dataset, Format, Size};
use image::{GrayImage, ImageFormat, RgbImage};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::scratch::{Scratch, assert_says, boxes, sizes, warnings};

fn grey(value: impl Fn(u32, u32) -> u8, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    GrayImage::from_fn(200, 100, |x, y| [value(x, y)].into()).write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// Squares of ten pixels, from the left, with a gap after each.
fn squares(values: &[u8]) -> Vec<u8> {
    grey(|x, y| values.get(x as usize / 20).copied().filter(|_| x % 20 < 10 && y < 10).unwrap_or(0), ImageFormat::Png)
}

fn named(dataset: &Dataset) -> Vec<(&str, i32, i32)> {
    boxes(&dataset.train)
        .into_iter()
        .map(|(class, [left, _, right, _])| (&*dataset.classes[class as usize], left, right))
        .collect()
}

/// By flood fill, with each region's value.
fn regions(cells: &[u8], side: usize) -> BTreeSet<(String, Vec<usize>)> {
    let (mut seen, mut all) = (vec![false; cells.len()], BTreeSet::new());
    for start in (0..cells.len()).filter(|&start| cells[start] != 0) {
        let (mut region, mut next) = (Vec::new(), vec![start]);
        while let Some(at) = next.pop() {
            if !std::mem::replace(&mut seen[at], true) {
                region.push(at / side * 200 + at % side);
                let touches =
                    |other: &usize| (other % side).abs_diff(at % side) < 2 && (other / side).abs_diff(at / side) < 2;
                next.extend((0..cells.len()).filter(touches).filter(|&other| cells[other] == cells[at]));
            }
        }
        region.sort_unstable();
        all.extend((!region.is_empty()).then(|| (["", "cat", "dog"][cells[start] as usize].to_owned(), region)));
    }
    all
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 30, rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn each_connected_region_comes_back_pixel_for_pixel(cells in prop::collection::vec(0..3_u8, 81)) {
        let mask = grey(|x, y| if x < 9 && y < 9 { cells[(9 * y + x) as usize] } else { 0 }, ImageFormat::Png);
        let set = Scratch::new();
        let dataset = set.image("images/a.jpg").write("masks/a.png", mask).write("classes.txt", "cat\ndog").open("");
        let sample = dataset.train.sample(0);
        let read = sample.objects.iter().enumerate().map(|(index, object)| {
            let mut pixels = vec![0; 200 * 100];
            sample.mask(index).unwrap().runs(sample.size).paint(&mut pixels, Size::new(200, 100));
            (dataset.classes[object.class as usize].clone(), (0..2000).filter(|&at| pixels[at] != 0).collect())
        });
        prop_assert_eq!(read.collect::<BTreeSet<_>>(), regions(&cells, 9));
    }
}

#[test]
fn masks_are_paired_with_their_images_in_the_usual_layouts() {
    for (image, mask) in [
        ("images/000001.png", "masks/000001.png"),
        ("img/train/a.jpg", "ann/train/a.png"),
        ("PNGImages/a.png", "PedMasks/a_mask.png"),
        ("train/a.png", "train_labels/a_L.png"),
        ("a.png", "a_mask.png"),
        ("scans/a.png", "ground truth/a.png"),
    ] {
        let set = Scratch::new();
        let dataset = set.image(image).write(mask, squares(&[255, 255])).open("");
        assert_eq!((dataset.format, sizes(&dataset)), (Format::MaskImages, [1, 0, 0]), "{mask}");
        assert_eq!(named(&dataset), [("object", 0, 10), ("object", 20, 30)], "{mask}");
    }
}

#[test]
fn values_are_classes_or_objects_and_a_guess_is_told() {
    let with_masks = |folder: &str, masks: &[&[u8]]| {
        let set = Scratch::new();
        for (index, values) in masks.iter().enumerate() {
            set.image(&format!("images/{index}.png")).write(&format!("{folder}/{index}.png"), squares(values));
        }
        set
    };
    let dataset = with_masks("masks", &[&[3, 1, 3, 255]]).open("");
    assert_eq!(named(&dataset), [("1", 20, 30), ("3", 0, 10), ("3", 40, 50)]);
    assert_eq!(warnings(&dataset), ["class-inferred", "labels-unused"]);
    assert_eq!(named(&with_masks("instances", &[&[3, 1, 3]]).open("")), [("object", 20, 30), ("object", 0, 50)]);
    let dataset = with_masks("masks", &[&[1], &[1, 2], &[1, 2, 3]]).open("");
    assert_eq!((dataset.train.objects().len(), warnings(&dataset)), (6, vec!["class-inferred", "classes-unnamed"]));
    let set = with_masks("masks", &[&[2, 1]]);
    set.write("masks/_classes.csv", "Pixel Value, Class\n0, background\n1, sea lion\n2, dog");
    assert_eq!(named(&set.open("")), [("sea lion", 20, 30), ("dog", 0, 10)]);

    let mut colours = Cursor::new(Vec::new());
    RgbImage::from_fn(200, 100, |x, _| [[0; 3], [128, 0, 64], [9; 3], [1, 2, 3]][x as usize / 50].into())
        .write_to(&mut colours, ImageFormat::Png)
        .unwrap();
    let set = with_masks("masks", &[&[]]);
    set.write("masks/0.png", colours.get_ref()).write("label_colors.txt", "128 0 64\tCar\n9 9 9\t\tRoad\n0 0 0\tVoid");
    assert_eq!(named(&set.open("")), [("Road", 100, 150), ("#010203", 150, 200), ("Car", 50, 100)]);
}

#[test]
fn a_jpeg_mask_is_thresholded_and_a_mask_of_another_size_is_an_error() {
    let set = Scratch::new();
    let disc = |x: u32, y: u32| if x.abs_diff(50).pow(2) + y.abs_diff(50).pow(2) < 400 { 255 } else { 0 };
    set.image("images/a.png").write("masks/a.jpg", grey(disc, ImageFormat::Jpeg));
    assert_eq!(boxes(&set.open("").train), [(0, [31, 31, 70, 70])]);
    let mut small = Cursor::new(Vec::new());
    GrayImage::new(20, 10).write_to(&mut small, ImageFormat::Png).unwrap();
    assert_says(
        &set.image("images/b.png").write("masks/b.png", small.get_ref()).error(""),
        "size-mismatch",
        1,
        "mask's size is 20x10",
    );
}

fn with_palette(palette: &[u8], index: impl Fn(usize) -> u8) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, 200, 100);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(palette);
    encoder
        .write_header()
        .unwrap()
        .write_image_data(&(0..20_000).map(|at| index(at % 200)).collect::<Vec<_>>())
        .unwrap();
    file
}

#[test]
fn a_palette_gives_indices_only_where_they_are_labels() {
    let set = Scratch::new();
    set.image("images/a.png")
        .write("masks/a.png", with_palette(&[0, 0, 0, 9, 9, 9, 128, 0, 0], |x| 2 * u8::from(x < 10)));
    assert_eq!(named(&set.write("classes.txt", "type 1\ntype 2").open("")), [("type 2", 0, 10)]);

    let set = Scratch::new();
    set.image("images/a.png").write("masks/a.png", with_palette(&[255, 255, 255, 0, 0, 0], |x| u8::from(x >= 10)));
    assert_eq!(named(&set.open("")), [("object", 0, 10)]);
    set.write("masks/a.png", with_palette(&[0, 99, 0, 0, 0, 0], |x| u8::from(x >= 10)));
    assert_eq!(named(&set.write("class_dict.csv", "name,r,g,b\ncar,9,0,0\ntree,0,99,0").open("")), [("tree", 0, 10)]);
}

#[test]
fn an_image_may_have_a_mask_for_each_object_or_class() {
    let set = Scratch::new();
    set.image("a.png").write("a_mask.png", squares(&[255])).write("a_mask_1.png", squares(&[0, 1]));
    let dataset = set.open("");
    assert_eq!((named(&dataset), sizes(&dataset)), (vec![("object", 0, 10), ("object", 20, 30)], [1, 0, 0]));
    let set = Scratch::new();
    set.image("images/a.png").write("masks/cat/a.png", squares(&[255])).write("masks/dog/a.png", squares(&[0, 255]));
    assert_eq!(named(&set.open("")), [("cat", 0, 10), ("dog", 20, 30)]);
}

#[test]
fn many_classes_among_void_are_no_soft_edge() {
    let set = Scratch::new();
    let mask = grey(|x, y| if x < 40 && y == 0 { x as u8 / 2 + 1 } else { 255 }, ImageFormat::Png);
    assert_eq!(set.image("images/a.png").write("masks/a.png", mask).open("").classes.len(), 20);
}

//! Polygons and RLE. `tests/test_masks.py` compares their pixels with pycocotools'.

use anybatch_dataset::{Dataset, Options};
use serde_json::{Value, json};

use crate::scratch::{Scratch, assert_says, boxes, warnings};
use crate::yolo;

fn with_masks(segmentations: &[Value]) -> Scratch {
    let object = |mask| json!({"image_id": 1, "category_id": 1, "bbox": [10, 20, 3, 4], "segmentation": mask});
    let json = json!({
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": segmentations.iter().map(object).collect::<Vec<_>>(),
    });
    let set = Scratch::new();
    set.image("a.png").write("labels.json", json.to_string());
    set
}

/// Columns 10 to 12 and rows 20 to 23, four times. The string is pycocotools' for them.
pub(crate) fn with_every_form() -> Scratch {
    with_masks(&[
        json!([[10, 20, 13, 20, 13, 24, 10, 24]]),
        json!([10, 20, 13, 20, 13, 24, 10, "24"]),
        json!({"size": [100, 200], "counts": [1020, 4, 96, 4, 96, 4, 18776]}),
        json!({"size": [100, 200], "counts": "lo04P3000hWb0"}),
    ])
}

/// Each mask's bounds and area.
pub(crate) fn outlines(dataset: &Dataset) -> Vec<Option<([u32; 4], u64)>> {
    let of_sample = |sample: anybatch_dataset::Sample<'_>| -> Vec<_> {
        let runs = (0..sample.objects.len()).map(|object| sample.mask(object).map(|shape| shape.runs(sample.size)));
        runs.map(|runs| runs.map(|runs| (runs.bounds().unwrap_or_default(), runs.area()))).collect()
    };
    dataset.train.samples().flat_map(of_sample).collect()
}

#[test]
fn every_form_in_one_file_gives_the_same_pixels() {
    let dataset = with_every_form().open("");
    assert_eq!(
        (outlines(&dataset), warnings(&dataset)),
        (vec![Some(([10, 20, 13, 24], 12)); 4], vec!["duplicate-box"; 2])
    );
}

#[test]
fn an_rle_without_a_box_takes_its_own() {
    let set = with_every_form();
    let text = std::fs::read_to_string(set.path("labels.json")).unwrap().replace("[10,20,3,4]", "[]");
    assert_eq!(boxes(&set.write("labels.json", text).open("").train), [(0, [10, 20, 13, 24]); 4]);
}

#[test]
fn a_bad_mask_is_refused_only_if_masks_are_wanted() {
    for (mask, code, words) in [
        (json!({"size": [100, 200], "counts": [5, 5]}), "bad-mask", "add up to 10 pixels, but 200x100 is 20000"),
        (json!({"size": [100, 200], "counts": [-1, 20001]}), "bad-mask", "whole numbers from 0"),
        (json!({"size": [100, 200], "counts": "b'12'"}), "bad-mask", "the character"),
        (json!({"size": [100, 200], "counts": "1o"}), "bad-mask", "truncated"),
        (
            json!({"size": [1, 4_000_000_000_u32], "counts": [0, 4_000_000_000_u32]}),
            "bad-mask",
            "longest supported side",
        ),
        (json!({"size": [200, 100], "counts": [0, 20000]}), "size-mismatch", "height, then width"),
        (json!([[1, 2, 3, 4, 5, 6, 7]]), "bad-mask", "7 numbers"),
        (json!([[1, 2, 3, 4, 5, 1e300]]), "bad-mask", "1e300"),
        (json!("mask.png"), "bad-mask", "neither polygons nor RLE"),
    ] {
        let set = with_masks(&[mask]);
        assert_says(&set.error(""), code, 1, words);
        assert_eq!(anybatch_dataset::open(&set.path(""), &Options::default()).unwrap().train.objects().len(), 1);
    }
}

#[test]
fn missing_and_stray_masks_are_reported() {
    let dataset =
        with_masks(&[json!([[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]]), json!([]), json!([[1, 2, 3, 4]]), json!(null)]).open("");
    assert_eq!(
        warnings(&dataset),
        ["mask-outside-box", "duplicate-box", "duplicate-box", "mask-missing", "part-ignored"]
    );
    assert_says(&dataset.warnings[3], "mask-missing", 1, "3 of 4 objects");
    assert_eq!(warnings(&with_masks(&[json!([]), json!([[]])]).open("")), ["duplicate-box"]);
}

#[test]
fn yolo_polygons_with_one_box_are_two_objects() {
    let dataset = yolo::with_rows("0 0.1 0.1 0.2 0.1 0.2 0.3 0.1 0.3\n0 0.1 0.1 0.2 0.1 0.2 0.3").open("");
    assert_eq!(outlines(&dataset), [Some(([20, 10, 40, 30], 400)), Some(([21, 10, 40, 29], 190))]);
}

use anybatch_dataset::Role;
use serde_json::{Value, json};

use crate::scratch::{Scratch, assert_says, boxes, sizes, warnings};

pub(crate) fn instances() -> Value {
    json!({
        "images": [{"id": 1, "file_name": "a.png", "width": 200, "height": 100}, {"id": 2, "file_name": "b.png"}],
        "categories": [{"id": 7, "name": "dog"}, {"id": 0, "name": "cat"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 7, "bbox": [10, 20, 30, 40]}],
    })
}

pub(crate) fn with_json(json: &Value) -> Scratch {
    let set = Scratch::new();
    set.image("images/a.png").image("images/b.png").write("labels.json", format!("{json:#}"));
    set
}

#[test]
fn ids_may_repeat_be_strings_or_be_huge() {
    // The first two ids are one `f64`.
    let text = r#"{
        "images": [{"id": 90071992547409921, "file_name": "a.png"}, {"id": 90071992547409922, "file_name": "b.png"},
                   {"id": "again", "file_name": "a.png"}, {"id": "again", "file_name": "a.png"}],
        "categories": [{"id": 10, "name": "dog"}, {"id": "9", "name": "cat"}],
        "annotations": [
            {"id": 0, "image_id": 90071992547409922, "category_id": "10", "bbox": [3, 3, 1, 1]},
            {"id": 0, "image_id": "90071992547409921", "category_id": 9.0, "bbox": ["1", "1", "1", "1"]},
            {"image_id": "again", "category_id": 10, "bbox": [2, 2, 1, 1]}]}"#;
    let dataset = with_json(&instances()).write("labels.json", text).open("labels.json");
    assert_eq!(dataset.classes, ["cat", "dog"]);
    assert_eq!(boxes(&dataset.train), [(0, [1, 1, 2, 2]), (1, [2, 2, 3, 3]), (1, [3, 3, 4, 4])]);
    assert_eq!(dataset.train.samples().map(|sample| sample.objects.len()).collect::<Vec<_>>(), [2, 1]);
}

#[test]
fn categories_with_one_name_are_one_class_and_are_named() {
    let mut json = instances();
    json["categories"][1]["name"] = json!("dog");
    let dataset = with_json(&json).open("");
    assert_eq!((warnings(&dataset), &dataset.classes[..]), (vec!["class-merged"], &["dog".to_owned()][..]));
    assert!(dataset.warnings[0].message.contains("categories 0 and 7 are both `dog`"));
}

#[test]
fn the_digest_follows_crowds_and_masks() {
    let digest = |key: &str, value: Value, with_masks| {
        let mut json = instances();
        json["annotations"][0][key] = value;
        with_json(&json).open("").train.digest(with_masks)
    };
    let plain = digest("iscrowd", json!(0), false);
    assert_ne!(digest("iscrowd", json!(1), false), plain);
    let triangle = |tip: u32| json!([[10, 20, 40, 20, tip, 60]]);
    assert_eq!(digest("segmentation", triangle(25), false), plain);
    assert_eq!(digest("segmentation", triangle(25), true), digest("segmentation", triangle(25), true));
    assert_ne!(digest("segmentation", triangle(25), true), digest("segmentation", triangle(26), true));
}

#[test]
fn crowds_areas_and_polygons_are_read() {
    let mut json = instances();
    json["annotations"] = json!([
        {"image_id": 1, "category_id": 7, "bbox": [0, 0, 5, 4], "area": 11, "iscrowd": true},
        {"image_id": 1, "category_id": 7, "bbox": [], "area": 0, "segmentation": [[1, 2, 3, 2, 3, 4], [5, 5, 6, 5, 6, 9]]},
    ]);
    let dataset = with_json(&json).open("");
    assert_eq!(boxes(&dataset.train), [(1, [0, 0, 5, 4]), (1, [1, 2, 6, 9])]);
    let read: Vec<_> = dataset.train.objects().iter().map(|object| (object.area, object.role)).collect();
    assert_eq!(read, [(11.0, Role::Crowd), (4.0, Role::Ordinary)]);
}

#[test]
fn a_bad_entry_is_named_with_its_line() {
    for (pointer, value, code, line, words) in [
        ("/annotations/0/category_id", json!(8), "class-out-of-range", 25, "8 is not among the known ids: 0, 7"),
        ("/annotations/0/image_id", json!(3), "unknown-image", 25, "`3`"),
        ("/annotations/0/bbox", json!([1, 2, 3]), "bad-object", 25, "3 numbers"),
        ("/annotations/0/bbox", json!(null), "bad-object", 25, "no `bbox`"),
        ("/annotations/0/bbox/0", json!("left"), "bad-object", 30, "left"),
        ("/annotations/0/bbox", json!([0.1, 0.2, 0.3, 0.4]), "wrong-units", 25, "pixels"),
        ("/images/1/id", json!(1), "ambiguous-id", 25, "more than one image"),
        ("/images/1/file_name", json!("c.png"), "missing-image", 9, "`c.png`"),
        ("/images/0/width", json!(400), "size-mismatch", 3, "400x100"),
        ("/categories/1/id", json!(7), "ambiguous-id", 19, "both `dog` and `cat`"),
    ] {
        let mut json = instances();
        *json.pointer_mut(pointer).unwrap() = value;
        assert_says(&with_json(&json).error(""), code, line, words);
    }
}

fn with_splits() -> Scratch {
    let set = Scratch::new();
    let mut val = instances();
    val["categories"] = json!([{"id": 1, "name": "fox"}, {"id": 7, "name": "cat"}]);
    set.write("annotations/instances_train2017.json", instances().to_string());
    set.write("annotations/instances_val2017.json", val.to_string());
    set.write("annotations/captions_val2017.json", json!({"images": val["images"]}).to_string());
    set.image("train2017/a.png").image("train2017/b.png").image("val2017/a.png").image("val2017/b.png");
    set
}

#[test]
fn splits_share_classes_by_name() {
    let dataset = with_splits().open("");
    assert_eq!((sizes(&dataset), warnings(&dataset)), ([2, 2, 0], vec!["class-untrained", "labels-unused"]));
    assert_eq!(dataset.classes, ["cat", "dog", "fox"]);
    assert_eq!([boxes(&dataset.train), boxes(&dataset.val)], [[(1, [10, 20, 40, 60])], [(0, [10, 20, 40, 60])]]);
}

#[test]
fn one_file_is_all_train() {
    let set = with_splits();
    let dataset = set.open("annotations/instances_val2017.json");
    assert_eq!(sizes(&dataset), [2, 0, 0]);
    assert_eq!(dataset.folders, [set.path("annotations"), set.path("val2017")]);
}

#[test]
fn a_missing_image_is_not_taken_from_another_split() {
    let set = with_splits();
    std::fs::remove_file(set.path("val2017/b.png")).unwrap();
    assert_says(&set.error(""), "missing-image", 1, "val2017");
}

#[test]
fn a_damaged_split_is_not_passed_over() {
    assert_says(&with_splits().write("annotations/instances_val2017.json", "{").error(""), "bad-json", 1, "truncated");
}

#[test]
fn paths_from_elsewhere_are_found() {
    let mut json = instances();
    json["images"][0]["file_name"] = json!(r"D:\work\images\a.png");
    json["images"][1]["file_name"] = json!("/mnt/upload/b.png");
    let dataset = with_json(&json).open("");
    assert_eq!((sizes(&dataset), warnings(&dataset)), ([2, 0, 0], vec!["path-relocated"]));
}

#[test]
fn accents_match_whether_composed_or_not() {
    for (written, on_disk) in [("\u{e9}.png", "e\u{301}.png"), ("e\u{301}.png", "\u{e9}.png")] {
        let mut json = instances();
        json["images"][0]["file_name"] = json!(written);
        assert_eq!(sizes(&with_json(&json).image(&format!("images/{on_disk}")).open("")), [2, 0, 0]);
    }
}

fn with_bbox_mode(mode: Value, bbox: Value) -> Scratch {
    let mut json = instances();
    json["annotations"][0]["bbox"] = bbox;
    json["annotations"][0]["bbox_mode"] = mode;
    with_json(&json)
}

#[test]
fn a_box_is_read_as_its_bbox_mode_says() {
    for (mode, bbox) in [
        (json!(0), json!([10, 20, 40, 60])),
        (json!("BoxMode.XYXY_ABS"), json!([10, 20, 40, 60])),
        (json!(1), json!([10, 20, 30, 40])),
        (json!(null), json!([10, 20, 30, 40])),
        (json!(4), json!([25, 40, 40, 30, 90])),
    ] {
        let shown = mode.to_string();
        let dataset = with_bbox_mode(mode, bbox).open("");
        let said = if shown == "4" { vec!["part-ignored"] } else { vec![] };
        assert_eq!((boxes(&dataset.train), warnings(&dataset)), (vec![(1, [10, 20, 40, 60])], said), "{shown}");
    }
}

#[test]
fn a_bbox_mode_that_is_unknown_or_that_its_box_belies_is_refused() {
    for (mode, bbox, words) in [
        (json!(0), json!([50, 20, 30, 40]), "looks like a corner and a size"),
        (json!(2), json!([0.1, 0.2, 0.3, 0.4]), "`bbox_mode` `2`"),
        (json!("centre"), json!([10, 20, 30, 40]), "`centre`"),
        (json!(4), json!([10, 20, 30, 40]), "4 numbers"),
    ] {
        assert_says(&with_bbox_mode(mode, bbox).error(""), "bad-object", 25, words);
    }
}

#[test]
fn two_entries_cannot_give_one_file_two_sizes() {
    let mut json = instances();
    json["images"][1] = json!({"id": 2, "file_name": "a.png", "width": 400, "height": 200});
    assert_says(&with_json(&json).error(""), "size-mismatch", 9, "400x200 here, but 200x100 on line 3");
}

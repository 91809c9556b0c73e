//! The shapes and habits of labelme, VIA and Label Studio. `every_format` has their boxes.

use anybatch_dataset::{Dataset, Role, Size};
use bitstream_io::{BigEndian, BitWrite, BitWriter};
use serde_json::{Value, json};

use crate::scratch::{Scratch, assert_says, boxes, warnings};

fn with_file(name: &str, contents: &Value) -> Scratch {
    let set = Scratch::new();
    set.image("a.png").write(name, format!("{contents:#}"));
    set
}

fn areas(dataset: &Dataset) -> Vec<Option<u64>> {
    let sample = dataset.train.sample(0);
    (0..sample.objects.len())
        .map(|index| sample.mask(index).map(|mask| mask.runs(Size::new(200, 100)).area()))
        .collect()
}

#[test]
fn labelme_joins_a_group_and_names_what_it_skips() {
    use base64::Engine;
    let mut png = std::io::Cursor::new(Vec::new());
    image::GrayImage::from_fn(4, 3, |x, _| [u8::from(x > 0)].into())
        .write_to(&mut png, image::ImageFormat::Png)
        .unwrap();
    let square = |x: i32| json!([[x, 10], [x + 10, 10], [x + 10, 20], [x, 20]]);
    let shapes = json!([
        {"label": "cat", "points": square(0), "group_id": 1},
        {"label": "dog", "points": square(20), "group_id": 1},
        {"label": "cat", "points": square(40), "group_id": 1},
        {"label": "dog", "points": [[100, 50], [106, 58]], "shape_type": "circle"},
        {"label": "dog", "points": [[69.6, 5], [73, 7]], "shape_type": "mask", "mask": base64::prelude::BASE64_STANDARD.encode(png.get_ref())},
        {"label": "__ignore__", "points": square(150)},
        {"label": "cat", "points": [[1, 1]], "shape_type": "point"},
    ]);
    let dataset = with_file("a.json", &json!({"shapes": shapes, "imagePath": "a.png"})).open("");
    let expected = [(0, [0, 10, 50, 20]), (1, [20, 10, 30, 20]), (1, [90, 40, 110, 60]), (1, [71, 5, 74, 8])];
    assert_eq!((&boxes(&dataset.train)[..4], warnings(&dataset)), (&expected[..], vec!["labels-unused"]));
    assert_eq!([0, 1, 3].map(|index| areas(&dataset)[index]), [200, 100, 9].map(Some));
    assert_eq!((dataset.train.objects()[4].role, dataset.classes.len()), (Role::Ignored, 2));

    let broken = json!({"shapes": [{"label": "cat", "points": [[1, "x"]]}]});
    assert_says(&with_file("a.json", &broken).error(""), "bad-object", 3, "not a list of [x, y]");
    let set = with_file("a.json", &json!({"shapes": [{"label": "cat", "points": square(0)}]}));
    assert_says(&set.image("b.png").write("b.json", "{\n\"version\": ").error(""), "bad-json", 2, "truncated");
}

#[test]
fn via_finds_the_attribute_that_is_the_class() {
    let region = |shape: Value, attributes: Value| json!({"shape_attributes": shape, "region_attributes": attributes});
    let ellipse =
        json!({"name": "ellipse", "cx": 50, "cy": 50, "rx": 20, "ry": 10, "theta": std::f64::consts::FRAC_PI_2});
    let polygon = json!({"name": "polygon", "all_points_x": [0, 10, 10], "all_points_y": [0, 0, 20]});
    let file = |first: Value, second: Value| json!({"a.png9": {"filename": "a.png", "regions": {"0": region(ellipse.clone(), first), "1": region(polygon.clone(), second)}}});
    let export =
        file(json!({"note": "Tom", "Type": "2", "good": {"sharp": true}}), json!({"note": "Rex", "Type": "dog"}));
    let project = json!({"_via_settings": {}, "_via_img_metadata": export, "_via_attributes": {"region": {"Type": {"options": {"2": "cat"}}}}});
    let dataset = with_file("project.json", &project).open("project.json");
    assert_eq!(boxes(&dataset.train), [(0, [40, 30, 60, 70]), (1, [0, 0, 10, 20])]);
    assert_eq!((warnings(&dataset), dataset.classes), (vec!["class-inferred"], vec!["cat".into(), "dog".into()]));

    let dataset = with_file("via.json", &file(json!({}), json!({}))).open("");
    assert_eq!((warnings(&dataset), dataset.classes), (vec!["classes-unnamed"], vec!["object".into()]));
    assert_says(
        &with_file("via.json", &file(json!({"kind": "cat"}), json!({}))).error(""),
        "bad-object",
        2,
        "has no class",
    );
}

/// Paints `count` pixels from pixel `start`, with a repeated run, literal values, and two more repeated runs.
fn brush(start: u32, count: u32) -> Vec<u8> {
    let mut bits = BitWriter::endian(Vec::new(), BigEndian);
    let mut write =
        |fields: &[(u32, u32)]| fields.iter().for_each(|&(width, value)| bits.write_var(width, value).unwrap());
    write(&[(32, 80_000), (5, 7), (4, 2), (4, 3), (4, 7), (4, 15)]);
    write(&[(1, 1), (2, 3), (16, 4 * start - 1), (8, 0)]);
    write(&[(1, 0), (2, 0), (3, 3), (8, 0), (8, 0), (8, 0), (8, 200)]);
    write(&[(1, 1), (2, 2), (8, 4 * count - 5), (8, 255)]);
    write(&[(1, 1), (2, 3), (16, 80_000 - 4 * (start + count) - 1), (8, 0)]);
    bits.byte_align().unwrap();
    bits.into_writer()
}

#[test]
fn label_studio_turns_a_box_about_its_corner_and_uses_one_annotation() {
    let turned = json!({"x": 25, "y": 10, "width": 20, "height": 20, "rotation": 90});
    let mut labelled = turned.clone();
    labelled["labels"] = json!(["cat", "dog"]);
    let results = json!([
        {"id": "a", "type": "rectangle", "from_name": "box", "value": turned},
        {"id": "a", "type": "labels", "value": labelled},
        {"id": "b", "value": {"format": "rle", "rle": brush(20 * 200 + 30, 12), "brushlabels": ["dog"]}},
    ]);
    let annotations =
        json!([{"result": results, "ground_truth": true}, {"result": []}, {"result": [], "was_cancelled": true}]);
    let tasks = json!([{"data": {"image": "s3://bucket/a.png?signature=1"}, "annotations": annotations}, {"data": {"image": "b.png"}, "annotations": []}]);
    let dataset = with_file("export.json", &tasks).open("export.json");
    assert_eq!(boxes(&dataset.train), [(0, [30, 10, 50, 50]), (1, [30, 20, 42, 21])]);
    assert_eq!(areas(&dataset), [None, Some(12)]);
    for words in ["no annotation was submitted for 1 task", "several annotations", "first of several classes"] {
        assert!(dataset.warnings.iter().any(|warning| warning.message.contains(words)), "{words}");
    }

    let minimal = json!([{"image": "a.png", "annotator": 1, "annotation_id": 1, "box": [turned], "label": [labelled]}]);
    assert_eq!(boxes(&with_file("min.json", &minimal).open("").train), [(0, [30, 10, 50, 50])]);
}

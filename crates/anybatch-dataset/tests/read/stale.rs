//! Configurations, paths and folders that do not quite describe the data beside them.

use anybatch_dataset::Format;
use serde_json::json;

use crate::scratch::{Scratch, assert_says, sizes, warnings};
use crate::voc;

const ROW: &str = "1 0.5 0.5 0.2 0.4";

fn with_two_splits() -> Scratch {
    let set = Scratch::new();
    set.image("images/train/a.png")
        .write("labels/train/a.txt", ROW)
        .image("images/val/b.png")
        .write("labels/val/b.txt", ROW);
    set
}

#[test]
fn a_configuration_gives_what_it_has_and_the_folder_gives_the_rest() {
    for (config, said) in [
        ("names: [cat, dog]", "config-ignored"),
        ("train: /gone/one\nval: /gone/two\nnames: cat, dog", "config-ignored"),
        ("train: images/train\nval: images/val\nnames: [cat, dog]\nnc: 80", "config-ignored"),
    ] {
        let dataset = with_two_splits().write("data.yaml", config).open("");
        assert_eq!(
            (sizes(&dataset), warnings(&dataset), dataset.classes),
            ([1, 1, 0], vec![said], vec!["cat".into(), "dog".into()]),
            "{config}"
        );
    }
    let set = with_two_splits();
    assert_eq!(
        set.write("data.yaml", "train: images/train\nval: images/val")
            .write("classes.txt", "cat\ndog")
            .open("")
            .classes,
        ["cat", "dog"]
    );
    assert_says(&set.write("data.yaml", "train: gone\nval: images/val\nnc: 2").error(""), "missing-path", 1, "`gone`");

    let set = Scratch::new();
    set.write("data.yaml", "train: train\nnc: 1")
        .image("train/a.png")
        .write("train/a.xml", voc::xml(&voc::object("cat")));
    let dataset = set.open("");
    assert_eq!((dataset.format, warnings(&dataset)), (Format::Voc, vec!["config-ignored"]));
}

#[test]
fn stray_pictures_are_left_out_and_backgrounds_are_kept() {
    for (folder, is_kept) in [
        ("all", false),
        ("originals/images", false),
        ("train/masks", false),
        ("images/train/masks", false),
        ("masks/train", false),
        ("runs/detect/train", false),
        ("negatives", true),
        ("images/train/day2", true),
    ] {
        let dataset = with_two_splits().write("classes.txt", "cat\ndog").image(&format!("{folder}/c.png")).open("");
        assert_eq!(
            (sizes(&dataset), warnings(&dataset)),
            ([1 + usize::from(is_kept), 1, 0], vec!["image-unlabelled"]),
            "{folder}"
        );
    }
    let set = with_two_splits();
    assert_eq!(
        sizes(&set.write("data.yaml", "train: images/train\nnc: 2").image("images/train/masks/a.png").open("")),
        [1, 0, 0]
    );
}

fn listing(names: &[&str]) -> String {
    let images: Vec<_> = names.iter().enumerate().map(|(id, name)| json!({"id": id, "file_name": name})).collect();
    let annotation = json!({"image_id": 0, "category_id": 1, "bbox": [1, 2, 30, 40]});
    json!({"images": images, "annotations": [annotation], "categories": [{"id": 1, "name": "cat"}]}).to_string()
}

#[test]
fn images_are_looked_for_one_by_one_but_never_guessed() {
    let set = Scratch::new();
    set.write("labels.json", listing(&["a.png", "b.png", "c%20d.png"]))
        .image("a.png")
        .image("images/monday/b.png")
        .image("images/c d.png");
    assert_eq!(sizes(&set.open("")), [3, 0, 0]);
    assert_says(&set.image("images/tuesday/b.png").error(""), "missing-image", 1, "`b.png`");

    let set = Scratch::new();
    assert_eq!(sizes(&set.write("labels.json", listing(&["a.png"])).image("holiday photos/a.png").open("")), [1, 0, 0]);
}

#[test]
fn a_missing_image_is_not_replaced_by_a_mask_or_a_drawing() {
    let set = Scratch::new();
    set.write("labels.json", listing(&["a.png", "b.png"])).image("masks/train/a.png").image("masks/train/b.png");
    assert_says(&set.error(""), "missing-image", 1, "none was found");
    set.image("images/a.png").image("images/drawn/a.png").image("images/drawn/b.png");
    assert_says(&set.error(""), "missing-image", 1, "`b.png`");

    let set = Scratch::new();
    set.write("labels.json", listing(&["a.png", "0a1b2c3d-b_c.png"])).image("train/a.png").image("val/b c.png");
    assert_eq!(sizes(&set.open("")), [1, 1, 0]);
}

#[test]
fn a_renamed_split_is_found_and_another_folder_does_not_stand_in() {
    let set = with_two_splits();
    set.write("data.yaml", "train: [images/train, images/train_extra]\nnc: 2");
    assert_says(&set.error(""), "missing-path", 1, "train_extra");
    set.write("data.yaml", "train: images/train2017\nval: images/train2017\nnames: [person, bicycle]");
    let dataset = set.write("classes.txt", "cat\ndog").open("");
    assert_eq!((sizes(&dataset), dataset.classes), ([1, 1, 0], vec!["cat".into(), "dog".into()]));
    assert_eq!(sizes(&set.write("data.yaml", "train: images/train\nval: images/valid\nnc: 2").open("")), [1, 1, 0]);
}

#[test]
fn a_table_with_an_unknown_header_is_not_taken_for_one_without() {
    let set = Scratch::new();
    set.image("a.png")
        .write("boxes.csv", "label,x_center,y_center,w,h,filename,width,height\ncat,20,20,10,10,a.png,200,100");
    assert_says(&set.error(""), "unknown-format", None, "header");
}

#[test]
fn a_folder_of_images_finds_its_labels_beside_it() {
    let set = Scratch::new();
    set.image("val2017/a.png").write("annotations/instances_val2017.json", listing(&["a.png"]));
    set.image("train2017/b.png").write("annotations/instances_train2017.json", listing(&["b.png"]));
    let dataset = set.open("val2017");
    assert_eq!((sizes(&dataset), dataset.train.sample(0).path), ([1, 0, 0], &*set.path("val2017/a.png")));
}

#[test]
fn a_bare_ampersand_is_itself() {
    let set = Scratch::new();
    assert_eq!(
        set.image("a.png").write("a.xml", voc::xml(&voc::object("R&D &amp; &#65;"))).open("").classes,
        ["R&D & A"]
    );
}

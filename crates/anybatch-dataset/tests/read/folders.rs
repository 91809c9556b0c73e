//! Folders that people arranged themselves, and those that hold too much or too little.

use crate::scratch::{Scratch, assert_says, boxes, sizes, warnings};
use crate::{coco, voc, yolo};

const ROW: &str = "0 0.5 0.5 0.2 0.4";

#[test]
fn an_unrecognised_folder_is_described() {
    let set = Scratch::new();
    set.image("a.jpg").image("b.jpg").write("a.json", r#"{"objects": [{"classTitle": "cat"}]}"#);
    assert_says(&set.error(""), "unknown-format", None, "2 images (a.jpg), 1 Supervisely file (a.json)");
    assert_says(&set.write("elsewhere/a.txt", ROW).error(""), "unknown-format", None, "beside the image");
}

#[test]
fn two_datasets_in_one_folder_are_refused() {
    let set = coco::with_json(&coco::instances());
    assert_eq!(warnings(&set.write("converted/a.txt", ROW).open("")), ["labels-unused"]);
    assert_says(&set.image("converted/a.png").error(""), "several-datasets", None, "YOLO labels and images of its own");

    let set = Scratch::new();
    set.image("images/a.png").write("old/a.xml", voc::xml(&voc::object("cat"))).write("new/a.xml", voc::xml(""));
    assert_says(&set.error(""), "several-datasets", None, "both this file and");
}

#[test]
fn labels_that_no_split_names_are_accounted_for() {
    let set = yolo::with_rows(ROW);
    set.image("test/images/b.png").write("test/labels/b.txt", ROW).write("README.txt", "Version 1");
    let dataset = set.open("");
    assert_eq!(
        (warnings(&dataset), &dataset.warnings[0].file),
        (vec!["labels-unused"], &set.path("test/labels/b.txt"))
    );
}

#[test]
fn each_of_labelimgs_folders_has_its_own_order_of_names() {
    let set = Scratch::new();
    for (folder, names) in [("train", "cat\ndog"), ("val", "dog\ncat")] {
        set.image(&format!("{folder}/a.png")).write(&format!("{folder}/classes.txt"), names);
        set.write(&format!("{folder}/a.txt"), format!("{ROW}\n1 0.5 0.5 1 1"));
    }
    let dataset = set.open("");
    assert_eq!(boxes(&dataset.val), [(1, [80, 30, 120, 70]), (0, [0, 0, 200, 100])]);
    let dataset = set.write("data.yaml", "train: train\nval: val\nnames: [cat, dog]").open("");
    assert_says(&dataset.warnings[0], "class-renamed", None, "`dog` is class 0 here, but 1");
}

#[test]
fn label_folders_may_have_other_names() {
    for (image, labels) in [("img/a.png", "label/a.txt"), ("images/a.png", "annotations/a.txt"), ("a.png", "a.png.txt")]
    {
        let dataset = Scratch::new().image(image).write(labels, ROW).open("");
        assert_eq!((sizes(&dataset), dataset.train.objects().len()), ([1, 0, 0], 1));
    }
}

#[test]
fn names_that_look_alike_and_copied_boxes_are_pointed_out() {
    let objects = ["Red car", "red_car", "red_car"].map(voc::object).concat();
    let dataset = Scratch::new().image("a.png").write("a.xml", voc::xml(&objects)).open("");
    assert_eq!((warnings(&dataset), dataset.train.objects().len()), (vec!["duplicate-box", "class-lookalike"], 3));
}

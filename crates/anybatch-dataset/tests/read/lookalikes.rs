//! Folders in which something else could be taken for the images, the splits or the names.

use serde_json::json;

use crate::scratch::{Scratch, assert_says, boxes, sizes, warnings};
use crate::{coco, voc};

const ROW: &str = "0 0.5 0.5 0.2 0.4";

fn with_images_in(folders: &[&str]) -> Scratch {
    let set = Scratch::new();
    for folder in folders {
        set.image(&format!("{folder}/a.png")).image(&format!("{folder}/b.png"));
    }
    set.write("mine/train.json", coco::instances().to_string());
    set
}

#[test]
fn images_of_the_same_names_elsewhere_are_not_taken() {
    for other in ["old_train", "train", "data/train", "mine/train_masks"] {
        let set = with_images_in(&["mine/images", other]);
        assert_eq!(set.open("mine").train.sample(0).path, set.path("mine/images/a.png"), "{other}");
    }
    let set = with_images_in(&["for_eval/images", "old_val/train"]);
    let dataset = set.write("for_eval/train.json", coco::instances().to_string()).open("for_eval");
    assert_eq!(dataset.train.sample(0).path, set.path("for_eval/images/a.png"));
    let error = with_images_in(&["mine/train_rgb", "mine/train_depth"]).error("mine");
    assert_says(&error, "several-datasets", None, "both");
}

#[test]
fn a_missing_image_is_not_replaced_by_its_namesake() {
    let set = Scratch::new();
    set.image("train/a.png").image("train/b.png");
    for split in ["train", "valid"] {
        set.write(&format!("{split}/_annotations.coco.json"), coco::instances().to_string());
    }
    assert_eq!(set.error("").code, "missing-image");

    let mut json = coco::instances();
    json["images"] = json!([{"id": 1, "file_name": "C:/one/a.png"}, {"id": 2, "file_name": "C:/two/a.png"}]);
    let refusal = crate::scratch::open(&coco::with_json(&json).path("")).unwrap_err();
    assert_eq!(refusal.findings[0].code, "missing-image");
}

#[test]
fn lists_divide_a_flat_folder_wherever_they_lie() {
    for (train, val, line) in [
        ("train.txt", "val.txt", "#"),
        ("splits/train2017.txt", "splits/val2017.txt", "./images/#.png"),
        ("autosplit_train.txt", "autosplit_val.txt", r"images\#.png annotations\#.xml"),
    ] {
        for (ending, labels) in [("txt", ROW.to_owned()), ("xml", voc::xml(&voc::object("cat")))] {
            let set = Scratch::new();
            for stem in ["a", "b", "c"] {
                set.image(&format!("images/{stem}.png")).write(&format!("labels/{stem}.{ending}"), &labels);
            }
            set.write(train, format!("{}\n{}", line.replace('#', "a"), line.replace('#', "c")));
            let dataset = set.write(val, line.replace('#', "b")).open("");
            assert_eq!((sizes(&dataset), dataset.val.sample(0).path), ([2, 1, 0], &*set.path("images/b.png")));
        }
    }
}

#[test]
fn lists_of_names_that_could_number_a_class_in_two_ways_are_refused() {
    let set = Scratch::new();
    set.image("a.png").write("a.txt", ROW).write("obj.names", "cat\n\ndog\nbird");
    assert_says(&set.error(""), "bad-config", 2, "blank");
    set.write("obj.names", "cat\ndog").write("coco.names", "person\ncar");
    assert_says(&set.error(""), "bad-config", None, "coco.names");
}

#[test]
fn keypoints_are_not_taken_for_a_polygon() {
    let set = Scratch::new();
    set.image("images/train/a.png").write("labels/train/a.txt", format!("{ROW} .45 .45 2 .55 .55 2"));
    let refusal = crate::scratch::open(&set.path("")).unwrap_err();
    assert_says(&refusal.findings[0], "bad-row", 1, "keypoints");
    set.write("data.yaml", "train: images/train\nnames: [cat]\nkpt_shape: [2, 3]");
    assert_eq!(boxes(&set.open("images/train").train), [(0, [80, 30, 120, 70])]);
}

#[test]
fn cvats_turned_boxes_are_the_same_in_each_export() {
    let mut json = coco::instances();
    json["annotations"][0]["bbox"] = json!([70, 40, 60, 20]);
    json["annotations"][0]["attributes"] = json!({"occluded": false, "rotation": 90.0});
    assert_eq!(boxes(&coco::with_json(&json).open("").train), [(1, [90, 20, 110, 80])]);
    let object = "<object><name>cat</name><bndbox><xmin>70</xmin><ymin>40</ymin><xmax>130</xmax><ymax>60</ymax></bndbox>\
                  <attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes></object>";
    let dataset = Scratch::new().image("a.png").write("a.xml", voc::xml(object)).open("");
    assert_eq!(boxes(&dataset.train), [(0, [90, 20, 110, 80])]);
}

#[test]
fn a_table_cannot_hide_a_shifted_row_or_another_size_and_may_name_splits() {
    let set = Scratch::new();
    let table = |rows: &str| {
        let header = "filename,width,height,class,xmin,ymin,xmax,ymax,split\na.png,200,100,cat,1,2,30,40,train";
        set.image("a.png").image("b.png").write("boxes.csv", format!("{header}\nb.png,200,100,cat,1,2,3,4,val\n{rows}"))
    };
    assert_eq!(sizes(&table("").open("")), [1, 1, 0]);
    assert_says(&table("a.png,200,100,cat,10,5,20,60,80,").error(""), "bad-row", 4, "10 fields");
    assert_says(&table("a.png,400,200,cat,10,20,60,80,train").error(""), "size-mismatch", 4, "400x200");
}

#[test]
fn images_without_labels_and_garbled_names_are_pointed_out() {
    let set = Scratch::new();
    set.image("train/a.png").write("train/a.xml", voc::xml(&voc::object("cat"))).image("val/b.png");
    assert_eq!(warnings(&set.open("")), ["image-unlabelled"]);
    let set = Scratch::new();
    set.image("a.png").write("a.txt", ROW).write("classes.txt", b"\xc3\xa8\n\xb9\xb7");
    assert_eq!(warnings(&set.open("")), ["encoding-guessed"]);
}

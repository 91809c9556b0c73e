//! One COCO, CVAT or CSV file that lists the images of several splits.

use serde_json::json;

use crate::scratch::{Scratch, assert_says, sizes, warnings};

const HEADER: &str = "filename,class,xmin,ymin,xmax,ymax";

/// `file` is COCO, CVAT or CSV by its extension, and gives each image a cat.
fn listing(file: &str, images: &[&str]) -> Scratch {
    let set = Scratch::new();
    let (mut entries, mut objects, mut rows) = (Vec::new(), Vec::new(), vec![HEADER.to_owned()]);
    let mut elements = Vec::new();
    for (id, name) in images.iter().enumerate() {
        elements.push(format!("<image name='{name}'><box label='cat' xtl='10' ytl='20' xbr='40' ybr='60'/></image>"));
        set.image(name);
        entries.push(json!({"id": id, "file_name": name}));
        objects.push(json!({"image_id": id, "category_id": 1, "bbox": [10, 20, 30, 40]}));
        rows.push(format!("{name},cat,10,20,40,60"));
    }
    let coco = json!({"images": entries, "categories": [{"id": 1, "name": "cat"}], "annotations": objects});
    let text = match file.rsplit('.').next() {
        Some("json") => coco.to_string(),
        Some("xml") => format!("<annotations>{}</annotations>", elements.concat()),
        _ => rows.join("\n"),
    };
    set.write(file, text);
    set
}

#[test]
fn the_images_folders_give_the_splits() {
    for file in ["labels.json", "labels.csv", "annotations.xml", "trainval.json", "train_val.csv"] {
        let set = listing(file, &["images/train/a.png", "images/train/b.png", "images/val2017/a.png"]);
        for given in ["", file] {
            let dataset = set.open(given);
            assert_eq!((sizes(&dataset), warnings(&dataset)), ([2, 1, 0], vec!["split-inferred"]), "{file}");
            assert_eq!(dataset.val.sample(0).path, set.path("images/val2017/a.png"));
            assert_says(&dataset.warnings[0], "split-inferred", None, "train 2 images, val 1 image");
        }
    }
}

#[test]
fn folders_that_divide_nothing_are_not_splits() {
    for images in [["val/a.png", "val/b.png"], ["test/day/a.png", "test/night/a.png"], ["bus/a.png", "train/a.png"]] {
        let dataset = listing("labels.json", &images).open("");
        assert_eq!((sizes(&dataset), warnings(&dataset)), ([2, 0, 0], vec![]), "{images:?}");
    }
}

#[test]
fn a_file_named_for_one_split_stays_whole() {
    for file in ["lvis_v1_val.json", "train.csv"] {
        let dataset = listing(file, &["train2017/a.png", "val2017/b.png"]).open(file);
        assert_eq!(sizes(&dataset), [2, 0, 0]);
        assert_says(&dataset.warnings[0], "split-inferred", None, "kept together");
    }
}

#[test]
fn a_tables_backgrounds_go_with_their_folder() {
    let set = listing("labels.csv", &["train/a.png", "val/a.png"]);
    assert_eq!(sizes(&set.image("val/empty.png").open("")), [1, 2, 0]);
}

#[test]
fn a_split_column_decides_and_its_doubtful_values_are_named() {
    let set = listing("labels.csv", &["train/a.png", "val/a.png"]);
    let with_row = |image: &str, split: &str| {
        let rows = format!("{HEADER},split\ntrain/a.png,cat,1,2,30,40,train\n{image},cat,5,6,30,40,{split}");
        set.write("labels.csv", rows)
    };
    let dataset = with_row("val/a.png", "train").open("");
    assert_eq!((sizes(&dataset), warnings(&dataset)), ([2, 0, 0], vec![]));
    assert_says(&with_row("val/a.png", "holdout").open("").warnings[0], "split-inferred", 3, "go into train");
    assert_says(&with_row("train/a.png", "val").error(""), "bad-row", 3, "in val here, but in train on line 2");
}

//! Past a limit there is a refusal. Without the limit, each of these would take all memory or never end.

use std::fs::File;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::scratch::{Scratch, assert_says, open};
use crate::{coco, voc, yolo};

const ROW: &str = "0 0.5 0.5 0.2 0.4\n";

#[test]
fn pixels() {
    let mut png = Vec::new();
    png::Encoder::new(&mut png, 30_000, 30_000).write_header().unwrap().write_chunk(png::chunk::IDAT, &[0; 9]).unwrap();
    assert_says(&yolo::with_rows(ROW).write("train/images/a.png", png).error(""), "over-limit", None, "30000x30000");
}

#[test]
fn objects_and_vertices() {
    assert_says(&yolo::with_rows("x\n".repeat(500_001)).error(""), "over-limit", None, "500001 objects");
    assert_says(&yolo::with_rows("0 ".repeat(2_000_003)).error(""), "bad-row", 1, "1000001 vertices");
}

#[test]
fn files_that_are_huge_or_endless() {
    let set = yolo::with_rows("");
    let labels = set.path("train/labels/a.txt");
    File::create(&labels).unwrap().set_len(1 << 40).unwrap();
    assert_says(&set.error(""), "over-limit", None, "1099511627776 bytes");
    std::fs::remove_file(&labels).unwrap();
    symlink("/dev/zero", &labels).unwrap();
    assert_says(&set.error(""), "unreadable-file", None, "not a regular file");
}

#[test]
fn yaml_aliases_and_nesting() {
    let doubling = (1..60).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1));
    for start in [format!("a0: &a0 [x]\n{}", doubling.collect::<String>()), format!("a: {}\n", "[".repeat(100_000))] {
        assert_eq!(
            yolo::with_rows(ROW).write("data.yaml", start + "train: train\nnames: [a]").error("").code,
            "bad-config"
        );
    }
}

#[test]
fn xml_entities() {
    let text = format!("<!DOCTYPE a [<!ENTITY e '{}'>]>{}", "x".repeat(1 << 15), voc::xml(&"&e;".repeat(1 << 20)));
    assert_says(&Scratch::new().image("a.png").write("a.xml", text).error(""), "over-limit", None, "entities");
}

#[test]
fn json_nesting() {
    let mut json = coco::instances();
    json["annotations"][0]["segmentation"] = json!("deep");
    let text = json.to_string().replace("\"deep\"", &format!("{}1{}", "[".repeat(1 << 20), "]".repeat(1 << 20)));
    assert_eq!(coco::with_json(&json).write("labels.json", text).error("").code, "bad-mask");
}

#[test]
fn links_that_double_at_each_level() {
    let set = yolo::with_rows(ROW);
    for level in 0..60 {
        set.write(&format!("../{level}/note"), "");
        for name in ["left", "right"] {
            symlink(set.path(&format!("../{}", level + 1)), set.path(&format!("../{level}/{name}"))).unwrap();
        }
    }
    symlink(set.path("../0"), set.path("train/images/more")).unwrap();
    assert_eq!(open(&set.path("")).unwrap_err().findings[0].code, "over-limit");
}

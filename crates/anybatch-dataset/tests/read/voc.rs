use anybatch_dataset::Role;

use crate::scratch::{Scratch, assert_says, boxes, sizes, warnings};

pub(crate) const BNDBOX: &str = "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>30</xmax><ymax>40</ymax></bndbox>";

pub(crate) fn object(name: &str) -> String {
    format!("<object><name>{name}</name>{BNDBOX}</object>")
}

/// `body` begins on line 2.
pub(crate) fn xml(body: &str) -> String {
    format!("<annotation>\n{body}\n</annotation>")
}

fn with_ids(ids: &[&str]) -> Scratch {
    let set = Scratch::new();
    for id in ids {
        set.image(&format!("JPEGImages/{id}.jpg")).write(&format!("Annotations/{id}.xml"), xml(&object("cat")));
    }
    set
}

#[test]
fn lists_give_the_splits() {
    let cases: [(&[(&str, &str)], _); 8] = [
        (&[], [4, 0, 0]),
        (&[("train", "a\nb"), ("val", "c"), ("trainval", "a\nb\nc"), ("test", "d.1 x")], [2, 1, 1]),
        (&[("trainval", "a\nb\nc"), ("test", "d.1 x")], [3, 1, 0]),
        (&[("train", "a\nb\nc"), ("val", ""), ("trainval", "a\nb\nc"), ("test", "d.1 x")], [3, 1, 0]),
        (&[("trainval", "a\nb\nc\nd.1 x"), ("val", "c")], [3, 1, 0]),
        (&[("trainval", "a\nb\nc\nd.1 x"), ("train", "c")], [1, 3, 0]),
        (&[("train", "a.jpg\r\nb\r\n\r\nc "), ("test", "d.1 x")], [3, 0, 1]),
        (&[("default", "a\nb\nc\nd.1 x"), ("cat_val", "a 1")], [4, 0, 0]),
    ];
    for (lists, expected) in cases {
        let set = with_ids(&["a", "b", "c", "d.1 x"]);
        for (name, ids) in lists {
            set.write(&format!("ImageSets/Main/{name}.txt"), ids);
        }
        let dataset = set.open("");
        assert_eq!((sizes(&dataset), warnings(&dataset)), (expected, vec![]), "{lists:?}");
    }
}

#[test]
fn lists_that_disagree_with_the_files_are_reported() {
    let set = with_ids(&["a", "b", "c"]);
    let dataset = set.write("ImageSets/Main/train.txt", "a").open("");
    assert_eq!(warnings(&dataset), ["labels-unused"; 2]);
    assert_says(&dataset.warnings[1], "labels-unused", None, "c.xml");
    assert_says(&set.write("ImageSets/Main/val.txt", "b\nz").error(""), "missing-path", 2, "z.xml");
}

#[test]
fn classes_follow_the_label_list_and_lose_no_name() {
    let set = with_ids(&["a"]);
    set.write("Annotations/a.xml", xml(&["dog", "cat", "ant", "ant"].map(object).concat()));
    assert_eq!(set.open("").classes, ["ant", "cat", "dog"]);

    let dataset = set.write("labels.txt", "BACKGROUND\r\ndog \r\n\r\nfox\r\ncat\r\n").open("");
    assert_eq!(dataset.classes, ["dog", "fox", "cat", "ant"]);
    assert_eq!(dataset.train.objects().iter().map(|object| object.class).collect::<Vec<_>>(), [0, 2, 3, 3]);
    assert_says(&dataset.warnings[0], "class-unlisted", None, "`ant` is not listed but is the class of 2 objects");
}

#[test]
fn objects_are_read_as_written_without_their_parts() {
    let body = format!(
        "<size><width>0</width><height></height></size><object><part><name>head</name>{BNDBOX}</part>\
         <name> a &amp; b </name><difficult>1</difficult>\
         <bndbox><ymax>8,0</ymax><xmax> 7.0 </xmax><ymin>2</ymin><xmin>1</xmin></bndbox></object>"
    );
    let dataset =
        with_ids(&["a"]).write("Annotations/a.xml", format!("\n<?xml version='1.0'?>{}", xml(&body))).open("");
    assert_eq!((boxes(&dataset.train), dataset.classes), (vec![(0, [1, 2, 7, 8])], vec!["a & b".to_owned()]));
    assert_eq!(dataset.train.objects()[0].role, Role::Difficult);
}

#[test]
fn a_bad_annotation_is_named_with_its_line() {
    let fractions = BNDBOX.replace("0<", "<").replace("n>1", "n>0.1").replace("n>2", "n>0.2").replace("x>3", "x>0.3");
    for (body, code, line, words) in [
        (object("cat").replace("30", "wide"), "bad-object", 2, "<xmax> is `wide`"),
        (object("cat").replace("<ymin>20</ymin>", ""), "bad-object", 2, "no <ymin>"),
        (object(""), "bad-object", 2, "no <name>"),
        ("\n<object><name>cat</name></object>".into(), "bad-object", 3, "no <bndbox>"),
        ("<object>".into(), "bad-xml", 3, "object"),
        (
            "<size><width>400</width><height>200</height></size>".to_owned() + &object("cat"),
            "size-mismatch",
            2,
            "200x100",
        ),
        (object("cat").replace(BNDBOX, &fractions.replace("x>4", "x>0.4")), "wrong-units", 2, "fractions"),
    ] {
        assert_says(&with_ids(&["a", "b"]).write("Annotations/a.xml", xml(&body)).error(""), code, line, words);
    }
}

#[test]
fn deep_nesting_is_an_error() {
    let set = with_ids(&["a", "b"]);
    assert_eq!(set.write("Annotations/a.xml", xml(&"<a>".repeat(200_000))).error("").code, "bad-xml");
}

#[test]
fn the_filename_element_is_a_second_choice() {
    let set = with_ids(&["a", "b"]);
    let naming = |name: &str| xml(&format!("<filename>{name}</filename>{}", object("cat")));
    set.write("Annotations/b.xml", naming("a.jpg")).write("Annotations/c.xml", naming(r"C:\photos\z.png"));
    let dataset = set.image("JPEGImages/z.png").open("");
    let paths: Vec<_> = dataset.train.samples().map(|sample| sample.path.to_owned()).collect();
    assert_eq!(paths, ["a.jpg", "b.jpg", "z.png"].map(|name| set.path("JPEGImages").join(name)));

    std::fs::remove_file(set.path("JPEGImages/b.jpg")).unwrap();
    assert_eq!(set.error("").file, set.path("Annotations/b.xml"));
}

#[test]
fn an_image_without_an_annotation_is_a_background() {
    let dataset = with_ids(&["a"]).image("JPEGImages/b.jpg").image("SegmentationClass/a.png").open("");
    assert_eq!((sizes(&dataset), warnings(&dataset)), ([2, 0, 0], vec!["image-unlabelled"]));
}

use anybatch_dataset::{Format, Role};

use crate::scratch::{Scratch, assert_says, boxes, sizes, warnings};

const HEADER: &str = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf,IsInside";

pub(crate) fn with_rows(rows: &str) -> Scratch {
    let set = Scratch::new();
    set.image("a.jpg").write("boxes.csv", format!("{HEADER}\n{rows}"));
    set
}

#[test]
fn spreadsheets_may_spell_it_their_way() {
    for text in [
        format!("sep=;\r\n{}\r\na;cat;0,1;0,3;0,2;0,4;FALSE;\r\n;;;;;;;\r\n", HEADER.replace(',', ";")),
        format!("{}\na\tcat\t1E-01\t.3\t0.2\t0.4", HEADER.replace(',', "\t").to_lowercase()),
        format!("Boxes of May,,\n\n{HEADER}\n\"a.jpg\", cat ,\"0,1\",\"0,3\",\"0,2\",\"0,4\",,\n{HEADER}\n"),
        ",YMax,YMin,XMax,XMin,Label Name,Image ID\n0,0.4,0.2,0.3,0.1,cat,a".to_owned(),
    ] {
        let dataset = with_rows("").write("boxes.csv", &text).open("");
        assert_eq!(
            (dataset.format, boxes(&dataset.train), &dataset.classes[..]),
            (Format::OpenImages, vec![(0, [20, 20, 60, 40])], &["cat".into()][..]),
            "{text}"
        );
    }
}

#[test]
fn a_bad_row_is_named_with_its_line() {
    for (row, code, words) in [
        ("a,cat,0,1,0,3,0,2,0,4,,", "bad-row", "12 fields, and the header has 8"),
        ("a,cat,0.1,0.3,0.2", "bad-row", "ymax is ``"),
        ("a,,0.1,0.3,0.2,0.4", "bad-row", "no class"),
        ("a,cat,0.1,0.3,0.2,0.4,maybe", "bad-row", "`maybe`"),
        ("a,\"cat,0.1,0.3,0.2,0.4\na,cat,0.1,0.3,0.2,0.4", "bad-csv", "close its quote"),
        ("1.23E+15,cat,0.1,0.3,0.2,0.4", "missing-image", "spreadsheet"),
    ] {
        assert_says(&with_rows(&format!("a,cat,0.5,0.6,0.5,0.6\r\n\n{row}\n")).error(""), code, 4, words);
    }
}

#[test]
fn machine_ids_get_their_names_and_groups_are_crowds() {
    let set = with_rows("a,/m/1,0,1,0,1,1\na,/m/2,0,1,0,0.5,-1\na,/m/3,0,0.5,0,1,0\n");
    let dataset = set.write("class-descriptions.csv", "/m/1,Mouse\n/m/2,Mouse\n/m/9,Unused\n").open("");
    assert_eq!(
        (warnings(&dataset), &dataset.classes[..]),
        (vec!["classes-unnamed"], &["/m/3", "Mouse (/m/1)", "Mouse (/m/2)"].map(String::from)[..])
    );
    let objects: Vec<_> = dataset.train.objects().iter().map(|object| (object.class, object.role)).collect();
    assert_eq!(objects, [(1, Role::Crowd), (2, Role::Ordinary), (0, Role::Ordinary)]);
}

#[test]
fn pytorch_ssds_files_share_one_class_map_and_win_over_the_whole_ones() {
    let (set, header) = (Scratch::new(), "ImageID,LabelName,XMin,XMax,YMin,YMax,id,ClassName");
    set.write(
        "sub-train-annotations-bbox.csv",
        format!("{header}\na,/m/1,0,1,0,1,/m/1,Apple\na,/m/2,0,1,0,0.5,/m/2,Pear"),
    );
    set.write("sub-test-annotations-bbox.csv", format!("{header}\nb,/m/2,0,1,0,1,/m/2,Pear"));
    set.write("train-annotations-bbox.csv", format!("{HEADER}\nz,/m/7,0,1,0,1"));
    let dataset = set.image("train/a.jpg").image("train/of another download.jpg").image("test/b.jpg").open("");
    assert_eq!((sizes(&dataset), boxes(&dataset.val)), ([1, 1, 0], vec![(1, [0, 0, 200, 100])]));
    assert_eq!(warnings(&dataset), ["image-unlabelled", "labels-unused"]);
}

use crate::scratch::{Scratch, assert_says, boxes, sizes, warnings};

const ROW: &str = "1 0.5 0.5 0.2 0.4\n";
const BOX: (u32, [i32; 4]) = (1, [80, 30, 120, 70]);

pub(crate) fn with_rows(rows: impl AsRef<[u8]>) -> Scratch {
    let set = Scratch::new();
    set.write("data.yaml", "train: train/images\nnames: [cat, dog]\n");
    set.image("train/images/a.png").write("train/labels/a.txt", rows);
    set
}

#[test]
fn rows_are_read_however_they_are_spelled() {
    let utf16: Vec<u8> = format!("\u{feff}{ROW}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let spellings = [
        ROW,
        "1,0.5,0.5,0.2,0.4",
        "1, 0.5, 0.5, 0.2, 0.4,",
        "1\t0.5\t0.5\t0.2\t0.4",
        "\u{feff}\r\n  1.0   .5 5e-1 0.2 0.4 \r\n\r\n",
        "1 0,5 0,5 0,2 0,4",
        "1;0,5;0,5;0,2;0,4",
        "\"1\",\"0.5\",\"0.5\",\"0.2\",\"0.4\"",
        "# class x y w h\n1 0.5 0.5 0.2 0.4 # a dog",
        "1 0.4 0.3 0.6 0.5 0.5 0.7",
        "1 0.4,0.3 0.6,0.3 0.6,0.7 0.4,0.7",
    ];
    for rows in spellings.map(str::as_bytes).into_iter().chain([&utf16[..]]) {
        let dataset = with_rows(rows).open("");
        assert_eq!((boxes(&dataset.train), warnings(&dataset)), (vec![BOX], vec![]), "{}", rows.escape_ascii());
    }
}

#[test]
fn a_bad_row_is_named_with_its_line_and_value() {
    for (row, code, words) in [
        ("2 0.5 0.5 0.2 0.2", "class-out-of-range", "class 2 is outside the known range, 0 to 1"),
        ("-1 0.5 0.5 0.2 0.2", "class-out-of-range", "class -1"),
        ("0.5 0.5 0.5 0.2 0.2", "bad-row", "not a whole number"),
        ("cow 0.5 0.5 0.2 0.2", "bad-row", "`cow` is neither a number nor"),
        ("0 nan 0.5 0.2 0.2", "bad-row", "`nan` is not a number"),
        ("0 0.5 0.5 0.2", "bad-row", "4 fields"),
        ("0 0,5 0,5 0,2", "bad-row", "4 fields"),
        ("0 0.5 0.5 0.2 0.2 0.9", "bad-row", "6 fields"),
        ("0 100 50 40 40", "wrong-units", "pixels"),
    ] {
        let set = with_rows(format!("{ROW}\n{row}\n"));
        let error = set.error("");
        assert_says(&error, code, 3, words);
        assert_eq!(error.file, set.path("train/labels/a.txt"));
    }
}

#[test]
fn boxes_are_repaired_with_a_warning() {
    for (rows, kept, codes) in [
        ("0 0.5 0.5 1.02 0.4", vec![(0, [0, 30, 200, 70])], vec!["box-clipped"]),
        ("0 0.5 0.5 1.000002 0.4", vec![(0, [0, 30, 200, 70])], vec![]),
        ("1 0.5 0.5 -0.2 0.4", vec![BOX], vec!["corners-swapped"]),
        ("0 0.5 0.5 0 0.4", vec![], vec!["box-without-area"]),
        ("0 1.3 0.5 0.2 0.4", vec![], vec!["box-without-area"]),
        (&ROW.repeat(2), vec![BOX], vec!["duplicate-box"]),
    ] {
        let dataset = with_rows(rows).open("");
        assert_eq!((boxes(&dataset.train), warnings(&dataset), dataset.train.len()), (kept, codes, 1), "{rows}");
    }
}

#[test]
fn keypoints_are_not_taken_for_a_polygon() {
    let set = with_rows("1 0.5 0.5 0.2 0.4 0.1 0.1 2 0.9 0.9 2");
    set.write("data.yaml", "train: train/images\nnc: 2\nkpt_shape: [2, 3]");
    assert_eq!(boxes(&set.open("").train), [BOX]);
}

#[test]
fn paths_from_elsewhere_are_found_beside_the_file() {
    for paths in [
        "train: ../train/images",
        "train: /content/drive/set-1/train/images/",
        r"train: C:\Users\me\set\train\images",
        "path: /home/other/pets\ntrain: train/images",
        "path: ../datasets/pets\ntrain: [train/images]",
        "train: ../training/images",
    ] {
        let set = with_rows(ROW);
        let dataset = set.write("data.yaml", format!("{paths}\nnames: [cat, dog]")).open("data.yaml");
        assert_eq!((boxes(&dataset.train), warnings(&dataset)), (vec![BOX], vec!["path-relocated"]), "{paths}");
    }
}

#[test]
fn a_missing_split_is_not_replaced_by_another() {
    let set = Scratch::new();
    set.image("images/a.png").write("labels/a.txt", ROW);
    set.write("data.yaml", "nc: 2\ntrain: images\nval: ../valid/images");
    let dataset = set.open("");
    assert_eq!(sizes(&dataset), [1, 0, 0]);
    assert_says(&dataset.warnings[0], "missing-path", 3, "`../valid/images`");

    let dataset = set.write("data.yaml", "nc: 2\ntrain: images\nval:\ntest: ../test/images").open("");
    assert_eq!((sizes(&dataset), warnings(&dataset)), ([1, 0, 0], vec!["missing-path"]));
}

#[test]
fn download_scripts_are_never_run() {
    let set = Scratch::new();
    let trace = set.path("ran");
    for script in ["touch '{}'", "!!python/object/apply:os.system [\"touch '{}'\"]"] {
        let script = script.replace("{}", &trace.to_string_lossy());
        set.write("data.yaml", format!("train: images\nnc: 1\ndownload: {script}"));
        assert_says(&set.error(""), "missing-path", 1, "`download` is never run");
        assert!(!trace.exists());
    }
}

#[test]
fn names_keep_their_spelling_and_their_numbers() {
    let set = with_rows(ROW);
    let classes = |names: &str| set.write("data.yaml", format!("train: train/images\n{names}")).open("").classes;
    assert_eq!(classes("names: [no, 007, 1.50]"), ["no", "007", "1.50"]);
    assert_eq!(classes("names:\n  1: 犬\n  '0': on\nnc: 2"), ["on", "犬"]);
    assert_eq!(classes("nc: 2"), ["0", "1"]);

    for (names, words) in [
        ("names: [a, null]", "class 1 has no name"),
        ("names:\n  0:a\n  1:b", "one text"),
        ("names: {0:a}", "`0:a`"),
        ("names: {a: 0}", "no class's number"),
    ] {
        let error = set.write("data.yaml", format!("train: train/images\n{names}")).error("");
        assert!(error.code == "bad-config" && error.message.contains(words), "{error}");
    }
}

#[test]
fn lists_choose_images_and_name_those_missing() {
    let set = with_rows(ROW);
    set.image("train/images/b.png").write("train/labels/b.txt", ROW);
    set.write("data.yaml", "train: train.txt\nnc: 2").write("train.txt", ".\\train\\images\\a.PNG\r\n");
    let dataset = set.open("");
    assert_eq!((boxes(&dataset.train), warnings(&dataset)), (vec![BOX], vec!["labels-unused"]));

    set.write("train.txt", "train/images/a.png\ntrain/images/c.png");
    assert_says(&set.error(""), "missing-image", 2, "c.png");
    assert_says(&set.write("train.txt", "").error(""), "no-images", 1, "train.txt");
}

#[test]
fn unlabelled_images_are_backgrounds_and_unused_labels_are_reported() {
    let set = with_rows(ROW);
    set.image("train/images/b.png").image("train/images/c.png").write("train/labels/c.txt", "");
    let dataset = set.write("train/labels/lost.txt", ROW).write("train/labels/classes.txt", "cat\ndog").open("");
    assert_eq!((sizes(&dataset), boxes(&dataset.train)), ([3, 0, 0], vec![BOX]));
    assert_eq!(warnings(&dataset), ["labels-unused"]);
    assert_eq!(dataset.warnings[0].file, set.path("train/labels/lost.txt"));

    std::fs::rename(set.path("train/labels"), set.path("train/boxes")).unwrap();
    assert_says(&set.error(""), "no-labels", None, "train/labels/a.txt");
}

#[test]
fn a_folder_needs_no_configuration() {
    let set = Scratch::new();
    set.image("a.b.png").write("a.b.txt", ROW);
    let dataset = set.open("");
    assert_eq!((boxes(&dataset.train), warnings(&dataset)), (vec![BOX], vec!["classes-unnamed"]));

    set.write("classes.txt", b"caf\xe9\r\ndog\r\n").image("validation/b.png").write("validation/b.txt", ROW);
    let dataset = set.open("");
    assert_eq!(sizes(&dataset), [1, 1, 0]);
    assert_eq!(dataset.classes, ["café", "dog"]);
    assert_eq!(set.open("validation").classes, dataset.classes);
}

#[test]
fn a_configuration_does_not_make_its_project_a_dataset() {
    let set = with_rows(ROW);
    assert_eq!(set.open("").folders, [set.path("")]);
    set.write("../pets.yaml", "path: set\ntrain: train/images\nnc: 2");
    assert_eq!(set.open("../pets.yaml").folders, [set.path("train")]);
}

#[test]
fn what_is_no_dataset_is_refused() {
    let set = Scratch::new();
    set.image("a.png").write("notes.txt", "to do");
    assert_says(&set.error(""), "unknown-format", None, "1 image (a.png)");
    assert_says(&set.error("notes.txt"), "unknown-format", None, "notes.txt");
    assert_says(&set.error("typo"), "missing-path", None, "typo");
    set.write("a.yaml", "train: .\nnc: 1").write("b.yaml", "train: .\nnc: 2");
    assert_says(&set.error(""), "several-datasets", None, "b.yaml");
}

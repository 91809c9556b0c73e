//! YOLO rows with more than a number and a box.

use crate::scratch::{assert_says, boxes, warnings};
use crate::yolo::with_rows;

const BOX: [i32; 4] = [80, 30, 120, 70];

#[test]
fn scores_and_track_ids_are_named_and_are_no_polygon() {
    for (rows, said) in
        [("1 0.5 0.5 0.2 0.4 0.93", 1), ("1 0.5 0.5 0.2 0.4 0.93 1", 2), ("1 0.5 0.5 0.2 0.4 0.93 17", 2)]
    {
        let dataset = with_rows(rows).open("");
        assert_eq!((boxes(&dataset.train), dataset.train.masks()), (vec![(1, BOX)], 0), "{rows}");
        assert_eq!(warnings(&dataset), vec!["part-ignored"; said], "{rows}");
    }
    let dataset = with_rows("1 0.4 0.3 0.6 0.3 0.6 0.7 0.93").open("");
    assert_eq!(
        (boxes(&dataset.train), dataset.train.masks(), warnings(&dataset)),
        (vec![(1, BOX)], 1, vec!["part-ignored"])
    );
    // An angle or a track id, and a track id before the box.
    for row in ["1 0.5 0.5 0.2 0.4 45", "1 7 0.5 0.5 0.2 0.4"] {
        assert_says(&with_rows(row).error(""), "bad-row", 1, "6 fields");
    }
}

#[test]
fn undeclared_keypoints_are_refused_in_every_spelling() {
    for points in [
        "0.45 0.4 0.55 0.6",
        "0.45 0.4 0 0",
        "-1 -1 -1 -1",
        "0.45 0.4 1 0.55 0.6 1",
        "0.45 0.4 0.9 0.55 0.6 0.8",
        "0.45 0.4 2",
    ] {
        let set = with_rows(format!("1 0.5 0.5 0.2 0.4 {points}\n0 0.5 0.5 0.3 0.4 {points}"));
        assert_says(&set.error(""), "bad-row", 1, "a box with keypoints");
        let dataset = set.write("data.yaml", "train: train/images\nnc: 2\nkpt_shape: [2, 2]").open("");
        assert_eq!((boxes(&dataset.train)[0], warnings(&dataset)), ((1, BOX), vec!["part-ignored"]), "{points}");
    }
}

#[test]
fn keypoints_of_large_objects_show_in_their_flags_or_their_crossings() {
    for points in ["0.3 0.3 0.7 0.7 0.3 0.7 0.7 0.3", "0.3 0.3 1 0.7 0.7 1", "0.3 0.3 0.9 0.7 0.7 0.8 0.3 0.7 0.9 0.95"]
    {
        assert_says(&with_rows(format!("1 0.5 0.5 0.6 0.7 {points}")).error(""), "bad-row", 1, "a box with keypoints");
    }
}

#[test]
fn small_and_rotated_polygons_are_not_taken_for_keypoints() {
    for rows in [
        "1 0.45 0.45 0.55 0.45 0.55 0.55 0.45 0.55",
        "1 0.4 0.5 0.5 0.4 0.6 0.5 0.5 0.6\n0 0.1 0.2 0.2 0.1 0.3 0.2 0.2 0.3",
    ] {
        assert_eq!(with_rows(rows).open("").train.masks(), rows.lines().count(), "{rows}");
    }
}

#[test]
fn a_class_may_be_its_name_or_a_number_from_a_map_with_gaps() {
    let set = with_rows("sea lion 0.5 0.5 0.2 0.4\n7 0.5 0.5 0.2 0.2");
    let dataset = set.write("data.yaml", "train: train/images\nnames: {7: dog, 1: sea lion}").open("");
    assert_eq!(
        (boxes(&dataset.train), dataset.classes),
        (vec![(0, BOX), (1, [80, 40, 120, 60])], vec!["sea lion".into(), "dog".into()])
    );
    assert_says(
        &set.write("train/labels/a.txt", "0 0.5 0.5 0.2 0.4").error(""),
        "class-out-of-range",
        1,
        "numbers, 1, 7",
    );
    set.write("data.yaml", "train: train/images")
        .write("train/labels/a.txt", "dog 0.5 0.5 0.2 0.4\ncat 0.5 0.5 0.2 0.4");
    assert_eq!(set.open("").classes, ["cat", "dog"]);
}

//! KITTI, VisDrone and DOTA.

use anybatch_dataset::{Format, Role};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::every_format::{round_trip, saved};
use crate::scratch::{Scratch, assert_says, boxes, sizes, warnings};

const KITTI_ROW: &str = "Car 0.00 0 -1.57 20.00 15.00 60.00 45.00 1.5 1.6 3.9 0.5 1.7 13.2 -1.6";
/// Those of VisDrone's classes that are first in both orders.
const NAMES: [&str; 2] = ["pedestrian", "people"];

fn row(format: Format, class: usize, [x1, y1, x2, y2]: [i32; 4]) -> String {
    match format {
        Format::Kitti => {
            format!("{} 0.00 0 -10 {x1}.00 {y1}.00 {x2}.00 {y2}.00 -1 -1 -1 -1000 -1000 -1000 -10\n", NAMES[class])
        }
        Format::VisDrone => format!("{x1},{y1},{},{},1,{},0,1,\n", x2 - x1, y2 - y1, class + 1),
        _ => format!("{x2} {y1} {x2} {y2} {x1} {y2} {x1}.0 {y1}.0 {} 0\n", NAMES[class]),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 90, rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn rows_come_back_however_they_are_saved(
        kind in 0..3_usize,
        way in 0..7_usize,
        drawn in prop::collection::vec((0..2_usize, 0..100, 0..50, 3..100, 3..50), 1..5),
    ) {
        let (format, images, labels, header) = [
            (Format::Kitti, "training/image_2", "training/label_2", ""),
            (Format::VisDrone, "VisDrone2019-DET-train/images", "VisDrone2019-DET-train/annotations", ""),
            (Format::Dota, "train/images", "train/labelTxt", "imagesource:GoogleEarth\ngsd:null\n"),
        ][kind];
        let drawn: Vec<_> = drawn.into_iter().map(|(class, x, y, w, h)| (class, [x, y, x + w, y + h])).collect();
        let text: String = drawn.iter().map(|&(class, xyxy)| row(format, class, xyxy)).collect();
        let set = Scratch::new();
        set.image(&format!("{images}/1.png")).write(&format!("{labels}/1.txt"), saved(way, &format!("{header}{text}")));
        let dataset = set.image(&format!("{images}/2.png")).write(&format!("{labels}/2.txt"), header).open("");
        let read: Vec<_> = boxes(&dataset.train).into_iter().map(|(class, xyxy)| (&*dataset.classes[class as usize], xyxy)).collect();
        prop_assert_eq!(read, drawn.iter().map(|&(class, xyxy)| (NAMES[class], xyxy)).collect::<Vec<_>>());
        prop_assert_eq!((dataset.format, sizes(&dataset)), (format, [2, 0, 0]));
    }
}

fn roles(set: &Scratch) -> Vec<Role> {
    set.open("").train.objects().iter().map(|object| object.role).collect()
}

#[test]
fn ignored_regions_have_no_class_and_survive_conversion() {
    let set = Scratch::new();
    let dont_care = "DontCare -1 -1 -10 0 0 10 10 -1 -1 -1 -1000 -1000 -1000 -10";
    let dataset = set.image("images/a.png").write("labels/a.txt", format!("{KITTI_ROW}\n{dont_care}")).open("");
    assert_eq!((&dataset.classes[..], warnings(&dataset)), (&["Car".to_owned()][..], vec!["part-ignored"]));
    assert_eq!(roles(&set), [Role::Ordinary, Role::Ignored]);
    assert_eq!(round_trip(&dataset).train, dataset.train);

    set.write("labels/a.txt", "9,9,9,9,1,4,0,0\n9,9,9,8,0,4,0,0\n9,9,9,7,0,0,0,0\n9,9,9,6,0,11,0,0");
    assert_eq!(roles(&set), [Role::Ordinary, Role::Crowd, Role::Ignored, Role::Ignored]);
    set.write("labels/a.txt", "9 0 20 9 9 20 0 9 small vehicle 1\n9 0 20 9 9 20 0 8 ship");
    assert_eq!(
        (roles(&set), set.open("").classes),
        (vec![Role::Difficult, Role::Ordinary], vec!["ship".into(), "small vehicle".into()])
    );
}

#[test]
fn a_damaged_file_is_named_and_does_not_change_the_format() {
    let set = Scratch::new();
    for name in ["a", "b", "c"] {
        set.image(&format!("images/{name}.png")).write(&format!("labels/{name}.txt"), KITTI_ROW);
    }
    assert_says(&set.write("labels/a.txt", &KITTI_ROW[..40]).error(""), "bad-row", 1, "not a row of kitti labels");
}

#[test]
fn a_spreadsheets_error_is_no_comment_and_its_empty_rows_are_no_rows() {
    let set = Scratch::new();
    set.image("images/a.png").write("annotations/a.txt", "9,9,9,9,1,4,0,0\n,,,,,,,\n# checked");
    assert_eq!(roles(&set), [Role::Ordinary]);
    assert_says(&set.write("annotations/a.txt", "9,9,9,9,1,4,0,0\n#N/A,9,9,9,1,4,0,0").error(""), "bad-row", 2, "#N/A");
}

#[test]
fn kittis_test_list_is_of_other_images_and_a_split_without_labels_is_named() {
    let set = Scratch::new();
    for (name, list) in [("000000", "train"), ("000001", "val")] {
        set.image(&format!("training/image_2/{name}.png")).write(&format!("training/label_2/{name}.txt"), KITTI_ROW);
        set.write(&format!("ImageSets/{list}.txt"), name)
            .write(&format!("training/calib/{name}.txt"), "P0: 7 0 6 0 0 7");
    }
    let dataset = set.image("testing/image_2/000009.png").write("ImageSets/test.txt", "000000\n000001").open("");
    assert_eq!(
        (sizes(&dataset), warnings(&dataset)),
        ([1, 1, 0], vec!["labels-unused", "part-ignored", "image-unlabelled"])
    );
}

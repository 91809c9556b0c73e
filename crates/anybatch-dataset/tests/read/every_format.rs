//! What must hold alike in every format.

use anybatch_dataset::{Dataset, Inspection, Options, coco, inspect};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::scratch::{Scratch, open, warnings};
use crate::writers::{Boxed, FORMATS, Splits, TOOL_FORMATS, contents, intended, written};

const CAT: Boxed = (0, [10.0, 20.0, 30.0, 40.0]);
const ELAN: Boxed = (2, [50.0, 20.0, 90.0, 80.0]);

pub(crate) fn saved(way: usize, text: &str) -> Vec<u8> {
    let crlf = text.replace('\n', "\r\n");
    match way {
        0 => text.into(),
        1 => format!("\u{feff}{crlf}").into(),
        2 => format!("\u{feff}{crlf}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        3 => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        4 => encoding_rs::WINDOWS_1252.encode(&crlf).0.into(),
        5 => text.replace('\n', "\r").into(),
        _ => format!("\n{}\n\n", text.replace('\n', "\n\n")).into(),
    }
}

fn plain(text: &str) -> Vec<u8> {
    text.into()
}

fn splits() -> impl Strategy<Value = Splits> {
    let boxed = (0..3_usize, 0..1000, 0..500, 20..1000, 20..500).prop_map(|(class, x, y, width, height)| {
        (class, [x, y, x + width, y + height].map(|side| f64::from(side) / 10.0))
    });
    // A table cannot show where the images are by backgrounds alone.
    let images =
        (prop::collection::vec(boxed.clone(), 1..4), prop::collection::vec(prop::collection::vec(boxed, 0..4), 0..3))
            .prop_map(|(first, rest)| [vec![first], rest].concat());
    [images.clone(), images]
}

/// Written as COCO beside the same images, and read again.
pub(crate) fn round_trip(dataset: &Dataset) -> Dataset {
    let copy = Scratch::new();
    for (name, split) in dataset.splits().into_iter().filter(|(_, split)| !split.is_empty()) {
        let (paths, mut json) = (split.samples().map(|sample| sample.path.display().to_string()), Vec::new());
        coco::write(&mut json, split, &paths.collect::<Vec<_>>(), &dataset.classes).unwrap();
        copy.write(&format!("{name}.json"), json);
    }
    copy.open("")
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn the_same_data_reads_the_same_however_it_is_saved(splits in splits(), format in select([&FORMATS[..], &TOOL_FORMATS].concat()), way in 0..7_usize) {
        let set = written(format, &splits, |text| saved(way, text));
        let dataset = set.open("");
        prop_assert_eq!(contents(&dataset), intended(&splits));
        let again = round_trip(&dataset);
        prop_assert_eq!((again.splits(), &again.classes), (dataset.splits(), &dataset.classes));
    }
}

fn with_train(format: &str, train: Vec<Vec<Boxed>>) -> Scratch {
    written(format, &[train, vec![vec![CAT]]], plain)
}

fn inspected(set: &Scratch) -> Inspection {
    inspect(&set.path(""), &Options::default())
}

fn errors(inspection: &Inspection) -> Vec<&'static str> {
    inspection.findings.iter().filter(|finding| finding.is_error()).map(|finding| finding.code).collect()
}

#[test]
fn boxes_are_repaired() {
    let train = vec![vec![(0, [150.0, 20.0, 204.0, 40.0]), (0, [30.0, 40.0, 10.0, 20.0]), (0, [5.0, 5.0, 5.0, 9.0])]];
    for format in FORMATS {
        let dataset = with_train(format, train.clone()).open("");
        assert_eq!(
            contents(&dataset),
            intended(&[vec![vec![(0, [150.0, 20.0, 200.0, 40.0]), CAT]], vec![vec![CAT]]]),
            "{format}"
        );
        assert_eq!(warnings(&dataset), ["box-clipped", "corners-swapped", "box-without-area"], "{format}");
    }
}

#[test]
fn a_bad_object_costs_only_itself_and_never_makes_a_background() {
    let bad = (0, [f64::NAN, 20.0, 30.0, 40.0]);
    for format in FORMATS {
        let set = with_train(format, vec![vec![CAT, bad, ELAN], vec![bad]]);
        let refusal = open(&set.path("")).unwrap_err();
        let lines = refusal.findings.iter().filter(|finding| finding.is_error()).map(|error| {
            std::fs::read_to_string(&error.file)
                .unwrap()
                .lines()
                .nth(error.line.unwrap() as usize - 1)
                .unwrap()
                .contains("NaN")
        });
        assert_eq!(lines.collect::<Vec<_>>(), [true; 2], "{format}: {refusal}");
        let dataset = inspected(&set).accept(true).unwrap();
        assert_eq!(contents(&dataset), intended(&[vec![vec![CAT, ELAN]], vec![vec![CAT]]]), "{format}");
    }
}

#[test]
fn a_bad_image_costs_only_itself() {
    for format in FORMATS {
        let set = with_train(format, vec![vec![CAT], vec![ELAN], vec![ELAN]]);
        let whole = std::fs::read(set.path("train/photo 0é1.jpg")).unwrap();
        set.write("train/photo 0é1.jpg", &whole[..whole.len() / 2]);
        std::fs::remove_file(set.path("train/photo 0é2.jpg")).unwrap();
        let inspection = inspected(&set);
        let mut codes: Vec<_> = inspection.findings.iter().map(|finding| finding.code).collect();
        codes.sort_unstable();
        // Only a label file shows that a YOLO image is missing.
        assert_eq!(
            codes,
            [if format == "yolo" { "labels-unused" } else { "missing-image" }, "truncated-image"],
            "{format}"
        );
        assert_eq!(
            contents(&inspection.accept(true).unwrap()),
            intended(&[vec![vec![CAT]], vec![vec![CAT]]]),
            "{format}"
        );
    }
}

#[test]
fn the_wrong_units_are_an_error() {
    for format in FORMATS {
        let takes_fractions = ["yolo", "open-images", "pytorch-ssd"].contains(&format);
        let xyxy = if takes_fractions { CAT.1.map(|side| side * 200.0) } else { CAT.1.map(|side| side / 200.0) };
        assert_eq!(errors(&inspected(&with_train(format, vec![vec![(0, xyxy)]]))), ["wrong-units"], "{format}");
    }
}

#[test]
fn corners_where_a_size_belongs_are_an_error() {
    let corners =
        [[120.0, 10.0, 190.0, 50.0], [20.0, 60.0, 60.0, 90.0], [10.0, 10.0, 40.0, 30.0], [150.0, 70.0, 180.0, 95.0]];
    let as_coco = corners.map(|[x1, y1, x2, y2]| (0, [x1, y1, x1 + x2, y1 + y2]));
    let as_yolo = corners.map(|[x1, y1, x2, y2]| (0, [x1 - x2 / 2.0, y1 - y2 / 2.0, x1 + x2 / 2.0, y1 + y2 / 2.0]));
    for (format, boxes) in [("coco", as_coco), ("yolo", as_yolo)] {
        let set = written(format, &[vec![boxes.to_vec()], vec![vec![boxes[0]]]], plain);
        assert_eq!(errors(&inspected(&set)), ["corners-for-size"], "{format}");
        assert!(inspected(&set).accept(true).is_err());
    }
}

#[test]
fn a_damaged_split_cannot_be_skipped() {
    for (format, file) in
        [("coco", "valid/_annotations.coco.json"), ("cvat", "valid.xml"), ("csv", "valid/_annotations.csv")]
    {
        let set = with_train(format, vec![vec![CAT]]);
        set.write(file, &std::fs::read(set.path(file)).unwrap()[..25]);
        assert_eq!(inspected(&set).accept(true).unwrap_err().findings[0].file, set.path(file));
    }
}

#[test]
fn a_class_that_only_val_has_is_pointed_out() {
    for format in FORMATS {
        assert_eq!(warnings(&with_train(format, vec![vec![ELAN]]).open("")), ["class-untrained"], "{format}");
    }
}

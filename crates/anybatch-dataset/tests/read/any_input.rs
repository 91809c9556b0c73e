//! Whatever is done to a file, opening either refuses with an error or keeps the compact form's invariants.

use anybatch_dataset::Severity;
use image::ImageFormat;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::scratch::{Scratch, encoded, open};
use crate::{coco, cvat, images, masks, tables, tfrecord, voc, writers, yolo};

/// A valid dataset, and the file to damage.
fn subject(kind: usize) -> (Scratch, &'static str) {
    let set = yolo::with_rows("1 0.5 0.5 0.2 0.4\n0 0.1 0.1 0.9 0.1 0.5 0.8\n");
    let image = match kind {
        0 => return (set, "train/labels/a.txt"),
        1 => return (set, "data.yaml"),
        2 => return (coco::with_json(&coco::instances()), "labels.json"),
        3 => {
            let set = Scratch::new();
            set.image("a.png").write("a.xml", voc::xml(&voc::object("cat")));
            return (set, "a.xml");
        }
        4 => images::turned_jpeg(),
        8 => return (masks::with_every_form(), "labels.json"),
        9 => return (tfrecord::with_shard(&[tfrecord::record(0)]), "label_map.pbtxt"),
        10 => return (tables::with_rows("a,cat,0.1,0.3,0.2,0.4,0,0\n"), "boxes.csv"),
        11 => {
            return (
                cvat::with_shapes("<ellipse label='cat' cx='50' cy='50' rx='20' ry='10' rotation='9'/>"),
                "annotations.xml",
            );
        }
        13..=16 => {
            let (format, file) = [
                ("labelme", "train/photo 0é0.json"),
                ("via", "train/via_region_data.json"),
                ("create-ml", "train/labels.json"),
                ("label-studio", "train/project-1.json"),
            ][kind - 13];
            let images = vec![vec![(0, [10.0, 20.0, 30.0, 40.0])]];
            return (writers::written(format, &[images.clone(), images], |text| text.into()), file);
        }
        12 => images::tiff(),
        _ => encoded([ImageFormat::Png, ImageFormat::WebP, ImageFormat::Bmp][kind - 5], "a"),
    };
    set.write("train/images/a.png", image);
    (set, "train/images/a.png")
}

fn damage() -> impl Strategy<Value = Vec<u8>> {
    let tokens = &["", "-", "9", "e99", "e-99", "e308", "99999999999", ",", "\"", "\n", "é", "[", "null", "<", "*a"];
    prop_oneof![select(tokens).prop_map(Vec::from), prop::collection::vec(any::<u8>(), 0..4)]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn damage_never_breaks_the_invariants(
        kind in 0..17_usize,
        edits in prop::collection::vec((any::<Index>(), 0..3_usize, damage()), 1..3),
    ) {
        let (set, file) = subject(kind);
        let mut bytes = std::fs::read(set.path(file)).unwrap();
        for (place, removed, inserted) in edits {
            // An image's header is all that is parsed.
            let start = place.index(bytes.len().min(if (4..8).contains(&kind) { 80 } else { usize::MAX }) - removed);
            bytes.splice(start..start + removed, inserted);
        }
        match open(&set.write(file, bytes).path("")) {
            Err(refusal) => prop_assert_eq!(refusal.findings[0].severity, Severity::Error),
            Ok(dataset) => for sample in dataset.train.samples() {
                for object in sample.objects {
                    let [left, top, right, bottom] = object.xyxy;
                    prop_assert!(0.0 <= left && left < right && right <= sample.size.width as f32);
                    prop_assert!(0.0 <= top && top < bottom && bottom <= sample.size.height as f32);
                    prop_assert!((object.class as usize) < dataset.classes.len());
                }
            },
        }
    }
}

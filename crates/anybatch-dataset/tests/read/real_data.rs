//! Public datasets, kept outside the repository.

use std::io::Write;
use std::path::{Path, PathBuf};

use anybatch_dataset::{Dataset, Format, Role, Size};

use crate::scratch::{Scratch, open, warnings};

fn shared_data() -> Option<PathBuf> {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    if !data.is_dir() {
        assert!(std::env::var_os("CI").is_none(), "CI needs {}", data.display());
        // The test harness would swallow `eprintln!`.
        std::io::stderr().write_all(format!("SKIPPED: there is no {}\n", data.display()).as_bytes()).unwrap();
        return None;
    }
    Some(data)
}

fn read(path: &Path) -> Dataset {
    open(path).unwrap_or_else(|refusal| panic!("{refusal}"))
}

#[test]
fn images_and_objects_are_all_found() {
    let Some(data) = shared_data() else { return };
    let (none, football) = ((0, 0), [(24, 570), (8, 188), (1, 24)]);
    for (name, format, classes, counts) in [
        // Train and val each have one more box, with no area.
        ("bccd-voc", Format::Voc, 3, [(205, 2804), (87, 1137), (72, 945)]),
        ("football-yolo", Format::Yolo, 4, football),
        ("football-yolo/data.yaml.upstream", Format::Yolo, 4, football),
        ("football-yolo/valid/images", Format::Yolo, 4, [(8, 188), none, none]),
        ("coco-tiny", Format::Coco, 80, [(50, 470), (27, 224), none]),
        ("coco-tiny/annotations/instances_train2017.json", Format::Coco, 80, [(50, 470), none, none]),
        ("datumaro-samples/coco_dataset/coco_instances", Format::Coco, 3, [(1, 1), (1, 2), none]),
        ("datumaro-samples/open_images_dataset/v6", Format::OpenImages, 2, [(2, 1), none, (1, 1)]),
        ("datumaro-samples/voc_dataset/voc_dataset1", Format::Voc, 2, [(1, 2), none, (1, 0)]),
        ("datumaro-samples/yolo_dataset/labels", Format::Yolo, 10, [(1, 2), (1, 2), none]),
        ("datumaro-samples/yolo_dataset/strict", Format::Yolo, 10, [(1, 2), none, none]),
        ("datumaro-samples/roboflow_dataset/coco", Format::Coco, 2, [(2, 2), (1, 2), none]),
        ("datumaro-samples/roboflow_dataset/voc", Format::Voc, 2, [(2, 2), (1, 2), none]),
        ("datumaro-samples/roboflow_dataset/yolo", Format::Yolo, 2, [(2, 2), (1, 2), none]),
    ] {
        let dataset = read(&data.join(name));
        let found = [&dataset.train, &dataset.val, &dataset.test].map(|split| (split.len(), split.objects().len()));
        assert_eq!((dataset.format, dataset.classes.len(), found), (format, classes, counts), "{name}");
    }
}

#[test]
fn only_the_known_quirks_are_reported() {
    let Some(data) = shared_data() else { return };
    assert_eq!(warnings(&read(&data.join("bccd-voc"))), ["box-without-area"; 2]);
    assert_eq!(warnings(&read(&data.join("football-yolo"))), ["path-relocated"; 3]);
    let coco = read(&data.join("coco-tiny"));
    assert_eq!(warnings(&coco), ["class-untrained"]);
    assert_eq!(coco.val.objects().iter().filter(|object| object.role == Role::Crowd).count(), 5);
}

#[test]
fn one_set_is_the_same_in_every_format() {
    let Some(data) = shared_data() else { return };
    let objects = |name: &str| {
        let dataset = read(&data.join("multi-format").join(name));
        let mut objects = Vec::new();
        for sample in dataset.train.samples() {
            objects.extend(sample.objects.iter().map(|object| {
                let tenths = object.xyxy.map(|side| (side * 10.0).round() as i32);
                (sample.path.to_owned(), dataset.classes[object.class as usize].clone(), tenths)
            }));
        }
        objects.sort();
        objects
    };
    let original = objects("pascalvoc_format");
    assert_eq!(original.len(), 10);
    for name in
        ["imagenet_format", "coco_format_v1", "coco_format_v2/instances_v2.json", "yolo_format", "openimages_format"]
    {
        assert_eq!(objects(name), original, "{name}");
    }
    assert_eq!(open(&data.join("multi-format")).unwrap_err().findings[0].code, "several-datasets");
}

#[test]
fn tfrecord_masks() {
    let Some(data) = shared_data() else { return };
    let dataset = open(&data.join("tfrecord-masks")).unwrap();
    assert_eq!((dataset.format, &dataset.classes[..]), (Format::Tfrecord, &["speaker076".into(), "cup026".into()][..]));
    let speakers = dataset.train.objects().iter().filter(|object| object.class == 0).count();
    assert_eq!((dataset.train.len(), dataset.train.masks(), speakers), (32, 49, 24));
    assert_eq!(warnings(&dataset), ["class-renamed"; 2]);
    let refusal = open(&data.join("multi-format/tfrecord_format")).unwrap_err();
    assert_eq!((refusal.findings.len(), refusal.findings[5].code), (6, "missing-image"));
}

#[test]
fn odd_images_have_their_sizes_and_orientations() {
    let Some(data) = shared_data() else { return };
    let set = Scratch::new();
    for entry in std::fs::read_dir(data.join("odd-images")).unwrap().map(Result::unwrap) {
        set.write(entry.file_name().to_str().unwrap(), std::fs::read(entry.path()).unwrap());
    }
    let dataset = set.write("hopper.txt", "0 0.5 0.5 0.2 0.2").open("");
    assert_eq!(dataset.train.len(), 20);
    for sample in dataset.train.samples() {
        let stem = sample.path.file_stem().unwrap().to_str().unwrap();
        let orientation = stem.rsplit('_').next().unwrap().parse().unwrap_or(1);
        let (width, height) = image::image_dimensions(sample.path).unwrap();
        let upright = if orientation >= 5 { Size::new(height, width) } else { Size::new(width, height) };
        assert_eq!((sample.orientation, sample.size), (orientation, upright), "{stem}");
    }
}

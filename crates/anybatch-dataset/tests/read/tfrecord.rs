//! TFRecord shards, written here byte by byte.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use anybatch_dataset::{Dataset, Options, Refusal, Role};
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use image::ImageFormat;
use png::{BitDepth, ColorType};
use proptest::prelude::*;

use crate::masks::outlines;
use crate::scratch::{Scratch, assert_says, boxes, encoded, sizes, warnings};

const MAP: &str = "item { id: 1 name: 'cat' }\nitem { id: 3 name: 'dog' }";
const MASK: Option<([u32; 4], u64)> = Some(([20, 10, 60, 50], 1600));

type Record = BTreeMap<&'static str, Vec<u8>>;

fn varint(value: u64) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value >> 7)].concat() }
}

fn field(number: u8, payload: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2], &varint(payload.len() as u64)[..], payload].concat()
}

fn bytes(values: &[&[u8]]) -> Vec<u8> {
    field(1, &values.iter().flat_map(|value| field(1, value)).collect::<Vec<_>>())
}

fn floats(values: &[f32]) -> Vec<u8> {
    field(2, &field(1, &values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>()))
}

fn integers(values: &[u64]) -> Vec<u8> {
    field(3, &field(1, &values.iter().flat_map(|&value| varint(value)).collect::<Vec<_>>()))
}

fn mask_pixels(left: u32) -> impl Iterator<Item = bool> {
    (0..200 * 100).map(move |index| (left..60).contains(&(index % 200)) && (10..50).contains(&(index / 200)))
}

/// `inside` is one pixel's bytes, and `outside` another's. One-bit pixels are packed.
fn mask_png(left: u32, colour: ColorType, depth: BitDepth, [outside, inside]: [&[u8]; 2]) -> Vec<u8> {
    let mut data: Vec<u8> = mask_pixels(left).flat_map(|is_in| if is_in { inside } else { outside }).copied().collect();
    if depth == BitDepth::One {
        data = data.chunks(8).map(|bits| bits.iter().fold(0, |byte, bit| byte << 1 | bit)).collect();
    }
    let mut png = Vec::new();
    let mut encoder = png::Encoder::new(&mut png, 200, 100);
    encoder.set_color(colour);
    encoder.set_depth(depth);
    encoder.set_palette(&[0, 0, 0, 128, 0, 0][..]);
    encoder.write_header().unwrap().write_image_data(&data).unwrap();
    png
}

fn grey_mask(left: u32) -> Vec<u8> {
    bytes(&[&mask_png(left, ColorType::Grayscale, BitDepth::Eight, [&[0], &[1]])])
}

/// A dog, in an image of its own.
pub(crate) fn record(number: usize) -> Record {
    Record::from([
        ("image/encoded", bytes(&[&encoded(ImageFormat::Jpeg, &format!("{number}~"))])),
        ("image/object/bbox/xmin", floats(&[0.1])),
        ("image/object/bbox/ymin", floats(&[0.1])),
        ("image/object/bbox/xmax", floats(&[0.3])),
        ("image/object/bbox/ymax", floats(&[0.5])),
        ("image/object/class/label", integers(&[3])),
        ("image/object/class/text", bytes(&[b"dog"])),
        ("image/object/mask", grey_mask(20)),
    ])
}

fn changed(changes: &[(&'static str, Vec<u8>)]) -> Record {
    record(0).into_iter().chain(changes.iter().cloned()).collect()
}

fn payload(record: &Record) -> Vec<u8> {
    let entry = |(name, feature): (&&str, &Vec<u8>)| field(1, &[field(1, name.as_bytes()), field(2, feature)].concat());
    field(1, &record.iter().flat_map(entry).collect::<Vec<_>>())
}

fn framed(payload: &[u8]) -> Vec<u8> {
    let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_left(17).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (payload.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), payload, &checksum(payload)].concat()
}

fn shard(records: &[Record]) -> Vec<u8> {
    records.iter().flat_map(|record| framed(&payload(record))).collect()
}

pub(crate) fn with_shard(records: &[Record]) -> Scratch {
    let set = Scratch::new();
    set.write("label_map.pbtxt", MAP).write("data", shard(records));
    set
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn open_cached(set: &Scratch) -> Result<Dataset, Refusal> {
    let cache = set.path("").with_file_name("cache");
    anybatch_dataset::open(&set.path(""), &Options { masks: true, cache: Some(&cache), ..Options::default() })
}

fn cached_files(set: &Scratch) -> Vec<PathBuf> {
    glob::glob(set.path("../cache/shards/*/*").to_str().unwrap()).unwrap().map(Result::unwrap).collect()
}

fn image_of(dataset: &Dataset, index: usize) -> std::io::Result<Vec<u8>> {
    let record = dataset.train.sample(index).record.unwrap();
    let mut image = vec![0; record.length];
    record.read(&mut image).map(|()| image)
}

#[test]
fn a_shard_is_known_by_content_and_its_images_are_read_in_place() {
    let set = with_shard(&[record(0), changed(&[("image/object/is_crowd", integers(&[1]))]), record(2)]);
    let dataset = set.open("");
    assert_eq!((&dataset.classes[..], warnings(&dataset)), (&["cat".to_owned(), "dog".to_owned()][..], vec![]));
    assert_eq!((boxes(&dataset.train), outlines(&dataset)), (vec![(1, [20, 10, 60, 50]); 3], vec![MASK; 3]));
    assert_eq!(dataset.train.objects()[1].role, Role::Crowd);
    assert_eq!(image_of(&dataset, 2).unwrap(), encoded(ImageFormat::Jpeg, "2~"));

    set.write("data", shard(&[record(0), record(1), record(3)]));
    assert!(image_of(&dataset, 2).unwrap_err().to_string().contains("has changed"));
}

#[test]
fn shards_are_found_by_folder_glob_count_or_bare_name() {
    let set = Scratch::new();
    for index in 0..3 {
        set.write(&format!("coco_train.record-0000{index}-of-00003"), shard(&[record(index)]));
    }
    set.write("coco_val.record", shard(&[record(7)])).write("events.out.tfevents.1", framed(b"event"));
    assert_eq!(sizes(&set.open("")), [3, 1, 0]);
    for pattern in ["coco_train.record@3", "coco_train.record-?????-of-00003", "*train*", "coco_train.record"] {
        assert_eq!(sizes(&set.open(pattern)), [3, 0, 0], "{pattern}");
    }
    assert_eq!(sizes(&set.open("coco_val.record")), [1, 0, 0]);
    assert_says(&set.error("other.record-*"), "missing-path", None, "no TFRecord shard matches");

    fs::remove_file(set.path("coco_train.record-00001-of-00003")).unwrap();
    assert_says(&set.error("coco_train.record@3"), "missing-path", None, "only 2 of the 3");
    assert_eq!(warnings(&set.open("")), ["shards-missing"]);
}

#[test]
fn held_out_shards_and_second_copies_never_join_the_training_data() {
    let set = Scratch::new();
    for (index, name) in ["coco_train", "petsVal", "coco_test-dev", "coco_testdev", "holdout"].iter().enumerate() {
        set.write(&format!("{name}.record"), shard(&[record(index)]));
    }
    let dataset = set.open("");
    assert_eq!((sizes(&dataset), warnings(&dataset)), ([1, 1, 2], vec!["labels-unused"]));
    for twin in ["coco_train.record.gz", "coco_train.record-00000-of-00001"] {
        set.write(twin, shard(&[record(0)]));
        assert_says(&set.error(""), "several-datasets", None, "two copies");
        fs::remove_file(set.path(twin)).unwrap();
    }
}

#[test]
fn a_map_in_the_folder_above_is_named_or_if_it_is_anothers_passed_over() {
    let set = Scratch::new();
    set.write("pets/train.record", shard(&[record(0)])).write("label_map.txt", MAP);
    assert_eq!(warnings(&set.open("pets")), ["path-relocated"]);
    set.write("label_map.txt", "item { id: 1 name: 'person' }");
    assert_eq!(set.open("pets").classes, ["1", "2", "dog"]);
    set.write(
        "pets/map.pbtxt",
        r"item { id: 1 name: 'caf\xc3\xa9 \u732b' descendant_ids: [2, 3] } item { id: 3 name: 'dog' }",
    );
    assert_eq!(set.open("pets").classes, ["café 猫", "dog"]);
}

#[test]
fn an_inflated_copy_that_has_lost_whole_records_is_made_again() {
    let set = with_shard(&[]);
    set.write("data", gzip(&shard(&[record(0), record(1)])));
    let copy = open_cached(&set).unwrap().train.sample(0).record.unwrap().file().to_owned();
    fs::write(copy, shard(&[record(0)])).unwrap();
    assert_eq!(sizes(&open_cached(&set).unwrap()), [2, 0, 0]);
}

#[test]
fn every_kind_of_mask_gives_the_same_pixels() {
    let pngs = [
        mask_png(20, ColorType::Grayscale, BitDepth::Eight, [&[0], &[255]]),
        mask_png(20, ColorType::Grayscale, BitDepth::One, [&[0], &[1]]),
        mask_png(20, ColorType::Grayscale, BitDepth::Sixteen, [&[0, 0], &[0, 1]]),
        mask_png(20, ColorType::Indexed, BitDepth::Eight, [&[0], &[1]]),
        mask_png(20, ColorType::Rgba, BitDepth::Eight, [&[0, 0, 0, 255], &[0, 0, 9, 255]]),
    ];
    let numbers: Vec<f32> = mask_pixels(20).map(f32::from).collect();
    let features = pngs.iter().map(|png| bytes(&[png])).chain([floats(&numbers)]);
    let records: Vec<_> = features.map(|masks| changed(&[("image/object/mask", masks)])).collect();
    assert_eq!(outlines(&with_shard(&records).open("")), [MASK; 6]);
}

#[test]
fn damage_is_refused_with_its_shard_and_record() {
    let (set, whole) = (with_shard(&[]), shard(&[record(0), record(0), record(0)]));
    let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    for (contents, number, words) in [
        (flipped(whole.len() / 2), 2, "a bad checksum"),
        (flipped(whole.len() / 3 + 1), 2, "its length has a bad checksum"),
        (whole[..whole.len() - 1].to_vec(), 3, "ends before"),
        ([&whole[..], &framed(b"\x0a\xff")].concat(), 4, "not a tf.train.Example"),
        (gzip(&whole[..whole.len() - 1]), 3, "ends before"),
        ([gzip(&whole), gzip(&whole)[..100].to_vec()].concat(), 4, "cannot be decompressed"),
    ] {
        let finding = open_cached(set.write("data", contents)).unwrap_err().findings.remove(0);
        assert_says(&finding, "bad-record", number, words);
        assert_eq!(finding.file, set.path("data"));
    }
}

#[test]
fn bad_labels_are_refused_by_record() {
    let small = bytes(&[&encoded(ImageFormat::Jpeg, "a")]);
    for (key, feature, code, words) in [
        ("image/object/bbox/xmax", floats(&[60.0]), "wrong-units", "the coordinate 60"),
        (
            "image/object/bbox/ymin",
            floats(&[0.1, 0.2]),
            "bad-object",
            "`bbox/xmin` has length 1, but `bbox/ymin` has length 2",
        ),
        ("image/object/class/label", floats(&[3.0]), "bad-object", "not a list of integers"),
        ("image/object/class/text", bytes(&[b"cat"]), "ambiguous-id", "id 3 is `dog`, but its text `cat` is id 1"),
        ("image/object/mask", small, "bad-mask", "mask 1 is not a valid PNG"),
        ("image/object/mask", floats(&[1.0; 9]), "bad-mask", "9 mask values"),
        ("image/encoded", bytes(&[]), "missing-image", "no `image/encoded`"),
    ] {
        assert_says(&with_shard(&[record(1), changed(&[(key, feature)])]).error(""), code, 2, words);
    }
    let unknown = changed(&[("image/object/class/label", integers(&[0])), ("image/object/class/text", bytes(&[b""]))]);
    assert_says(&with_shard(&[unknown]).error(""), "class-out-of-range", 1, "ids are 1 to 3");
}

#[test]
fn label_maps_in_any_spelling_or_none() {
    let set = with_shard(&[record(0)]);
    let binary =
        [("cat", 1), ("dog", 3)].map(|(name, id)| field(1, &[field(1, name.as_bytes()), vec![16, id]].concat()));
    for map in [
        "# pets\r\nitem: {\r\n name: \"dog\", id: 3; keypoints { id: 0 label: 'nose' } }\r\nitem <id:1 name:'\\143at'>".into(),
        "item{id:0 name:'background'} item{id:1 name:'/m/01' display_name:'cat'} item{id:3 name:'dog'} item{id:3 name:'x'}".into(),
        binary.concat(),
    ] {
        let dataset = set.write("label_map.pbtxt", map).open("");
        assert_eq!((dataset.classes.join(" "), boxes(&dataset.train)[0].0), ("cat dog".into(), 1));
    }
    assert_says(&set.write("label_map.pbtxt", "item {\n id: one }").error(""), "bad-config", 2, "the id is `one`");
    fs::remove_file(set.path("label_map.pbtxt")).unwrap();
    assert_eq!(set.open("").classes, ["1", "2", "dog"]);
}

#[test]
fn the_cache_is_reused_and_follows_the_shard() {
    let zlib = |bytes: &[u8]| {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    for (pack, files) in [(<[u8]>::to_vec as fn(&[u8]) -> Vec<u8>, 1), (gzip, 2), (zlib, 2)] {
        let set = with_shard(&[]);
        let first = open_cached(set.write("data", pack(&shard(&[record(0), record(1)])))).unwrap();
        assert_eq!((outlines(&first), image_of(&first, 1).unwrap()), (vec![MASK; 2], encoded(ImageFormat::Jpeg, "1~")));
        for file in cached_files(&set) {
            fs::File::options().write(true).open(file).unwrap().set_modified(UNIX_EPOCH).unwrap();
        }
        assert_eq!(open_cached(&set).unwrap(), first);
        let written: Vec<_> =
            cached_files(&set).iter().map(|file| file.metadata().unwrap().modified().unwrap()).collect();
        assert_eq!(written, vec![UNIX_EPOCH; files]);

        for file in cached_files(&set) {
            let mut contents = fs::read(&file).unwrap();
            contents[40] ^= 1;
            fs::write(file, contents).unwrap();
        }
        assert_eq!(open_cached(&set).unwrap(), first);

        set.write("data", pack(&shard(&[changed(&[("image/object/mask", grey_mask(30))])])));
        let results = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(|| open_cached(&set))).map(std::thread::ScopedJoinHandle::join)
        });
        for dataset in results {
            assert_eq!(outlines(&dataset.unwrap().unwrap()), [Some(([30, 10, 60, 50], 1200))]);
        }
        assert_eq!((cached_files(&set).len(), fs::read_dir(set.path("")).unwrap().count()), (files, 2));
    }
}

#[test]
fn a_cache_inside_the_dataset_is_not_used_and_reading_can_be_stopped() {
    let set = with_shard(&[record(0)]);
    let (cache, stop) = (set.path("cache"), |_, _, _| ControlFlow::Break(()));
    let options = Options { masks: true, cache: Some(&cache), ..Options::default() };
    assert!(anybatch_dataset::open(&set.path(""), &options).is_ok() && !cache.exists());
    assert!(anybatch_dataset::open(&set.path(""), &Options { progress: Some(&stop), ..options }).is_err());
    assert_says(&set.write("data", gzip(&shard(&[record(0)]))).error(""), "no-cache", None, "XDG_CACHE_HOME");
}

proptest! {
    #[test]
    fn no_payload_with_a_good_checksum_panics(edits in prop::collection::vec((0..700_usize, any::<u8>(), any::<bool>()), 1..4)) {
        let mut payload = payload(&record(0));
        for (offset, byte, from_end) in edits {
            let at = if from_end { payload.len() - 1 - offset } else { offset };
            payload[at] = byte;
        }
        let set = with_shard(&[]);
        if let Ok(dataset) = crate::scratch::open(&set.write("data", framed(&payload)).path("")) {
            prop_assert!(outlines(&dataset).iter().flatten().all(|([_, _, right, bottom], _)| *right <= 65_535 && *bottom <= 65_535));
        }
    }
}

//! The stored checkpoints are TensorFlow's own. Those that it would never write are built here.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anybatch_core::Result;
use anybatch_dataset::masked_crc;
use anybatch_tensorflow::{Checkpoint, Location, is_checkpoint, locate};
use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::prelude::*;
use prost::encoding::encode_varint;
use tempfile::{TempDir, tempdir};

const INDEX: &str = "model.ckpt.index";
const FIRST: &str = "model.ckpt.data-00000-of-00002";
const SECOND: &str = "model.ckpt.data-00001-of-00002";
const POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 16\n";

type Files = Vec<(String, Vec<u8>)>;

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/stored/tensorflow").join(name)
}

fn file(name: &str, bytes: &[u8]) -> (String, Vec<u8>) {
    (name.to_owned(), bytes.to_vec())
}

/// The checkpoint of two data files, under another prefix.
fn sharded(prefix: &str) -> Files {
    let renamed =
        |name: &str| file(&name.replace("model.ckpt", prefix), &fs::read(stored("sharded").join(name)).unwrap());
    [INDEX, FIRST, SECOND].map(renamed).into()
}

fn sharded_values() -> Vec<Vec<u8>> {
    [0_u8, 10].map(|first| (first..first + 4).flat_map(|value| f32::from(value).to_le_bytes()).collect()).into()
}

fn folder_of(files: &Files) -> TempDir {
    let folder = tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

fn header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header
}

fn tar_of(files: &Files) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        archive.append_data(&mut header(bytes.len() as u64), name, &bytes[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn read(path: &Path) -> Result<Vec<Vec<u8>>> {
    locate(path)?.map_or(Ok(Vec::new()), |location| Checkpoint::open(location)?.read())
}

/// The file's name does not tell its kind.
fn read_archive(bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
    read(&folder_of(&vec![file("download", bytes)]).path().join("download"))
}

#[track_caller]
fn assert_refused(outcome: Result<Vec<Vec<u8>>>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words) && message.contains("; "), "{message}");
}

#[track_caller]
fn assert_refused_in_folder_and_archive(files: &Files, words: &str) {
    assert_refused(read(folder_of(files).path()), words);
    assert_refused(read_archive(&tar_of(files)), words);
}

#[test]
fn every_way_to_name_a_checkpoint_gives_its_prefix() {
    let folder = folder_of(&[sharded("model.ckpt"), vec![file("model.ckpt.meta", b"\n")]].concat());
    let prefix = folder.path().canonicalize().unwrap().join("model.ckpt");
    for name in ["", "model.ckpt", INDEX, SECOND, "model.ckpt.meta"] {
        let path = folder.path().join(name);
        assert_eq!(locate(&path).unwrap().unwrap().absolute().unwrap(), prefix, "{name}");
        assert_eq!(read(&path).unwrap(), sharded_values());
    }
    fs::write(&prefix, "another tool's weights").unwrap();
    assert!(!is_checkpoint(&prefix));
    assert!(locate(folder.path()).unwrap().unwrap().absolute().unwrap().ends_with(INDEX));
}

#[test]
fn links_into_a_store_of_blobs_keep_their_names() {
    let (blobs, folder) = (tempdir().unwrap(), tempdir().unwrap());
    for (number, (name, bytes)) in sharded("model.ckpt").iter().enumerate() {
        fs::write(blobs.path().join(number.to_string()), bytes).unwrap();
        std::os::unix::fs::symlink(blobs.path().join(number.to_string()), folder.path().join(name)).unwrap();
    }
    let fixed = locate(&folder.path().join(INDEX)).unwrap().unwrap().absolute().unwrap();
    assert_eq!(read(&fixed).unwrap(), sharded_values());
}

#[test]
fn other_files_are_left_to_other_readers() {
    let mustard = [vec![b' '; 256], b"mustard".to_vec(), vec![b' '; 512]].concat();
    let files =
        vec![file("a.pt", &mustard), file("b.gz", &gzip(&mustard)), file("c.meta", b"\x80\x02"), file("d", b"")];
    let folder = folder_of(&files);
    for name in ["", "a.pt", "b.gz", "c.meta", "d", "missing"] {
        assert!(!is_checkpoint(&folder.path().join(name)), "{name}");
    }
}

#[test]
fn a_folder_gives_the_checkpoint_that_its_state_names_or_the_highest_step() {
    let chosen = |state: &str| {
        let others = vec![file("checkpoint", state.as_bytes()), file("._m-100.index", b"attributes")];
        let folder = folder_of(&[sharded("m-9"), sharded("m-10"), others].concat());
        let Some(Location::Prefix(prefix)) = locate(folder.path()).unwrap() else { panic!() };
        prefix.file_name().unwrap().to_owned()
    };
    assert_eq!(chosen("model_checkpoint_path: \"/content/train/m-9\"\nall_model_checkpoint_paths: \"m-10\""), "m-9");
    assert_eq!(chosen(r#"model_checkpoint_path: "C:\\train\\m-9""#), "m-9");
    assert_eq!(chosen("model_checkpoint_path: \"m-11\""), "m-10");
    assert_eq!(chosen(""), "m-10");
    assert_eq!(locate(&stored("plain/checkpoint")).unwrap(), Some(Location::Prefix(stored("plain/model.ckpt-1234"))));
    assert_eq!(read(folder_of(&sharded("checkpoint/ckpt-0")).path()).unwrap(), sharded_values());
    assert_refused_in_folder_and_archive(&[sharded("a-1"), sharded("b-2")].concat(), "such as a-1 and b-2");
}

#[test]
fn an_archive_is_read_in_any_order() {
    let top = "long-".repeat(30);
    let others = ["._model.ckpt.index", "frozen_inference_graph.pb", "older/model.ckpt.index", "checkpoint"];
    let mut files = sharded(&format!("{top}/model.ckpt"));
    files.extend(others.map(|name| file(&format!("{top}/{name}"), b"other")));
    for _ in 0..files.len() {
        files.rotate_left(1);
        assert_eq!(read_archive(&gzip(&tar_of(&files))).unwrap(), sharded_values());
    }
    files.reverse();
    assert_eq!(read_archive(&tar_of(&files)).unwrap(), sharded_values());
}

#[test]
fn damage_is_refused_with_its_file_and_place() {
    let changed = |number: usize, change: &dyn Fn(&mut Vec<u8>), words: &str| {
        let mut files = sharded("model.ckpt");
        change(&mut files[number].1);
        assert_refused_in_folder_and_archive(&files, words);
    };
    changed(0, &|index| index[12] ^= 1, "ckpt.index: the block at byte 0 has a bad checksum");
    changed(0, &|index| index.truncate(100), "ckpt.index: it is cut short");
    changed(0, &|index| *index = POINTER.into(), "ckpt.index: it is a Git LFS pointer");
    changed(2, &|data| data[15] ^= 1, "00001-of-00002: `b` at byte 0 has a bad checksum");
    changed(2, &|data| data.truncate(15), "00001-of-00002: it is cut short: it has 15 bytes, and `b` ends at byte 16");
    changed(1, &|data| *data = POINTER.into(), "00000-of-00002: it is a Git LFS pointer");
    let files = sharded("model.ckpt");
    assert_refused_in_folder_and_archive(&files[..2].to_vec(), "00001-of-00002: it is missing");
    assert_refused(read(folder_of(&files[1..].to_vec()).path()), "ckpt.index: it is missing");
    assert_refused(read_archive(&tar_of(&files)[..2570]), "cut short");
    assert_refused(read_archive(&tar_of(&[files.clone(), files].concat())), "holds model.ckpt.index twice");
}

#[test]
fn tensorflows_other_formats_are_refused_by_name() {
    assert_refused(read(&stored("v1/model.ckpt")), "V1 format");
    assert_refused(read_archive(&tar_of(&vec![file("net.ckpt", b"")])), "V1 format");
    assert_refused(read(&stored("partitioned")), "`cut` is partitioned into 2 slices");
    assert_refused(read(&stored("frozen/frozen_inference_graph.pb")), "graph");
    let saved = [sharded("variables/variables"), vec![file("saved_model.pb", b"\x08\x01")]].concat();
    assert_refused_in_folder_and_archive(&saved, "SavedModel");
    assert_refused(read_archive(&tar_of(&vec![file("best.pt", b"")])), "without a TensorFlow checkpoint");
    assert_refused(read_archive(&sharded("a")[0].1), "call it NAME.index");
}

#[test]
fn an_archive_is_refused_at_the_header_that_passes_a_limit() {
    let only = |name: &str, kind, size| {
        let mut header = header(size);
        header.set_path(name).unwrap();
        header.set_entry_type(kind);
        header.set_cksum();
        read_archive(&gzip(&[header.as_bytes(), &vec![b'a'; 3 << 20][..]].concat()))
    };
    assert_refused(only("zeros", tar::EntryType::Regular, 1 << 30), "at least 1.00 GiB, over the limit of 256 MiB");
    assert_refused(only("a.index", tar::EntryType::Regular, 65 << 20), "over the limit of 64 MiB");
    assert_refused(only("name", tar::EntryType::GNULongName, 1 << 40), "a header is over the limit of 1 MiB");
    let many = (0..10_001).map(|number| file(&number.to_string(), b"")).collect();
    assert_refused(read_archive(&tar_of(&many)), "limit of 10000 files");
}

fn varints(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().fold(Vec::new(), |mut bytes, &number| {
        encode_varint(number, &mut bytes);
        bytes
    })
}

fn entry(key: &[u8], value: &[u8]) -> Vec<u8> {
    [&varints(&[0, key.len() as u64, value.len() as u64]), key, value].concat()
}

/// An index of these blocks of entries, whose checksums hold.
fn table(blocks: &[Vec<u8>], compression: u8) -> Vec<u8> {
    let mut table = Vec::new();
    let mut add = |entries: &[u8]| {
        let block = [entries, &[0, 0, 0, 0, compression]].concat();
        let place = varints(&[table.len() as u64, block.len() as u64 - 1]);
        table.extend([&block[..], &masked_crc(&block).to_le_bytes()].concat());
        place
    };
    let places: Vec<_> = blocks.iter().flat_map(|block| entry(b"", &add(block))).collect();
    let mut footer = [vec![0, 0], add(&places)].concat();
    footer.resize(40, 0);
    [table, footer, 0xdb47_7524_8b80_fb57_u64.to_le_bytes().into()].concat()
}

/// The data file, in which each byte is its offset.
fn data() -> Vec<u8> {
    (0..64).collect()
}

/// Of `uint8`.
fn tensor(name: &str, shape: &[u64], offset: u64, size: u64) -> Vec<u8> {
    let axis = |&side: &u64| [vec![18, varints(&[8, side]).len() as u8], varints(&[8, side])].concat();
    let axes: Vec<_> = shape.iter().flat_map(axis).collect();
    let checksum = masked_crc(data().get(offset as usize..offset.saturating_add(size) as usize).unwrap_or_default())
        .to_le_bytes()
        .into();
    let fields = [varints(&[8, 4, 18, axes.len() as u64]), axes, varints(&[32, offset, 40, size, 53]), checksum];
    entry(name.as_bytes(), &fields.concat())
}

fn read_index(index: &[u8]) -> Result<Vec<Vec<u8>>> {
    read(folder_of(&vec![file("a.index", index), file("a.data-00000-of-00001", &data())]).path())
}

#[test]
fn an_index_is_not_trusted() {
    let with_header = |header: &[u8]| read_index(&table(&[entry(b"", header)], 0));
    assert_refused(with_header(&[8, 1, 16, 1]), "big-endian");
    assert_refused(with_header(&[8, 1, 26, 2, 16, 2]), "version 2");
    assert_refused(with_header(&varints(&[8, 10_001])), "10001 data files");
    assert_refused(read_index(&table(&[entry(b"", &[8, 1])], 1)), "Snappy");
    assert_refused(read_index(&table(&[tensor("a", &[1], 0, 1)], 0)), "no header");

    let with = |tensors: &[Vec<u8>]| read_index(&table(&[&[entry(b"", &[8, 1])], tensors].concat(), 0));
    assert_eq!(with(&[tensor("a", &[2, 3], 9, 6), tensor("b", &[], 1, 1)]).unwrap(), [&data()[9..15], &[1]]);
    assert_refused(with(&[tensor("a", &[2, 3], 0, 7)]), "`a` has 7 bytes, but uint8 of the shape [2, 3] takes 6");
    assert_refused(with(&[tensor("a", &[u64::MAX], 0, 1)]), "shape [-1]");
    assert_refused(with(&[tensor("a", &[0, 1 << 40, 1 << 40], 0, 0)]), "over the limit of 16.0 GiB");
    assert_refused(with(&[tensor("a", &[1; 33], 0, 1)]), "33 dimensions");
    assert_refused(with(&[tensor("a", &[1 << 34], 0, 1 << 34)]), "it has 64 bytes");
    assert_refused(with(&[tensor("a", &[1 << 34], 0, 1 << 34), tensor("b", &[], 1 << 34, 1)]), "its tensors are over");
    assert_refused(with(&[tensor("a", &[2], u64::MAX, 2)]), "cut short");
    assert_refused(with(&[tensor("a", &[2], 0, 2), tensor("b", &[2], 1, 2)]), "`a` and `b` overlap");
    assert_refused(with(&[tensor("a", &[], 0, 1), tensor("a", &[], 1, 1)]), "out of order");
    assert_refused(with(&[entry(b"a", &[8, 4, 24, 1, 40, 1])]), "data file 1, but there are 1");
    assert_refused(with(&[tensor(&"a".repeat(1025), &[], 0, 1)]), "a name of 1025 bytes");
    assert_refused(with(&[entry(b"a", &vec![0; (1 << 20) + 1])]), "an entry of 1048577 bytes");
    let many = (0..100_001).flat_map(|number| entry(format!("{number:06}").as_bytes(), b"")).collect();
    assert_refused(with(&[many]), "limit of 100000 tensors");

    let folder = folder_of(&sharded("model.ckpt"));
    fs::File::create(folder.path().join(INDEX)).unwrap().set_len(65 << 20).unwrap();
    assert_refused(read(folder.path()), "over the limit of 64 MiB");
}

fn mutated(mut bytes: Vec<u8>, changes: &[(prop::sample::Index, u8)]) -> Vec<u8> {
    for (place, byte) in changes {
        *place.get_mut(&mut bytes) = *byte;
    }
    bytes
}

proptest! {
    #[test]
    fn changed_entries_with_good_checksums_never_panic(changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let block = [entry(b"", &[8, 1]), tensor("a", &[2, 3], 9, 6), tensor("b", &[0], 0, 0), tensor("c", &[], 1, 1)];
        drop(read_index(&table(&[mutated(block.concat(), &changes)], 0)));
    }

    #[test]
    fn a_changed_archive_never_gives_other_values(changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..9)) {
        if let Ok(values) = read_archive(&mutated(tar_of(&sharded("model.ckpt")), &changes)) {
            prop_assert!(values.is_empty() || values == sharded_values());
        }
    }
}

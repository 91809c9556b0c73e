//! Reads a tiny dataset some of whose files are the fuzzer's, and checks what must hold of any result.

use std::fs;
use std::sync::LazyLock;

use anybatch_dataset::raster::{Palette, Raster};
use anybatch_dataset::{Finding, Options, Split, header, inspect, masked_crc};
use anybatch_tensorflow::{Checkpoint, locate};
use prost::encoding::encode_varint;
use tempfile::TempDir;

/// Stands between the files of one input.
const SEPARATOR: &[u8] = b"\n%%\n";
/// Larger images are not rasterised, which would take all of the fuzzer's time.
const MOST_PIXELS: u64 = 1 << 16;

/// The dataset lies a level down, since readers also look in the folder above.
static FOLDER: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("set")).unwrap();
    image::GrayImage::new(20, 16).save(folder.path().join("set/a.png")).unwrap();
    folder
});

/// A fuzzer cannot guess checksums.
fn framed(payload: &[u8]) -> Vec<u8> {
    let checksum = |bytes: &[u8]| masked_crc(bytes).to_le_bytes();
    let length = (payload.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), payload, &checksum(payload)].concat()
}

/// Shares `bytes` out among `files`, and opens `data`.
pub fn read(data: &str, files: &[&str], mut bytes: &[u8]) {
    let root = FOLDER.path().join("set");
    // A configuration could lead the reader anywhere on the disk.
    if files.contains(&"data.yaml") && bytes.iter().any(|byte| b"/\\\0".contains(byte))
        || bytes.windows(2).any(|pair| pair == b".." && files.contains(&"data.yaml"))
    {
        return;
    }
    if files == ["a.png"] {
        fs::write(root.join("data.yaml"), "train: .\nnc: 1").unwrap();
        fs::write(root.join("a.txt"), "0 0.1 0.1 0.9 0.1 0.5 0.8").unwrap();
    }
    for (index, file) in files.iter().enumerate() {
        let end =
            bytes.windows(SEPARATOR.len()).position(|window| window == SEPARATOR).filter(|_| index + 1 < files.len());
        let own = &bytes[..end.unwrap_or(bytes.len())];
        fs::write(root.join(file), if *file == "a.record" { framed(own) } else { own.to_vec() }).unwrap();
        bytes = end.map_or(&[], |end| &bytes[end + SEPARATOR.len()..]);
    }
    let inspection = inspect(&root.join(data), &Options { masks: true, ..Options::default() });
    let Some(dataset) = inspection.dataset else {
        return assert!(inspection.findings.iter().any(Finding::is_error));
    };
    for sample in dataset.splits().into_iter().map(|(_, split)| split).flat_map(Split::samples) {
        for (index, object) in sample.objects.iter().enumerate() {
            let [left, top, right, bottom] = object.xyxy;
            assert!(0.0 <= left && left < right && right <= sample.size.width as f32);
            assert!(0.0 <= top && top < bottom && bottom <= sample.size.height as f32);
            assert!((object.class as usize) < dataset.classes.len() && object.area.is_finite());
            sample.mask(index).filter(|_| sample.size.pixels() <= MOST_PIXELS).map(|shape| shape.runs(sample.size));
        }
    }
}

/// A raster must have a value for each of its pixels.
pub fn decode(image: &[u8]) {
    let Ok(header) = header::of_bytes(image, "".as_ref()) else { return };
    if header.stored.pixels() * u64::from(header.format.bytes) <= 16 * MOST_PIXELS
        && let Ok(raster) = Raster::decode(image, usize::from(header.format.pages - 1), Palette::Colours)
    {
        let mut count = 0;
        raster.for_each(raster.bands - 1, |_, _| count += 1);
        assert_eq!(count, header.stored.pixels());
    }
}

/// A checkpoint's index with one block of entries, and with the checksums that a fuzzer cannot guess.
fn table(entries: &[u8]) -> Vec<u8> {
    let mut table = Vec::new();
    let mut add_block = |entries: &[u8]| {
        // No restart offsets, and no compression.
        let (block, mut place) = ([entries, &[0; 5]].concat(), Vec::new());
        encode_varint(table.len() as u64, &mut place);
        encode_varint(block.len() as u64 - 1, &mut place);
        table.extend([&block[..], &masked_crc(&block).to_le_bytes()].concat());
        place
    };
    let place = add_block(entries);
    let mut footer = [vec![0, 0], add_block(&[&[0, 0, place.len() as u8], &place[..]].concat())].concat();
    footer.resize(40, 0);
    [table, footer, 0xdb47_7524_8b80_fb57_u64.to_le_bytes().to_vec()].concat()
}

/// Reads an index's entries and a data file, or without a separator, a whole index or archive.
pub fn read_checkpoint(bytes: &[u8]) {
    let (name, content) = match bytes.windows(SEPARATOR.len()).position(|window| window == SEPARATOR) {
        Some(end) => {
            fs::write(FOLDER.path().join("a.data-00000-of-00001"), &bytes[end + SEPARATOR.len()..]).unwrap();
            ("a.index", table(&bytes[..end]))
        }
        None => ("b.index", bytes.to_vec()),
    };
    let file = FOLDER.path().join(name);
    fs::write(&file, content).unwrap();
    if let Ok(Some(location)) = locate(&file)
        && let Ok(checkpoint) = Checkpoint::open(location)
        && let Ok(tensors) = checkpoint.read()
    {
        let sizes = checkpoint.entries().iter().map(|entry| entry.size);
        assert!(sizes.eq(tensors.iter().map(|bytes| bytes.len() as u64)));
    }
}

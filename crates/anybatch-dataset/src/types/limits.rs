//! Bounds far above real use, so that no file can exhaust memory or time. `docs/check.md` lists them.

use std::path::Path;

use crate::types::Finding;

/// About 23,000 by 23,000.
pub(crate) const PIXELS_PER_IMAGE: u64 = 1 << 29;
/// One page of an image, in all its bands.
pub(crate) const DECODED_BYTES: u64 = 8 << 30;
/// A picture with more is a photograph, not a mask.
pub(crate) const VALUES_PER_MASK: usize = 65_535;
/// A mask image's vertical runs of one value.
pub(crate) const SPANS_PER_MASK: usize = 1 << 24;
pub(crate) const OBJECTS_PER_IMAGE: usize = 500_000;
pub(crate) const VERTICES_PER_OBJECT: usize = 1_000_000;
pub(crate) const CLASSES: usize = 100_000;
/// A text file that is held whole, which COCO and CSV files are not.
pub(crate) const TEXT_BYTES: u64 = 512 << 20;
/// One entry of a JSON list, or one row of a CSV file.
pub(crate) const ENTRY_BYTES: usize = 64 << 20;
pub(crate) const RECORD_BYTES: u64 = 2 << 30;
/// What an XML file's own entities may expand to.
pub(crate) const ENTITY_BYTES: usize = 16 << 20;
pub(crate) const LONGEST_MASK_SIDE: u32 = 1 << 17;
/// A few bytes of RLE can describe a mask of any width. A file's masks may have this many spans, and
/// [`SPANS_PER_BYTE`] more for each of its bytes.
pub(crate) const SPANS_PER_FILE: u64 = 1 << 26;
pub(crate) const SPANS_PER_BYTE: u64 = 16;
/// How many paths may lead to one folder through links. Without a bound they can double at each level.
pub(crate) const PATHS_PER_FOLDER: u32 = 8;

/// `found` is a clause such as "the image has 9 objects".
pub(crate) fn exceeded(file: &Path, found: &str, limit: impl std::fmt::Display, remedy: &str) -> Finding {
    Finding::error("over-limit", file, format!("{found}, and the limit is {limit}"), remedy)
}

pub(crate) fn check_objects(file: &Path, count: usize) -> Result<(), Finding> {
    let error =
        || exceeded(file, &format!("an image has {count} objects"), OBJECTS_PER_IMAGE, "cut the image into tiles");
    if count > OBJECTS_PER_IMAGE { Err(error()) } else { Ok(()) }
}

pub(crate) fn check_classes(data: &Path, count: usize) -> Result<(), Finding> {
    let remedy = "label each object with the name of its class, not with a name of its own";
    let error = || exceeded(data, &format!("there are {count} classes"), CLASSES, remedy);
    if count > CLASSES { Err(error()) } else { Ok(()) }
}

pub(crate) fn check_vertices(count: usize) -> Result<(), String> {
    let error = || format!("it has {count} vertices, and the limit is {VERTICES_PER_OBJECT}");
    if count > VERTICES_PER_OBJECT { Err(error()) } else { Ok(()) }
}

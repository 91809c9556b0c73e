//! One record of the TF Object Detection API.

use std::path::Path;
use std::sync::Arc;

use super::cache::MaskCache;
use super::classes::Naming;
use super::example::Example;
use super::frames::Frame;
use super::masks;
use crate::io::header;
use crate::types::draft::{LARGEST_FRACTION, Label, MAKE_FRACTIONS, WrittenMask, declared_size};
use crate::types::{Finding, Header, Record, Role, Size};

const WRITE_AGAIN: &str = "write the records again";

/// A record whose labels have no classes yet.
pub(super) struct Entry {
    pub(super) record: Record,
    pub(super) header: Header,
    /// The size that the labels are for.
    pub(super) size: Size,
    pub(super) labels: Vec<(Naming, Label)>,
    pub(super) lost_labels: bool,
}

/// An error that costs only the record with this `number`, or one of its objects.
pub(super) fn error_in(shard: &Path, number: u32, code: &'static str, what: &str, remedy: &str) -> Finding {
    Finding::error(code, shard, format!("record {number}: {what}"), remedy).at(number).skippable()
}

pub(super) fn damaged(shard: &Path, number: u32, what: &str) -> Finding {
    error_in(shard, number, "bad-record", what, "copy the shard again, or write the records again")
}

/// `file` holds the shard's uncompressed bytes. Masks are read if there is a `cache`.
pub(super) fn read(
    frame: &Frame,
    shard: &Path,
    file: &Arc<Path>,
    cache: Option<&MaskCache>,
    findings: &mut Vec<Finding>,
) -> Result<Entry, Finding> {
    let number = frame.number;
    let error = |code, what: String, remedy: &str| error_in(shard, number, code, &what, remedy);
    let malformed = |what| error("bad-object", what, WRITE_AGAIN);
    if !frame.is_intact() {
        return Err(damaged(shard, number, "it has a bad checksum"));
    }
    let example =
        Example::parse(&frame.payload).ok_or_else(|| damaged(shard, number, "it is not a tf.train.Example"))?;
    let Some(image @ [_, ..]) = example.bytes("image/encoded").map_err(malformed)?.pop() else {
        let remedy = "write the records again, with their images";
        return Err(error("missing-image", "it has no `image/encoded`".into(), remedy));
    };
    let header = header::of_bytes(image, shard).map_err(|finding| error(finding.code, finding.message, WRITE_AGAIN))?;

    let size = labelled_size(&example, header);

    let written = labels(&example, size, number).map_err(malformed)?;
    let shapes = cache.map(|cache| masks::read(&example, written.len(), size, cache)).transpose();
    let mut shapes = shapes.map_err(|what| error("bad-mask", what, WRITE_AGAIN))?.unwrap_or_default().into_iter();
    let (count, mut labels) = (written.len(), Vec::new());
    for (naming, label) in written {
        let sides = [size.width, size.height].map(f64::from).into_iter().cycle();
        let mut fractions = label.xyxy.into_iter().zip(sides).map(|(pixels, side)| pixels / side);
        match (fractions.find(|side| side.is_nan() || side.abs() > LARGEST_FRACTION), shapes.next().transpose()) {
            (Some(side), _) => {
                let what =
                    format!("a box has the coordinate {}, but boxes are fractions of the image, 0 to 1", side as f32);
                findings.push(error("wrong-units", what, MAKE_FRACTIONS));
            }
            (_, Err(what)) => findings.push(error("bad-mask", what, WRITE_AGAIN)),
            (_, Ok(shape)) => {
                labels.push((naming, Label { mask: shape.map(|shape| WrittenMask::Pixels(shape, None)), ..label }));
            }
        }
    }
    let offset = frame.offset + (image.as_ptr().addr() - frame.payload.as_ptr().addr()) as u64;
    let record =
        Record { number, file: Arc::clone(file), offset, length: image.len(), checksum: crc32c::crc32c(image) };
    Ok(Entry { record, header, size, lost_labels: labels.len() < count, labels })
}

/// TensorFlow ignores EXIF, so the labels are for the stored pixels unless a stated size shows otherwise.
fn labelled_size(example: &Example, header: Header) -> Size {
    let side = |name| example.integers(name).ok()?.first().map(|&side| side as f64);
    let stated = masks::stated_size(example).or_else(|| declared_size(side("image/width"), side("image/height")));
    if stated == Some(header.upright()) { header.upright() } else { header.stored }
}

fn labels(example: &Example, size: Size, line: u32) -> Result<Vec<(Naming, Label)>, String> {
    let count = example.floats("image/object/bbox/xmin")?.len();
    let column = |name: &str| format!("image/object/{name}");
    let fits = |name: &str, found: usize, is_optional: bool| {
        let what = || format!("`bbox/xmin` has length {count}, but `{name}` has length {found}");
        (found == count || is_optional && found == 0).then_some(()).ok_or_else(what)
    };
    let floats = |name, is_optional| {
        let values = example.floats(&column(name))?;
        fits(name, values.len(), is_optional).map(|()| values)
    };
    let integers = |name| {
        let values = example.integers(&column(name))?;
        fits(name, values.len(), true).map(|()| values)
    };
    let sides = [
        floats("bbox/xmin", false)?,
        floats("bbox/ymin", false)?,
        floats("bbox/xmax", false)?,
        floats("bbox/ymax", false)?,
    ];
    let (ids, crowds, groups) = (integers("class/label")?, integers("is_crowd")?, integers("group_of")?);
    let (difficult, areas) = (integers("difficult")?, floats("area", true)?);
    let texts = example.bytes(&column("class/text"))?;
    fits("class/text", texts.len(), true)?;

    let label = |index: usize| {
        let is_set = |flags: &[i64]| flags.get(index).is_some_and(|&flag| flag != 0);
        let role = Role::of(is_set(&crowds) || is_set(&groups), is_set(&difficult));
        let xyxy =
            [0, 1, 2, 3].map(|side| f64::from(sides[side][index]) * f64::from([size.width, size.height][side % 2]));
        // Some writers give the area as a fraction of the image, which no object's pixels could be mistaken for.
        let area = areas.get(index).copied().filter(|area| area.is_finite() && *area > 1.0);
        let text = texts.get(index).filter(|text| !text.is_empty()).map(|text| String::from_utf8_lossy(text).into());
        (Naming { id: ids.get(index).copied(), text }, Label { area, role, ..Label::new(xyxy, 0, line) })
    };
    Ok((0..count).map(label).collect())
}

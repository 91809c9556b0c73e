//! A split as a COCO instances file, with one entry per line.

use std::io::{self, Write};

use serde::Serialize;

use crate::types::mask::{Shape, rle, widen};
use crate::types::{Object, Role, Size, Split};

#[derive(Serialize)]
struct Image<'a> {
    id: usize,
    file_name: &'a str,
    width: u32,
    height: u32,
}

#[derive(Serialize)]
struct Category<'a> {
    id: usize,
    name: &'a str,
}

#[derive(Serialize)]
struct Annotation {
    id: usize,
    image_id: usize,
    category_id: u32,
    bbox: [f64; 4],
    area: f32,
    iscrowd: u8,
    #[serde(skip_serializing_if = "Option::is_none")]
    difficult: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    any_class: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    segmentation: Option<Segmentation>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Segmentation {
    Polygons(Vec<Vec<f64>>),
    Rle { size: [u32; 2], counts: String },
}

impl Segmentation {
    fn of(shape: &Shape, image: Size) -> Self {
        if let Some(rings) = shape.rings() {
            return Self::Polygons(
                rings.map(|ring| ring.as_flattened().iter().copied().map(widen).collect()).collect(),
            );
        }
        Self::Rle { size: [image.height, image.width], counts: rle::compress(&rle::counts(&shape.runs(image), image)) }
    }
}

/// In the shortest decimals from which the same corners are read.
fn xywh(object: &Object) -> [f64; 4] {
    let [left, top, right, bottom] = object.xyxy.map(|side| side.to_string().parse().unwrap_or(f64::from(side)));
    let span = |from: f64, to: f64| ((to - from) * 1e10).round() / 1e10;
    [left, top, span(left, right), span(top, bottom)]
}

fn write_list(out: &mut impl Write, key: &str, entries: impl Iterator<Item = impl Serialize>) -> io::Result<()> {
    write!(out, ",\n\"{key}\": [")?;
    for (index, entry) in entries.enumerate() {
        out.write_all(if index == 0 { b"\n" } else { b",\n" })?;
        serde_json::to_writer(&mut *out, &entry)?;
    }
    out.write_all(b"\n]")
}

/// `file_names` has one for each image. All ids count from 1.
pub fn write(mut out: impl Write, split: &Split, file_names: &[String], classes: &[String]) -> io::Result<()> {
    // pycocotools needs `info` to load results.
    out.write_all(b"{\n\"info\": {\"description\": \"Written by anybatch convert\"}")?;
    write_list(&mut out, "categories", (1..).zip(classes).map(|(id, name)| Category { id, name }))?;
    let images = (1..).zip(split.samples()).zip(file_names).map(|((id, sample), file_name)| Image {
        id,
        file_name,
        width: sample.size.width,
        height: sample.size.height,
    });
    write_list(&mut out, "images", images)?;
    let objects = (1..).zip(split.samples()).flat_map(|(image_id, sample)| {
        sample
            .objects
            .iter()
            .enumerate()
            .map(move |(index, object)| (image_id, sample.size, object, sample.mask(index)))
    });
    let annotations = (1..).zip(objects).map(|(id, (image_id, size, object, mask))| Annotation {
        id,
        image_id,
        category_id: object.class + 1,
        bbox: xywh(object),
        area: object.area,
        iscrowd: matches!(object.role, Role::Crowd | Role::Ignored).into(),
        any_class: (object.role == Role::Ignored).then_some(1),
        difficult: (object.role == Role::Difficult).then_some(1),
        segmentation: mask.map(|shape| Segmentation::of(shape, size)),
    });
    write_list(&mut out, "annotations", annotations)?;
    out.write_all(b"\n}\n")?;
    out.flush()
}

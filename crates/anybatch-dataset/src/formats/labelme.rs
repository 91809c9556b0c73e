//! labelme: a JSON file for each image.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use crate::formats::Reader;
use crate::formats::labelled::{Collector, FilePerImage, with_namesakes};
use crate::io::json::{self, Json, as_name, as_number, has_keys};
use crate::io::raster::{Palette, Raster};
use crate::io::text::{self, Decoder};
use crate::io::{files, header};
use crate::types::draft::declared_size;
use crate::types::outline::{Drawn, Outline};
use crate::types::{Finding, Format, Role, Size, limits};

/// The label of a region that is neither an object nor background.
const IGNORE: &str = "__ignore__";
const BACKGROUND: &str = "_background_";

pub(super) const READER: Reader = Reader {
    name: "labelme",
    formats: &[Format::Labelme],
    extensions: &["json"],
    recognises: |file| begins(&text::peek(file)),
    read_folder: |folder, options, findings| {
        let sources = with_namesakes(folder, folder.labels(&READER)?, "json");
        let format = FilePerImage { format: Format::Labelme, declared_classes: &[], masks: options.masks };
        Some(Ok(format.read(folder, &sources, findings, parse)))
    },
    ..Reader::DEFAULT
};

/// Old versions write the image's bytes first, and they may be all that is seen.
pub(super) fn begins(start: &str) -> bool {
    [&["shapes", "points"][..], &["shapes", "imagePath"], &["imageData"]].iter().any(|keys| has_keys(start, keys))
}

/// Shapes with one label and one group are one object.
struct Group {
    label: Option<String>,
    kind: String,
    line: u32,
    pieces: Vec<Outline>,
}

fn parse(decoder: &Decoder<'_>, collector: &mut Collector<'_>) -> Result<Option<String>, Finding> {
    let json = Json::read(collector.file, decoder)?;
    let top = json::members(json.root()?).unwrap_or_default();
    let value = |key: &str| top.get(key).and_then(|raw| json.entry(raw).ok()).unwrap_or_default();
    let ((line, width), (_, height)) = (value("imageWidth"), value("imageHeight"));
    let size = declared_size(as_number(&width), as_number(&height));
    collector.labels.declared = size.map(|size| (size, line));

    let shapes = json.entries(top.get("shapes").ok_or_else(|| json.fault("it has no `shapes`", 1))?)?;
    limits::check_objects(collector.file, shapes.len())?;
    let (mut groups, mut places) = (Vec::<Group>::new(), HashMap::new());
    for (line, shape) in shapes {
        let (label, kind) = (as_name(&shape["label"]), shape["shape_type"].as_str().unwrap_or("polygon"));
        match outline(&shape, kind) {
            Ok(Some(piece)) => {
                let group = as_name(&shape["group_id"]).map(|group| (label.clone(), group));
                let place = group.map_or(groups.len(), |group| *places.entry(group).or_insert(groups.len()));
                if place == groups.len() {
                    groups.push(Group { label, kind: kind.to_owned(), line, pieces: Vec::new() });
                }
                groups[place].pieces.push(piece);
            }
            other => drop(collector.add(label, kind, line, other)),
        }
    }
    // Only pieces that mix masks and polygons are drawn here, and they are cut to the image.
    let canvas = size.filter(|size| size.width.max(size.height) <= limits::LONGEST_MASK_SIDE);
    let canvas = canvas.unwrap_or(Size::new(limits::LONGEST_MASK_SIDE, limits::LONGEST_MASK_SIDE));
    for Group { label, kind, line, pieces } in groups {
        let is_ignored = label.as_deref() == Some(IGNORE);
        if label.as_deref() == Some(BACKGROUND) {
            let message = format!("a `{BACKGROUND}` shape is skipped, and cuts no hole into other shapes");
            let remedy = "draw the objects around the hole";
            collector.findings.push(Finding::warning("labels-unused", collector.file, message, remedy).at(line));
        } else if let Some(label) =
            collector.add(label.filter(|_| !is_ignored), &kind, line, Ok(Outline::union(pieces, canvas)))
            && is_ignored
        {
            label.role = Role::Ignored;
        }
    }
    Ok(as_name(&value("imagePath").1).filter(|name| files::is_image(name.as_ref())))
}

fn outline(shape: &Value, kind: &str) -> Drawn {
    let points = json::points(&shape["points"])?;
    match (kind, &points[..]) {
        ("polygon", _) => Outline::polygon(points.into_flattened()),
        // The user drags from any corner. X-AnyLabeling writes all four.
        ("rectangle" | "oriented_rectangle" | "rotation", [_, _, ..]) => Outline::around(&points),
        ("circle", &[centre @ [x, y], [rim_x, rim_y]]) => {
            Outline::ellipse(centre, [(rim_x - x).hypot(rim_y - y); 2], 0.0)
        }
        ("mask", &[corner, _]) => mask(corner, shape["mask"].as_str().ok_or("it has no `mask`")?),
        ("point" | "points" | "line" | "linestrip", _) => Ok(None),
        ("rectangle" | "oriented_rectangle" | "rotation" | "circle" | "mask", _) => {
            Err(format!("its number of points is {}", points.len()))
        }
        _ => Err("that kind of shape is not known".into()),
    }
}

/// A PNG of the mask's own box, in base64.
fn mask(corner: [f64; 2], encoded: &str) -> Drawn {
    let png = BASE64_STANDARD.decode(encoded).map_err(|_| "its `mask` is not base64")?;
    header::of_bytes(&png, "".as_ref()).map_err(|error| format!("in its `mask`, {}", error.message))?;
    let raster = Raster::decode(&png, 0, Palette::Indices)?;
    let mut runs: Vec<(bool, u64)> = Vec::new();
    raster.for_each(0, |_, value| match runs.last_mut() {
        Some((is_inside, count)) if *is_inside == (value != 0.0) => *count += 1,
        _ => runs.push((value != 0.0, 1)),
    });
    Outline::mask(corner.map(|side| side.round() as i64), raster.size, runs.into_iter())
}

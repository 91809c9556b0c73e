//! The results of one annotation, as objects. Coordinates are percentages of the image.

use std::collections::HashMap;

use serde_json::Value;

use super::brush;
use crate::formats::labelled::{Collector, Located};
use crate::io::header;
use crate::io::json::{self, as_list, as_name, as_number, numbers};
use crate::io::text::quoted;
use crate::types::draft::declared_size;
use crate::types::outline::{Drawn, Outline, turned};
use crate::types::part::Part;
use crate::types::{Finding, Size};

/// JSON-MIN has no ids, so there the results of one region are known by these being equal.
const GEOMETRY: [&str; 9] = ["x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points", "rle"];

/// A result of the full export has its shape under `value`.
fn value_of(result: &Value) -> &Value {
    result.get("value").unwrap_or(result)
}

fn has_shape(result: &Value) -> bool {
    ["x", "points", "rle", "vertices", "imageDataURL"].iter().any(|key| value_of(result).get(key).is_some())
}

/// Each control that has a say in a region gives a result of its own: the shape, its labels, its text.
fn by_region(results: &[Value]) -> Vec<Vec<&Value>> {
    let (mut regions, mut places) = (Vec::<Vec<&Value>>::new(), HashMap::new());
    for result in results.iter().filter(|result| has_shape(result)) {
        let geometry = || GEOMETRY.map(|key| value_of(result)[key].to_string()).join(" ");
        let place = *places.entry(as_name(&result["id"]).unwrap_or_else(geometry)).or_insert(regions.len());
        regions.resize_with(regions.len().max(place + 1), Vec::new);
        regions[place].push(result);
    }
    regions
}

/// Those of a labels control, or else the choices that were made for the region.
fn classes(region: &[&Value]) -> Vec<String> {
    let under = |ending: &str| -> Vec<_> {
        let members = region.iter().filter_map(|result| value_of(result).as_object()).flatten();
        members
            .filter(|(key, _)| key.ends_with(ending))
            .flat_map(|(_, names)| as_list(names))
            .filter_map(as_name)
            .collect()
    };
    Some(under("labels")).filter(|names| !names.is_empty()).unwrap_or_else(|| under("choices"))
}

pub(super) fn collect(task: &Located<Vec<Value>>, collector: &mut Collector<'_>) {
    let stated =
        |result: &Value| declared_size(as_number(&result["original_width"]), as_number(&result["original_height"]));
    let regions = by_region(&task.contents);
    let declared = regions.iter().flatten().find_map(|result| stated(result));
    collector.labels.declared = declared.map(|size| (size, task.line));
    // An image that cannot be read is reported when it is checked.
    let Some(size) = declared.or_else(|| header::read(&task.image).ok().map(header::Header::upright)) else { return };
    for region in regions {
        let (classes, kind) = (classes(&region), region[0]["type"].as_str().unwrap_or("region"));
        if let Some(label) =
            collector.add(classes.first().cloned(), kind, task.line, outline(value_of(region[0]), size))
        {
            label.ignored = label.ignored.with(Part::SecondClass, classes.len() > 1);
        }
    }
    if let Some(other) = task.contents.iter().find(|result| !has_shape(result)) {
        let kind = other["type"].as_str().unwrap_or("result");
        let message = format!("the {} of {} is not a shape, and is skipped", quoted(kind), task.image.display());
        let warning = Finding::warning("labels-unused", collector.file, message, "none is needed to train a detector");
        collector.findings.push(warning.at(task.line));
    }
}

fn outline(value: &Value, size: Size) -> Drawn {
    let in_pixels = |[x, y]: [f64; 2]| [x * f64::from(size.width) / 100.0, y * f64::from(size.height) / 100.0];
    let pair = |keys| numbers(value, keys).map(in_pixels);
    let (has, degrees) = (|key| value.get(key).is_some(), as_number(&value["rotation"]).unwrap_or(0.0));
    if has("rle") {
        let bytes: Option<Vec<u8>> = as_list(&value["rle"]).iter().map(|byte| byte.as_u64()?.try_into().ok()).collect();
        brush::outline(&bytes.ok_or("its `rle` is not a list of bytes")?, size)
    } else if has("points") {
        Outline::polygon(json::points(&value["points"])?.into_iter().flat_map(in_pixels).collect())
    } else if has("radiusX") {
        Outline::ellipse(pair(["x", "y"])?, pair(["radiusX", "radiusY"])?, degrees)
    } else if has("height") {
        // A rectangle turns about its own top left corner.
        let (corner, [width, height]) = (pair(["x", "y"])?, pair(["width", "height"])?);
        let offsets = [[0.0, 0.0], [width, 0.0], [width, height], [0.0, height]];
        Outline::around(&offsets.map(|offset| turned(corner, offset, degrees)))
    } else if has("x") {
        Ok(None)
    } else {
        Err("that kind of shape is not supported".into())
    }
}

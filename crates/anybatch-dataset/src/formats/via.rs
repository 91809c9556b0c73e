//! The VGG Image Annotator (VIA), versions 1 and 2: its JSON export, or its project file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::formats::labelled::{Entry, Located, locate_entries, read_entries};
use crate::formats::{Folder, Reader};
use crate::io::json::{self, Json, as_list, as_name, as_number, has_keys, numbers};
use crate::io::text::{self, Decoder, quoted};
use crate::types::draft::Reading;
use crate::types::outline::{Drawn, Outline};
use crate::types::part::Part;
use crate::types::{Finding, Format};

/// Users name the attributes. One with such a word in its name holds the class, the earlier word first.
const CLASS_WORDS: [&str; 6] = ["class", "label", "category", "type", "object", "name"];
/// The default of VIA's own example attribute.
const PLACEHOLDER: &str = "unknown";

pub(super) const READER: Reader = Reader {
    name: "VIA",
    formats: &[Format::Via],
    extensions: &["json"],
    recognises: |file| begins(&text::peek(file)),
    read_folder: |folder, options, findings| {
        Some(Ok(read(Some(folder), &folder.labels(&READER)?, options.masks, findings)))
    },
    read_file: Some(|file, options, findings| Ok(read(None, &[file.to_owned()], options.masks, findings))),
    ..Reader::DEFAULT
};

pub(super) fn begins(start: &str) -> bool {
    let forms = [&["regions", "shape_attributes"][..], &["regions", "file_attributes"], &["_via_settings"]];
    forms.iter().any(|keys| has_keys(start, keys))
}

struct Region {
    shape: Value,
    /// Those that have a value. Checkboxes may have several.
    attributes: BTreeMap<String, Vec<String>>,
}

fn read(folder: Option<&Folder<'_>>, sources: &[PathBuf], masks: bool, findings: &mut Vec<Finding>) -> Reading {
    let entries = locate_entries(folder, sources, findings, entries_of);
    let key = class_attribute(&entries, findings);
    read_entries(Format::Via, folder, entries, masks, findings, |entry, collector| {
        for Region { shape, attributes } in &entry.contents {
            let classes = key.as_ref().and_then(|key| attributes.get(key)).map_or(&[][..], Vec::as_slice);
            let kind = shape["name"].as_str().unwrap_or("region");
            if let Some(label) = collector.add(classes.first().cloned(), kind, entry.line, outline(shape, kind)) {
                label.ignored = label.ignored.with(Part::SecondClass, classes.len() > 1);
            }
        }
    })
}

fn entries_of(
    file: &Path,
    decoder: &Decoder<'_>,
    findings: &mut Vec<Finding>,
) -> Result<Vec<Entry<Vec<Region>>>, Finding> {
    let json = Json::read(file, decoder)?;
    let root = json.root()?;
    let project = json::members(root).unwrap_or_default();
    let (_, declared) = project.get("_via_attributes").map(|raw| json.entry(raw)).transpose()?.unwrap_or_default();
    let mut entries = Vec::new();
    for (line, image) in json.entries(project.get("_via_img_metadata").unwrap_or(&root))? {
        // Version 1 keeps the regions in an object, by their numbers.
        let regions: Option<Vec<_>> = match &image["regions"] {
            Value::Object(regions) => Some(regions.values().collect()),
            regions => regions.as_array().map(|regions| regions.iter().collect()),
        };
        let Some((name, regions)) = as_name(&image["filename"]).zip(regions) else {
            let (message, remedy) = ("the entry lacks `filename` or `regions`", "export the file again");
            findings.push(Finding::error("bad-object", file, message, remedy).at(line).skippable());
            continue;
        };
        let regions = regions.into_iter().filter(|region| !region.is_null());
        entries.push(Entry { name, line, contents: regions.map(|each| region(each, &declared["region"])).collect() });
    }
    Ok(entries)
}

/// A project file describes each option of an attribute. The description is the name of an option that is a number.
fn region(region: &Value, declared: &Value) -> Region {
    let mut attributes = BTreeMap::new();
    for (key, value) in region["region_attributes"].as_object().into_iter().flatten() {
        let ticked = value.as_object().into_iter().flatten().filter(|(_, is_ticked)| **is_ticked == true);
        let described =
            |id: String| text::number(&id).and_then(|_| as_name(&declared[key]["options"][&id])).unwrap_or(id);
        let values: Vec<_> = ticked.map(|(id, _)| id.clone()).chain(as_name(value)).map(described).collect();
        attributes.extend((!values.is_empty()).then(|| (key.clone(), values)));
    }
    Region { shape: region["shape_attributes"].clone(), attributes }
}

/// Of the attributes that tell the regions apart or that most regions have, the one that seems to hold the class.
fn class_attribute(entries: &[Located<Vec<Region>>], findings: &mut Vec<Finding>) -> Option<String> {
    let mut uses = BTreeMap::<&str, (usize, BTreeSet<&str>)>::new();
    for (key, values) in entries.iter().flat_map(|entry| &entry.contents).flat_map(|region| &region.attributes) {
        let (count, names) = uses.entry(key).or_default();
        *count += usize::from(values[0] != PLACEHOLDER);
        names.insert(&values[0]);
    }
    let most = uses.values().map(|(count, _)| *count).max()?;
    let rank = |key: &str| CLASS_WORDS.iter().position(|word| key.to_lowercase().contains(word));
    let common = uses.iter().filter(|(_, (count, _))| 2 * count >= most);
    let (key, _) =
        common.min_by_key(|(key, (_, names))| (rank(key).unwrap_or(usize::MAX), names.len() < 2, names.len()))?;
    if uses.len() > 1 {
        let others: Vec<_> = uses.keys().filter(|other| *other != key).take(5).map(|other| quoted(other)).collect();
        let message = format!("the attribute {} is taken for the class, and not {}", quoted(key), others.join(" or "));
        let remedy = "to use another attribute, rename it to `class`";
        findings.push(Finding::warning("class-inferred", &entries[0].source, message, remedy));
    }
    Some((*key).to_owned())
}

fn outline(shape: &Value, kind: &str) -> Drawn {
    match kind {
        "rect" => {
            let [x, y, width, height] = numbers(shape, ["x", "y", "width", "height"])?;
            Outline::rectangle([x, y, x + width, y + height], 0.0)
        }
        "circle" => Outline::ellipse(numbers(shape, ["cx", "cy"])?, numbers(shape, ["r", "r"])?, 0.0),
        "ellipse" => {
            let degrees = as_number(&shape["theta"]).unwrap_or(0.0).to_degrees();
            Outline::ellipse(numbers(shape, ["cx", "cy"])?, numbers(shape, ["rx", "ry"])?, degrees)
        }
        // People outline objects with polylines too, and the scripts that read VIA files close them.
        "polygon" | "polyline" => {
            let (xs, ys) = (as_list(&shape["all_points_x"]), as_list(&shape["all_points_y"]));
            let points: Option<Vec<_>> = xs.iter().zip(ys).flat_map(|(x, y)| [x, y]).map(as_number).collect();
            let points = points.filter(|_| xs.len() == ys.len() && !xs.is_empty());
            Outline::polygon(points.ok_or("`all_points_x` and `all_points_y` are not two lists of as many numbers")?)
        }
        "point" => Ok(None),
        _ => Err("that kind of shape is not known".into()),
    }
}

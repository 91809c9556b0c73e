//! One Pascal VOC XML file.

use std::path::Path;

use roxmltree::Node;

use crate::io::text::{self, Decoder, quoted};
use crate::io::xml::{self, child, is_named, value};
use crate::types::draft::{Label, declared_size};
use crate::types::part::{Part, Parts};
use crate::types::{Finding, Role, Size, geometry};

#[derive(Default)]
pub(super) struct Annotation {
    pub(super) filename: Option<String>,
    pub(super) declared: Option<(Size, u32)>,
    /// Class names and their labels, whose `class` is set once every name is known.
    pub(super) objects: Vec<(String, Label)>,
    pub(super) lost_labels: bool,
}

pub(super) fn is_annotation(contents: &str) -> bool {
    // CVAT's own format has the root `annotations`.
    contents.split("<annotation").skip(1).any(|rest| !rest.starts_with('s'))
}

pub(super) fn read(file: &Path, decoder: &Decoder<'_>, findings: &mut Vec<Finding>) -> Result<Annotation, Finding> {
    xml::read(file, decoder, "annotation", |root, line_of| of_root(file, root, line_of, findings))
}

fn of_root(
    file: &Path,
    root: Node<'_, '_>,
    line_of: &dyn Fn(Node<'_, '_>) -> u32,
    findings: &mut Vec<Finding>,
) -> Annotation {
    let declared = child(root, "size").and_then(|size| {
        let side = |name| value(size, name).and_then(|side| text::number(&side));
        Some((declared_size(side("width"), side("height"))?, line_of(size)))
    });
    let (mut objects, mut lost_labels) = (Vec::new(), false);
    for node in root.descendants().filter(|node| is_named(*node, "object")) {
        match object(node, line_of(node)) {
            Ok(object) => objects.push(object),
            Err((place, message)) => {
                let remedy = "give the object a <name>, and a <bndbox> with xmin, ymin, xmax and ymax in pixels";
                findings.push(Finding::error("bad-object", file, message, remedy).at(line_of(place)));
                lost_labels = true;
            }
        }
    }
    Annotation { filename: value(root, "filename"), declared, objects, lost_labels }
}

/// Only direct children are read: a person's `<part>`s have names and boxes of their own.
fn object<'a, 'x>(node: Node<'a, 'x>, line: u32) -> Result<(String, Label), (Node<'a, 'x>, String)> {
    let name = value(node, "name").ok_or((node, "the object has no <name>".to_owned()))?;
    let mut boxes = node.children().filter(|node| is_named(*node, "bndbox") || is_named(*node, "robndbox"));
    let bndbox = boxes.next().ok_or_else(|| (node, format!("the {} has no <bndbox>", quoted(&name))))?;
    if let Some(second) = boxes.find(|other| other.tag_name() == bndbox.tag_name()) {
        return Err((second, format!("the {} has a second <bndbox>", quoted(&name))));
    }
    let number = |tag: &str| {
        let written = value(bndbox, tag).ok_or_else(|| (bndbox, format!("the box has no <{tag}>")))?;
        text::number(&written)
            .ok_or_else(|| (child(bndbox, tag).unwrap_or(bndbox), format!("<{tag}> is {}", quoted(&written))))
    };
    let (xyxy, degrees) = if is_named(bndbox, "robndbox") {
        // As roLabelImg writes it.
        let (x, y, width, height) = (number("cx")?, number("cy")?, number("w")?, number("h")?);
        ([x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0], number("angle")?.to_degrees())
    } else {
        // As CVAT writes it.
        let mut attributes = child(node, "attributes").into_iter().flat_map(|all| all.children());
        let rotation = attributes.find(|attribute| value(*attribute, "name").is_some_and(|name| name == "rotation"));
        let degrees = rotation.and_then(|attribute| text::number(&value(attribute, "value")?));
        ([number("xmin")?, number("ymin")?, number("xmax")?, number("ymax")?], degrees.unwrap_or(0.0))
    };
    let xyxy = geometry::rotated(xyxy, degrees).map_err(|why| (bndbox, why))?;
    let ignored = Parts::default()
        .with(Part::Rotation, degrees != 0.0)
        .with(Part::VocParts, child(node, "part").is_some())
        .with(Part::VocPolygon, child(node, "polygon").is_some());
    let difficult = value(node, "difficult").unwrap_or_default();
    let is_difficult =
        text::flag(&difficult).ok_or_else(|| (node, format!("<difficult> is {}, not 0 or 1", quoted(&difficult))))?;
    Ok((name, Label { role: Role::of(false, is_difficult), ignored, ..Label::new(xyxy, 0, line) }))
}

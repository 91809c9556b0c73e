//! One Pascal VOC XML file.

use std::path::Path;

use roxmltree::{Document, Node, ParsingOptions};

use crate::draft::{Label, declared_size};
use crate::text::{self, LineIndex, quoted};
use crate::{Finding, Role, Size};

#[derive(Default)]
pub(super) struct Annotation {
    pub(super) filename: Option<String>,
    pub(super) declared: Option<(Size, u32)>,
    /// Class names and their labels, whose `class` is set once every name is known.
    pub(super) objects: Vec<(String, Label)>,
}

pub(crate) fn is_annotation(contents: &str) -> bool {
    // CVAT's own format has the root `annotations`.
    contents.split("<annotation").skip(1).any(|rest| !rest.starts_with('s'))
}

pub(super) fn read(file: &Path, findings: &mut Vec<Finding>) -> Result<Annotation, Finding> {
    let contents = text::read(file)?;
    let lines = LineIndex::new(&contents);
    // The parser allows nothing before the XML declaration, but editors and templates leave blank lines there.
    let xml = contents.trim_start();
    let skipped = contents.len() - xml.len();
    let line_of = |node: Node<'_, '_>| lines.line(skipped + node.range().start);
    let invalid = |message: String| Finding::error("bad-xml", file, message, "correct the file, or export it again");

    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document = Document::parse_with_options(xml, options).map_err(|error| {
        invalid(format!("the XML cannot be read: {error}")).at(error.pos().row + lines.line(skipped) - 1)
    })?;
    let root = document.root_element();
    if !is_named(root, "annotation") {
        let message = format!("the root element is <{}>, not <annotation>", root.tag_name().name());
        return Err(invalid(message).at(line_of(root)));
    }

    let declared = child(root, "size").and_then(|size| {
        let side = |name| value(size, name).and_then(|side| text::number(&side));
        Some((declared_size(side("width"), side("height"))?, line_of(size)))
    });
    let mut objects = Vec::new();
    for node in root.descendants().filter(|node| is_named(*node, "object")) {
        match object(node, line_of(node)) {
            Ok(object) => objects.push(object),
            Err((place, message)) => {
                let remedy = "give the object a <name>, and a <bndbox> with xmin, ymin, xmax and ymax in pixels";
                findings.push(Finding::error("bad-object", file, message, remedy).at(line_of(place)));
            }
        }
    }
    Ok(Annotation { filename: value(root, "filename"), declared, objects })
}

/// Only direct children are read: a person's `<part>`s have names and boxes of their own.
fn object<'a, 'x>(node: Node<'a, 'x>, line: u32) -> Result<(String, Label), (Node<'a, 'x>, String)> {
    let name = value(node, "name").ok_or((node, "the object has no <name>".to_owned()))?;
    let bndbox = child(node, "bndbox").ok_or_else(|| (node, format!("the {} has no <bndbox>", quoted(&name))))?;
    let mut xyxy = [0.0; 4];
    for (side, tag) in xyxy.iter_mut().zip(["xmin", "ymin", "xmax", "ymax"]) {
        let written = value(bndbox, tag).ok_or_else(|| (bndbox, format!("the box has no <{tag}>")))?;
        *side = text::number(&written)
            .ok_or_else(|| (child(bndbox, tag).unwrap_or(bndbox), format!("<{tag}> is {}", quoted(&written))))?;
    }
    let difficult = value(node, "difficult").unwrap_or_default();
    let role = match text::flag(&difficult) {
        Some(true) => Role::Difficult,
        Some(false) => Role::Ordinary,
        None => return Err((node, format!("<difficult> is {}, not 0 or 1", quoted(&difficult)))),
    };
    Ok((name, Label { xyxy, class: 0, area: None, role, line, mask: None }))
}

fn is_named(node: Node<'_, '_>, name: &str) -> bool {
    node.tag_name().name().eq_ignore_ascii_case(name)
}

fn child<'a, 'x>(parent: Node<'a, 'x>, name: &str) -> Option<Node<'a, 'x>> {
    parent.children().find(|node| is_named(*node, name))
}

/// A child's trimmed text, which comments may interrupt, unless it is empty.
fn value(parent: Node<'_, '_>, name: &str) -> Option<String> {
    let text: String = child(parent, name)?.children().filter(Node::is_text).filter_map(|node| node.text()).collect();
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

//! XML files, with the lines of their elements.

use std::path::Path;

use roxmltree::{Document, Node, ParsingOptions};

use crate::io::text::{self, LineIndex};
use crate::types::{Finding, limits};

/// `read` gets the root element, which is called `root_name`, and a way to tell any element's line.
pub(crate) fn read<T>(
    file: &Path,
    root_name: &str,
    read: impl FnOnce(Node<'_, '_>, &dyn Fn(Node<'_, '_>) -> u32) -> T,
) -> Result<T, Finding> {
    let contents = text::read(file)?;
    let lines = LineIndex::new(&contents);
    // The parser allows nothing before the XML declaration, but editors and templates leave blank lines there.
    let xml = contents.trim_start();
    let skipped = contents.len() - xml.len();
    let line_of = |node: Node<'_, '_>| lines.line(skipped + node.range().start);
    let invalid = |message: String| Finding::error("bad-xml", file, message, "correct the file, or export it again");

    // The parser follows up to 255 references within each one, and an entity is no longer than the file.
    let expansion = || xml.matches('&').count().saturating_mul(xml.len()).saturating_mul(255);
    if xml.contains("<!ENTITY") && expansion() > limits::ENTITY_BYTES {
        let found = format!("its entities could expand to {} bytes", expansion());
        return Err(limits::exceeded(file, &found, limits::ENTITY_BYTES, "replace the entities with their text"));
    }
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document = Document::parse_with_options(xml, options).map_err(|error| {
        invalid(format!("the XML cannot be read: {error}")).at(error.pos().row + lines.line(skipped) - 1)
    })?;
    let root = document.root_element();
    if !is_named(root, root_name) {
        let message = format!("the root element is <{}>, not <{root_name}>", root.tag_name().name());
        return Err(invalid(message).at(line_of(root)));
    }
    Ok(read(root, &line_of))
}

pub(crate) fn is_named(node: Node<'_, '_>, name: &str) -> bool {
    node.tag_name().name().eq_ignore_ascii_case(name)
}

pub(crate) fn child<'a, 'x>(parent: Node<'a, 'x>, name: &str) -> Option<Node<'a, 'x>> {
    parent.children().find(|node| is_named(*node, name))
}

/// A child's trimmed text, which comments may interrupt, unless it is empty.
pub(crate) fn value(parent: Node<'_, '_>, name: &str) -> Option<String> {
    let text: String = child(parent, name)?.children().filter(Node::is_text).filter_map(|node| node.text()).collect();
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

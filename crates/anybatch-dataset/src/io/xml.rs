//! XML files, with the lines of their elements.

use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use roxmltree::{Document, Error, Node, ParsingOptions};

use crate::io::text::{self, Decoder, LineIndex};
use crate::types::{Finding, limits};

/// `read` gets the root element, which is called `root_name`, and a way to tell any element's line.
pub(crate) fn read<T>(
    file: &Path,
    decoder: &Decoder<'_>,
    root_name: &str,
    read: impl FnOnce(Node<'_, '_>, &dyn Fn(Node<'_, '_>) -> u32) -> T,
) -> Result<T, Finding> {
    let bytes = text::read_bytes(file)?;
    let contents = declared_encoding(&bytes).map_or_else(|| decoder.decode(&bytes), |own| own.decode(&bytes).0);
    let contents = with_escaped_ampersands(text::with_unix_line_ends(&contents));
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
        invalid(format!("the XML cannot be read: {}", describe(&error))).at(error.pos().row + lines.line(skipped) - 1)
    })?;
    let root = document.root_element();
    if !is_named(root, root_name) {
        let message = format!("the root element is <{}>, not <{root_name}>", root.tag_name().name());
        return Err(invalid(message).at(line_of(root)));
    }
    Ok(read(root, &line_of))
}

/// The legacy encoding that the XML declaration names. Tools also write UTF-8 under any declaration, and the reverse.
fn declared_encoding(bytes: &[u8]) -> Option<&'static Encoding> {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(100)]);
    let label = start.strip_prefix("<?xml")?.split_once("encoding")?.1.split(['"', '\'']).nth(1)?;
    Encoding::for_label(label.as_bytes()).filter(|own| own.output_encoding() != UTF_8 && str::from_utf8(bytes).is_err())
}

/// Scripts write names such as `R&D` as they are. An `&` that begins no reference can only be itself.
fn with_escaped_ampersands(xml: String) -> String {
    if !xml.contains('&') || xml.contains("<![CDATA[") {
        return xml;
    }
    let is_reference = |rest: &str| {
        let end = rest.find(|c: char| !c.is_alphanumeric() && !"#_-.".contains(c));
        end.is_some_and(|end| end > 0 && rest[end..].starts_with(';'))
    };
    let mut pieces = xml.split('&');
    let first = pieces.next().unwrap_or_default();
    [first].into_iter().chain(pieces.flat_map(|rest| [if is_reference(rest) { "&" } else { "&amp;" }, rest])).collect()
}

fn describe(error: &Error) -> String {
    match error {
        Error::MalformedEntityReference(_) | Error::UnknownEntityReference(..) => {
            "an `&` begins no known reference, so write it as `&amp;`".into()
        }
        Error::UnclosedRootNode | Error::UnexpectedEndOfStream => "the file is truncated".into(),
        Error::UnexpectedCloseTag(open, close, _) => format!("<{open}> is closed by </{close}>"),
        Error::NoRootNode => "it has no element".into(),
        other => format!("it is malformed at column {}", other.pos().col),
    }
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

//! Text files as editors, spreadsheets and Windows save them.

use std::borrow::Cow;
use std::io::{Cursor, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::io::files::{self, unreadable};
use crate::types::{Finding, limits};

const PEEKED_BYTES: u64 = 1 << 16;

/// The file's text, with `\n` line ends and no byte-order mark.
pub(crate) fn read(path: &Path) -> Result<String, Finding> {
    let (mut file, length) = files::open(path).map_err(|error| unreadable(path, &error))?;
    if length > limits::TEXT_BYTES {
        let found = format!("the file has {length} bytes");
        return Err(limits::exceeded(path, &found, limits::TEXT_BYTES, "export the labels as COCO"));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(|error| unreadable(path, &error))?;
    refuse_binary(path, decode(bytes))
}

fn refuse_binary(path: &Path, text: String) -> Result<String, Finding> {
    if text.contains('\0') {
        let message = "the file is binary, or text in an unsupported encoding, such as UTF-32";
        return Err(Finding::error("unreadable-file", path, message, "save it as UTF-8 text"));
    }
    Ok(text)
}

/// For a file of any size. UTF-16 becomes UTF-8 and a byte-order mark is dropped; [`of_bytes`] reads the pieces.
pub(crate) fn open(path: &Path) -> Result<Box<dyn Read>, Finding> {
    let (file, _) = files::open(path).map_err(|error| unreadable(path, &error))?;
    let mut start = Vec::new();
    (&file).take(256).read_to_end(&mut start).map_err(|error| unreadable(path, &error))?;
    refuse_binary(path, decode(start.clone()))?;
    let mut builder = DecodeReaderBytesBuilder::new();
    builder.encoding(unicode_encoding(&start).filter(|&encoding| encoding != encoding_rs::UTF_8));
    Ok(Box::new(builder.utf8_passthru(true).strip_bom(true).build(Cursor::new(start).chain(file))))
}

pub(crate) fn of_bytes(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| WINDOWS_1252.decode_without_bom_handling(bytes).0, Cow::Borrowed)
}

/// The start of a file, for telling what it is. Empty if it cannot be read.
pub(crate) fn peek(path: &Path) -> String {
    decode(peek_raw(path))
}

pub(crate) fn peek_raw(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    files::open(path).and_then(|(file, _)| file.take(PEEKED_BYTES).read_to_end(&mut bytes)).ok();
    bytes
}

fn unicode_encoding(bytes: &[u8]) -> Option<&'static Encoding> {
    // UTF-16 without a mark shows in the zero half of its first character.
    Encoding::for_bom(bytes).map(|(encoding, _)| encoding).or(match bytes {
        [1..=255, 0, ..] => Some(UTF_16LE),
        [0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    })
}

fn decode(bytes: Vec<u8>) -> String {
    let mut text = match unicode_encoding(&bytes) {
        Some(encoding) => encoding.decode(&bytes).0.into_owned(),
        None => String::from_utf8(bytes).unwrap_or_else(|error| {
            let bytes = error.as_bytes();
            xml_encoding(bytes).unwrap_or(WINDOWS_1252).decode(bytes).0.into_owned()
        }),
    };
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    // DOS tools end a file with Ctrl-Z.
    text.truncate(text.trim_end_matches('\x1a').len());
    text
}

/// The legacy encoding that an XML declaration names. Windows tools declare UTF-8 whatever they write.
fn xml_encoding(bytes: &[u8]) -> Option<&'static Encoding> {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(100)]);
    let label = start.strip_prefix("<?xml")?.split_once("encoding")?.1.split(['"', '\'']).nth(1)?;
    Encoding::for_label(label.as_bytes()).filter(|encoding| encoding.output_encoding() != encoding_rs::UTF_8)
}

/// Trimmed lines that are not blank, with their numbers from 1.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = (u32, &str)> {
    // Joining files leaves their byte-order marks at the starts of lines.
    let trimmed = text.lines().map(|line| line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}'));
    (1..).zip(trimmed).filter(|(_, line)| !line.is_empty())
}

/// A finite number, with a decimal point or a decimal comma.
pub(crate) fn number(text: &str) -> Option<f64> {
    let text = text.trim();
    let value = text.parse().or_else(|_| text.replace(',', ".").replace('\u{2212}', "-").parse());
    value.ok().filter(|value: &f64| value.is_finite())
}

/// A flag as label files spell it.
pub(crate) fn flag(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" => Some(true),
        "false" | "no" | "" | "null" | "none" | "unspecified" => Some(false),
        other => number(other).map(|value| value != 0.0),
    }
}

/// A value for a message: quoted, and short enough for one line.
pub(crate) fn quoted(value: &str) -> String {
    match value.char_indices().nth(80) {
        Some((end, _)) => format!("`{}...`", &value[..end]),
        None => format!("`{value}`"),
    }
}

/// Turns byte offsets into line numbers.
pub(crate) struct LineIndex {
    line_ends: Vec<usize>,
}

impl LineIndex {
    pub(crate) fn new(text: &str) -> Self {
        Self { line_ends: text.match_indices('\n').map(|(offset, _)| offset).collect() }
    }

    pub(crate) fn line(&self, offset: usize) -> u32 {
        self.line_ends.partition_point(|&end| end < offset) as u32 + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect::<Vec<_>>();
        for bytes in [
            "\u{feff}café\r\nb".into(),
            b"caf\xe9\rb\x1a".to_vec(),
            utf16("\u{feff}café\r\nb", u16::to_le_bytes),
            utf16("\u{feff}café\nb", u16::to_be_bytes),
            utf16("café\nb", u16::to_le_bytes),
        ] {
            assert_eq!(decode(bytes), "café\nb");
        }
    }

    #[test]
    fn xml_may_declare_a_legacy_encoding() {
        assert!(decode(b"<?xml version='1.0' encoding='GBK'?><a>\xc3\xa8</a>\xb9\xb7".to_vec()).ends_with("猫</a>狗"));
        assert!(decode(b"<?xml version='1.0' encoding='UTF-8'?>caf\xe9".to_vec()).ends_with("café"));
    }
}

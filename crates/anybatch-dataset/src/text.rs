//! Text files as editors, spreadsheets and Windows save them.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::Finding;
use crate::files::unreadable;

/// The file's text, with `\n` line ends and no byte-order mark.
pub(crate) fn read(path: &Path) -> Result<String, Finding> {
    let text = decode(fs::read(path).map_err(|error| unreadable(path, &error))?);
    if text.contains('\0') {
        let message = "the file is binary, or text in an encoding that is not read, such as UTF-32";
        return Err(Finding::error("unreadable-file", path, message, "save it as UTF-8 text"));
    }
    Ok(text)
}

/// The start of a file, for telling what it is. Empty if it cannot be read.
pub(crate) fn peek(path: &Path) -> String {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(1 << 16).read_to_end(&mut bytes)) {
        Ok(_) => decode(bytes),
        Err(_) => String::new(),
    }
}

fn decode(bytes: Vec<u8>) -> String {
    // UTF-16 without a mark shows in the zero half of its first character.
    let marked = Encoding::for_bom(&bytes).map(|(encoding, _)| encoding).or(match bytes[..] {
        [1..=255, 0, ..] => Some(UTF_16LE),
        [0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    });
    let mut text = match marked {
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

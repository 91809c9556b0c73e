//! Text files as editors, spreadsheets and Windows save them.

use std::borrow::Cow;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::OnceLock;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::io::files::{self, unreadable};
use crate::types::{Finding, limits};

const PEEKED_BYTES: u64 = 1 << 16;
/// The guess of an encoding hardly improves with more text than this.
const GUESSED_BYTES: usize = 1 << 16;

/// Turns the bytes of some files into text. The files share one guess, so that a name reads the same in all of them.
pub(crate) struct Decoder<'a> {
    files: Vec<&'a Path>,
    legacy: OnceLock<&'static Encoding>,
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(files: impl IntoIterator<Item = &'a Path>) -> Self {
        Self { files: files.into_iter().collect(), legacy: OnceLock::new() }
    }

    pub(crate) fn decode<'b>(&self, bytes: &'b [u8]) -> Cow<'b, str> {
        str::from_utf8(bytes).map_or_else(|_| self.legacy.get_or_init(|| self.guess()).decode(bytes).0, Cow::Borrowed)
    }

    fn guess(&self) -> &'static Encoding {
        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        let readers = self.files.iter().filter_map(|file| open(file).ok());
        // A comma is part of no other character, and cuts even JSON on one line into short pieces.
        let pieces = readers.flat_map(|reader| BufReader::new(reader).split(b',').map_while(Result::ok));
        let legacy = pieces.filter(|piece| str::from_utf8(piece).is_err()).flat_map(|piece| [piece, vec![b',']]);
        detector.feed(&legacy.flatten().take(GUESSED_BYTES).collect::<Vec<_>>(), false);
        // With the domain of a Western country, close calls go to Windows-1252 rather than to its neighbours.
        detector.guess(Some(b"de"), Utf8Detection::Deny)
    }

    /// The file's text, with `\n` line ends and no byte-order mark.
    pub(crate) fn read(&self, path: &Path) -> Result<String, Finding> {
        Ok(with_unix_line_ends(&self.decode(&read_bytes(path)?)))
    }
}

/// For a file that shares no names with others.
pub(crate) fn read(path: &Path) -> Result<String, Finding> {
    Decoder::new([path]).read(path)
}

/// All that [`open`] gives.
pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>, Finding> {
    let (mut reader, length) = open_with_length(path)?;
    if length > limits::TEXT_BYTES {
        let found = format!("the file has {length} bytes");
        return Err(limits::exceeded(path, &found, limits::TEXT_BYTES, "export the labels as COCO"));
    }
    let mut bytes = Vec::with_capacity(length as usize + 1);
    reader.read_to_end(&mut bytes).map_err(|error| unreadable(path, &error))?;
    refuse_binary(path, &bytes).map(|()| bytes)
}

fn refuse_binary(path: &Path, bytes: &[u8]) -> Result<(), Finding> {
    let message = "the file is binary, or text in an unsupported encoding, such as UTF-32";
    let error = || Finding::error("unreadable-file", path, message, "save it as UTF-8 text");
    if bytes.contains(&0) { Err(error()) } else { Ok(()) }
}

/// For a file of any size. UTF-16 becomes UTF-8 and a byte-order mark is dropped; a [`Decoder`] reads the pieces.
pub(crate) fn open(path: &Path) -> Result<Box<dyn Read>, Finding> {
    let (mut reader, mut start) = (open_with_length(path)?.0, Vec::new());
    reader.by_ref().take(256).read_to_end(&mut start).map_err(|error| unreadable(path, &error))?;
    refuse_binary(path, &start)?;
    Ok(Box::new(Cursor::new(start).chain(reader)))
}

fn open_with_length(path: &Path) -> Result<(impl Read + use<>, u64), Finding> {
    let (file, length) = files::open(path).map_err(|error| unreadable(path, &error))?;
    let mut file = BufReader::new(file);
    // No detector knows UTF-16 without a mark. It shows in the zero half of its first character.
    let unmarked = match file.fill_buf().map_err(|error| unreadable(path, &error))? {
        [1..=255, 0, ..] => Some(UTF_16LE),
        [0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    };
    Ok((DecodeReaderBytesBuilder::new().encoding(unmarked).utf8_passthru(true).strip_bom(true).build(file), length))
}

/// Whether reading the file takes a guess at its encoding.
pub(crate) fn is_legacy(path: &Path) -> bool {
    read_bytes(path).is_ok_and(|bytes| str::from_utf8(&bytes).is_err())
}

/// The start of a file, for telling what it is by its ASCII. Empty if it cannot be read.
pub(crate) fn peek(path: &Path) -> String {
    with_unix_line_ends(&UTF_8.decode_without_bom_handling(&peek_bytes(path)).0)
}

pub(crate) fn peek_bytes(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    open_with_length(path).map(|(reader, _)| reader.take(PEEKED_BYTES).read_to_end(&mut bytes)).ok();
    bytes
}

/// DOS tools also end a file with Ctrl-Z.
pub(crate) fn with_unix_line_ends(text: &str) -> String {
    let text = text.trim_end_matches('\x1a');
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.to_owned() }
}

/// Trimmed lines that are not blank, with their numbers from 1.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = (u32, &str)> {
    // Joining files leaves their byte-order marks at the starts of lines.
    let trimmed = text.lines().map(|line| line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}'));
    (1..).zip(trimmed).filter(|(_, line)| !line.is_empty())
}

/// The lines of a label file that have more than separators and a `#` comment. A spreadsheet's error is no comment.
pub(crate) fn rows(text: &str) -> impl Iterator<Item = (u32, &str)> {
    const ERRORS: [&str; 6] = ["#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NAME?"];
    let uncommented = lines(text).map(|(line, row)| {
        let comment = row.find('#').filter(|&at| !ERRORS.iter().any(|error| row[at..].starts_with(error)));
        (line, row[..comment.unwrap_or(row.len())].trim_end())
    });
    uncommented.filter(|(_, row)| row.contains(|c: char| !c.is_whitespace() && !",;".contains(c)))
}

/// A row's fields, whatever separates them. A comma is a decimal mark only in a row that has five fields without it.
pub(crate) fn fields(row: &str) -> Vec<&str> {
    let words = row.split(|c: char| c.is_whitespace() || c == ';').map(|word| word.trim_matches([',', '"']));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    let is_one_field = |word: &&str| !word.contains(',') || number(word).is_some();
    if !row.contains('.') && words.len() > 1 && words.iter().all(|word| word.matches(',').count() < 2)
        || words.len() >= 5 && words.iter().all(is_one_field)
    {
        return words;
    }
    words.iter().flat_map(|word| word.split(',')).map(|field| field.trim_matches('"')).collect()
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

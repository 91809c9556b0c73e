//! The rows of a CSV file, as spreadsheets in any locale save them.

use std::borrow::Cow;
use std::io::{self, Read};
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder};

use crate::io::files::unreadable;
use crate::io::text::{self, Decoder};
use crate::types::{Finding, limits};

pub(super) const DELIMITERS: [u8; 4] = *b",;\t|";

pub(super) struct Row<'a> {
    record: &'a ByteRecord,
    decoder: &'a Decoder<'a>,
    pub(super) line: u32,
}

impl<'a> Row<'a> {
    /// Trimmed, and empty past the row's end.
    pub(super) fn field(&self, column: usize) -> Cow<'a, str> {
        let bytes = self.record.get(column).unwrap_or_default();
        // Joining files leaves their byte-order marks at the starts of lines.
        let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
        let is_padding = |c: char| c.is_whitespace() || c == '\x1a';
        match self.decoder.decode(bytes) {
            Cow::Borrowed(text) => text.trim_matches(is_padding).into(),
            Cow::Owned(text) => text.trim_matches(is_padding).to_owned().into(),
        }
    }

    pub(super) fn fields(&self) -> impl ExactSizeIterator<Item = Cow<'a, str>> {
        (0..self.record.len()).map(|column| self.field(column))
    }

    pub(super) fn spans_lines(&self) -> bool {
        self.record.iter().any(|field| field.trim_ascii().contains(&b'\n'))
    }
}

/// Fails once a row has taken more than the limit, which the parser would hold whole.
struct Bounded {
    reader: Box<dyn Read>,
    room: usize,
}

impl Read for Bounded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        let limit = || io::Error::other(format!("a row exceeds the limit of {} bytes", limits::ENTRY_BYTES));
        self.room = self.room.checked_sub(length).ok_or_else(limit)?;
        Ok(length)
    }
}

/// Calls `each` with every row that is not blank, until it returns `false`.
pub(super) fn read(
    file: &Path,
    decoder: &Decoder<'_>,
    delimiter: u8,
    mut each: impl FnMut(&Row<'_>) -> Result<bool, Finding>,
) -> Result<(), Finding> {
    // With the parser's own line ends, a row's line would be that of the blank lines or the line feed before it.
    let is_old_mac = !text::peek_bytes(file).contains(&b'\n');
    let (end, mut builder): (&[u8], _) = (if is_old_mac { b"\r" } else { b"\n" }, ReaderBuilder::new());
    let bounded = Bounded { reader: Box::new(text::open(file)?.chain(end)), room: limits::ENTRY_BYTES };
    builder.terminator(csv::Terminator::Any(end[0]));
    let mut reader = builder.delimiter(delimiter).has_headers(false).flexible(true).from_reader(bounded);
    let (mut record, mut count) = (ByteRecord::new(), 0_u32);
    while reader.read_byte_record(&mut record).map_err(|error| unreadable(file, &error.into()))? {
        reader.get_mut().room = limits::ENTRY_BYTES;
        count = count.saturating_add(1);
        let line = if is_old_mac { count } else { line_of(&record, reader.position()) };
        let row = Row { record: &record, decoder, line };
        if row.fields().any(|field| !field.is_empty()) && !each(&row)? {
            break;
        }
    }
    Ok(())
}

/// `after` is where the reader stands once it has read `record`.
fn line_of(record: &ByteRecord, after: &csv::Position) -> u32 {
    let inside = memchr::memchr_iter(b'\n', record.as_slice()).count() as u64;
    // A quote that is never closed takes in the last line's end.
    after.line().saturating_sub(inside + u64::from(!record.as_slice().ends_with(b"\n"))) as u32
}

//! Cuts a JSON file of any size into the entries of its lists, without parsing them.
//!
//! Entries can then be parsed side by side, in constant memory, and a fault in one costs only that one.

use std::borrow::Cow;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::path::Path;

use memchr::{memchr_iter, memchr2, memchr3};

use crate::io::files::unreadable;
use crate::io::text::{self, Decoder};
use crate::types::{Finding, limits};

const BATCH_BYTES: usize = 4 << 20;

/// Consecutive entries of one list.
pub(super) struct Batch<'a> {
    decoder: &'a Decoder<'a>,
    bytes: Vec<u8>,
    pub(super) entries: Vec<Entry>,
}

pub(super) struct Entry {
    range: Range<usize>,
    pub(super) line: u32,
}

impl Batch<'_> {
    pub(super) fn text(&self, entry: &Entry) -> Cow<'_, str> {
        self.decoder.decode(&self.bytes[entry.range.clone()])
    }

    pub(super) fn length(&self) -> u64 {
        self.bytes.len() as u64
    }
}

pub(super) struct Stream<'a> {
    path: &'a Path,
    /// Completes "this is not ...".
    what: &'a str,
    decoder: &'a Decoder<'a>,
    reader: BufReader<Box<dyn Read>>,
    line: u32,
}

impl<'a> Stream<'a> {
    pub(super) fn open(path: &'a Path, decoder: &'a Decoder<'a>, what: &'a str) -> Result<Self, Finding> {
        Ok(Self { path, what, decoder, reader: BufReader::with_capacity(1 << 18, text::open(path)?), line: 1 })
    }

    pub(super) fn fault(&self, why: &str) -> Finding {
        let remedy = "correct it, or export it again in COCO's format";
        Finding::error("bad-json", self.path, format!("this is not {}: {why}", self.what), remedy).at(self.line)
    }

    fn truncated(&self) -> Finding {
        let remedy = "copy or export it again, or close the bracket or quote that opens here".into();
        Finding { remedy, ..self.fault("the file is truncated") }
    }

    /// The next byte that is not white space, which stays unread.
    fn peek(&mut self) -> Result<Option<u8>, Finding> {
        loop {
            match self.reader.fill_buf().map_err(|error| unreadable(self.path, &error))?.first() {
                Some(b'\n') => self.line = self.line.saturating_add(1),
                // DOS tools end a file with Ctrl-Z.
                Some(b' ' | b'\t' | b'\r' | 0x1a) => {}
                other => return Ok(other.copied()),
            }
            self.reader.consume(1);
        }
    }

    fn accept(&mut self, wanted: u8) -> Result<bool, Finding> {
        let is_next = self.peek()? == Some(wanted);
        self.reader.consume(is_next.into());
        Ok(is_next)
    }

    fn expect(&mut self, wanted: u8) -> Result<(), Finding> {
        if self.accept(wanted)? {
            return Ok(());
        }
        let found = self.peek()?.ok_or_else(|| self.truncated())?;
        Err(self.fault(&format!("found `{}` where `{}` was expected", found.escape_ascii(), char::from(wanted))))
    }

    /// Calls `member` at each member of an object or a list. A comma may follow the last.
    fn members(
        &mut self,
        [open, close]: [u8; 2],
        mut member: impl FnMut(&mut Self) -> Result<(), Finding>,
    ) -> Result<(), Finding> {
        self.expect(open)?;
        while !self.accept(close)? {
            member(self)?;
            if self.peek()? != Some(close) {
                self.expect(b',')?;
            }
        }
        Ok(())
    }

    /// Hands over the next value's bytes, in pieces.
    fn value(&mut self, mut piece: impl FnMut(&[u8]) -> bool) -> Result<(), Finding> {
        let first = self.peek()?.ok_or_else(|| self.truncated())?;
        if b",:]}".contains(&first) {
            return Err(self.fault(&format!("found `{}` where a value was expected", char::from(first))));
        }
        let (mut extent, mut lines) = (Extent::starting_with(first), 0_u32);
        loop {
            let bytes = self.reader.fill_buf().map_err(|error| unreadable(self.path, &error))?;
            if bytes.is_empty() {
                return Err(self.truncated());
            }
            let end = extent.end_in(bytes);
            let own = &bytes[..end.unwrap_or(bytes.len())];
            let (length, is_taken) = (own.len(), piece(own));
            lines = lines.saturating_add(memchr_iter(b'\n', own).count() as u32);
            if !is_taken {
                let remedy = "close the bracket or quote that opens here, or simplify the entry";
                return Err(limits::exceeded(self.path, "an entry has too many bytes", limits::ENTRY_BYTES, remedy)
                    .at(self.line));
            }
            self.reader.consume(length);
            if end.is_some() {
                self.line = self.line.saturating_add(lines);
                return Ok(());
            }
        }
    }

    fn copy_value(&mut self, bytes: &mut Vec<u8>) -> Result<(), Finding> {
        let most = bytes.len() + limits::ENTRY_BYTES;
        self.value(|piece| {
            bytes.extend_from_slice(piece);
            bytes.len() <= most
        })
    }

    pub(super) fn skip_value(&mut self) -> Result<(), Finding> {
        self.value(|_| true)
    }

    /// `field` hears each key, and must read or skip its value.
    pub(super) fn object(
        &mut self,
        mut field: impl FnMut(&mut Self, &str) -> Result<(), Finding>,
    ) -> Result<(), Finding> {
        self.members(*b"{}", |stream| {
            let mut key = Vec::new();
            stream.copy_value(&mut key)?;
            let key: String = serde_json::from_str(&stream.decoder.decode(&key))
                .map_err(|_| stream.fault("a key is not in double quotes; JSON has no comments or single quotes"))?;
            stream.expect(b':')?;
            field(stream, &key)
        })
    }

    /// `null` is an empty list.
    pub(super) fn list(&mut self, mut each: impl FnMut(&Batch<'_>) -> Result<(), Finding>) -> Result<(), Finding> {
        if self.peek()? == Some(b'n') {
            return self.skip_value();
        }
        let mut batch = Batch { decoder: self.decoder, bytes: Vec::new(), entries: Vec::new() };
        self.members(*b"[]", |stream| {
            let (start, line) = (batch.bytes.len(), stream.line);
            stream.copy_value(&mut batch.bytes)?;
            batch.entries.push(Entry { range: start..batch.bytes.len(), line });
            if batch.bytes.len() >= BATCH_BYTES {
                each(&batch)?;
                batch.bytes.clear();
                batch.entries.clear();
            }
            Ok(())
        })?;
        each(&batch)
    }

    pub(super) fn end(&mut self) -> Result<(), Finding> {
        self.peek()?.map_or(Ok(()), |_| {
            Err(self.fault("there is more text after the end of the JSON, as if two files were joined"))
        })
    }
}

/// Where a value ends. Brackets of one kind balance by themselves, so the other kind, and with it every number of a
/// polygon, is skipped.
struct Extent {
    first: u8,
    depth: u64,
    in_string: bool,
    is_escaped: bool,
}

impl Extent {
    fn starting_with(first: u8) -> Self {
        Self { first, depth: 0, in_string: false, is_escaped: false }
    }

    fn end_in(&mut self, bytes: &[u8]) -> Option<usize> {
        let (open, close) = match self.first {
            b'[' => (b'[', b']'),
            b'{' | b'"' => (b'{', b'}'),
            _ => return bytes.iter().position(|byte| b",:]} \t\r\n".contains(byte)),
        };
        let mut at = 0;
        while at < bytes.len() {
            if std::mem::take(&mut self.is_escaped) {
                at += 1;
                continue;
            }
            let rest = &bytes[at..];
            at += if self.in_string { memchr2(b'"', b'\\', rest) } else { memchr3(b'"', open, close, rest) }? + 1;
            match bytes[at - 1] {
                b'\\' => self.is_escaped = true,
                b'"' => self.in_string = !self.in_string,
                bracket if bracket == open => self.depth += 1,
                _ => self.depth -= 1,
            }
            if self.depth == 0 && !self.in_string {
                return Some(at);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    fn json() -> impl Strategy<Value = Value> {
        let text = || r#"[\]\[{}"\\,: a\n]{0,6}"#;
        prop_oneof![text().prop_map(Value::from), any::<i32>().prop_map(Value::from)].prop_recursive(
            4,
            32,
            4,
            move |inner| {
                let fields = prop::collection::vec((text(), inner.clone()), 0..4);
                prop_oneof![prop::collection::vec(inner, 0..4).prop_map(Value::from), fields.prop_map(Value::from_iter)]
            },
        )
    }

    proptest! {
        #[test]
        fn entries_are_those_of_a_real_parser(values in prop::collection::vec(json(), 0..5), capacity in 1..9_usize) {
            let text = format!("{:#}", Value::from(values.clone()));
            let reader = BufReader::with_capacity(capacity, Box::new(std::io::Cursor::new(text.clone())) as Box<dyn Read>);
            let decoder = &Decoder::new([]);
            let (mut stream, mut found) = (Stream { path: "".as_ref(), what: "", decoder, reader, line: 1 }, Vec::<Value>::new());
            stream.list(|batch| {
                found.extend(batch.entries.iter().map(|entry| serde_json::from_str::<Value>(&batch.text(entry)).unwrap()));
                Ok(())
            }).unwrap();
            prop_assert_eq!((found, stream.line as usize), (values, text.lines().count()));
        }
    }
}

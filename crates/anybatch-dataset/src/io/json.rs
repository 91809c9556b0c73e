//! JSON files that are held whole, with the line of each entry.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use serde_json::value::RawValue;

use crate::io::text::{self, Decoder, LineIndex, quoted};
use crate::types::{Finding, limits};

pub(crate) struct Json<'a> {
    file: &'a Path,
    text: String,
    lines: LineIndex,
}

/// Whether a file that begins so has all of these keys.
pub(crate) fn has_keys(start: &str, keys: &[&str]) -> bool {
    keys.iter().all(|key| start.contains(&format!("\"{key}\"")))
}

/// The members of an object, or `None` for another value.
pub(crate) fn members(object: &RawValue) -> Option<BTreeMap<String, &RawValue>> {
    serde_json::from_str(object.get()).ok()
}

impl<'a> Json<'a> {
    pub(crate) fn read(file: &'a Path, decoder: &Decoder<'_>) -> Result<Self, Finding> {
        let text = decoder.read(file)?;
        Ok(Self { file, lines: LineIndex::new(&text), text })
    }

    pub(crate) fn fault(&self, why: &str, line: u32) -> Finding {
        let remedy = "correct the file, or export it again";
        Finding::error("bad-json", self.file, format!("the JSON cannot be read: {why}"), remedy).at(line)
    }

    pub(crate) fn root(&self) -> Result<&RawValue, Finding> {
        serde_json::from_str(&self.text).map_err(|error| {
            let why = error.to_string();
            let why =
                if error.is_eof() { "the file is truncated" } else { why.split(" at line").next().unwrap_or(&why) };
            self.fault(why, error.line() as u32)
        })
    }

    fn line_of(&self, value: &RawValue) -> u32 {
        self.lines.line(value.get().as_ptr().addr() - self.text.as_ptr().addr())
    }

    /// The items of a list, or the values of an object, in the file's order. Each comes with its line.
    pub(crate) fn entries(&self, container: &RawValue) -> Result<Vec<(u32, Value)>, Finding> {
        let entries = serde_json::from_str::<Vec<&RawValue>>(container.get()).ok();
        let entries = entries.or_else(|| Some(members(container)?.into_values().collect()));
        let mut entries = entries.ok_or_else(|| self.fault("a list was expected", self.line_of(container)))?;
        entries.sort_by_key(|entry| entry.get().as_ptr());
        entries.into_iter().map(|entry| self.entry(entry)).collect()
    }

    pub(crate) fn entry(&self, entry: &RawValue) -> Result<(u32, Value), Finding> {
        let line = self.line_of(entry);
        if entry.get().len() > limits::ENTRY_BYTES {
            let found = format!("an entry has {} bytes", entry.get().len());
            return Err(limits::exceeded(self.file, &found, limits::ENTRY_BYTES, "export the labels as COCO").at(line));
        }
        let value = serde_json::from_str(entry.get());
        Ok((line, value.map_err(|_| self.fault("a number is too large, or lists are nested too deeply", line))?))
    }
}

/// A number, or text that holds one.
pub(crate) fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| text::number(value.as_str()?))
}

/// Trimmed text that is not empty, or a number's digits.
pub(crate) fn as_name(value: &Value) -> Option<String> {
    let name = value.as_number().map(ToString::to_string).or_else(|| Some(value.as_str()?.trim().to_owned()));
    name.filter(|name| !name.is_empty())
}

pub(crate) fn as_list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn numbers<const N: usize>(object: &Value, keys: [&str; N]) -> Result<[f64; N], String> {
    let mut numbers = [0.0; N];
    for (number, key) in numbers.iter_mut().zip(keys) {
        *number = match &object[key] {
            Value::Null => return Err(format!("it has no `{key}`")),
            value => as_number(value).ok_or_else(|| format!("`{key}` is {}", quoted(&value.to_string())))?,
        };
    }
    Ok(numbers)
}

/// From a list of `[x, y]`.
pub(crate) fn points(list: &Value) -> Result<Vec<[f64; 2]>, String> {
    let point = |point: &Value| match as_list(point) {
        [x, y, ..] => Some([as_number(x)?, as_number(y)?]),
        _ => None,
    };
    let points = list.as_array().and_then(|points| points.iter().map(point).collect());
    points.ok_or_else(|| format!("`points` is {}, not a list of [x, y]", quoted(&list.to_string())))
}

//! The JSON of COCO files, borrowed from the text and lenient about how numbers are spelled.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;

use serde::Deserialize;
use serde::de::{Deserializer, Error, Unexpected, Visitor};
use serde_json::value::RawValue;

use crate::Finding;
use crate::text::{self, LineIndex};

#[derive(Deserialize)]
#[serde(expecting = "an object with `images`, `annotations` and `categories`")]
pub(super) struct Instances<'a> {
    #[serde(borrow)]
    pub(super) images: Vec<Image<'a>>,
    #[serde(borrow)]
    pub(super) annotations: Option<Vec<Annotation<'a>>>,
    #[serde(borrow)]
    pub(super) categories: Vec<Category<'a>>,
}

#[derive(Deserialize)]
pub(super) struct Image<'a> {
    #[serde(borrow)]
    pub(super) id: Id<'a>,
    pub(super) file_name: Option<String>,
    pub(super) width: Option<Number>,
    pub(super) height: Option<Number>,
}

#[derive(Deserialize)]
pub(super) struct Category<'a> {
    #[serde(borrow)]
    pub(super) id: Id<'a>,
    #[serde(borrow)]
    pub(super) name: Option<Id<'a>>,
}

/// An object or a detection. Its own `id` is not read, so may be anything.
#[derive(Deserialize)]
#[serde(expecting = "an object with `image_id`, `category_id` and `bbox`")]
pub(super) struct Annotation<'a> {
    #[serde(borrow)]
    pub(super) image_id: Id<'a>,
    #[serde(borrow)]
    pub(super) category_id: Id<'a>,
    pub(super) bbox: Option<Vec<Number>>,
    #[serde(borrow)]
    pub(super) segmentation: Option<&'a RawValue>,
    pub(super) area: Option<Number>,
    pub(super) iscrowd: Option<Number>,
    pub(super) score: Option<Number>,
}

/// A number of any size or a string. It stays a slice of the text, which also tells its line.
#[derive(Clone, Copy, Deserialize)]
#[serde(transparent)]
pub(super) struct Id<'a>(#[serde(borrow)] &'a RawValue);

impl<'a> Id<'a> {
    /// The same for `7`, `7.0` and `"7"`.
    pub(super) fn key(self) -> Cow<'a, str> {
        let raw = self.0.get();
        if raw.starts_with('"') {
            return serde_json::from_str(raw).map_or(Cow::Borrowed(raw), Cow::Owned);
        }
        let whole = raw.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
        Cow::Borrowed(whole.map_or(raw, |(whole, _)| whole))
    }
}

/// A finite number, a string that holds one, or a boolean.
#[derive(Clone, Copy)]
pub(super) struct Number(pub(super) f64);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberVisitor).map(Self)
    }
}

struct NumberVisitor;

impl Visitor<'_> for NumberVisitor {
    type Value = f64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number")
    }

    fn visit_f64<E>(self, value: f64) -> Result<f64, E> {
        Ok(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<f64, E> {
        Ok(value as f64)
    }

    fn visit_u64<E>(self, value: u64) -> Result<f64, E> {
        Ok(value as f64)
    }

    fn visit_bool<E>(self, value: bool) -> Result<f64, E> {
        Ok(value.into())
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<f64, E> {
        text::number(value).ok_or_else(|| E::invalid_value(Unexpected::Str(value), &self))
    }
}

/// A JSON file's text, which parsed values borrow from.
pub(super) struct Source<'p> {
    pub(super) path: &'p Path,
    text: String,
    lines: LineIndex,
}

impl<'p> Source<'p> {
    pub(super) fn read(path: &'p Path) -> Result<Self, Finding> {
        let text = text::read(path)?;
        Ok(Self { path, lines: LineIndex::new(&text), text })
    }

    /// `what` completes "this is not ...".
    pub(super) fn parse<'a, T: Deserialize<'a>>(&'a self, what: &str) -> Result<T, Finding> {
        serde_json::from_str(&self.text).map_err(|error| {
            let remedy = match error.classify() {
                serde_json::error::Category::Eof => "the file is cut short: copy or export it again",
                serde_json::error::Category::Syntax => "correct it; JSON has no comments, trailing commas or NaN",
                _ => "correct it, or export it again in COCO's format",
            };
            Finding::error("bad-json", self.path, format!("this is not {what}: {error}"), remedy)
                .at(error.line() as u32)
        })
    }

    /// `id` must have been parsed from this source.
    pub(super) fn line(&self, id: Id<'_>) -> u32 {
        self.lines.line(id.0.get().as_ptr().addr() - self.text.as_ptr().addr())
    }
}

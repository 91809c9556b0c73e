//! The entries of COCO files, lenient about how numbers and ids are spelled.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error, Unexpected, Visitor};
use serde_json::value::RawValue;

use crate::io::text::{self, quoted};

#[derive(Deserialize)]
#[serde(expecting = "an object with `id` and `file_name`")]
pub(super) struct Image {
    pub(super) id: Id,
    pub(super) file_name: Option<String>,
    /// LVIS has this instead of a name.
    pub(super) coco_url: Option<Id>,
    pub(super) width: Option<Number>,
    pub(super) height: Option<Number>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `id` and `name`")]
pub(super) struct Category {
    pub(super) id: Id,
    pub(super) name: Option<Id>,
}

/// An object or a detection. Its own `id` is not read, so may be anything.
#[derive(Deserialize)]
#[serde(expecting = "an object with `image_id`, `category_id` and `bbox`")]
pub(super) struct Annotation<'a> {
    pub(super) image_id: Id,
    pub(super) category_id: Id,
    pub(super) bbox: Option<Vec<Number>>,
    /// Detectron2's `BoxMode`, by its number or its name.
    pub(super) bbox_mode: Option<Id>,
    #[serde(borrow)]
    pub(super) segmentation: Option<&'a RawValue>,
    pub(super) area: Option<Number>,
    pub(super) iscrowd: Option<Number>,
    /// Pascal VOC's flag, as `convert` writes it.
    pub(super) difficult: Option<Id>,
    /// Marks an ignored region, as `convert` writes it.
    pub(super) any_class: Option<Number>,
    #[serde(borrow)]
    pub(super) keypoints: Option<&'a RawValue>,
    pub(super) score: Option<Number>,
    /// CVAT's has a `rotation`; other tools' may be anything.
    #[serde(borrow)]
    attributes: Option<&'a RawValue>,
}

impl Annotation<'_> {
    pub(super) fn degrees(&self) -> Option<f64> {
        serde_json::from_str::<serde_json::Value>(self.attributes?.get()).ok()?["rotation"].as_f64()
    }
}

/// What may still be known of an annotation that cannot be read.
#[derive(Deserialize)]
pub(super) struct Owner {
    pub(super) image_id: Id,
}

/// A number of any size or a string: the same for `7`, `7.0` and `"7"`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Id {
    Whole(i64),
    Text(Box<str>),
}

impl Id {
    fn of(text: &str) -> Self {
        let is_plain = text == "0" || !text.trim_start_matches('-').starts_with(['0', '+']);
        text.parse().ok().filter(|_| is_plain).map_or_else(|| Self::Text(text.into()), Self::Whole)
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = <&RawValue>::deserialize(deserializer)?.get();
        if raw.starts_with('"') {
            return Ok(Self::of(serde_json::from_str::<String>(raw).as_deref().unwrap_or(raw)));
        }
        let whole = raw.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
        Ok(Self::of(whole.map_or(raw, |(whole, _)| whole)))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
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

/// An error says why, with the lines that lie before the fault.
pub(super) fn parse<'a, T: Deserialize<'a>>(entry: &'a str) -> Result<T, (u32, String)> {
    serde_json::from_str(entry).map_err(|error| {
        let (lines, reason) = (error.line().saturating_sub(1) as u32, error.to_string());
        let reason = reason.rsplit_once(" at line ").map_or(&*reason, |(reason, _)| reason);
        let start = entry.split_whitespace().take(40).collect::<Vec<_>>().join(" ");
        (lines, format!("{reason:.200}, in {}", quoted(&start)))
    })
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. As `null` they spoil only the values that matter.
pub(super) fn with_nulls(entry: &str) -> String {
    let (mut in_string, mut mended) = (false, String::with_capacity(entry.len()));
    for piece in entry.split_inclusive('"') {
        if in_string {
            mended.push_str(piece);
            let backslashes = piece.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
            in_string = backslashes % 2 == 1;
        } else {
            mended.push_str(&piece.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null"));
            in_string = true;
        }
    }
    mended
}

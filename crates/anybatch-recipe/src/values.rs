//! The recipe's words and units.

use std::fmt;
use std::str::FromStr;

use anybatch_dataset::Size;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    Fp32,
    Tf32,
    Bf16,
    Fp16,
    Fp64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    Sgd,
    Adam,
    Adamw,
    Musgd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LrSchedule {
    Constant,
    Linear,
    Cosine,
    Step,
}

/// Where a clip's low-resolution frames come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Degradation {
    Bicubic,
    Blur,
    /// The dataset's own.
    Files,
}

/// A variant's spelling in a recipe.
pub fn word(value: impl Serialize) -> String {
    toml::Value::try_from(value).ok().and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default()
}

/// Stores a type as the text that it is parsed from and displayed as.
macro_rules! stored_as_text {
    ($type:ty) => {
        impl Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

/// A stretch of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Span {
    Epochs(f64),
    Steps(u64),
    Percent(f64),
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount = |unit| text.strip_suffix(unit)?.trim().parse().ok().filter(|amount| (0.0..1e12).contains(amount));
        let steps = text.strip_suffix("step").or(text.strip_suffix("steps")).or((text == "0").then_some(text));
        (amount("ep").map(Self::Epochs))
            .or(amount("%").map(Self::Percent))
            .or(steps.and_then(|steps| steps.trim().parse().ok()).map(Self::Steps))
            .ok_or_else(|| format!("`{text}` needs a unit; write it like 3ep, 500step or 10%"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Epochs(epochs) => write!(f, "{epochs}ep"),
            Self::Steps(steps) => write!(f, "{steps}step"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

stored_as_text!(Span);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageSize {
    Inside(Size),
    LongSide(u32),
    Native,
}

impl ImageSize {
    /// The rectangle that images are resized to fit in.
    pub fn limit(self) -> Option<Size> {
        match self {
            Self::Inside(size) => Some(size),
            Self::LongSide(side) => Some(Size::new(side, side)),
            Self::Native => None,
        }
    }
}

impl FromStr for ImageSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let side = |side: &str| side.trim().parse().ok().filter(|side| (1..=32_768).contains(side));
        let size = match text.split_once(['x', 'X', '×']) {
            _ if text == "native" => Some(Self::Native),
            Some((width, height)) => side(width).zip(side(height)).map(|(w, h)| Self::Inside(Size::new(w, h))),
            None => side(text).map(Self::LongSide),
        };
        size.ok_or_else(|| {
            format!("`{text}` is not an image size; write 1920x1080, 640 or native, with sides up to 32768")
        })
    }
}

impl fmt::Display for ImageSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inside(size) => size.fmt(f),
            Self::LongSide(side) => side.fmt(f),
            Self::Native => f.write_str("native"),
        }
    }
}

stored_as_text!(ImageSize);

//! An evaluation's scores under their names.

use anybatch_metrics::Statistics;
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};
use serde_json::{Map, Value};

/// In pycocotools' order.
const NAMES: [&str; 12] = [
    "ap",
    "ap50",
    "ap75",
    "ap_small",
    "ap_medium",
    "ap_large",
    "ar1",
    "ar10",
    "ar100",
    "ar_small",
    "ar_medium",
    "ar_large",
];

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Scores {
    Objects(Box<ObjectScores>),
    Frames(FrameScores),
}

impl Scores {
    /// What the best weights are chosen by: PSNR, mask AP if there is one, or box AP.
    pub(crate) fn merit(&self) -> Option<f64> {
        match self {
            Self::Objects(scores) => scores.masks.as_ref().and_then(|masks| masks.stats[0]).or(scores.boxes.stats[0]),
            Self::Frames(scores) => Some(scores.psnr),
        }
    }
}

/// Means over the frames, for the model and for bicubic upscaling.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct FrameScores {
    pub psnr: f64,
    pub ssim: f64,
    pub bicubic_psnr: f64,
    pub bicubic_ssim: f64,
}

/// A score is `None`, and `null` in JSON, where there was no object to find.
#[derive(Clone, Debug)]
pub struct ObjectScores {
    pub classes: Vec<String>,
    pub boxes: Statistics,
    pub masks: Option<Statistics>,
}

impl ObjectScores {
    /// `box`, and `mask` if masks were scored.
    pub fn kinds(&self) -> impl Iterator<Item = (&str, &Statistics)> {
        [("box", &self.boxes)].into_iter().chain(self.masks.as_ref().map(|masks| ("mask", masks)))
    }

    pub fn statistics(&self) -> impl Iterator<Item = (String, Option<f64>)> {
        self.kinds().flat_map(|(kind, scores)| NAMES.map(|name| format!("{kind}_{name}")).into_iter().zip(scores.stats))
    }
}

impl Serialize for ObjectScores {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (name, value) in self.statistics() {
            map.serialize_entry(&name, &value)?;
        }
        for (key, (_, scores)) in ["per_class", "mask_per_class"].into_iter().zip(self.kinds()) {
            let values = scores.per_class.iter().map(|&ap| Value::from(ap));
            map.serialize_entry(key, &self.classes.iter().cloned().zip(values).collect::<Map<_, _>>())?;
        }
        map.end()
    }
}

//! COCO's statistics under their names.

use anybatch_metrics::Statistics;
use serde::ser::{Serialize, SerializeMap, Serializer};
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

/// A score is `None`, and `null` in JSON, where there was no object to find.
#[derive(Clone, Debug)]
pub struct Scores {
    pub classes: Vec<String>,
    pub boxes: Statistics,
    pub masks: Option<Statistics>,
}

impl Scores {
    /// `box`, and `mask` if masks were scored.
    pub fn kinds(&self) -> impl Iterator<Item = (&str, &Statistics)> {
        [("box", &self.boxes)].into_iter().chain(self.masks.as_ref().map(|masks| ("mask", masks)))
    }

    /// What the best weights are chosen by: mask AP if there is one, and else box AP.
    pub fn ap(&self) -> Option<f64> {
        self.masks.as_ref().unwrap_or(&self.boxes).stats[0]
    }

    pub fn statistics(&self) -> impl Iterator<Item = (String, Option<f64>)> {
        self.kinds().flat_map(|(kind, scores)| NAMES.map(|name| format!("{kind}_{name}")).into_iter().zip(scores.stats))
    }
}

impl Serialize for Scores {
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

//! COCO's box statistics under their names.

use anybatch_metrics::BoxScores;
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Map, Value};

/// In pycocotools' order.
const NAMES: [&str; 12] = [
    "box_ap",
    "box_ap50",
    "box_ap75",
    "box_ap_small",
    "box_ap_medium",
    "box_ap_large",
    "box_ar1",
    "box_ar10",
    "box_ar100",
    "box_ar_small",
    "box_ar_medium",
    "box_ar_large",
];

/// A score is `None`, and `null` in JSON, where there was no object to find.
#[derive(Clone, Debug)]
pub struct Scores {
    pub classes: Vec<String>,
    pub boxes: BoxScores,
}

impl Scores {
    pub fn ap(&self) -> Option<f64> {
        self.boxes.stats[0]
    }

    pub fn ap50(&self) -> Option<f64> {
        self.boxes.stats[1]
    }

    pub fn statistics(&self) -> impl Iterator<Item = (&str, Option<f64>)> {
        NAMES.into_iter().zip(self.boxes.stats)
    }

    pub fn per_class(&self) -> impl Iterator<Item = (&str, Option<f64>)> {
        self.classes.iter().map(String::as_str).zip(self.boxes.per_class.iter().copied())
    }
}

impl Serialize for Scores {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (name, value) in self.statistics() {
            map.serialize_entry(name, &value)?;
        }
        let per_class: Map<_, _> = self.per_class().map(|(name, ap)| (name.to_owned(), Value::from(ap))).collect();
        map.serialize_entry("per_class", &per_class)?;
        map.end()
    }
}

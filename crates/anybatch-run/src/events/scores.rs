//! An evaluation's scores under their names.

use std::collections::BTreeMap;
use std::path::Path;

use anybatch_metrics::{Curves, Diagnosis, Rates, Statistics, THRESHOLD_STEPS, Unlabelled, WorstImage};
use anybatch_report::Diagnosed;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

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

/// It is serialised as a row of `metrics.jsonl` has it.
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
            Self::Objects(own) => {
                own.uncapped_ap.or(own.masks.as_ref().and_then(|masks| masks.stats[0])).or(own.boxes.stats[0])
            }
            Self::Frames(scores) => Some(scores.psnr),
        }
    }

    /// With the whole diagnosis.
    pub fn to_json(&self) -> Value {
        match self {
            Self::Objects(scores) => scores.summary().into_iter().chain(scores.details()).collect(),
            Self::Frames(scores) => json!(scores),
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
    /// Mask AP if there is one, or box AP, with every detection scored. Only if the recipe asks for it.
    pub uncapped_ap: Option<f64>,
    pub diagnosis: Diagnosis,
    /// Of the images that the diagnosis names by number.
    pub(crate) files: BTreeMap<usize, String>,
    pub(crate) is_tiled: bool,
}

fn rates_by_threshold(curves: &Curves) -> Value {
    let column = |rate: fn(&Rates) -> Option<f64>| curves.rates.iter().map(rate).collect::<Vec<_>>();
    json!({
        "conf": (0..THRESHOLD_STEPS).map(|step| step as f64 / THRESHOLD_STEPS as f64).collect::<Vec<_>>(),
        "precision": column(|rates| rates.precision),
        "recall": column(|rates| rates.recall),
        "f1": column(|rates| rates.f1),
        "pr_curve": curves.precision_by_recall,
    })
}

impl ObjectScores {
    pub(crate) fn new(
        classes: Vec<String>,
        (boxes, masks): (Statistics, Option<Statistics>),
        diagnosis: Diagnosis,
        file_of: impl Fn(usize) -> String,
    ) -> Self {
        let worst = diagnosis.worst_images.iter().map(|own| own.image);
        let files = worst.chain(diagnosis.unlabelled.0.iter().map(|own| own.image)).map(|at| (at, file_of(at)));
        Self { classes, boxes, masks, uncapped_ap: None, files: files.collect(), diagnosis, is_tiled: false }
    }

    /// An image's file without its folders, unless another of the named images has the same name.
    pub(crate) fn short_name(&self, image: usize) -> String {
        let file = &self.files[&image];
        let name = Path::new(file).file_name().unwrap_or_default();
        let namesakes = self.files.values().filter(|other| Path::new(other).ends_with(name));
        if namesakes.count() == 1 { name.to_string_lossy().into_owned() } else { file.clone() }
    }

    /// `trained_objects` are each class's objects in the training images.
    pub fn diagnosed<'a>(&'a self, trained_objects: Option<&'a [u64]>) -> Diagnosed<'a> {
        let Self { classes, boxes, masks, diagnosis, .. } = self;
        let worst_names = diagnosis.worst_images.iter().map(|own| self.short_name(own.image)).collect();
        Diagnosed {
            classes,
            boxes,
            masks: masks.as_ref(),
            diagnosis,
            trained_objects,
            worst_names,
            is_tiled: self.is_tiled,
        }
    }

    /// `box`, and `mask` if masks were scored.
    fn kinds(&self) -> impl Iterator<Item = (&str, &Statistics)> {
        [("box", &self.boxes)].into_iter().chain(self.masks.as_ref().map(|masks| ("mask", masks)))
    }

    pub fn statistics(&self) -> impl Iterator<Item = (String, Option<f64>)> {
        let of = |(kind, scores): (&str, &Statistics)| {
            NAMES.map(|name| format!("{kind}_{name}")).into_iter().zip(scores.stats)
        };
        self.kinds().flat_map(of).chain(self.uncapped_ap.map(|ap| ("uncapped_ap".to_owned(), Some(ap))))
    }

    fn by_class(&self, value: impl Fn(usize) -> Value) -> Value {
        self.classes.iter().enumerate().map(|(class, name)| (name.clone(), value(class))).collect()
    }

    fn summary(&self) -> Map<String, Value> {
        let Rates { precision, recall, f1 } = self.diagnosis.rates;
        let rates =
            [("precision", precision), ("recall", recall), ("f1", f1), ("best_conf", self.diagnosis.best_conf())];
        let numbers = self.statistics().chain(rates.map(|(name, rate)| (name.to_owned(), rate)));
        let tables = ["per_class", "mask_per_class"].into_iter().zip(self.kinds());
        let tables = tables.map(|(key, (_, scores))| (key.to_owned(), self.by_class(|at| scores.per_class[at].into())));
        numbers.map(|(name, value)| (name, value.into())).chain(tables).collect()
    }

    fn class_scores(&self, class: usize) -> Value {
        let own = &self.diagnosis.classes[class];
        json!({
            "objects": own.objects,
            "ap": self.boxes.per_class[class],
            "ap50": self.boxes.per_class_ap50[class],
            "precision": own.rates.precision,
            "recall": own.rates.recall,
            "f1": own.rates.f1,
            "best_conf": own.curves.as_ref().and_then(|curves| curves.best).map(|(conf, _)| conf),
            "hits": own.hits,
            "false_alarms": own.false_alarms,
            "misses": own.misses,
            "pr_curve": own.curves.as_ref().map(|curves| &curves.precision_by_recall),
        })
    }

    fn details(&self) -> Vec<(String, Value)> {
        let (own, name) = (&self.diagnosis, |class: u32| &self.classes[class as usize]);
        let cells = own.confusion.iter().map(
            |cell| json!({"truth": cell.truth.map(name), "predicted": cell.predicted.map(name), "count": cell.count}),
        );
        let errors = own.errors.iter().map(|own| (own.kind.name(), json!({"count": own.count, "ap50_cost": own.cost})));
        let worst = own.worst_images.iter().map(|WorstImage { image, objects, errors, misses, false_alarms, .. }| {
            let file = &self.files[image];
            json!({"file": file, "errors": errors, "misses": misses, "false_alarms": false_alarms, "objects": objects})
        });
        let unlabelled = own.unlabelled.0.iter().map(|Unlabelled { image, detection }| {
            let [left, top, right, bottom] = detection.xyxy;
            let (file, bbox) = (&self.files[image], [left, top, right - left, bottom - top]);
            json!({"file": file, "class": name(detection.class), "score": detection.score, "bbox": bbox})
        });
        let details = [
            ("conf", own.conf.into()),
            ("class_scores", self.by_class(|class| self.class_scores(class))),
            ("confusion", cells.collect()),
            ("errors", errors.collect()),
            ("recall_by_size", json!(own.recall_by_size)),
            ("worst_images", worst.collect()),
            ("possible_missing_labels", unlabelled.collect()),
            ("curves", own.curves.as_ref().map(rates_by_threshold).into()),
        ];
        details.map(|(key, value)| (key.to_owned(), value)).into()
    }
}

impl Serialize for ObjectScores {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.summary().serialize(serializer)
    }
}

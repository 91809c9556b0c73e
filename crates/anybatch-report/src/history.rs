//! The rows of `metrics.jsonl`, boiled down to what the page shows.

use std::io::{self, BufRead};

use serde_json::{Map, Value};

use crate::curve::Curve;

/// A step's numbers other than these are the loss and its terms.
const NOT_LOSSES: [&str; 8] =
    ["step", "epoch", "images", "lr", "step_seconds", "data_wait_seconds", "peak_bytes", "micro_batch"];
/// The first that an evaluation has is the one that chooses the best weights.
const RANKING_METRICS: [&str; 4] = ["psnr", "uncapped_ap", "mask_ap", "box_ap"];
const CHARTED_SCORES: [&str; 7] = ["box_ap", "box_ap50", "mask_ap", "mask_ap50", "uncapped_ap", "psnr", "bicubic_psnr"];

/// Named, in the order in which they first came.
#[derive(Clone, Debug, Default)]
pub(crate) struct Curves(pub(crate) Vec<(String, Curve)>);

impl Curves {
    pub(crate) fn get(&self, name: &str) -> Option<&Curve> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, curve)| curve)
    }

    fn push(&mut self, name: &str, step: f64, value: f64) {
        let place = self.0.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
            self.0.push((name.to_owned(), Curve::default()));
            self.0.len() - 1
        });
        self.0[place].1.push(step, value);
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Best {
    pub(crate) step: u64,
    pub(crate) name: &'static str,
    pub(crate) metric: f64,
    pub(crate) scores: Map<String, Value>,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    pub(crate) step: u64,
    pub(crate) images: f64,
    pub(crate) losses: Curves,
    pub(crate) scores: Curves,
    /// These three have a point for each evaluation with a validation loss.
    pub(crate) val_loss: Curve,
    pub(crate) loss_between_evaluations: Curve,
    pub(crate) merit: Curve,
    /// The summed loss of the steps since the last evaluation, and their number.
    recent_loss: (f64, f64),
    pub(crate) learning_rate: Curve,
    pub(crate) peak: Curve,
    pub(crate) peak_bytes: u64,
    pub(crate) best: Option<Best>,
    pub(crate) step_seconds: f64,
    pub(crate) data_wait_seconds: f64,
    pub(crate) eval_seconds: f64,
}

pub(crate) fn numbers(row: &Value) -> impl Iterator<Item = (&str, f64)> {
    row.as_object().into_iter().flatten().filter_map(|(name, value)| Some((name.as_str(), value.as_f64()?)))
}

pub(crate) fn is_loss(name: &str) -> bool {
    !NOT_LOSSES.contains(&name)
}

impl History {
    /// From the lines of `metrics.jsonl`. A damaged one is skipped.
    pub fn read(rows: impl BufRead) -> io::Result<Self> {
        let mut history = Self::default();
        for line in rows.split(b'\n') {
            if let Ok(row) = serde_json::from_slice(&line?) {
                history.add(&row);
            }
        }
        Ok(history)
    }

    /// The best confidence threshold of the best weights.
    pub fn best_conf(&self) -> Option<f64> {
        self.best.as_ref()?.scores.get("best_conf")?.as_f64()
    }

    pub(crate) fn best_step(&self) -> Option<u64> {
        self.best.as_ref().map(|best| best.step)
    }

    pub fn add(&mut self, row: &Value) {
        let number = |name: &str| row[name].as_f64().unwrap_or(0.0);
        let step = number("step");
        self.step = step as u64;
        if let Some(scores) = row["eval"].as_object() {
            self.eval_seconds += number("eval_seconds");
            let (sum, steps) = std::mem::take(&mut self.recent_loss);
            if let Some(loss) = row["val_loss"].as_f64().filter(|_| steps > 0.0) {
                self.val_loss.push(step, loss);
                self.merit
                    .push(step, RANKING_METRICS.iter().find_map(|name| row["eval"][name].as_f64()).unwrap_or(0.0));
                self.loss_between_evaluations.push(step, sum / steps);
            }
            for (name, value) in numbers(&row["eval"]).filter(|(name, _)| CHARTED_SCORES.contains(name)) {
                self.scores.push(name, step, value);
            }
            let metric = RANKING_METRICS.into_iter().find_map(|name| Some((name, row["eval"][name].as_f64()?)));
            if let Some((name, metric)) =
                metric.filter(|(_, own)| self.best.as_ref().is_none_or(|best| *own >= best.metric))
            {
                self.best = Some(Best { step: self.step, name, metric, scores: scores.clone() });
            }
            return;
        }
        numbers(row).filter(|(name, _)| is_loss(name)).for_each(|(name, value)| self.losses.push(name, step, value));
        if let Some(loss) = row["loss"].as_f64() {
            self.recent_loss = (self.recent_loss.0 + loss, self.recent_loss.1 + 1.0);
        }
        self.learning_rate.push(step, number("lr"));
        self.peak.push(step, number("peak_bytes"));
        self.peak_bytes = self.peak_bytes.max(number("peak_bytes") as u64);
        self.images += number("images");
        self.step_seconds += number("step_seconds");
        self.data_wait_seconds += number("data_wait_seconds");
    }

    /// All the time that the rows account for.
    pub fn seconds(&self) -> f64 {
        self.step_seconds + self.data_wait_seconds + self.eval_seconds
    }
}

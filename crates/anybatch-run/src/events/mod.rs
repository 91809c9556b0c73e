//! What a run tells whoever is watching.

mod scores;
pub(crate) mod stall;

use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value};

pub use self::scores::{FrameScores, ObjectScores, Scores};

/// A step's line of `metrics.jsonl`.
#[derive(Clone, Debug, Serialize)]
pub struct StepRow {
    /// From 1, as is `epoch`.
    pub step: u64,
    pub epoch: u64,
    /// Images in this step.
    pub images: usize,
    pub loss: f64,
    #[serde(flatten)]
    pub terms: Map<String, Value>,
    pub lr: f64,
    pub step_seconds: f64,
    pub data_wait_seconds: f64,
    pub peak_bytes: u64,
    pub strategy: String,
    pub micro_batch: usize,
    /// The loss overflowed in fp16, and no update was made.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
}

impl StepRow {
    /// A row's other keys, and the key that marks an evaluation's row.
    const TAKEN: [&str; 11] = [
        "step",
        "epoch",
        "images",
        "lr",
        "step_seconds",
        "data_wait_seconds",
        "peak_bytes",
        "strategy",
        "micro_batch",
        "skipped",
        "eval",
    ];

    /// The loss terms under keys of their own. A term named `loss` is the only one, and so equals the row's `loss`.
    pub(crate) fn terms(terms: Vec<(String, f64)>) -> Map<String, Value> {
        let key = |name: String| if Self::TAKEN.contains(&name.as_str()) { format!("{name}_loss") } else { name };
        terms.into_iter().filter(|(name, _)| name != "loss").map(|(name, value)| (key(name), value.into())).collect()
    }
}

/// An evaluation's line of `metrics.jsonl`.
#[derive(Clone, Debug, Serialize)]
pub struct EvalRow {
    pub step: u64,
    pub epoch: u64,
    pub eval: Scores,
    /// `None` if the model's loss cannot be computed on the validation images.
    pub val_loss: Option<f64>,
    /// As a step's row names them.
    pub val_terms: Map<String, Value>,
    pub eval_seconds: f64,
}

#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// One fact about the run, under a short heading such as `data` or `plan`.
    Fact(&'a str, &'a str),
    /// One that all workers would give alike.
    Warning(&'a str),
    /// One about this worker alone.
    Trouble(&'a str),
    /// Images done of a pass that is not training.
    Progress {
        task: &'a str,
        done: usize,
        total: usize,
    },
    Started {
        /// Steps done before a resume.
        done: u64,
        steps: u64,
        epochs: u64,
        budget: u64,
    },
    Stepped(&'a StepRow),
    Evaluated {
        row: &'a EvalRow,
        is_best: bool,
    },
    /// The run was interrupted, and has a checkpoint after this step.
    Resumable {
        run: &'a Path,
        step: u64,
    },
}

pub trait Observer: Sync {
    fn on(&self, event: Event<'_>);

    /// Asked after each step and each evaluation.
    fn wants_to_stop(&self) -> bool {
        false
    }
}

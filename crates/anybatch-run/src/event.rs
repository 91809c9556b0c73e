//! What a run tells whoever is watching.

use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::Scores;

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

/// An evaluation's line of `metrics.jsonl`.
#[derive(Clone, Debug, Serialize)]
pub struct EvalRow {
    pub step: u64,
    pub epoch: u64,
    pub eval: Scores,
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

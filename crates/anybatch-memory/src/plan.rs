//! How a step will run.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Bytes;
use crate::pager::Limits;

/// A plan may combine these, and is named for the last one that it uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Strategy {
    /// The reference step, untouched.
    Whole,
    /// Micro-batches run one after another.
    Split,
    /// Blocks drop their activations, and run again in backward.
    Recompute,
    /// What does not fit waits in host memory or a file.
    Page,
}

impl Strategy {
    const NAMES: [&str; 4] = ["whole", "split", "recompute", "page"];
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize])
    }
}

impl FromStr for Strategy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = [Self::Whole, Self::Split, Self::Recompute, Self::Page].into_iter().find(|s| s.to_string() == text);
        named.ok_or_else(|| format!("`{text}` is not a strategy; choose from auto, {}", Self::NAMES.join(", ")))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub strategy: Strategy,
    pub group: usize,
    pub micro_batch: usize,
    /// Whether micro-batches take turns and meet, or run one after another.
    pub meets: bool,
    /// The names of the modules that run again in backward.
    pub recomputed: Vec<String>,
    /// `None` when the step runs without a pager.
    pub limits: Option<Limits>,
    /// Images predicted at once in evaluation.
    pub eval_batch: usize,
    pub peak_bytes: u64,
    /// What the reference step would need.
    pub whole_peak_bytes: u64,
    /// Bytes that leave the device in a step, and those of them that go on to the file.
    pub paged_bytes: u64,
    pub filed_bytes: u64,
    /// The most that the file holds at once.
    pub file_bytes: u64,
    pub step_seconds: f64,
    /// What the reference step would take, given the memory.
    pub whole_step_seconds: f64,
    /// What a user should know about exactness.
    pub notes: Vec<String>,
}

/// The choices in a plan, which with the thread count decide how a step rounds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Method {
    pub group: usize,
    pub micro_batch: usize,
    pub recomputed: Vec<String>,
    pub paged: bool,
}

impl Plan {
    pub fn method(&self) -> Method {
        let Self { group, micro_batch, .. } = *self;
        Method { group, micro_batch, recomputed: self.recomputed.clone(), paged: self.limits.is_some() }
    }

    pub fn slowdown(&self) -> f64 {
        self.step_seconds / self.whole_step_seconds.max(f64::MIN_POSITIVE)
    }

    /// The strategy, and what it is made of.
    pub fn summary(&self) -> String {
        let mut parts = vec![self.strategy.to_string()];
        if self.micro_batch < self.group {
            let order = if self.meets { "that meet" } else { "in sequence" };
            parts.push(format!("micro-batches of {} {order}", self.micro_batch));
        }
        if !self.recomputed.is_empty() {
            parts.push(format!("{} blocks recomputed", self.recomputed.len()));
        }
        if self.paged_bytes > 0 {
            parts.push(format!("{} paged a step", Bytes(self.paged_bytes)));
        }
        parts.join(", ")
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; peak {}", self.summary(), Bytes(self.peak_bytes))?;
        if self.strategy != Strategy::Whole {
            write!(f, ", where the plain step needs {}", Bytes(self.whole_peak_bytes))?;
        }
        self.notes.iter().try_for_each(|note| write!(f, ". {note}"))
    }
}

//! How a step will run.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Bytes;
use crate::pager::Limits;

/// A plan may combine these, and is named for the last one that it uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Strategy {
    /// The reference step, untouched.
    #[default]
    Whole,
    /// Micro-batches run one after another.
    Split,
    /// Cheap activations are not kept, and are made again in backward from those that are.
    Rebuild,
    /// Activation checkpointing: blocks drop their activations, and run again in backward.
    Recompute,
    /// Saved tensors wait in host memory or a file.
    Offload,
    /// Any tensor may wait there, between two operations.
    Page,
}

impl Strategy {
    pub const NAMES: [&str; 6] = ["whole", "split", "rebuild", "recompute", "offload", "page"];
    const ALL: [Self; 6] = [Self::Whole, Self::Split, Self::Rebuild, Self::Recompute, Self::Offload, Self::Page];
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize])
    }
}

impl FromStr for Strategy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = Self::ALL.into_iter().find(|strategy| strategy.to_string() == text);
        named.ok_or_else(|| format!("`{text}` is not a strategy; choose from auto, {}", Self::NAMES.join(", ")))
    }
}

/// What happens to the tensors that are saved from one module's entry until the next segment's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// Empty for the first segment, which starts with the forward pass.
    pub module: String,
    pub rebuilds: bool,
    pub offloads: bool,
    /// Bytes of offloaded tensors that may be on the device meanwhile: still leaving, or back early.
    pub forward_window: u64,
    pub backward_window: u64,
}

/// Room for the equivalence check, which runs a few images uncut under the pager.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Check {
    /// Of full size. `None` if two would not fit.
    pub images: Option<usize>,
    pub limits: Limits,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub strategy: Strategy,
    pub group: usize,
    pub micro_batch: usize,
    /// Whether micro-batches take turns on threads and synchronise BatchNorm, or run one after another.
    pub sync_batch_norm: bool,
    /// The modules whose calls are cut, while the loss runs once. Empty if the loss is cut too, or nothing is.
    pub network: Vec<String>,
    /// Whether a micro-batch has room to draw the whole group's random numbers, and to take its own images' of them.
    pub keys_draws: bool,
    /// The names of the segments that rebuild, the modules that are checkpointed, and the segments that offload.
    pub rebuilt: Vec<String>,
    pub recomputed: Vec<String>,
    pub offloaded: Vec<String>,
    /// Empty when the step runs without saved-tensor hooks.
    pub segments: Vec<Segment>,
    /// `None` when the step runs without a pager.
    pub limits: Option<Limits>,
    pub check: Check,
    /// Images predicted at once in evaluation.
    pub eval_batch: usize,
    pub peak_bytes: u64,
    /// What the reference step would need.
    pub whole_peak_bytes: u64,
    /// Bytes that leave the device per step, by each strategy, and those of them that go on to the file.
    pub offloaded_bytes: u64,
    pub paged_bytes: u64,
    pub filed_bytes: u64,
    /// The most that host memory holds at once, and the file.
    pub host_bytes: u64,
    pub file_bytes: u64,
    pub step_seconds: f64,
    /// What the reference step would take, given the memory.
    pub whole_step_seconds: f64,
    /// What a user should know about exactness.
    pub notes: Vec<String>,
}

/// The choices in a plan, which with the thread count decide how a step rounds. Checkpoints store it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Method {
    pub group: usize,
    pub micro_batch: usize,
    pub recomputed: Vec<String>,
    pub paged: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rebuilt: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub offloaded: Vec<String>,
}

impl Plan {
    pub fn method(&self) -> Method {
        let Self { group, micro_batch, rebuilt, recomputed, offloaded, limits, .. } = self.clone();
        Method { group, micro_batch, recomputed, paged: limits.is_some(), rebuilt, offloaded }
    }

    pub fn slowdown(&self) -> f64 {
        self.step_seconds / self.whole_step_seconds.max(f64::MIN_POSITIVE)
    }

    /// The strategy, and what it is made of.
    pub fn summary(&self) -> String {
        let blocks =
            |names: &[String]| if names.len() == 1 { "1 block".into() } else { format!("{} blocks", names.len()) };
        let order = if self.sync_batch_norm { "with synchronised BatchNorm" } else { "in sequence" };
        let what = match &*self.network {
            [] => String::new(),
            names if names.contains(&String::new()) => "the network in ".into(),
            names => format!("`{}` in ", names.join("`, `")),
        };
        let parts = [
            (self.micro_batch < self.group).then(|| format!("{what}micro-batches of {} {order}", self.micro_batch)),
            (!self.rebuilt.is_empty()).then(|| format!("activations rebuilt in {}", blocks(&self.rebuilt))),
            (!self.recomputed.is_empty()).then(|| format!("{} checkpointed", blocks(&self.recomputed))),
            (self.offloaded_bytes > 0).then(|| format!("{} offloaded per step", Bytes(self.offloaded_bytes))),
            (self.paged_bytes > 0).then(|| format!("{} paged per step", Bytes(self.paged_bytes))),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        if parts.is_empty() { self.strategy.to_string() } else { format!("{}: {}", self.strategy, parts.join(", ")) }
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

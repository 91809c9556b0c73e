//! How a step will run.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::Serialize;

use crate::Bytes;
use crate::pager::Limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// The reference step, untouched.
    Whole,
    /// Micro-batches take turns and meet at every batch statistic and count; what they hold is paged.
    Page,
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Whole => "whole",
            Self::Page => "page",
        })
    }
}

impl FromStr for Strategy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "whole" => Ok(Self::Whole),
            "page" => Ok(Self::Page),
            _ => Err(format!("`{text}` is not a strategy; choose auto, whole or page")),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub strategy: Strategy,
    pub group: usize,
    pub micro_batch: usize,
    /// Images predicted at once in evaluation.
    pub eval_batch: usize,
    /// `None` when the step runs without a pager.
    pub limits: Option<Limits>,
    pub peak_bytes: u64,
    /// What the reference step would need.
    pub whole_peak_bytes: u64,
    /// Bytes that leave the device in a step.
    pub paged_bytes: u64,
}

impl Plan {
    /// The micro-batches of each group of a batch.
    pub fn cuts(&self, batch: usize) -> Vec<Vec<Range<usize>>> {
        let chunks = |images: Range<usize>, size: usize| {
            images.clone().step_by(size).map(move |start| start..images.end.min(start + size))
        };
        chunks(0..batch, self.group).map(|group| chunks(group, self.micro_batch).collect()).collect()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { strategy, micro_batch, .. } = self;
        let (peak, whole) = (Bytes(self.peak_bytes), Bytes(self.whole_peak_bytes));
        match strategy {
            Strategy::Whole => write!(f, "whole, in {peak}"),
            Strategy::Page => {
                write!(f, "{strategy}, {micro_batch} at a time, in {peak} where the plain step needs {whole}")
            }
        }
    }
}

//! A training run: its recipe, its schedule, the loop over a [`Backend`], evaluation and the run folder.

mod backend;
mod data;
mod evaluate;
mod event;
mod folder;
mod framing;
mod placement;
mod probe;
pub mod recipe;
pub mod scenes;
mod schedule;
mod scores;
mod start;
mod suppress;
mod training;

pub use anybatch_memory::{Error, Result};
pub use backend::{Backend, DeviceInfo, Images, Outcome, Runtime};
pub use event::{EvalRow, Event, Observer, StepRow};
pub use placement::{Budget, Placement};
pub use schedule::Rates;
pub use scores::Scores;
pub use start::{Job, evaluate_run, train};
pub use training::Interval;

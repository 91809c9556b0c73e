//! A training run: its recipe, its schedule, the loop over a [`Backend`], evaluation and the run folder.

mod backend;
mod data;
mod evaluate;
mod event;
mod feed;
mod folder;
mod forecast;
mod framing;
mod placed;
mod placement;
mod probe;
pub mod recipe;
pub mod scenes;
mod schedule;
mod scores;
mod site;
mod stall;
mod start;
mod suppress;
mod training;

pub use anybatch_memory::{Error, Result};
pub use backend::{Backend, DeviceInfo, Gradient, Images, Prediction, Runtime};
pub use event::{EvalRow, Event, Observer, StepRow};
pub use feed::{Feed, FeedRequest};
pub use forecast::{Forecast, duration};
pub use placement::{Budget, Placement};
pub use schedule::Rates;
pub use scores::Scores;
pub use start::{Job, evaluate_run, plan, train};
pub use suppress::suppress;
pub use training::Interval;

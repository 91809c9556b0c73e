//! A training run: its recipe, its schedule, the loop over a [`Backend`], evaluation and the run folder; and
//! predicting with it and exporting it.

mod backend;
mod check;
mod checkpoint;
mod crew;
mod data;
mod evaluate;
mod event;
mod export;
mod feed;
mod folder;
mod forecast;
mod framing;
mod placed;
mod placement;
mod predict;
mod pretrained;
mod probe;
pub mod recipe;
pub mod scenes;
mod schedule;
mod scores;
mod shares;
mod site;
mod stall;
mod start;
mod suppress;
mod trained;
mod training;
mod worker;

pub use anybatch_memory::{Error, Result};
pub use backend::{Backend, DeviceInfo, Gradient, Images, Link, Prediction, Runtime, TorchBuild};
pub use check::{Report, check, convert};
pub use event::{EvalRow, Event, Observer, StepRow};
pub use export::{Export, ExportJob, Format, export};
pub use feed::{Feed, FeedRequest};
pub use forecast::{Forecast, duration};
pub use placement::{Budget, Placement};
pub use predict::{PredictJob, predict};
pub use schedule::Rates;
pub use scores::{FrameScores, ObjectScores, Scores};
pub use start::{Job, evaluate_run, plan, train};
pub use suppress::suppress;
pub use training::Interval;
pub use worker::{MEETING_PLACE, Worker};

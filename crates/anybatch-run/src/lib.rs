//! Training, evaluating, predicting and exporting, over a [`Backend`] that does the tensor work.
//!
//! A module imports only from those that are listed before it.

mod distributed;

mod events;

mod backend;

mod store;

mod placement;

mod check;

mod data;

mod weights;

mod tasks;

mod report;

mod moved;

mod evaluate;
mod export;
mod predict;
mod train;

pub use backend::{
    Annotations, Backend, Deferral, DeviceInfo, DeviceMemory, Export, Exported, Gradient, Images, Loaded, Model,
    PredictedMask, Prediction, Runtime, TorchBuild,
};
pub use check::{CheckJob, Report, check, convert};
pub use data::{Feed, FeedRequest, PixelChoices};
pub use distributed::{Collectives, Launcher, Link, RENDEZVOUS, Worker};
pub use evaluate::{EvalJob, evaluate_run};
pub use events::{EvalRow, Event, FrameScores, ObjectScores, Observer, Scores, StepRow};
pub use export::{ExportJob, export};
pub use placement::{Budget, Forecast, GpuModel, Placement};
pub use predict::{PredictJob, predict};
pub use tasks::nms;
pub use train::{Job, demo, plan, train};
pub use weights::{Guess, Pairing, StoredClasses, some_of};

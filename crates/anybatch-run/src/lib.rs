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

mod inference;

mod compare;
mod evaluate;
mod export;
mod predict;
mod predictor;
mod train;

pub use backend::{
    Annotations, Backend, Deferral, DeviceInfo, DeviceMemory, Export, Exported, Gradient, Images, Loaded, LossTerm,
    Model, OnnxBatch, PredictedMask, Prediction, Runtime, TorchBuild,
};
pub use check::{CheckJob, Report, check, convert};
pub use compare::compare;
pub use data::{Feed, FeedRequest, PixelChoices};
pub use distributed::{Collectives, Launcher, Link, RENDEZVOUS, Worker};
pub use evaluate::{EvalJob, Evaluated, Scoring, evaluate_files, evaluate_run};
pub use events::{EvalRow, Event, FrameScores, ObjectScores, Observer, Scores, StepRow};
pub use export::{ExportJob, export};
pub use inference::{Thresholds, TileChoices, TrainedModel};
pub use placement::{Budget, Forecast, GpuModel, Placement};
pub use predict::{PredictJob, predict};
pub use predictor::{Predictor, PredictorInput};
pub use store::trained::WhichWeights;
pub use tasks::{Found, Predict, nms};
pub use train::{Job, demo, plan, train};
pub use weights::{Guess, Pairing, StoredClasses, some_of};

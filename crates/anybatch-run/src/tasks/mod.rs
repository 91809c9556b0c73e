//! What differs between detection, instance segmentation and super-resolution. The training loop knows none of it.

mod detection;
mod evaluation;
mod prediction;
mod super_resolution;
mod validation_loss;

use std::sync::Arc;

use anybatch_core::Result;
use anybatch_dataset::{Sample, Size, Split};
use anybatch_loader::Frame;
use anybatch_media::Inputs;
use anybatch_recipe::{Recipe, TaskName};
use anybatch_report::Figure;

pub(crate) use self::detection::{Finder, Labelled, gallery};
pub use self::detection::{Found, Predict, nms};
pub(crate) use self::evaluation::Evaluation;
pub(crate) use self::prediction::{Needs, Output, Session, split_of};
use crate::backend::{Images, Prediction};
use crate::data::{Data, Preprocessing};
use crate::events::{Observer, Scores};

/// Images that the report shows of a batch, and of an evaluation.
pub(crate) const PREVIEWS: usize = 4;

pub(crate) trait Task: Sync {
    /// Refuses data that has nothing to learn from. No image has been decoded yet.
    fn check_labels(&self, data: &Data) -> Result<()>;
    /// Refuses or warns of data that does not suit the recipe.
    fn check_training(&self, recipe: &Recipe, data: &Data, observer: &dyn Observer) -> Result<()>;
    /// The same, for other data than the run's. It may adapt the recipe, with a warning.
    fn check_evaluation(&self, recipe: &mut Recipe, split: &Split, observer: &dyn Observer) -> Result<()>;

    fn training_input(&self, recipe: &Recipe, split: &Split) -> Preprocessing;
    fn evaluation_input(&self, recipe: &Recipe, split: &Split) -> Preprocessing;

    /// The split with one sample for each prediction that is scored.
    fn evaluation_samples(&self, split: Arc<Split>) -> Arc<Split>;
    /// Whether the model predicts a batch at once. If not, a batch only keeps the loader's threads busy.
    fn predicts_batches(&self) -> bool;
    fn evaluator(&self, recipe: &Recipe) -> Box<dyn Evaluator>;
    /// Host memory for scoring samples of up to `canvas`, with this many `copies` of the evaluator.
    fn evaluator_bytes(&self, recipe: &Recipe, samples: &Split, canvas: Size, copies: u64) -> u64;

    /// A training image with its labels, for the report.
    fn preview(&self, shown: Shown<'_>) -> Figure;
    /// The truth beside a prediction, for the report.
    fn compare(&self, shown: Shown<'_>, prediction: &Prediction) -> Vec<Figure>;

    /// What `write_predictions` takes. It refuses inputs that cannot be predicted on.
    fn prediction_needs(&self, recipe: &Recipe, inputs: &Inputs, pictures: &Split, draws: bool) -> Result<Needs>;
    /// Returns a few words about what was written.
    fn write_predictions(&self, session: &mut Session<'_>, inputs: &Inputs, output: Output) -> Result<String>;
}

/// Scores predictions. Each worker has one for its own samples.
pub(crate) trait Evaluator {
    /// `images` has the sample at `index`, and `frame` leads from there to the sample's file.
    fn add(&mut self, sample: Sample<'_>, frame: Frame, images: &Images, index: usize, prediction: &Prediction);
    /// For a sample that was predicted in windows. `scale` leads from its pixels to the model's.
    fn add_merged(&mut self, sample: Sample<'_>, found: Found, scale: f64);
    /// A message for the other workers.
    fn to_bytes(&self) -> Vec<u8>;
    /// Adds the samples of a worker's message, after those so far.
    fn append(&mut self, message: &[u8]) -> postcard::Result<()>;
    /// `samples` are those of all workers. `conf` is a diagnosis's threshold, in place of the best one.
    fn finish(self: Box<Self>, samples: &Split, conf: Option<f64>) -> Scores;
}

/// One image of a batch, as the report shows it.
#[derive(Clone, Copy)]
pub(crate) struct Shown<'a> {
    pub(crate) images: &'a Images,
    pub(crate) index: usize,
    pub(crate) sample: Sample<'a>,
    pub(crate) classes: &'a [String],
}

impl Shown<'_> {
    /// The file's name, without its folders.
    fn name(&self) -> String {
        let record = self.sample.record.map(|record| format!(", record {}", record.number)).unwrap_or_default();
        format!("{}{record}", self.sample.path.file_name().unwrap_or_default().display())
    }
}

pub(crate) fn task_of(recipe: &Recipe) -> &'static dyn Task {
    match recipe.spec.task {
        TaskName::Detection => &detection::Detection { has_masks: false },
        TaskName::InstanceSegmentation => &detection::Detection { has_masks: true },
        TaskName::SuperResolution => &super_resolution::SuperResolution,
    }
}

//! What a run asks of the tensor side.

mod images;
mod interrupts;
mod prediction;
mod runtime;

use std::path::Path;
use std::sync::Arc;

use anybatch_core::Result;
use anybatch_memory::pager::Limits;
use anybatch_memory::{Executor, Phase, Plan, Profile};
use anybatch_recipe::Rates;

pub(crate) use self::images::padded;
pub use self::images::{Annotations, Images};
pub use self::interrupts::Deferral;
pub(crate) use self::interrupts::Watch;
pub(crate) use self::prediction::on_source;
pub use self::prediction::{LossTerm, PredictedMask, Prediction};
pub use self::runtime::{DeviceInfo, Export, Exported, OnnxBatch, Runtime, TorchBuild};
use crate::distributed::Collectives;

#[derive(Clone, Debug)]
pub struct Gradient {
    /// The batch's loss terms by name.
    pub terms: Vec<(String, f64)>,
    /// If it is not, nothing has changed, and there is nothing to update with.
    pub finite: bool,
    /// What the step has shown about the model, for the first time.
    pub warnings: Vec<String>,
}

/// What building the model and loading its weights came to.
#[derive(Clone, Debug, Default)]
pub struct Loaded {
    /// The tensors that the weights file did not supply.
    pub fresh: Vec<String>,
    /// What was assumed of the file, or left unused.
    pub notes: Vec<String>,
    /// Changes when the code of a user's own model does, so that the model is measured again.
    pub fingerprint: String,
}

/// One model with its optimizer. A method that runs out of memory changes nothing.
pub trait Model {
    fn loaded(&self) -> Result<Loaded>;
    /// Applies the recipe's `transform`.
    fn transform(&mut self, images: Arc<Images>) -> Result<Images>;
    /// Computes the batch's gradient, together with the other workers. The loss is multiplied by `loss_scale`, so that
    /// fp16 gradients do not vanish.
    fn differentiate(&mut self, images: Arc<Images>, loss_scale: f64) -> Result<Gradient>;
    /// Applies the last gradient.
    fn update(&mut self, rates: Rates) -> Result<()>;
    fn predict(&mut self, images: Arc<Images>) -> Result<Vec<Prediction>>;
    /// Writes the weights that `predict` uses.
    fn save(&mut self, path: &Path) -> Result<()>;
    /// Writes all that a step changes into a folder.
    fn save_state(&mut self, folder: &Path) -> Result<()>;
    /// Refuses files that are damaged.
    fn load_state(&mut self, folder: &Path) -> Result<()>;
}

/// The memory of the model's device, and what the planner measures on it.
pub trait DeviceMemory: Executor {
    /// The most that has counted against the budget.
    fn peak(&mut self) -> Result<u64>;
    /// These three are as in [`anybatch_memory::Workload`].
    fn bus_seconds_per_byte(&mut self) -> Result<f64>;
    fn profile(&mut self, images: Arc<Images>, phase: Phase, limits: Limits) -> Result<Profile>;
    fn time(&mut self, images: Arc<Images>, plan: &Plan) -> Result<f64>;
}

/// One model on one device. A function takes only the part that it needs.
pub trait Backend: Model + DeviceMemory + Collectives {}

impl<T: Model + DeviceMemory + Collectives> Backend for T {}

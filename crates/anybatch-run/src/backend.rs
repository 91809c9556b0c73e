//! What a run asks of the tensor side.

use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use anybatch_dataset::Size;
use anybatch_loader::Batch;
use anybatch_memory::pager::{Backing, Limits};
use anybatch_memory::{Phase, Profile};
use anybatch_metrics::Detection;

use crate::recipe::Recipe;
use crate::{Rates, Result};

/// A batch, as a model sees it.
pub struct Images {
    /// N×H×W×3, RGB.
    pub pixels: Box<dyn Deref<Target = [u8]> + Send + Sync>,
    pub canvas: Size,
    /// Left, top, right, bottom in the canvas's pixels, image after image.
    pub boxes: Vec<[f32; 4]>,
    pub labels: Vec<u32>,
    /// Objects in each image.
    pub counts: Vec<u32>,
}

impl From<Batch> for Images {
    fn from(Batch { pixels, canvas, boxes, labels, counts, .. }: Batch) -> Self {
        Self { pixels: Box::new(pixels), canvas, boxes, labels, counts }
    }
}

#[derive(Clone, Debug)]
pub struct Outcome {
    /// The batch's loss terms by name.
    pub terms: Vec<(String, f64)>,
    /// False if the gradient was not finite. Nothing has changed then.
    pub updated: bool,
}

/// One model on one device, with its optimizer.
pub trait Backend {
    /// Tensors that the weights file did not supply.
    fn fresh_tensors(&self) -> Result<Vec<String>>;
    /// Bytes that count against the budget now.
    fn usage(&mut self) -> Result<u64>;
    /// The most that has counted against it.
    fn peak(&mut self) -> Result<u64>;
    /// Measures one image and changes nothing.
    fn probe(&mut self, image: Arc<Images>, phase: Phase, limits: Limits) -> Result<Profile>;
    /// From now on, steps are paged within `limits`, or not at all.
    fn adopt(&mut self, limits: Option<Limits>) -> Result<()>;
    /// One update. `cuts` has each group's micro-batches.
    fn step(&mut self, images: Arc<Images>, cuts: &[Vec<Range<usize>>], rates: Rates) -> Result<Outcome>;
    /// Each image's candidates in the canvas's pixels, best first, before suppression.
    fn predict(&mut self, images: Arc<Images>) -> Result<Vec<Vec<Detection>>>;
    /// Writes the weights that `predict` uses.
    fn save(&mut self, path: &Path) -> Result<()>;
}

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub name: String,
    /// What this process could use of a GPU's own memory. `None` for the CPU.
    pub capacity: Option<u64>,
}

/// The process that the engine runs in. PyTorch is not loaded until a device is opened.
pub trait Runtime: Sync {
    /// Fails with [`crate::Error::Interrupted`] after Ctrl-C.
    fn check_interrupt(&self) -> Result<()>;
    /// `name` is `cpu` or `cuda:N`; by default, the first GPU if there is one.
    fn open_device(&self, name: Option<&str>) -> Result<DeviceInfo>;
    /// Builds the recipe's model on the device that was opened last.
    fn load(&self, recipe: &Recipe, budget: u64, backing: Backing) -> Result<Box<dyn Backend>>;
}

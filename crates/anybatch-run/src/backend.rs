//! What a run asks of the tensor side.

use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anybatch_dataset::Size;
use anybatch_loader::{Batch, Frame, Mask};
use anybatch_memory::pager::{Backing, Limits};
use anybatch_memory::{Executor, Phase, Plan, Profile};
use anybatch_metrics::{Detection, SoftMask};

use crate::framing::padded;
use crate::recipe::Recipe;
use crate::{Error, Export, Exported, Rates, Result, Worker};

/// A batch, as a model sees it.
pub struct Images {
    /// N×H×W×3, RGB. If the batch is `ragged`, each image is the first `h×w×3` bytes of its share.
    pub pixels: Box<dyn Deref<Target = [u8]> + Send + Sync>,
    pub canvas: Size,
    pub ragged: bool,
    pub sizes: Vec<Size>,
    /// Where these images begin in the batch of all workers, and the sizes of all of those.
    pub first: usize,
    pub all_sizes: Vec<Size>,
    /// How many canvases each image has room for: 1, or a clip's.
    pub layers: usize,
    /// A seed for each image, for what a model draws at random.
    pub seeds: Vec<u64>,
    /// Left, top, right, bottom in pixels, image after image.
    pub boxes: Vec<[f32; 4]>,
    pub labels: Vec<u32>,
    pub masks: Vec<Option<Mask>>,
    /// Objects in each image.
    pub counts: Vec<u32>,
    /// Whether a predicted box stands for its likeliest class alone, rather than for each.
    pub best_class_only: bool,
}

impl Images {
    pub fn new(batch: Batch, ragged: bool) -> Self {
        let Batch { pixels, canvas, sizes, first, all_sizes, seeds, boxes, labels, masks, counts, .. } = batch;
        let layers = pixels.len().checked_div(3 * canvas.pixels() as usize * counts.len()).unwrap_or(1);
        let pixels = Box::new(pixels);
        Self {
            pixels,
            canvas,
            ragged,
            sizes,
            first,
            all_sizes,
            layers,
            seeds,
            boxes,
            labels,
            masks,
            counts,
            best_class_only: false,
        }
    }

    /// `count` images that fill the canvas and have no objects.
    pub(crate) fn unlabelled(pixels: Vec<u8>, canvas: Size, layers: usize, count: usize) -> Self {
        Self {
            pixels: Box::new(pixels),
            canvas,
            ragged: false,
            sizes: vec![canvas; count],
            first: 0,
            all_sizes: vec![canvas; count],
            layers,
            seeds: vec![0; count],
            boxes: Vec::new(),
            labels: Vec::new(),
            masks: Vec::new(),
            counts: vec![0; count],
            best_class_only: false,
        }
    }

    /// The size of the tensor that holds these images, of all workers', together.
    pub fn extent(&self, images: Range<usize>) -> Size {
        if self.ragged { padded(self.all_sizes[images].iter().copied()) } else { self.canvas }
    }
}

/// One image's detections in its own pixels, best first, after suppression.
#[derive(Clone, Debug, Default)]
pub struct Prediction {
    pub detections: Vec<Detection>,
    /// From a model that predicts masks: detections × `mask_side` × `mask_side` probabilities.
    pub masks: Vec<f32>,
    pub mask_side: usize,
}

impl Prediction {
    /// The detections in the pixels of the image's file.
    pub(crate) fn on_source(&self, frame: Frame) -> Vec<Detection> {
        self.detections.iter().map(|found| Detection { xyxy: frame.to_source(found.xyxy), ..*found }).collect()
    }

    pub(crate) fn masks(&self) -> impl Iterator<Item = SoftMask<'_>> {
        self.masks.chunks(self.mask_side.pow(2).max(1)).map(|rows| SoftMask { rows, side: self.mask_side })
    }
}

#[derive(Clone, Debug)]
pub struct Gradient {
    /// The batch's loss terms by name.
    pub terms: Vec<(String, f64)>,
    /// If it is not, nothing has changed, and there is nothing to update with.
    pub finite: bool,
}

/// How the weights file suited the model.
#[derive(Clone, Debug, Default)]
pub struct Loaded {
    /// The tensors that it did not supply.
    pub fresh: Vec<String>,
    /// What was assumed of it, or left unused.
    pub notes: Vec<String>,
}

/// One model on one device, with its optimizer. A method that fails with [`crate::Error::OutOfMemory`] changes nothing.
pub trait Backend: Executor {
    fn loaded(&self) -> Result<Loaded>;
    /// The most that has counted against the budget.
    fn peak(&mut self) -> Result<u64>;
    /// These three are as in [`anybatch_memory::Workload`].
    fn bus_seconds_per_byte(&mut self) -> Result<f64>;
    fn profile(&mut self, images: Arc<Images>, phase: Phase, limits: Limits) -> Result<Profile>;
    fn time(&mut self, images: Arc<Images>, plan: &Plan) -> Result<f64>;
    /// Computes the batch's gradient. The loss is multiplied by `loss_scale` so that fp16 gradients do not vanish.
    fn differentiate(&mut self, images: Arc<Images>, loss_scale: f64) -> Result<Gradient>;
    /// Applies the last gradient.
    fn update(&mut self, rates: Rates) -> Result<()>;
    fn predict(&mut self, images: Arc<Images>) -> Result<Vec<Prediction>>;
    /// Instead of `predict`, for clips: each one's enlarged frame, as RGB.
    fn enlarge(&mut self, clips: Arc<Images>) -> Result<Vec<Vec<u8>>>;
    /// Writes the weights that `predict` uses.
    fn save(&mut self, path: &Path) -> Result<()>;
    /// Writes all that a step changes into a folder.
    fn save_state(&mut self, folder: &Path) -> Result<()>;
    /// Fails with [`Error::Refused`] if the files are damaged.
    fn load_state(&mut self, folder: &Path) -> Result<()>;

    /// Every worker's message, by rank. Like the methods below and `differentiate`, all must call it together.
    fn exchange(&mut self, message: Vec<u8>) -> Result<Vec<Vec<u8>>>;
    /// Takes over all that the leader would save.
    fn follow_leader(&mut self) -> Result<()>;
    fn measure_link(&mut self) -> Result<Link>;
    /// From now on, each worker has this many images of a batch.
    fn divide(&mut self, shares: &[usize]) -> Result<()>;
}

/// Seconds that a step spends between workers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    /// Those of this worker's sync group, if it has one.
    pub syncing: f64,
    pub gradient: f64,
}

/// The PyTorch that is installed.
#[derive(Clone, Debug)]
pub struct TorchBuild {
    pub version: String,
    /// The CUDA that it was built for, such as `12.4`.
    pub cuda: Option<String>,
    pub is_rocm: bool,
}

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub name: String,
    /// What devices of the same speed have in common.
    pub kind: String,
    /// Whether it is a GPU whose memory is the host's.
    pub integrated: bool,
    /// The versions of whatever does the computing, which measurements depend on.
    pub software: String,
    /// What this process could use of a GPU's own memory. `None` for the CPU.
    pub capacity: Option<u64>,
}

/// The process that the engine runs in. PyTorch is not loaded until a device is opened.
pub trait Runtime: Sync {
    /// Fails with [`crate::Error::Interrupted`] after Ctrl-C.
    fn check_interrupt(&self) -> Result<()>;
    /// These three are for [`crate::Deferral`].
    fn defer_interrupts(&self, speaks: bool) -> Result<()>;
    fn has_deferred_interrupt(&self) -> Result<bool>;
    fn stop_deferring_interrupts(&self);
    /// `name` is `cpu`, `cuda:N` or a GPU's UUID.
    fn open_device(&self, name: &str) -> Result<DeviceInfo>;
    /// Joins the other workers, if there are any, and builds the recipe's model on the device that was opened last.
    fn load(&self, recipe: &Recipe, budget: u64, backing: Backing, worker: &Worker) -> Result<Box<dyn Backend>>;
    /// The recipe's model with its weights, as a file's content.
    fn export(&self, recipe: &Recipe, export: &Export) -> Result<Exported>;
    fn torch_build(&self) -> Option<TorchBuild>;
    /// The interpreter that workers run in.
    fn python(&self) -> Result<PathBuf>;
    /// The message, with its traceback if it has one.
    fn explain(&self, error: &Error) -> String;
}

//! The process that the engine runs in, and the PyTorch that it has.

use std::path::PathBuf;
use std::str::FromStr;

use anybatch_core::{Error, Result};
use anybatch_dataset::Size;
use anybatch_memory::pager::Backing;
use anybatch_recipe::{ModelCode, Recipe};

use super::Backend;
use crate::distributed::Worker;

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

/// What the tensor side is asked to export.
#[derive(Clone, Debug)]
pub struct Export {
    pub format: String,
    /// Where it will be written.
    pub path: PathBuf,
    /// The input of an ONNX file.
    pub size: Option<Size>,
    /// What the run resized images to fit in, if that was one size.
    pub trained_size: Option<Size>,
    pub opset: Option<u32>,
    pub batch: Option<OnnxBatch>,
    /// JSON for an ONNX file's metadata.
    pub description: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnnxBatch {
    Fixed(u32),
    Dynamic,
}

impl OnnxBatch {
    /// Tracing runs the model on a whole batch.
    const LARGEST: u32 = 1024;
}

impl FromStr for OnnxBatch {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let fixed = text.parse().ok().filter(|images| (1..=Self::LARGEST).contains(images)).map(Self::Fixed);
        let dynamic = (text == "dynamic").then_some(Self::Dynamic);
        fixed.or(dynamic).ok_or_else(|| format!("write dynamic, or a number from 1 to {}", Self::LARGEST))
    }
}

#[derive(Default)]
pub struct Exported {
    pub model: Vec<u8>,
    /// YAML, for a tool that builds its model from a config.
    pub config: Option<String>,
    /// What the other tool cannot know or do.
    pub warning: Option<String>,
    /// In a format that is a folder, the name and the text of each other file.
    pub texts: Vec<(String, String)>,
}

/// The process that the engine runs in. PyTorch is not loaded until a device is opened.
pub trait Runtime: ModelCode + Sync {
    /// Fails with [`Error::Interrupted`] after Ctrl-C.
    fn check_interrupt(&self) -> Result<()>;
    /// These three are for [`super::Deferral`].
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

//! The command line's grammar. Doc comments here are the help text.

#![expect(clippy::doc_markdown, reason = "backticks would show in the help")]

use std::num::NonZero;
use std::path::PathBuf;

use anybatch_core::{Bytes, Error, Result};
use anybatch_memory::Strategy;
use anybatch_recipe::{AugmentPreset, Choices, ImageSize, Interval, MOST_DETECTIONS};
use anybatch_run::{Budget, Job, PixelChoices, Placement, TileChoices, TrainedModel, WhichWeights, Worker};
use clap::builder::RangedU64ValueParser;
use clap::{ArgAction, Args, Parser, Subcommand};

use crate::eval::EvalArgs;
use crate::export::ExportArgs;
use crate::predict::PredictArgs;
use crate::usage;

pub(crate) const TRAIN_KEYWORDS: &str = "_worker";
pub(crate) const EVAL_EVERY: &str = "1ep";
pub(crate) const CHECKPOINT_EVERY: &str = "10min";

/// Train vision models at any batch and any resolution, in the memory there is.
#[derive(Parser)]
#[command(
    name = "anybatch",
    version,
    arg_required_else_help = true,
    after_help = "\
Examples:
  anybatch demo
  anybatch run --memory 6GiB train.py
  anybatch check VOC2007
  anybatch train data.yaml --model yolov8n --imgsz 1920x1080 --batch 16 --memory 4GiB
  anybatch predict runs/football-yolov8n match.mp4"
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show a step that fits a memory budget where plain PyTorch fails, then train on generated images. Nothing is downloaded
    #[command(after_help = "Example:\n  anybatch demo --out runs/first --devices cpu")]
    Demo {
        /// The run folder [default: runs/demo]
        #[arg(long, value_name = "RUN")]
        out: Option<PathBuf>,
        /// A GPU's index, or cpu [default: GPU 0 if there is one]
        #[arg(long, value_name = "DEVICE")]
        devices: Option<String>,
    },
    /// Run your own training script, unchanged, in a memory budget
    Run(crate::launch::RunArgs),
    /// Summarise a dataset, and list its errors
    Check(crate::check::CheckArgs),
    /// Write a dataset in COCO's format, with the repairs that `check` lists
    Convert(crate::check::ConvertArgs),
    /// List the CPU and the GPUs, with their free memory
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List the built-in models, with their task, licence and pretrained weights
    Models {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Test and time every strategy against plain PyTorch on this machine; nothing is downloaded
    Doctor(crate::doctor::DoctorArgs),
    /// Show a training step's strategy, memory and time, without training
    Plan(Box<PlanArgs>),
    /// Train a model, and print its run folder
    Train(Box<TrainArgs>),
    /// Score a run or a COCO results file, and explain its errors
    Eval(Box<EvalArgs>),
    /// Show runs side by side: the recipe keys that differ, their scores and their curves
    Compare(crate::compare::CompareArgs),
    /// Find objects in images and videos, or upscale them, and print the folder of results
    Predict(Box<PredictArgs>),
    /// Write a run's model as ONNX, or as its source tool's checkpoint, and print the files
    Export(ExportArgs),
    /// Train from another tool's command line or config
    Compat(crate::compat::CompatArgs),
    /// How the workers of `anybatch.train` get its keywords
    #[command(name = TRAIN_KEYWORDS, hide = true)]
    TrainKeywords { json: String },
}

#[derive(Parser)]
#[command(
    args_override_self = true,
    allow_negative_numbers = true,
    after_help = "\
Examples:
  anybatch train data.yaml --model yolov8n --imgsz 1920x1080 --batch 16 --memory 4GiB
  anybatch train stills/ frames.yaml --model yolo11n --tile 640 --keep-classes ball --balance
  anybatch train coco --model faster-rcnn --batch 28 --memory 3GiB
  anybatch train coco --model hf:facebook/detr-resnet-50 --memory 3GiB
  anybatch train train.record@10 --model mask-rcnn --backbone resnet18.a1_in1k
  anybatch train VOC2007 --model ssd-mobilenet --weights none --batch 64 --group 8 --set augment.crop=0.5
  anybatch train vimeo_septuplet --model tdan --batch 64 --devices 0 1 2
  anybatch train VOC2007 --model retinanet.py:Retina --batch 32
  anybatch train runs/coco-faster-rcnn --resume"
)]
pub(crate) struct TrainArgs {
    /// A dataset: a folder, a data.yaml, a file of labels, a shard or a shard pattern; or a folder of clips. Several are merged by class name. With --resume, a run folder instead
    #[arg(required = true)]
    pub(crate) data: Vec<PathBuf>,
    /// The run folder [default: runs/DATA-MODEL]
    #[arg(long, value_name = "RUN")]
    pub(crate) out: Option<PathBuf>,
    /// How often to evaluate: 5ep, 500step, 10min or never
    #[arg(long, value_name = "INTERVAL", default_value = EVAL_EVERY)]
    pub(crate) eval_every: Interval,
    /// How often to save a checkpoint for --resume: 5ep, 500step, 10min or never
    #[arg(long, value_name = "INTERVAL", default_value = CHECKPOINT_EVERY)]
    pub(crate) checkpoint_every: Interval,
    /// Resume from the run folder's last checkpoint, if the folder has a run. The recipe must be the same, or only longer
    #[arg(long)]
    pub(crate) resume: bool,
    /// Import the model's code that a run folder or a recipe file names. Pass it only if you trust that code
    #[arg(long)]
    pub(crate) trust_code: bool,
    #[command(flatten)]
    pub(crate) recipe: RecipeArgs,
    #[command(flatten)]
    pub(crate) machine: MachineArgs,
    #[command(flatten)]
    pub(crate) step: StepArgs,
}

#[derive(Args)]
#[command(
    args_override_self = true,
    allow_negative_numbers = true,
    after_help = "It takes all of train's arguments, so changing `train` to `plan` previews any command.\n\n\
    Example:\n  anybatch plan coco --model faster-rcnn --batch 28 --memory 3GiB"
)]
pub(crate) struct PlanArgs {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) train: TrainArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Recipe (decides the result; defaults follow the model's source tool)")]
pub(crate) struct RecipeArgs {
    /// A name from `anybatch models`, an Ultralytics layout.yaml or best.pt, a transformers detector as hf:REPO or hf:FOLDER, or your own anybatch.Detector as file.py:Name or package.module:Name [default: chosen by the data's labels]
    #[arg(long)]
    pub(crate) model: Option<String>,
    /// For faster-rcnn and mask-rcnn: resnet50, which is Detectron2's, or a timm name such as resnet18.a1_in1k
    #[arg(long, value_name = "NAME")]
    pub(crate) backbone: Option<String>,
    /// The initial weights: the source tool's pretrained detector, an ImageNet backbone, random weights, an earlier run, or a checkpoint. TensorFlow's is a prefix, a folder or a .tar.gz [default: pretrained]
    #[arg(long, value_name = "pretrained|imagenet|none|RUN|FILE|URL")]
    pub(crate) weights: Option<String>,
    /// Images per step, over all devices
    #[arg(long, visible_alias = "batch-size", value_name = "N")]
    pub(crate) batch: Option<u32>,
    /// Images that share BatchNorm statistics and loss normalisation [default: the whole batch]
    #[arg(long, value_name = "N")]
    pub(crate) group: Option<u32>,
    /// Resize images to fit in width x height, or to this long side; native keeps their size. For super-resolution, the low-resolution crop
    #[arg(long, value_name = "WxH|N|native")]
    pub(crate) imgsz: Option<String>,
    /// Instead of --imgsz: resize the short side of each image to one of these, at random
    #[arg(long, value_name = "N", num_args = 1.., value_delimiter = ',', conflicts_with = "imgsz")]
    pub(crate) min_size: Option<Vec<u32>>,
    /// With --min-size: the most that the long side may be
    #[arg(long, value_name = "N", conflicts_with = "imgsz")]
    pub(crate) max_size: Option<u32>,
    /// The run's length in passes over the data
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    pub(crate) epochs: Option<u32>,
    /// The run's length in optimizer steps; 0 writes the initial weights
    #[arg(long, value_name = "N")]
    pub(crate) steps: Option<u32>,
    /// Early stopping: stop after this many evaluations without a better score. 0 turns it off
    #[arg(long, value_name = "N")]
    pub(crate) patience: Option<u32>,
    /// The learning rate
    #[arg(long)]
    pub(crate) lr: Option<f64>,
    /// The learning rate schedule: constant, linear, cosine or step
    #[arg(long, value_name = "NAME")]
    pub(crate) lr_schedule: Option<String>,
    /// The length of the learning rate warm-up: 3ep, 500step, 10% or 0
    #[arg(long, value_name = "SPAN")]
    pub(crate) warmup: Option<String>,
    /// sgd, adam, adamw or musgd
    #[arg(long, value_name = "NAME")]
    pub(crate) optimizer: Option<String>,
    /// The optimizer's weight decay
    #[arg(long, value_name = "X")]
    pub(crate) weight_decay: Option<f64>,
    /// Layers to freeze: backbone, module names, or for YOLO a number of leading layers
    #[arg(long, value_name = "LAYER", num_args = 1.., value_delimiter = ',')]
    pub(crate) freeze: Option<Vec<String>>,
    /// Decides the initial weights, the order of the data and its augmentation
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<i64>,
    /// The source tool's augmentation, only its flip, or none
    #[arg(long, value_name = "default|flip|none")]
    pub(crate) augment: Option<AugmentPreset>,
    /// fp32, tf32, bf16, fp16 or fp64
    #[arg(long, value_name = "NAME")]
    pub(crate) precision: Option<String>,
    /// Train without the images and objects that `check` calls errors
    #[arg(long)]
    pub(crate) skip_bad: bool,
    #[command(flatten)]
    pub(crate) pixels: PixelArgs,
    /// Treat objects with these marks as ordinary objects: train on them, and score them
    #[arg(long, value_name = "crowds|difficult", num_args = 1.., value_delimiter = ',')]
    pub(crate) train_on: Option<Vec<String>>,
    #[command(flatten)]
    pub(crate) selection: SelectionArgs,
    #[command(flatten)]
    pub(crate) tiles: TileArgs,
    /// Your own augmentation, after anybatch's: an Albumentations pipeline, or a function that is called like one
    #[arg(long, value_name = "FILE.py:NAME")]
    pub(crate) transform: Option<String>,
    /// A recipe.toml to start from; flags override it
    #[arg(long, value_name = "FILE")]
    pub(crate) recipe: Option<PathBuf>,
    /// Any recipe key, such as augment.mosaic=0.5; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub(crate) set: Vec<String>,
    /// As `set`, from a program
    #[arg(skip)]
    pub(crate) keys: Vec<(String, toml::Value)>,
}

#[derive(Args, Clone)]
pub(crate) struct SelectionArgs {
    /// Validation images from another dataset, in place of the data's own
    #[arg(long, value_name = "DATA")]
    pub(crate) val: Option<String>,
    /// Use only these classes. The objects of other classes become background
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub(crate) keep_classes: Option<Vec<String>>,
    /// Rename classes. Classes of one name are merged, and * stands for every class
    #[arg(long, value_name = "OLD=NEW", num_args = 1..)]
    pub(crate) rename: Option<Vec<String>>,
    /// Use this share of the training images, chosen by the seed
    #[arg(long, value_name = "X")]
    pub(crate) fraction: Option<f64>,
    /// Repeat the training images that have rare classes: repeat-factor sampling
    #[arg(long)]
    pub(crate) balance: bool,
}

impl SelectionArgs {
    fn choose(self, more_data: &[PathBuf], choices: &mut Choices) {
        let more_data: Vec<_> = more_data.iter().map(|path| path.display().to_string()).collect();
        let given = [
            ("more_data", (!more_data.is_empty()).then(|| more_data.into())),
            ("val", self.val.map(toml::Value::from)),
            ("keep_classes", self.keep_classes.map(Into::into)),
            ("rename", self.rename.map(Into::into)),
            ("fraction", self.fraction.map(Into::into)),
            ("balance", self.balance.then_some(true.into())),
        ];
        given
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)))
            .for_each(|(key, value)| choices.set(key, value));
    }
}

#[derive(Args)]
pub(crate) struct TileArgs {
    /// Work on windows of this size, for small objects in large images. --imgsz is then native by default. none turns a run's windows off
    #[arg(long, value_name = "WxH|N|none")]
    pub(crate) tile: Option<String>,
    /// The share of a window that overlaps its neighbour, in evaluation and prediction [default: 0.2]
    #[arg(long, value_name = "X")]
    pub(crate) tile_overlap: Option<f64>,
    /// Beside the windows, also predict on the whole image, made as small as a window. It helps with large objects
    #[arg(long)]
    pub(crate) tile_whole: bool,
}

#[derive(Args)]
pub(crate) struct PixelArgs {
    /// For images of more than 8 bits: the values that become 0 and 255. auto measures them [default: the run's, or the range of the image's type]
    #[arg(long, value_name = "LOW:HIGH|auto", allow_hyphen_values = true)]
    pub(crate) levels: Option<String>,
    /// The bands or TIFF pages to use as red, green and blue, counted from 1; or one band, as grey [default: the run's, or the first three]
    #[arg(long, value_name = "A,B,C", value_delimiter = ',', action = ArgAction::Set)]
    pub(crate) bands: Option<Vec<u16>>,
}

impl From<PixelArgs> for PixelChoices {
    fn from(PixelArgs { levels, bands }: PixelArgs) -> Self {
        Self { levels, bands }
    }
}

/// Which model of a run is used, and how it reads images.
#[derive(Args)]
pub(crate) struct ModelArgs {
    /// Which of the run's weights [default: best]
    #[arg(long, value_name = "best|last")]
    weights: Option<WhichWeights>,
    /// Resize images to fit in width x height, or to this long side; native keeps their size [default: the run's]
    #[arg(long, value_name = "WxH|N|native")]
    imgsz: Option<ImageSize>,
    #[command(flatten)]
    tiles: TileArgs,
    #[command(flatten)]
    pixels: PixelArgs,
    /// Import the model's code that the run folder names. Pass it only if you trust that code
    #[arg(long)]
    trust_code: bool,
}

impl ModelArgs {
    pub(crate) fn of(self, run: PathBuf) -> TrainedModel {
        let Self { weights, imgsz, tiles, pixels, trust_code } = self;
        let tiles = TileChoices { size: tiles.tile, overlap: tiles.tile_overlap, whole: tiles.tile_whole };
        TrainedModel {
            run,
            weights: weights.unwrap_or_default(),
            imgsz,
            tiles,
            pixels: pixels.into(),
            trusts_code: trust_code,
        }
    }
}

pub(crate) fn share(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.0..=1.0).contains(value)).ok_or("it must be a number from 0 to 1")
}

pub(crate) fn detections() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MOST_DETECTIONS as u64)
}

const PLACEMENT: &str = "Placement (decides the speed, not the result)";

#[derive(Args, Default)]
#[command(next_help_heading = PLACEMENT)]
pub(crate) struct MachineArgs {
    /// GPUs' indices, all, or cpu; cpu:0 cpu:1 is two workers [default: GPU 0 if there is one]
    #[arg(long, visible_aliases = ["device", "gpu-devices"], value_name = "DEVICE", num_args = 1.., action = ArgAction::Set)]
    pub(crate) devices: Vec<String>,
    /// The memory budget, such as 3GiB: one size, or one per device. On a GPU it limits GPU memory; on a CPU, the whole process [default: the free memory]
    #[arg(long, value_name = "SIZE", num_args = 1.., value_delimiter = ',', action = ArgAction::Set)]
    pub(crate) memory: Vec<Bytes>,
    /// The most loader threads; 0 means as few as possible [default: enough to keep up with training]
    #[arg(long, value_name = "N")]
    pub(crate) workers: Option<u16>,
}

#[derive(Args)]
#[command(next_help_heading = PLACEMENT)]
pub(crate) struct StepArgs {
    /// With a GPU, the RAM that offloaded tensors may use [default: half of the free RAM]
    #[arg(long, value_name = "SIZE")]
    pub(crate) host_memory: Option<Bytes>,
    /// Force a memory strategy. recompute is activation checkpointing; split and page use micro-batches
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = ["auto", "whole", "rebuild", "recompute", "offload", "split", "page"])]
    pub(crate) strategy: String,
    /// Force the micro-batch size: the images that are computed at once
    #[arg(long, value_name = "N")]
    pub(crate) micro_batch: Option<NonZero<usize>>,
    /// The folder for offloaded tensors when RAM is full [default: the user's cache folder]
    #[arg(long, value_name = "DIR")]
    pub(crate) page_dir: Option<PathBuf>,
    /// Do not cache decoded images between epochs
    #[arg(long)]
    pub(crate) no_cache: bool,
}

impl RecipeArgs {
    fn choices(self, more_data: &[PathBuf]) -> Result<Choices> {
        let mut choices = self.recipe.as_deref().map_or_else(|| Ok(Choices::default()), Choices::from_file)?;
        macro_rules! flags_named_as_their_keys {
            ($($key:ident),*) => {$(
                if let Some(value) = self.$key {
                    choices.set(stringify!($key), value);
                }
            )*};
        }
        flags_named_as_their_keys!(
            model, weights, batch, group, imgsz, epochs, steps, patience, seed, precision, freeze
        );
        flags_named_as_their_keys!(lr, lr_schedule, warmup, optimizer, weight_decay, backbone, min_size, max_size);
        flags_named_as_their_keys!(train_on, transform);
        self.selection.choose(more_data, &mut choices);
        self.tiles.tile.into_iter().for_each(|tile| choices.set("tile", tile));
        self.tiles.tile_overlap.into_iter().for_each(|overlap| choices.set("tile_overlap", overlap));
        if self.tiles.tile_whole {
            choices.set("tile_whole", true);
        }
        self.pixels.levels.into_iter().for_each(|levels| choices.set("levels", levels));
        if let Some(bands) = self.pixels.bands {
            choices.set("bands", bands.into_iter().map(u32::from).collect::<Vec<_>>());
        }
        if self.skip_bad {
            choices.set("skip_bad", true);
        }
        self.augment.into_iter().for_each(|preset| choices.set_augment(preset));
        self.set.iter().try_for_each(|assignment| choices.assign(assignment))?;
        self.keys.into_iter().for_each(|(key, value)| choices.set(&key, value));
        Ok(choices)
    }
}

impl MachineArgs {
    pub(crate) fn on(device: Option<&String>) -> Self {
        Self { devices: device.into_iter().cloned().collect(), ..Self::default() }
    }

    /// For one of the workers on these devices.
    pub(crate) fn placement(&self, devices: &[String], worker: Worker) -> Result<Placement> {
        let memory = match self.memory[..] {
            [] => Budget::Free,
            [Bytes(bytes)] => Budget::Bytes(bytes),
            _ if self.memory.len() == devices.len() => Budget::Bytes(self.memory[worker.local_rank].0),
            _ => {
                let (sizes, devices) = (self.memory.len(), devices.len());
                return Err(Error::Refused(format!(
                    "--memory has {sizes} sizes; give one size, or one per device, which is {devices}"
                )));
            }
        };
        let (device, workers) = (devices[worker.local_rank].clone(), self.workers.map(usize::from));
        Ok(Placement { device, worker, memory, workers, ..Placement::default() })
    }
}

impl TrainArgs {
    pub(crate) fn job(self, placement: Placement) -> Result<Job> {
        let Self { data, out, eval_every, checkpoint_every, resume, trust_code, recipe, step, .. } = self;
        usage::check_datasets(&data, resume)?;
        let placement = Placement {
            host_memory: step.host_memory.map(|Bytes(bytes)| bytes),
            strategy: (step.strategy != "auto")
                .then(|| step.strategy.parse::<Strategy>())
                .transpose()
                .map_err(Error::Refused)?,
            micro_batch: step.micro_batch.map(NonZero::get),
            page_dir: step.page_dir,
            no_cache: step.no_cache,
            ..placement
        };
        Job {
            data: data[0].clone(),
            choices: recipe.choices(&data[1..])?,
            placement,
            out,
            eval_every,
            checkpoint_every,
            resume,
            trusts_code: trust_code,
        }
        .completed_from_runs()
    }
}

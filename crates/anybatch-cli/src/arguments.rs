//! The command line's grammar. Doc comments here are the help text.

#![expect(clippy::doc_markdown, reason = "backticks would show in the help")]

use std::num::NonZero;
use std::path::PathBuf;

use anybatch_memory::{Bytes, Strategy};
use anybatch_run::recipe::{AugmentPreset, Choices};
use anybatch_run::{Budget, Error, Interval, Job, Placement, Result, Worker};
use clap::{ArgAction, Args, Parser, Subcommand};

use crate::export::ExportArgs;
use crate::predict::PredictArgs;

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
    /// Run a step in a budget that the plain step fails in, then train on generated scenes; nothing is downloaded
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
    /// Say what a dataset holds, and what is wrong with it
    Check(crate::check::CheckArgs),
    /// Write a dataset as it was read, with its repairs, in COCO's format
    Convert(crate::check::ConvertArgs),
    /// List what can be trained on, with its free memory
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Test and time every strategy against plain PyTorch on this machine; nothing is downloaded
    Doctor(crate::doctor::DoctorArgs),
    /// Say how a training step would run, and what it would take, without training
    Plan(Box<PlanArgs>),
    /// Train a model, and print its run folder
    Train(Box<TrainArgs>),
    /// Score a run, or a COCO results file
    Eval(Box<EvalArgs>),
    /// Find objects in images and videos, or enlarge them, and print the folder of results
    Predict(Box<PredictArgs>),
    /// Write a run's model as ONNX, or as its source tool's checkpoint, and print the files
    Export(ExportArgs),
    /// Train by another tool's command line or config
    Compat(crate::compat::CompatArgs),
}

#[derive(Parser)]
#[command(
    args_override_self = true,
    allow_negative_numbers = true,
    after_help = "\
Examples:
  anybatch train data.yaml --model yolov8n --imgsz 1920x1080 --batch 16 --memory 4GiB
  anybatch train coco --model faster-rcnn --batch 28 --memory 3GiB
  anybatch train train.record@10 --model mask-rcnn --backbone resnet18.a1_in1k
  anybatch train VOC2007 --model ssd-mobilenet --weights none --batch 64 --group 8 --set augment.crop=0.5
  anybatch train vimeo_septuplet --model tdan --batch 64 --devices 0 1 2
  anybatch train runs/coco-faster-rcnn --resume"
)]
pub(crate) struct TrainArgs {
    /// A dataset: a folder, a data.yaml, a file of labels, a shard or a shard pattern; or a folder of clips. With --resume, a run folder instead
    data: PathBuf,
    /// The run folder [default: runs/DATA-MODEL]
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// How often to evaluate: 5ep, 500step, 10min or never
    #[arg(long, value_name = "INTERVAL", default_value = "1ep")]
    eval_every: Interval,
    /// How often to save all that --resume needs
    #[arg(long, value_name = "INTERVAL", default_value = "10min")]
    checkpoint_every: Interval,
    /// Go on from the run folder's last checkpoint, if there is a run there; the recipe must be the same, or only longer
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    recipe: RecipeArgs,
    #[command(flatten)]
    pub(crate) machine: MachineArgs,
    #[command(flatten)]
    step: StepArgs,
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
struct RecipeArgs {
    /// faster-rcnn, mask-rcnn, ssd-mobilenet, yolov8n to yolov8x, or tdan [default: by what the data holds]
    #[arg(long)]
    model: Option<String>,
    /// For R-CNN: resnet50, which is Detectron2's, or a timm name such as resnet18.a1_in1k
    #[arg(long, value_name = "NAME")]
    backbone: Option<String>,
    /// The source tool's published detector, an R-CNN's ImageNet backbone, nothing, an earlier run, or any source tool's checkpoint [default: coco; imagenet for a timm backbone]
    #[arg(long, value_name = "coco|imagenet|none|RUN|FILE|URL")]
    weights: Option<String>,
    /// Images a step, over all devices
    #[arg(long, visible_alias = "batch-size", value_name = "N")]
    batch: Option<u32>,
    /// Images that share batch statistics and loss counts [default: the whole batch]
    #[arg(long, value_name = "N")]
    group: Option<u32>,
    /// Width x height to fit inside, the long side, or native; for tdan, the low-resolution crop
    #[arg(long, value_name = "WxH|N|native")]
    imgsz: Option<String>,
    /// Instead of --imgsz: short sides to draw from for each image
    #[arg(long, value_name = "N", num_args = 1.., value_delimiter = ',', conflicts_with = "imgsz")]
    min_size: Option<Vec<u32>>,
    /// With --min-size: a cap on the long side
    #[arg(long, value_name = "N", conflicts_with = "imgsz")]
    max_size: Option<u32>,
    /// The run's length in passes over the data
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    epochs: Option<u32>,
    /// The run's length in updates; 0 writes the initial weights
    #[arg(long, value_name = "N")]
    steps: Option<u32>,
    /// Stop after this many evaluations without a better score; 0 never does
    #[arg(long, value_name = "N")]
    patience: Option<u32>,
    /// The learning rate
    #[arg(long)]
    lr: Option<f64>,
    /// constant, linear, cosine or step
    #[arg(long, value_name = "NAME")]
    lr_schedule: Option<String>,
    /// The warm-up's length: 3ep, 500step, 10% or 0
    #[arg(long, value_name = "SPAN")]
    warmup: Option<String>,
    /// sgd, adam, adamw or musgd
    #[arg(long, value_name = "NAME")]
    optimizer: Option<String>,
    /// The optimizer's weight decay
    #[arg(long, value_name = "X")]
    weight_decay: Option<f64>,
    /// Layers to leave untrained: backbone, module names, or for YOLO a number of leading layers
    #[arg(long, value_name = "LAYER", num_args = 1.., value_delimiter = ',')]
    freeze: Option<Vec<String>>,
    /// Decides the initial weights, the order of the data and its augmentation
    #[arg(long, value_name = "N")]
    seed: Option<i64>,
    /// The source tool's augmentation, only its flip, or none
    #[arg(long, value_name = "default|flip|none")]
    augment: Option<AugmentPreset>,
    /// fp32, tf32, bf16, fp16 or fp64
    #[arg(long, value_name = "NAME")]
    precision: Option<String>,
    /// Train without the images and objects that `check` calls errors
    #[arg(long)]
    skip_bad: bool,
    /// A recipe.toml to start from; flags override it
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// Any recipe key, such as augment.mosaic=0.5; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

const PLACEMENT: &str = "Placement (decides only how long it takes)";

#[derive(Args, Default)]
#[command(next_help_heading = PLACEMENT)]
pub(crate) struct MachineArgs {
    /// GPUs' indices, all, or cpu; cpu:0 cpu:1 is two workers [default: GPU 0 if there is one]
    #[arg(long, visible_aliases = ["device", "gpu-devices"], value_name = "DEVICE", num_args = 1.., action = ArgAction::Set)]
    pub(crate) devices: Vec<String>,
    /// The most that a worker may use, such as 3GiB, once or for each device: a GPU's memory, or on a CPU the whole process's [default: what is free]
    #[arg(long, value_name = "SIZE", num_args = 1.., value_delimiter = ',', action = ArgAction::Set)]
    memory: Vec<Bytes>,
    /// The most loader threads; 0 means as few as possible [default: as many as keep up with training]
    #[arg(long, value_name = "N")]
    workers: Option<u16>,
}

#[derive(Args)]
#[command(next_help_heading = PLACEMENT)]
struct StepArgs {
    /// Beside a GPU, the RAM that offloaded tensors may take [default: half of what is free]
    #[arg(long, value_name = "SIZE")]
    host_memory: Option<Bytes>,
    /// Force a way to run the step
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = ["auto", "whole", "rebuild", "recompute", "offload", "split", "page"])]
    strategy: String,
    /// Force the images that are computed at once
    #[arg(long, value_name = "N")]
    micro_batch: Option<NonZero<usize>>,
    /// Where offloaded tensors go once memory is full [default: the user's cache folder]
    #[arg(long, value_name = "DIR")]
    page_dir: Option<PathBuf>,
    /// Keep no decoded images between epochs
    #[arg(long)]
    no_cache: bool,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  anybatch eval runs/football --split test
  anybatch eval --truth instances_val.json --results detections.json --json")]
pub(crate) struct EvalArgs {
    /// A run folder
    #[arg(required_unless_present = "truth", conflicts_with_all = ["truth", "results"])]
    pub(crate) run: Option<PathBuf>,
    /// A dataset with the run's classes [default: the run's own]
    pub(crate) data: Option<PathBuf>,
    /// The images to score
    #[arg(long, value_name = "NAME", default_value = "val", value_parser = ["train", "val", "test"])]
    pub(crate) split: String,
    /// COCO ground truth, instead of a run
    #[arg(long, value_name = "FILE", requires = "results")]
    pub(crate) truth: Option<PathBuf>,
    /// COCO results to score against --truth
    #[arg(long, value_name = "FILE", requires = "truth")]
    pub(crate) results: Option<PathBuf>,
    /// Score the results' masks as well as their boxes
    #[arg(long, requires = "truth")]
    pub(crate) masks: bool,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) machine: MachineArgs,
}

impl RecipeArgs {
    fn choices(self) -> Result<Choices> {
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
        if self.skip_bad {
            choices.set("skip_bad", true);
        }
        self.augment.into_iter().for_each(|preset| choices.set_augment(preset));
        self.set.iter().try_for_each(|assignment| choices.assign(assignment))?;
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
                    "--memory has {sizes} sizes; give one, or one a device, which is {devices}"
                )));
            }
        };
        let (device, workers) = (devices[worker.local_rank].clone(), self.workers.map(usize::from));
        Ok(Placement { device, worker, memory, workers, ..Placement::default() })
    }
}

impl TrainArgs {
    pub(crate) fn job(self, placement: Placement) -> Result<Job> {
        let Self { data, out, eval_every, checkpoint_every, resume, recipe, step, .. } = self;
        let placement = Placement {
            host_memory: step.host_memory.map(|Bytes(bytes)| bytes),
            strategy: step.strategy.parse::<Strategy>().ok(),
            micro_batch: step.micro_batch.map(NonZero::get),
            page_dir: step.page_dir,
            no_cache: step.no_cache,
            ..placement
        };
        Job { data, choices: recipe.choices()?, placement, out, eval_every, checkpoint_every, resume }
            .completed_from_runs()
    }
}

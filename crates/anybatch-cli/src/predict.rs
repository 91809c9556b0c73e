//! `anybatch predict`'s arguments. Doc comments here are the help text.

use std::path::PathBuf;

use anybatch_run::{Placement, PredictJob, Thresholds};
use clap::Args;

use crate::arguments::{MachineArgs, ModelArgs, detections, share};

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "\
Examples:
  anybatch predict runs/football match.mp4 stills/ --conf 0.5
  anybatch predict runs/coco val2017 --conf 0.05 --results-only --ids instances_val2017.json"
)]
pub(crate) struct PredictArgs {
    /// A run folder
    run: PathBuf,
    /// Images, videos, or folders of them. Videos need ffmpeg
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Where the results go [default: RUN/predict]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The confidence threshold: the score that a detection must pass [default: 0.25]
    #[arg(long, value_name = "X", value_parser = share)]
    conf: Option<f64>,
    /// The IoU threshold of NMS: above it, the lower-scoring of two boxes of one class is dropped [default: the run's]
    #[arg(long, value_name = "X", value_parser = share)]
    iou: Option<f64>,
    /// The most detections per image [default: the run's]
    #[arg(long, value_name = "N", value_parser = detections())]
    max_det: Option<usize>,
    /// A COCO file whose image and category ids the results take, so that they can be scored against it
    #[arg(long, value_name = "FILE")]
    ids: Option<PathBuf>,
    /// Write no annotated pictures or videos
    #[arg(long)]
    results_only: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    pub(crate) machine: MachineArgs,
}

impl PredictArgs {
    pub(crate) fn job(self, placement: Placement) -> PredictJob {
        let Self { run, inputs, out, conf, iou, max_det, ids, results_only, model, .. } = self;
        let thresholds = Thresholds { conf, iou, max_det };
        PredictJob { model: model.of(run), inputs, out, thresholds, ids, results_only, placement }
    }
}

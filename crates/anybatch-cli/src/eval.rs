//! `anybatch eval`'s arguments and what it prints. Doc comments on arguments are the help text.

use std::path::PathBuf;

use anybatch_core::Result;
use anybatch_dataset::printable;
use anybatch_run::{EvalJob, Evaluated, FrameScores, ObjectScores, Placement, Runtime, Scores, Scoring};
use clap::Args;

use crate::arguments::{MachineArgs, ModelArgs, detections, share};
use crate::console::{Console, score};

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "\
Examples:
  anybatch eval runs/football --split test --report test.html
  anybatch eval runs/football --weights last --imgsz 1920 --conf 0.4
  anybatch eval --truth instances_val.json --results detections.json --json"
)]
pub(crate) struct EvalArgs {
    /// A run folder
    #[arg(required_unless_present = "truth", conflicts_with_all = ["truth", "results"])]
    pub(crate) run: Option<PathBuf>,
    /// A dataset with the run's classes [default: the run's own]
    data: Option<PathBuf>,
    /// The images to score
    #[arg(long, value_name = "NAME", default_value = "val", value_parser = ["train", "val", "test"])]
    split: String,
    /// COCO ground truth, instead of a run
    #[arg(long, value_name = "FILE", requires = "results", conflicts_with_all = ["weights", "imgsz", "tile", "tile_overlap", "tile_whole"])]
    truth: Option<PathBuf>,
    /// COCO results to score against --truth
    #[arg(long, value_name = "FILE", requires = "truth")]
    results: Option<PathBuf>,
    /// Score the results' masks as well as their boxes. A run's masks are always scored
    #[arg(long, requires = "truth")]
    masks: bool,
    /// The confidence threshold for precision, recall and the errors. AP does not use it [default: the one with the highest F1]
    #[arg(long, value_name = "X", value_parser = share)]
    conf: Option<f64>,
    /// The most detections of an image that are kept and scored. Raise it for dense scenes [default: COCO's 100 of each class]
    #[arg(long, value_name = "N", value_parser = detections())]
    max_det: Option<usize>,
    /// Write an HTML page with the curves, the confusion matrix and the worst images
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub(crate) machine: MachineArgs,
}

impl EvalArgs {
    fn scoring(&self) -> Scoring {
        Scoring { conf: self.conf, max_det: self.max_det, report: self.report.clone() }
    }

    pub(crate) fn of_files(&self, console: &Console<'_>) -> Result<String> {
        let (truth, results) =
            self.truth.as_ref().zip(self.results.as_ref()).expect("clap requires a run, or both files");
        anybatch_run::evaluate_files(truth, results, self.masks, &self.scoring(), console)
            .map(|own| shown(&own, self.json))
    }

    pub(crate) fn of_run(self, placement: Placement, runtime: &dyn Runtime, console: &Console<'_>) -> Result<String> {
        let (scoring, Self { run, data, split, model, json, .. }) = (self.scoring(), self);
        let job = EvalJob { model: model.of(run.expect("files need no placement")), data, split, scoring, placement };
        anybatch_run::evaluate_run(&job, runtime, console).map(|own| shown(&own, json))
    }
}

fn shown(Evaluated { scores, trained_objects }: &Evaluated, json: bool) -> String {
    match scores {
        _ if json => scores.to_json().to_string(),
        Scores::Objects(scores) => tables(scores, trained_objects.as_deref()),
        Scores::Frames(FrameScores { psnr, ssim, bicubic_psnr, bicubic_ssim }) => {
            format!(
                "{psnr:6.3}  psnr\n{ssim:.4}  ssim\n{bicubic_psnr:6.3}  bicubic_psnr\n{bicubic_ssim:.4}  bicubic_ssim"
            )
        }
    }
}

fn tables(scores: &ObjectScores, trained_objects: Option<&[u64]>) -> String {
    let diagnosed = scores.diagnosed(trained_objects);
    let statistics = scores.statistics().map(|(name, value)| format!("{}  {name}", score(value)));
    let findings = diagnosed.findings().into_iter().map(|own| format!("{}: {}", own.heading, printable(&own.text)));
    format!(
        "{}\n\nPrecision, recall and F1 are at a confidence threshold of {}.\n{}\n{}",
        statistics.collect::<Vec<_>>().join("\n"),
        scores.diagnosis.conf,
        diagnosed.class_table(0..scores.classes.len()),
        findings.collect::<Vec<_>>().join("\n")
    )
}

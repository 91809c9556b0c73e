//! `anybatch export`'s arguments. Doc comments here are the help text.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anybatch_core::Result;
use anybatch_recipe::{ImageSize, listed};
use anybatch_run::{ExportJob, OnnxBatch, Runtime};
use clap::Args;
use clap::builder::PossibleValuesParser;

use crate::console::Console;

#[derive(Args)]
#[command(after_help = "\
Examples:
  anybatch export runs/fruit --format onnx
  anybatch export runs/football --format ultralytics --out football.pt")]
pub(crate) struct ExportArgs {
    /// A run folder
    run: PathBuf,
    /// ONNX, or the checkpoint of the tool that the model comes from
    #[arg(long, value_parser = formats())]
    format: String,
    /// A file or a folder [default: in the run folder, named after the model]
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,
    /// For onnx, the input's width x height [default: from the run's imgsz]
    #[arg(long, value_name = "WxH")]
    imgsz: Option<ImageSize>,
    /// For onnx, the images in one call, or dynamic for any number [default: 1]
    #[arg(long, value_name = "N|dynamic")]
    batch: Option<OnnxBatch>,
    /// For onnx, the operator set's version
    #[arg(long, value_name = "N")]
    opset: Option<u32>,
    /// Import the model's code that the run folder names. Pass it only if you trust that code
    #[arg(long)]
    trust_code: bool,
}

fn formats() -> PossibleValuesParser {
    let names = listed().iter().flat_map(|spec| &spec.exports).map(|format| format.name.as_str());
    PossibleValuesParser::new(names.collect::<BTreeSet<_>>())
}

impl ExportArgs {
    /// Returns the files written, one per line.
    pub(crate) fn run(&self, runtime: &dyn Runtime, console: &Console<'_>) -> Result<String> {
        let Self { imgsz, opset, batch, trust_code, .. } = *self;
        let (run, format, out) = (self.run.clone(), self.format.clone(), self.out.clone());
        let job = ExportJob { run, format, out, imgsz, opset, batch, trusts_code: trust_code };
        let files = anybatch_run::export(&job, runtime, console)?;
        Ok(files.iter().map(|file| file.to_string_lossy()).collect::<Vec<_>>().join("\n"))
    }
}

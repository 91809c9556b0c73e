//! `anybatch export`'s arguments. Doc comments here are the help text.

use std::path::PathBuf;

use anybatch_run::recipe::ImageSize;
use anybatch_run::{ExportJob, Format, Result, Runtime};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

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
    format: Format,
    /// A file or a folder [default: in the run folder, named after the model]
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,
    /// For onnx, the input's width x height [default: the size that the run was trained at]
    #[arg(long, value_name = "WxH")]
    imgsz: Option<ImageSize>,
    /// For onnx, the operator set's version
    #[arg(long, value_name = "N")]
    opset: Option<u32>,
}

fn formats() -> impl TypedValueParser<Value = Format> {
    let named = |name: String| Format::ALL.into_iter().find(|format| format.name() == name).expect("clap checked it");
    PossibleValuesParser::new(Format::ALL.map(Format::name)).map(named)
}

impl ExportArgs {
    /// Returns the files written, one a line.
    pub(crate) fn run(&self, runtime: &dyn Runtime, console: &Console<'_>) -> Result<String> {
        let Self { format, imgsz, opset, .. } = *self;
        let job = ExportJob { run: self.run.clone(), format, out: self.out.clone(), imgsz, opset };
        let files = anybatch_run::export(&job, runtime, console)?;
        Ok(files.iter().map(|file| file.to_string_lossy()).collect::<Vec<_>>().join("\n"))
    }
}

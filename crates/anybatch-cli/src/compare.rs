//! `anybatch compare`'s arguments. Doc comments here are the help text.

use std::path::PathBuf;

use anybatch_core::Result;
use clap::Args;

use crate::console::Console;

#[derive(Args)]
#[command(after_help = "Example:\n  anybatch compare runs/football-yolov8n runs/football-yolov8n-2 --out sizes.html")]
pub(crate) struct CompareArgs {
    /// Two or more run folders
    #[arg(required = true, num_args = 2.., value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// The page with the curves [default: compare.html, beside the first run]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl CompareArgs {
    pub(crate) fn run(&self, console: &Console<'_>) -> Result<String> {
        let comparison = anybatch_run::compare(&self.runs, self.out.as_deref(), console)?;
        Ok(if self.json { comparison.to_json().to_string() } else { comparison.to_string() })
    }
}

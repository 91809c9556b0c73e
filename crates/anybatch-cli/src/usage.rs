//! Answers to the mistakes that other tools' habits lead to.

use std::path::PathBuf;

use anybatch_core::{Error, Result};
use clap::error::ContextKind;

/// `train` takes any word without a flag for a dataset.
pub(crate) fn check_datasets(data: &[PathBuf], resumes: bool) -> Result<()> {
    let is_setting = |word: &&PathBuf| !word.exists() && word.to_string_lossy().contains('=');
    if let Some(word) = data.iter().skip(1).find(is_setting).or(data.iter().find(is_setting)) {
        let remedy = "for Ultralytics' KEY=VALUE arguments, write `anybatch compat yolo train ...`";
        return Err(Error::Refused(format!("there is no dataset {}; {remedy}", word.display())));
    }
    match data.iter().skip(1).find(|path| path.join("metrics.jsonl").is_file()).filter(|_| resumes) {
        Some(run) => {
            Err(Error::Refused(format!("--resume takes no value; write `anybatch train {} --resume`", run.display())))
        }
        None => Ok(()),
    }
}

/// For a program, which has no use for the usage line.
pub(crate) fn in_one_message(usage: &clap::Error) -> String {
    let text = usage.to_string();
    let complaint = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    match usage.get(ContextKind::SuggestedArg) {
        Some(similar) => format!("{complaint}; did you mean {similar}?"),
        None => complaint.to_owned(),
    }
}

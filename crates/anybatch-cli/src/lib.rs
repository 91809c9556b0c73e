//! The `anybatch` command. Results go to stdout, progress and messages to stderr.

mod arguments;
mod console;
mod devices;

use std::ffi::OsString;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::path::PathBuf;

use anybatch_run::{Error, Job, Result, Runtime, Scores, scenes};
use clap::Parser;

use crate::arguments::{Cli, Command, EvalArgs, PlanArgs, TrainArgs};
use crate::console::Console;

const FAILED: u8 = 1;
const REFUSED: u8 = 2;
const INTERRUPTED: u8 = 130;

/// Runs a command line, without the program's name, and returns the exit status. An unforeseen exception from the
/// tensor side is handed back, so that its traceback can be shown.
pub fn main(arguments: Vec<OsString>, runtime: &dyn Runtime) -> Result<u8> {
    let cli = match Cli::try_parse_from([OsString::from("anybatch")].into_iter().chain(arguments)) {
        Ok(cli) => cli,
        Err(usage) => {
            usage.print().ok();
            return Ok(if usage.use_stderr() { REFUSED } else { 0 });
        }
    };
    let outcome = match cli.command {
        Command::Demo { out } => {
            scenes::demo(out).and_then(|job| run(&job, runtime)).map(|out| out.display().to_string())
        }
        Command::Train(train) => train.job().and_then(|job| run(&job, runtime)).map(|out| out.display().to_string()),
        Command::Plan(plan) => forecast(*plan, runtime),
        Command::Eval(eval) => evaluate(&eval, runtime),
    };
    let (status, message) = match outcome {
        Ok(result) => return Ok(if writeln!(io::stdout(), "{result}").is_ok() { 0 } else { FAILED }),
        Err(Error::Refused(message)) => (REFUSED, format!("error: {}", message.trim_start_matches("error: "))),
        Err(error @ (Error::Failed(_) | Error::OutOfMemory(_))) => (FAILED, format!("error: {error}")),
        Err(Error::Interrupted) => (INTERRUPTED, "interrupted".to_owned()),
        Err(foreign @ Error::Foreign(_)) => return Err(foreign),
    };
    writeln!(io::stderr(), "{message}").ok();
    Ok(status)
}

/// `anybatch train` for a program: takes that command's arguments, and returns the run folder or the error.
pub fn train(arguments: Vec<OsString>, runtime: &dyn Runtime) -> Result<PathBuf> {
    let train = TrainArgs::try_parse_from([OsString::from("train")].into_iter().chain(arguments)).map_err(|usage| {
        let text = usage.to_string();
        Error::Refused(text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().to_owned())
    })?;
    run(&train.job()?, runtime)
}

fn run(job: &Job, runtime: &dyn Runtime) -> Result<PathBuf> {
    anybatch_run::train(job, runtime, &Console::new())
}

fn forecast(PlanArgs { json, train }: PlanArgs, runtime: &dyn Runtime) -> Result<String> {
    let forecast = anybatch_run::plan(&train.job()?, runtime, &Console::new())?;
    Ok(if json { forecast.to_json().to_string() } else { forecast.to_string() })
}

fn evaluate(eval: &EvalArgs, runtime: &dyn Runtime) -> Result<String> {
    let scores = match (&eval.run, &eval.truth, &eval.results) {
        (Some(run), ..) => {
            let placement = eval.machine.placement()?;
            anybatch_run::evaluate_run(run, eval.data.as_deref(), &eval.split, &placement, runtime, &Console::new())?
        }
        (None, Some(truth), Some(results)) => {
            let score = |masks| {
                anybatch_metrics::score_files(truth, results, masks)
                    .map_err(|refusal| Error::Refused(refusal.to_string()))
            };
            let (classes, boxes) = score(false)?;
            Scores { classes, boxes, masks: eval.masks.then(|| score(true)).transpose()?.map(|(_, masks)| masks) }
        }
        _ => unreachable!("clap requires a run, or both files"),
    };
    Ok(if eval.json { serde_json::to_string(&scores).expect("scores have string keys") } else { table(&scores) })
}

fn table(scores: &Scores) -> String {
    let mut text = String::new();
    for (name, value) in scores.statistics() {
        writeln!(text, "{}  {name}", console::score(value)).ok();
    }
    for (kind, statistics) in scores.kinds() {
        writeln!(text, "\n{kind}_ap by class").ok();
        for (name, &value) in scores.classes.iter().zip(&statistics.per_class) {
            writeln!(text, "{}  {name}", console::score(value)).ok();
        }
    }
    text.trim_end().to_owned()
}

//! The `anybatch` command. Results go to stdout, progress and messages to stderr.

mod arguments;
mod callbacks;
mod check;
mod compare;
mod compat;
mod console;
mod demo;
mod devices;
mod doctor;
mod eval;
mod export;
mod keywords;
mod launch;
mod machine;
mod models;
mod nvml;
mod predict;
mod selftest;
mod usage;
mod workers;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use anybatch_core::{Error, Result};
use anybatch_run::{Event, Observer, Placement, Runtime, Worker};
use clap::Parser;

use crate::arguments::{Cli, Command, MachineArgs, PlanArgs, TRAIN_KEYWORDS};
pub use crate::callbacks::Callbacks;
use crate::callbacks::Relay;
use crate::compat::{CompatArgs, Translated};
use crate::console::{Console, Resume};
use crate::machine::Machine;
pub use crate::nvml::process_gpu_bytes;

const FAILED: u8 = 1;
const REFUSED: u8 = 2;
const INTERRUPTED: u8 = 130;

/// Runs a command line, without the program's name, and returns the exit status. An unforeseen exception from the
/// tensor side is handed back, so that its traceback can be shown.
pub fn main(arguments: &[OsString], runtime: &dyn Runtime) -> Result<u8> {
    let cli = match Cli::try_parse_from([OsString::from("anybatch")].into_iter().chain(arguments.iter().cloned())) {
        Ok(cli) => cli,
        Err(usage) => {
            usage.print().ok();
            return Ok(if usage.use_stderr() { REFUSED } else { 0 });
        }
    };
    // Before the ranks are looked at, since under torchrun they are the script's.
    if let Command::Run(run) = &cli.command {
        let Err(error) = run.exec(runtime);
        return complain(error);
    }
    let worker = worker_for(&cli.command);
    let caller = Caller { arguments, runtime, callbacks: None };
    if let Ok(Some(worker @ Worker { rendezvous: Some(folder), .. })) = &worker {
        workers::die_with_parent();
        let relay = Relay::from_environment();
        let outcome =
            execute(cli.command, Some(worker), Caller { callbacks: relay.as_ref().map(|relay| relay as _), ..caller });
        return Ok(if workers::report(outcome, worker, folder, runtime) { 0 } else { FAILED });
    }
    let leads = worker.iter().flatten().all(Worker::leads);
    match worker.and_then(|worker| execute(cli.command, worker.as_ref(), caller)) {
        Ok(_) if !leads => Ok(0),
        Ok(result) => print_result(&result).map_or_else(complain, |()| Ok(0)),
        Err(error) => complain(error),
    }
}

/// This process, if it was started as a worker for that command. A launcher such as `srun` starts any command several
/// times, and only training has to be joined.
fn worker_for(command: &Command) -> Result<Option<Worker>> {
    let trains = || match command {
        Command::Train(_) | Command::TrainKeywords { .. } | Command::Plan(_) => true,
        Command::Compat(compat) => compat.translate().is_ok_and(|translated| !translated.only_prints),
        _ => false,
    };
    match Worker::from_environment() {
        Ok(Some(worker)) if !worker.launcher.supervises() && !trains() => Ok(None),
        Err(_) if !trains() => Ok(None),
        found => found,
    }
}

/// The work is done, so a reader that has gone is no failure. A file that cannot take the result is one.
fn print_result(result: &str) -> Result<()> {
    // A terminal that has hung up no longer answers as a terminal.
    let is_device = || {
        let file = io::stdout().as_fd().try_clone_to_owned().and_then(|own| File::from(own).metadata());
        file.is_ok_and(|file| file.file_type().is_char_device())
    };
    match writeln!(io::stdout(), "{result}") {
        Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => Ok(()),
        Err(error) if error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error()) && is_device() => Ok(()),
        outcome => outcome.map_err(|error| {
            Error::Failed(format!("cannot write the result to stdout: {error}; send it elsewhere. It is:\n{result}"))
        }),
    }
}

/// Prints the error, and returns its exit status.
fn complain(error: Error) -> Result<u8> {
    let (status, message) = match error {
        Error::Refused(message) => (REFUSED, format!("error: {}", message.trim_start_matches("error: "))),
        Error::Failed(_) | Error::Diverged(_) | Error::DeviceFault(_) | Error::OutOfMemory(_) | Error::Inexact(_) => {
            (FAILED, format!("error: {error}"))
        }
        Error::Interrupted => (INTERRUPTED, "interrupted".to_owned()),
        Error::Foreign(_) => return Err(error),
    };
    writeln!(io::stderr(), "{message}").ok();
    Ok(status)
}

/// A command for a program: returns what would go to stdout, or the error.
pub fn call(arguments: &[OsString], runtime: &dyn Runtime, callbacks: Option<&dyn Callbacks>) -> Result<String> {
    let cli = Cli::try_parse_from([OsString::from("anybatch")].iter().chain(arguments))
        .map_err(|usage| Error::Refused(usage::in_one_message(&usage)))?;
    let worker = worker_for(&cli.command)?;
    execute(cli.command, worker.as_ref(), Caller { arguments, runtime, callbacks })
}

/// `anybatch.train`: `keywords` is a JSON object. Returns the run folder.
pub fn train(keywords: &str, runtime: &dyn Runtime, callbacks: Option<&dyn Callbacks>) -> Result<String> {
    let caller = Caller { arguments: &[TRAIN_KEYWORDS.into(), keywords.into()], runtime, callbacks };
    execute(Command::TrainKeywords { json: keywords.to_owned() }, Worker::from_environment()?.as_ref(), caller)
}

#[derive(Clone, Copy)]
struct Caller<'a> {
    /// What a worker for the same job is started with.
    arguments: &'a [OsString],
    runtime: &'a dyn Runtime,
    callbacks: Option<&'a dyn Callbacks>,
}

fn run_translated(compat: &CompatArgs, console: &Console<'_>, caller: Caller<'_>) -> Result<String> {
    let translated @ Translated { translation, only_prints } = &compat.translate()?;
    translation.notes.iter().for_each(|note| console.on(Event::Fact("note", &note.to_string())));
    if *only_prints {
        return Ok(translation.command_line());
    }
    console.on(Event::Fact("command", &translation.command_line()));
    call(&translated.arguments(), caller.runtime, caller.callbacks)
}

/// `worker` is this process, if it was started as one.
fn execute(command: Command, worker: Option<&Worker>, caller: Caller<'_>) -> Result<String> {
    let Caller { arguments, runtime, callbacks } = caller;
    let mut console = Console::new(&worker.cloned().unwrap_or_default(), callbacks);
    let command = match command {
        Command::TrainKeywords { json } => {
            console.resumes_by(Resume::Keywords);
            Command::Train(keywords::train_arguments(&json)?.into())
        }
        Command::Train(_) => {
            console.resumes_by(Resume::Arguments(arguments));
            command
        }
        other => other,
    };
    let inspect = || Machine::inspect(runtime.torch_build().as_ref());
    let wanted = match &command {
        Command::Check(check) => return check.run(runtime, &console),
        Command::Convert(convert) => return convert.run(runtime, &console),
        Command::Compat(compat) => return run_translated(compat, &console, caller),
        Command::Devices { json: true } => return Ok(serde_json::to_string(&inspect()).expect("it has string keys")),
        Command::Devices { json: false } => return Ok(inspect().table()),
        Command::Models { json } => return Ok(if *json { models::json() } else { models::table() }),
        Command::TrainKeywords { .. } => unreachable!("it has become `Train`"),
        Command::Doctor(doctor) => return doctor.run(&inspect(), runtime, &console),
        Command::Eval(eval) if eval.run.is_none() => return eval.of_files(&console),
        Command::Compare(compare) => return compare.run(&console),
        Command::Export(export) => return export.run(runtime, &console),
        Command::Run(_) => {
            return Err(Error::Refused("run replaces its process; in a program, call anybatch.wrap".into()));
        }
        Command::Demo { devices, .. } => &MachineArgs::on(devices.as_ref()),
        Command::Train(train) => &train.machine,
        Command::Plan(plan) => &plan.train.machine,
        Command::Eval(eval) => &eval.machine,
        Command::Predict(predict) => &predict.machine,
    };
    if let Some(worker) = worker.filter(|worker| !worker.launcher.supervises()) {
        let (count, launcher, store) = (worker.ranks, worker.launcher.name(), worker.store()?);
        console.on(Event::Fact("join", &format!("{count} workers, started by {launcher}, meet at {store}")));
    }
    let machine = inspect();
    let devices = devices::choose(&wanted.devices, &machine, worker)?;
    let placement = wanted.placement(&devices, worker.cloned().unwrap_or_default())?;
    let placement = Placement { gpus: machine.models(&devices), ..placement };
    if matches!(command, Command::Predict(_)) && devices.len().max(placement.worker.ranks) > 1 {
        let remedy = "name one, or give each a command with inputs of its own";
        return Err(Error::Refused(format!("predict runs on one device; {remedy}")));
    } else if let (Command::Demo { out, .. }, None) = (&command, worker) {
        let mut job = anybatch_run::demo::job(out.clone(), placement)?;
        demo::compare(&mut job, runtime, &console)?;
        let run = match devices.len() {
            1 => anybatch_run::train(&job, runtime, &console)?,
            count => workers::supervise(arguments, count, runtime, callbacks)?.into(),
        };
        demo::point_to_report(&run, &console);
        return Ok(run.display().to_string());
    } else if worker.is_none() && devices.len() > 1 {
        return workers::supervise(arguments, devices.len(), runtime, callbacks);
    }
    run_here(command, placement, runtime, &console)
}

fn run_here(command: Command, placement: Placement, runtime: &dyn Runtime, console: &Console<'_>) -> Result<String> {
    let job = match command {
        Command::Demo { out, .. } => anybatch_run::demo::job(out, placement)?,
        Command::Train(train) => train.job(placement)?,
        Command::Plan(plan) => {
            let PlanArgs { json, train } = *plan;
            let forecast = anybatch_run::plan(&train.job(placement)?, runtime, console)?;
            return Ok(if json { forecast.to_json().to_string() } else { forecast.to_string() });
        }
        Command::Eval(eval) => return eval.of_run(placement, runtime, console),
        Command::Predict(predict) => {
            return anybatch_run::predict(&predict.job(placement), runtime, console)
                .map(|out| out.display().to_string());
        }
        Command::Check(_)
        | Command::Compare(_)
        | Command::Convert(_)
        | Command::Compat(_)
        | Command::Export(_)
        | Command::Run(_)
        | Command::Devices { .. }
        | Command::Models { .. }
        | Command::TrainKeywords { .. }
        | Command::Doctor(_) => {
            unreachable!("it needs no placement")
        }
    };
    anybatch_run::train(&job, runtime, console).map(|out| out.display().to_string())
}

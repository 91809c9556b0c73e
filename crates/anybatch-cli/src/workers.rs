//! Starts a worker for each device, and ends them all when one fails.
//!
//! Each worker is this same command. They find each other through a private folder, so two runs share no port, and
//! leave their outcome there, so that the first error is shown once.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fs, io, thread};

use anybatch_core::{Error, Result};
use anybatch_run::{Deferral, RENDEZVOUS, Runtime, Worker};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use crate::callbacks::{Callbacks, Listener};

/// Unlike `-m anybatch`, this imports nothing from the working directory.
const WORKER: &str =
    "import sys; sys.path[:] = filter(None, sys.path); from anybatch.__main__ import main; sys.exit(main())";
const RESULT: &str = "result";
const FIRST_ERROR: &str = "error";
const POLL: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
enum Failure {
    Refused(String),
    Failed(String),
    Diverged(String),
    Interrupted,
}

/// In a worker, before anything else.
pub(crate) fn die_with_parent() {
    // Without it the worker still stops when its peers do.
    set_parent_process_death_signal(Some(Signal::KILL)).ok();
}

/// In a worker. It must come before the process ends, since that is what makes the others fail.
pub(crate) fn report(outcome: Result<String>, worker: &Worker, folder: &Path, runtime: &dyn Runtime) -> bool {
    let failure = match outcome {
        Ok(result) => return !worker.leads() || fs::write(folder.join(RESULT), result).is_ok(),
        Err(Error::Refused(message)) => Failure::Refused(message),
        Err(Error::Diverged(message)) => Failure::Diverged(message),
        Err(Error::Interrupted) => Failure::Interrupted,
        Err(error) => Failure::Failed(format!("worker {}: {}", worker.rank, runtime.explain(&error))),
    };
    let draft = folder.join(format!("{FIRST_ERROR}-{}", worker.rank));
    let written = fs::write(&draft, serde_json::to_vec(&failure).expect("a failure is text"));
    // Linking fails if another was first.
    written.and_then(|()| fs::hard_link(draft, folder.join(FIRST_ERROR))).ok();
    false
}

/// Dropping it leaves no process.
struct WorkerProcesses(Vec<Child>);

impl Drop for WorkerProcesses {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| drop(child.kill()));
        self.0.iter_mut().for_each(|child| drop(child.wait()));
    }
}

fn command_for(rank: usize, count: usize, arguments: &[OsString], folder: &Path, python: &Path) -> Command {
    let mut command = Command::new(python);
    command.args(["-c", WORKER]).args(arguments).stdin(Stdio::null()).env(RENDEZVOUS, folder);
    for (name, number) in [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", count), ("LOCAL_WORLD_SIZE", count)] {
        command.env(name, number.to_string());
    }
    let threads = thread::available_parallelism().map_or(1, |cores| (cores.get() / count).max(1)).to_string();
    // All are on this machine, so none need listen to the network.
    for (name, value) in [("OMP_NUM_THREADS", &*threads), ("GLOO_SOCKET_IFNAME", "lo"), ("NCCL_SOCKET_IFNAME", "lo")] {
        if env::var_os(name).is_none() {
            command.env(name, value);
        }
    }
    command
}

/// A worker that was killed could not say so, and the others' errors are only its echo.
fn first_error(statuses: &[Option<ExitStatus>], folder: &Path) -> Error {
    let mut failed =
        statuses.iter().enumerate().filter_map(|(rank, status)| Some((rank, status.filter(|each| !each.success())?)));
    let killed = failed.clone().find(|(_, status)| status.signal().is_some());
    let reported = fs::read(folder.join(FIRST_ERROR)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    match (killed, reported) {
        (None, Some(Failure::Refused(message))) => Error::Refused(message),
        (None, Some(Failure::Failed(message))) => Error::Failed(message),
        (None, Some(Failure::Diverged(message))) => Error::Diverged(message),
        (_, Some(Failure::Interrupted)) => Error::Interrupted,
        _ => {
            let (rank, status) = killed.or(failed.next()).expect("some worker failed");
            let cause = if status.signal() == Some(Signal::KILL.as_raw()) {
                ", which the kernel does when RAM runs out; lower --memory or --host-memory, and add --resume"
            } else {
                "; add --resume to resume from the last checkpoint"
            };
            Error::Failed(format!("worker {rank} died ({status}){cause}"))
        }
    }
}

/// A worker that had not begun to train has no handler, and nothing to save.
fn was_told_to_end(status: ExitStatus) -> bool {
    [Signal::TERM, Signal::HUP, Signal::INT].iter().any(|signal| status.signal() == Some(signal.as_raw()))
}

/// Runs the command line on `count` workers, and returns the leader's result.
pub(crate) fn supervise(
    arguments: &[OsString],
    count: usize,
    runtime: &dyn Runtime,
    callbacks: Option<&dyn Callbacks>,
) -> Result<String> {
    let cannot = |error: io::Error| Error::Failed(format!("cannot run the workers: {error}"));
    let (folder, python) = (tempfile::Builder::new().prefix("anybatch-").tempdir().map_err(cannot)?, runtime.python()?);
    let (mut processes, mut listener) = (WorkerProcesses(Vec::new()), None);
    let (deferral, mut is_stopping) = (Deferral::begin(runtime, true)?, false);
    for rank in 0..count {
        let mut command = command_for(rank, count, arguments, folder.path(), &python);
        if let Some(callbacks) = callbacks.filter(|_| rank == 0) {
            listener = Some(Listener::attach(&mut command, callbacks).map_err(cannot)?);
        }
        processes.0.push(command.spawn().map_err(cannot)?);
    }
    loop {
        match &mut listener {
            Some(listener) => listener.serve(POLL).map_err(cannot)?,
            None => thread::sleep(POLL),
        }
        let statuses = processes.0.iter_mut().map(Child::try_wait).collect::<io::Result<Vec<_>>>().map_err(cannot)?;
        if deferral.is_interrupted()? && !is_stopping {
            // Workers that are training save first. Before that there is nothing to save, and it ends them.
            let living = processes.0.iter().zip(&statuses).filter(|(_, status)| status.is_none());
            living.for_each(|(child, _)| kill_process(Pid::from_child(child), Signal::TERM).unwrap_or(()));
            is_stopping = true;
        }
        if statuses.iter().flatten().any(|status| !status.success()) {
            return Err(match first_error(&statuses, folder.path()) {
                _ if is_stopping && statuses.iter().flatten().copied().any(was_told_to_end) => Error::Interrupted,
                Error::Failed(why) if is_stopping && statuses.iter().flatten().any(|own| own.signal().is_some()) => {
                    Error::Failed(format!("{why}\nThe run was stopping, and its last steps may not have been saved"))
                }
                error => error,
            });
        } else if statuses.iter().all(Option::is_some) {
            return fs::read_to_string(folder.path().join(RESULT)).map_err(cannot);
        }
    }
}

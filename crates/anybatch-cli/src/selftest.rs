//! The child process in which `doctor` and `demo` measure steps.
//!
//! A crash or a hang there ends only one measurement, and its memory never counts towards the command's own peak.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anybatch_core::{Error, Result, duration};
use anybatch_run::Runtime;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Unlike `-m`, this imports nothing from the working directory.
const SERVER: &str =
    "import sys; sys.path[:] = filter(None, sys.path); from anybatch.selftest.server import serve; serve(sys.argv[1])";
/// With these, `Step` would wait for other ranks.
const RANK_VARIABLES: [&str; 4] = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"];
const TIMEOUT: Duration = Duration::from_mins(5);
const POLL: Duration = Duration::from_millis(100);

/// What `Step` says that it did.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StepPlan {
    pub(crate) strategy: String,
    pub(crate) micro_batch: usize,
    /// Numbers of blocks.
    pub(crate) rebuilt: usize,
    pub(crate) recomputed: usize,
    pub(crate) moved_bytes: u64,
    pub(crate) summary: String,
}

/// Dropping it leaves no process.
struct Process {
    child: Child,
    answers: Receiver<String>,
}

impl Process {
    fn start(command: &mut Command) -> io::Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stdout.take().expect("it was piped")).lines();
        let (sender, answers) = mpsc::channel();
        let process = Self { child, answers };
        thread::Builder::new().spawn(move || lines.map_while(io::Result::ok).try_for_each(|line| sender.send(line)))?;
        Ok(process)
    }

    fn ask(&mut self, request: &Value, timeout: Duration, check_interrupt: impl Fn() -> Result<()>) -> Result<String> {
        // If this fails the process has ended, and its last answer or its status says why.
        writeln!(self.child.stdin.as_ref().expect("it was piped"), "{request}").ok();
        let started = Instant::now();
        while started.elapsed() < timeout {
            check_interrupt()?;
            match self.answers.recv_timeout(POLL) {
                Ok(answer) => return Ok(answer),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    let status = self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
                    return Err(Error::Failed(format!("the process died ({status})")));
                }
            }
        }
        Err(Error::Failed(format!("no answer in {}", duration(timeout.as_secs_f64()))))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

pub(crate) struct SelfTest<'a> {
    device: &'a str,
    runtime: &'a dyn Runtime,
    process: Option<Process>,
}

impl<'a> SelfTest<'a> {
    /// `device` is `cpu`, `cuda:N` or a GPU's UUID.
    pub(crate) fn on(device: &'a str, runtime: &'a dyn Runtime) -> Self {
        Self { device, runtime, process: None }
    }

    fn start(&self) -> Result<Process> {
        let mut command = Command::new(self.runtime.python()?);
        command.args(["-c", SERVER, self.device]);
        for name in RANK_VARIABLES {
            command.env_remove(name);
        }
        Process::start(&mut command).map_err(|error| Error::Failed(format!("cannot start Python: {error}")))
    }

    /// An exception, a crash and a hang are all [`Error::Failed`]. After one, the next request gets a new process.
    pub(crate) fn ask<T: DeserializeOwned>(&mut self, request: &Value) -> Result<T> {
        let mut process = self.process.take().map_or_else(|| self.start(), Ok)?;
        let line = process.ask(request, TIMEOUT, || self.runtime.check_interrupt())?;
        let answer: std::result::Result<T, String> =
            serde_json::from_str(&line).map_err(|error| Error::Failed(format!("cannot read `{line}`: {error}")))?;
        self.process = answer.is_ok().then_some(process);
        answer.map_err(Error::Failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer_of(script: &str, timeout: Duration) -> String {
        let mut process = Process::start(Command::new("sh").args(["-c", script])).unwrap();
        process.ask(&Value::from(7), timeout, || Ok(())).unwrap_or_else(|error| error.to_string())
    }

    #[test]
    fn a_crash_and_a_hang_are_told_from_an_answer() {
        assert_eq!(answer_of("read line; echo got $line", TIMEOUT), "got 7");
        assert_eq!(answer_of("exit 3", TIMEOUT), "the process died (exit status: 3)");
        assert!(answer_of("read line; read more", POLL).starts_with("no answer in"));
    }
}

//! Ending a run early, at a point from which it can go on.

use std::path::Path;

use anybatch_memory::Bytes;
use serde::{Deserialize, Serialize};

use crate::journal::Journal;
use crate::{Error, Event, Observer, Result, Runtime};

/// Where workers differ, the later one here counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Stop {
    /// By a program's callback.
    Asked,
    /// By Ctrl-C or SIGTERM.
    Interrupted,
}

/// While it lives, the first Ctrl-C and any SIGTERM are only noted.
pub struct Deferral<'a>(&'a dyn Runtime);

impl<'a> Deferral<'a> {
    /// One process of a run `speaks`, to say that the signal was heard.
    pub fn begin(runtime: &'a dyn Runtime, speaks: bool) -> Result<Self> {
        runtime.defer_interrupts(speaks).map(|()| Self(runtime))
    }

    /// Once true, it stays so.
    pub fn is_interrupted(&self) -> Result<bool> {
        self.0.check_interrupt().and_then(|()| self.0.has_deferred_interrupt())
    }

    pub(crate) fn stop(&self, observer: &dyn Observer) -> Result<Option<Stop>> {
        Ok(if self.is_interrupted()? {
            Some(Stop::Interrupted)
        } else {
            observer.wants_to_stop().then_some(Stop::Asked)
        })
    }
}

impl Drop for Deferral<'_> {
    fn drop(&mut self) {
        self.0.stop_deferring_interrupts();
    }
}

/// What a user needs in order to go on.
pub(crate) struct Ending<'a> {
    pub(crate) run: &'a Path,
    /// The step of the newest, which only the leader knows.
    pub(crate) checkpoint: Option<u64>,
    pub(crate) budget: u64,
}

impl Ending<'_> {
    pub(crate) fn announce(&self, outcome: Result<Option<Stop>>, journal: &Journal<'_>) -> Result<()> {
        match outcome {
            Ok(Some(Stop::Interrupted)) | Err(Error::Interrupted) => {
                self.checkpoint.inspect(|&step| journal.on(Event::Resumable { run: self.run, step }));
                journal.close("interrupted".into());
                Err(Error::Interrupted)
            }
            Ok(stop) => {
                journal.close(if stop.is_some() { "stopped" } else { "finished" }.into());
                Ok(())
            }
            Err(error) => {
                journal.close(format!("failed: {}", error.to_string().lines().next().unwrap_or_default()));
                Err(self.explain(error))
            }
        }
    }

    fn explain(&self, error: Error) -> Error {
        let (text, run) = (error.to_string(), self.run.display());
        // After such an error CUDA refuses all work, so nothing is tried again in this process.
        if let Some(fault) = text.lines().find(|line| line.contains("CUDA error")) {
            return Error::Failed(format!(
                "{fault}\nThe labels were checked, so the likely causes are memory that another program or the \
                 display took, a driver reset, or a failing card; see `dmesg` and `nvidia-smi`. To go on, run the \
                 same command with\n  --out {run} --resume --memory {}",
                Bytes(self.budget / 4 * 3).as_flag()
            ));
        }
        match (error, self.checkpoint) {
            (Error::Failed(_), Some(_)) if text.contains("--lr") => Error::Failed(format!(
                "{text}\nThat makes another recipe, which can start from this run's last.safetensors, with --weights"
            )),
            (Error::Failed(_), Some(step)) => Error::Failed(format!(
                "{text}\nThere is a checkpoint after step {step}. To go on from it, add --out {run} --resume"
            )),
            (error, _) => error,
        }
    }
}

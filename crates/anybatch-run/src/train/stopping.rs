//! Ending a run early, at a point from which it can resume.

use std::path::Path;

use anybatch_core::{Bytes, Error, Result};
use serde::{Deserialize, Serialize};

use crate::backend::Deferral;
use crate::events::{Event, Observer};
use crate::report::Journal;

/// Where workers differ, the later one here counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Stop {
    /// By a program's callback.
    Asked,
    /// By Ctrl-C, SIGTERM or SIGHUP.
    Interrupted,
}

impl Stop {
    /// Whether this worker has been told to stop.
    pub(crate) fn requested(deferral: &Deferral<'_>, observer: &dyn Observer) -> Result<Option<Self>> {
        let asked = observer.wants_to_stop().then_some(Self::Asked);
        Ok(deferral.is_interrupted()?.then_some(Self::Interrupted).or(asked))
    }
}

/// What a user needs in order to resume.
pub(crate) struct Ending<'a> {
    pub(crate) run: &'a Path,
    /// The step of the newest, which only the leader knows.
    pub(crate) checkpoint: Option<u64>,
    pub(crate) leads: bool,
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

    /// Adds what the user can do next.
    fn explain(&self, error: Error) -> Error {
        let run = self.run.display();
        match (error, self.checkpoint) {
            (Error::DeviceFault(fault), _) => Error::Failed(format!(
                "{fault}\nThe labels were checked, so the likely causes are memory that another program or the \
                 display took, a driver reset, or a failing card; see `dmesg` and `nvidia-smi`. To resume, run the \
                 same command with\n  --out {run} --resume --memory {}",
                Bytes(self.budget / 4 * 3).as_flag()
            )),
            (Error::Diverged(text), Some(_)) => Error::Diverged(format!(
                "{text}\nA changed recipe needs a new run. To start it from this run's last.safetensors, pass --weights"
            )),
            (Error::Failed(text), Some(step)) => Error::Failed(format!(
                "{text}\nThere is a checkpoint after step {step}. To resume from it, add --out {run} --resume"
            )),
            (Error::Failed(text), None) if self.leads => {
                Error::Failed(format!("{text}\nThe run has no checkpoint to resume from"))
            }
            (error, _) => error,
        }
    }
}

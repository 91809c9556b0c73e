//! One process among those of a run, and how they tell one another things.

use std::env;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Backend, Error, Result};

/// The folder through which workers that anybatch started find each other, and report to it.
pub const MEETING_PLACE: &str = "ANYBATCH_WORKERS";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Worker {
    pub rank: usize,
    pub ranks: usize,
    /// Among the workers on this machine.
    pub local_rank: usize,
    pub local_ranks: usize,
    pub meeting_place: Option<PathBuf>,
    /// Under `torchrun`, which starts the same command again after a failure.
    pub restarts: bool,
}

impl Default for Worker {
    fn default() -> Self {
        Self { rank: 0, ranks: 1, local_rank: 0, local_ranks: 1, meeting_place: None, restarts: false }
    }
}

impl Worker {
    /// `None` unless this process was started as a worker, by anybatch or by `torchrun`.
    pub fn from_environment() -> Result<Option<Self>> {
        let meeting_place = env::var_os(MEETING_PLACE).map(PathBuf::from);
        let restarts = env::var_os("TORCHELASTIC_RUN_ID").is_some();
        if meeting_place.is_none() && !restarts {
            return Ok(None);
        }
        let number = |name: &str| {
            let text = env::var(name).unwrap_or_default();
            text.parse()
                .map_err(|_| Error::Refused(format!("{name} is `{text}`, and not a number; leave it to torchrun")))
        };
        let [rank, ranks, local_rank, local_ranks] =
            ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"].map(number);
        let (rank, ranks, local_rank, local_ranks) = (rank?, ranks?, local_rank?, local_ranks?);
        Ok(Some(Self { rank, ranks, local_rank, local_ranks, meeting_place, restarts }))
    }

    /// The leader keeps the run folder, and speaks for all.
    pub fn leads(&self) -> bool {
        self.rank == 0
    }
}

/// Every worker's message, by rank.
pub(crate) fn exchange<T: Serialize + DeserializeOwned>(backend: &mut dyn Backend, message: &T) -> Result<Vec<T>> {
    let messages = backend.exchange(serde_json::to_vec(message).expect("messages have string keys"))?;
    let read = |bytes: &Vec<u8>| {
        serde_json::from_slice(bytes).map_err(|error| {
            Error::Refused(format!("another worker's message cannot be read ({error}); install one version everywhere"))
        })
    };
    messages.iter().map(read).collect()
}

/// The leader's message.
pub(crate) fn hear_leader<T: Serialize + DeserializeOwned>(backend: &mut dyn Backend, message: &T) -> Result<T> {
    Ok(exchange(backend, message)?.swap_remove(0))
}

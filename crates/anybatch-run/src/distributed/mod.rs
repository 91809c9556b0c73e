//! The workers of a run, and the collectives between them.

mod shares;

use std::env;
use std::path::PathBuf;

use anybatch_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::shares::{Division, Offer};

/// The folder through which workers that anybatch started find each other, and report to it.
pub const RENDEZVOUS: &str = "ANYBATCH_WORKERS";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Worker {
    pub rank: usize,
    pub ranks: usize,
    /// Among the workers on this machine.
    pub local_rank: usize,
    pub local_ranks: usize,
    pub rendezvous: Option<PathBuf>,
    /// Under `torchrun`, which starts the same command again after a failure.
    pub restarts: bool,
}

impl Default for Worker {
    fn default() -> Self {
        Self { rank: 0, ranks: 1, local_rank: 0, local_ranks: 1, rendezvous: None, restarts: false }
    }
}

impl Worker {
    /// `None` unless this process was started as a worker, by anybatch or by `torchrun`.
    pub fn from_environment() -> Result<Option<Self>> {
        let rendezvous = env::var_os(RENDEZVOUS).map(PathBuf::from);
        let restarts = env::var_os("TORCHELASTIC_RUN_ID").is_some();
        if rendezvous.is_none() && !restarts {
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
        Ok(Some(Self { rank, ranks, local_rank, local_ranks, rendezvous, restarts }))
    }

    /// The leader writes the run folder and prints the messages.
    pub fn leads(&self) -> bool {
        self.rank == 0
    }
}

/// Seconds that a step spends between workers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    /// Those of this worker's sync group, if it has one.
    pub syncing: f64,
    pub gradient: f64,
}

/// Every worker must call each of these together.
pub trait Collectives {
    /// Every worker's message, by rank.
    fn all_gather(&mut self, message: Vec<u8>) -> Result<Vec<Vec<u8>>>;
    /// Gives every worker the leader's weights and optimizer state.
    fn broadcast_state(&mut self) -> Result<()>;
    fn measure_link(&mut self) -> Result<Link>;
    /// From now on, each worker has this many images of a batch.
    fn divide(&mut self, shares: &[usize]) -> Result<()>;
}

/// Every worker's message, by rank.
pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
    collectives: &mut dyn Collectives,
    message: &T,
) -> Result<Vec<T>> {
    let messages = collectives.all_gather(serde_json::to_vec(message).expect("messages have string keys"))?;
    let read = |bytes: &Vec<u8>| {
        serde_json::from_slice(bytes).map_err(|error| {
            Error::Refused(format!("another worker's message cannot be read ({error}); install one version everywhere"))
        })
    };
    messages.iter().map(read).collect()
}

/// The leader's message.
pub(crate) fn hear_leader<T: Serialize + DeserializeOwned>(
    collectives: &mut dyn Collectives,
    message: &T,
) -> Result<T> {
    Ok(exchange(collectives, message)?.swap_remove(0))
}

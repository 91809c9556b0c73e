//! The workers of a run, and the collectives between them.

mod shares;
mod slurm;
mod variables;
mod worker;

use anybatch_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::shares::{Division, Offer};
pub use self::worker::{Launcher, RENDEZVOUS, Worker};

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

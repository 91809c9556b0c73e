//! How fast a device computes, and how fast bytes leave it.

use serde::{Deserialize, Serialize};

/// A GPU's kernel takes at least this long.
const SHORTEST_KERNEL: f64 = 2e-6;
/// Where there can be no file, any plan without one is better. Failing that, the folder is refused.
const PROHIBITIVE_FILE_COST: f64 = 1.0;

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speeds {
    /// The host's time per operation.
    pub launch: f64,
    /// The device's time per unit of [`crate::trace::Operation::cost`].
    pub pace: f64,
    /// Per byte between a GPU and its host, in one direction.
    pub bus: f64,
    /// Per byte to the file and back, while the kernel's cache can hold the file and once it cannot. Both are `None`
    /// if there can be no file.
    pub cached_file: Option<f64>,
    pub disk: Option<f64>,
}

impl Default for Speeds {
    /// A guess, for planning the passes that measure them.
    fn default() -> Self {
        Self { launch: 15e-6, pace: 1e-10, bus: 0.0, cached_file: None, disk: None }
    }
}

impl Speeds {
    pub(crate) fn file(&self, is_cached: bool) -> f64 {
        if is_cached { self.cached_file } else { self.disk }.unwrap_or(PROHIBITIVE_FILE_COST)
    }
}

/// The times at which the host and the device finish what they have been given.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    speeds: Speeds,
    /// Whether the host goes on while the device computes.
    is_gpu: bool,
    host: f64,
    device: f64,
}

impl Clock {
    pub(crate) fn new(speeds: Speeds, is_gpu: bool) -> Self {
        Self { speeds, is_gpu, host: 0.0, device: 0.0 }
    }

    pub(crate) fn now(&self) -> f64 {
        self.host.max(self.device)
    }

    /// The host does this many operations' worth of work, and then the device has `cost` to do.
    pub(crate) fn run(&mut self, launches: f64, cost: f64) {
        self.host += launches * self.speeds.launch;
        if !self.is_gpu {
            self.host += cost * self.speeds.pace;
        } else if cost > 0.0 {
            self.device = self.now() + (cost * self.speeds.pace).max(SHORTEST_KERNEL);
        }
    }

    pub(crate) fn sync(&mut self) {
        self.host = self.now();
    }
}

//! Where a run happens: its device, its memory and its threads. None of it changes the result.

mod device_setup;
mod forecast;
pub(crate) mod gpu_precision;
mod planned_model;
mod probe;
mod worker_plans;

use std::num::NonZero;
use std::path::PathBuf;
use std::thread;

use anybatch_core::{Bytes, Error, Result};
use anybatch_loader::Config;
use anybatch_memory::pager::{self, Backing};
use anybatch_memory::{Gauge, HostGauge, Measurements, Plan, Request, Strategy, host};

pub(crate) use self::device_setup::{DeviceSetup, Work};
pub use self::forecast::Forecast;
pub use self::gpu_precision::GpuModel;
pub(crate) use self::planned_model::PlannedModel;
pub(crate) use self::probe::{WorstCase, most_coverage};
pub(crate) use self::worker_plans::WorkerPlans;
use crate::backend::DeviceInfo;
use crate::distributed::Worker;

/// A run that would write more than this wears a disk, so the user must name the disk.
const MOST_WRITTEN_UNASKED: u64 = 5_000_000_000_000;
const MOST_DEFAULT_THREADS: usize = 32;
/// A richer loader may take one part in this many of what the model leaves, and slow the step by this factor.
const LOADER_SHARE: u64 = 8;
const HARMLESS_SLOWDOWN: f64 = 1.03;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Budget {
    /// What is free.
    #[default]
    Free,
    Bytes(u64),
}

#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// `cpu`, `cuda:N` or a GPU's UUID.
    pub device: String,
    /// Those of all workers on this machine, so that they come to the same default precision.
    pub gpus: Vec<GpuModel>,
    pub worker: Worker,
    pub memory: Budget,
    pub host_memory: Option<u64>,
    pub workers: Option<usize>,
    pub strategy: Option<Strategy>,
    pub micro_batch: Option<usize>,
    pub page_dir: Option<PathBuf>,
    /// Keeps no decoded images between epochs.
    pub no_cache: bool,
}

/// The loader starts only as many as it turns out to need.
pub(crate) fn default_threads() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get).min(MOST_DEFAULT_THREADS)
}

/// The most threads that the loader may start, and the most batches that it may make ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Feeding {
    pub(crate) threads: usize,
    pub(crate) prefetch: usize,
}

impl Placement {
    pub(crate) fn is_on_gpu(&self) -> bool {
        self.device != "cpu"
    }

    /// This worker's part of the machine's free memory.
    fn free_on_host(&self) -> u64 {
        host::available() / self.worker.local_ranks as u64
    }

    /// The budget in bytes, and a warning if it is more than there is.
    pub fn budget(&self, device: &DeviceInfo) -> Result<(u64, Option<String>)> {
        let room = if matches!(self.memory, Budget::Bytes(_)) { host::available() } else { self.free_on_host() };
        let free = match device.capacity {
            // Such a GPU's driver counts the page cache as taken.
            Some(capacity) if device.integrated => capacity.max(room),
            Some(capacity) => capacity,
            None => room.saturating_add(HostGauge::new()?.usage()?),
        };
        Ok(match self.memory {
            Budget::Bytes(asked) if asked > free => (
                free,
                Some(format!(
                    "--memory is {}, but only {} is free, so the budget is the free memory",
                    Bytes(asked),
                    Bytes(free)
                )),
            ),
            Budget::Bytes(asked) => (asked, None),
            Budget::Free => (free, None),
        })
    }

    pub(crate) fn page_folder(&self) -> PathBuf {
        self.page_dir.clone().unwrap_or_else(pager::cache_folder)
    }

    /// What to ask of the planner.
    pub fn request(&self, device: &DeviceInfo, budget: u64, batch: usize, group: usize) -> Request {
        let Self { strategy, micro_batch, .. } = *self;
        let backing = self.backing(device);
        // The kernel's cache has what the process leaves of the machine.
        let file_cache = self.free_on_host().saturating_sub(backing.host.unwrap_or(budget));
        Request {
            batch,
            group,
            shared: false,
            budget,
            set_aside: 0,
            backing,
            file_cache,
            strategy,
            micro_batch,
            may_page: true,
        }
    }

    fn backing(&self, device: &DeviceInfo) -> Backing {
        // Paging to memory that the GPU shares would free nothing.
        let idle = if device.integrated { 0 } else { self.free_on_host() / 2 };
        let host = device.capacity.map(|_| self.host_memory.unwrap_or(idle));
        Backing { host, folder: self.page_folder() }
    }

    /// From the most generous to the leanest.
    pub(crate) fn feedings(&self, batch: usize) -> [Feeding; 5] {
        let all = default_threads();
        let own = self.worker.cores.map_or(all / self.worker.local_ranks, |cores| cores.min(all));
        let (threads, fewest) = (self.workers.unwrap_or(own).max(1), self.workers.unwrap_or(1).max(1));
        let few = threads.min(fewest.max(4));
        [(threads, Config::prefetch_for(threads, batch)), (threads, 1), (few, 1), (few, 0), (fewest, 0)]
            .map(|(threads, prefetch)| Feeding { threads, prefetch })
    }

    /// Gives the loader spare memory, as long as that hardly slows the step. `request` has the leanest loader.
    pub(crate) fn share_out(
        &self,
        request: &Request,
        measured: &Measurements,
        set_aside: impl Fn(Feeding) -> u64,
    ) -> Result<(Request, Feeding)> {
        let lean = anybatch_memory::plan(request, measured)?;
        let spare = request.budget.saturating_sub(measured.fixed + request.set_aside) / LOADER_SHARE;
        let [generous @ .., leanest] = self.feedings(request.batch);
        let affordable = generous.into_iter().find_map(|feeding| {
            let richer = Request { set_aside: set_aside(feeding), ..request.clone() };
            let plan = anybatch_memory::plan(&richer, measured).ok()?;
            let harmless = plan.strategy == lean.strategy && plan.step_seconds <= lean.step_seconds * HARMLESS_SLOWDOWN;
            (harmless && richer.set_aside <= request.set_aside + spare).then_some((richer, feeding))
        });
        Ok(affordable.unwrap_or((request.clone(), leanest)))
    }

    /// What decoded images may take: half of the memory that the step leaves idle, and none if that would slow it.
    pub(crate) fn room_for_images(request: &Request, measured: &Measurements) -> Result<u64> {
        let plan = anybatch_memory::plan(request, measured)?;
        if let Some(host) = request.backing.host {
            return Ok(host.saturating_sub(plan.host_bytes) / 2);
        }
        let room = request.budget.saturating_sub(plan.peak_bytes) / 2;
        let crowded =
            anybatch_memory::plan(&Request { set_aside: request.set_aside + room, ..request.clone() }, measured);
        let is_harmless =
            |crowded: Plan| crowded.strategy == plan.strategy && crowded.step_seconds <= plan.step_seconds;
        Ok(if crowded.is_ok_and(is_harmless) { room } else { 0 })
    }

    /// Refuses a plan whose pages have nowhere to go, or would wear a disk that the user did not name.
    pub(crate) fn check_paging(&self, plan: &Plan, steps: u64) -> Result<()> {
        let (written, folder) = (plan.filed_bytes, self.page_folder());
        if written > 0 {
            pager::check_folder(&folder, plan.file_bytes)?;
        }
        if written.saturating_mul(steps) > MOST_WRITTEN_UNASKED && self.page_dir.is_none() {
            return Err(Error::Refused(format!(
                "this run would write {} to disk, {} per step, which wears out a drive; raise --memory, choose a --group, \
                 or accept it with --page-dir {}",
                Bytes(written.saturating_mul(steps)),
                Bytes(written),
                folder.display()
            )));
        }
        Ok(())
    }
}

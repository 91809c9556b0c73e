//! Keeps a step's tensors under a limit by moving their storages off the device between operations.
//!
//! The tensor side reports each operation's inputs and outputs; the pager decides what moves, and when.

mod folder;
mod history;
mod meter;
mod store;
#[cfg(test)]
mod tests;
mod tiers;

use std::path::PathBuf;
use std::time::Instant;

pub use self::folder::{cache_folder, check_folder};
use self::history::History;
use self::meter::Meter;
pub(crate) use self::store::{bypasses_cache, file_costs};
use self::tiers::{Pace, Page, Place, Tiers};
use crate::{Gauge, Profile, Result, allocator};

/// Smaller storages cost more to track and move than they free.
pub const SMALLEST_PAGE: u64 = 64 << 10;
/// The gauge is read at least this often, in operations, to catch growth that is not in pages.
const MEASURE_EVERY: u64 = 32;
/// How many operations ahead pages are read back.
const PREFETCH_HORIZON: u64 = 48;

/// Counts a step's pages from 0, in the order that they were made.
pub type PageId = usize;

/// The tensor side's storages. One may be freed at any moment before the pager hears of it, or become immovable;
/// methods then return `None` or `false`.
///
/// # Safety
///
/// An address from [`Storages::hold`] or [`Storages::allocate`] must point to the page's whole size in host memory,
/// and stay valid until [`Storages::let_go`].
#[expect(unsafe_code)]
pub unsafe trait Storages: Send + Sync {
    fn hold(&mut self, page: PageId) -> Result<Option<usize>>;
    /// Gives a page that is in the file host memory again, and holds it.
    fn allocate(&mut self, page: PageId, bytes: u64) -> Result<Option<usize>>;
    fn let_go(&mut self, page: PageId) -> Result<()>;
    /// Frees the page's host memory.
    fn free(&mut self, page: PageId) -> Result<bool>;
    /// Copies the page from a device with memory of its own, and frees it there.
    fn to_host(&mut self, page: PageId) -> Result<bool>;
    fn to_device(&mut self, page: PageId) -> Result<()>;
}

/// How much the pager lets a step use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// The most that the gauge may read, in bytes.
    pub ceiling: u64,
    /// Bytes kept free under the ceiling for the next operation's outputs and workspace.
    pub reserve: u64,
}

/// Where pages go.
#[derive(Clone, Debug)]
pub struct Backing {
    /// Bytes of host memory to fill first. `None` where the device's memory is the host's.
    pub host: Option<u64>,
    pub folder: PathBuf,
}

/// Bytes moved in one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub to_host: u64,
    pub written: u64,
    pub read: u64,
    /// The part of `written` and `read` that was not moved in the background.
    pub waited_for: u64,
}

pub struct Pager {
    limits: Limits,
    gauge: Box<dyn Gauge>,
    tiers: Tiers,
    history: History,
    meter: Option<Meter>,
    /// The present operation's pages, which stay on the device until the next one.
    in_use: Vec<PageId>,
    /// The last reading plus what has been allocated since: never less than the truth, as far as pages go.
    usage_bound: u64,
}

impl Pager {
    pub fn new(limits: Limits, backing: Backing, gauge: Box<dyn Gauge>, storages: Box<dyn Storages>) -> Self {
        let tiers = Tiers::new(storages, backing.host, backing.folder);
        Self { limits, gauge, tiers, history: History::default(), meter: None, in_use: Vec::new(), usage_bound: 0 }
    }

    /// Also measures what the step needs. The tensor side must then report storages of every size.
    pub fn metered(self) -> Self {
        Self { meter: Some(Meter::default()), ..self }
    }

    /// What has been measured so far, and the bytes alive now.
    pub fn reading(&self) -> Option<(&Profile, u64)> {
        self.meter.as_ref().map(|meter| (&meter.profile, meter.live))
    }

    /// Makes room for an operation and restores its pages. `inputs` includes `written`.
    pub fn before(&mut self, inputs: &[PageId], written: &[PageId]) -> Result<()> {
        self.tiers.reap()?;
        self.release_in_use(inputs)?;
        if self.history.operations().is_multiple_of(MEASURE_EVERY) {
            self.measure()?;
        }
        self.history.next_operation();
        let missing = self.take_into_use(inputs);
        let started = self.meter.as_ref().map(|_| Instant::now());
        self.make_room(missing)?;
        for &id in inputs {
            self.tiers.restore(id)?;
        }
        for &id in written {
            self.tiers.settle(id)?;
            self.tiers.drop_copy(id);
        }
        self.prefetch(Place::File)?;
        self.prefetch(Place::Host)?;
        if let (Some(meter), Some(started)) = (&mut self.meter, started) {
            self.gauge.mark()?;
            meter.start_operation(self.in_use.iter().map(|&id| (id, self.tiers.page(id).bytes)), started.elapsed());
        }
        Ok(())
    }

    /// Tells the meter which of the outputs that [`Pager::after`] is about to get are shaped by the weights.
    pub fn note_weights(&mut self, positions: &[usize]) {
        if let Some(meter) = &mut self.meter {
            meter.note_weights(positions.iter().map(|position| self.tiers.pages.len() + position));
        }
    }

    /// Takes the sizes of the storages that the operation made, and returns the first one's id.
    pub fn after(&mut self, outputs: &[u64]) -> Result<PageId> {
        let first = self.tiers.pages.len();
        if let Some(meter) = &mut self.meter {
            meter.end_operation(first, outputs, self.gauge.rise()?);
        }
        for (position, &bytes) in (0..).zip(outputs) {
            self.in_use.push(self.tiers.pages.len());
            self.tiers.pages.push(Some(Page::new(bytes, (self.history.moment(), position), bytes < SMALLEST_PAGE)));
            self.usage_bound += bytes;
        }
        Ok(first)
    }

    /// Restores a page whose address is about to escape, and leaves it on the device for good.
    pub fn pin(&mut self, id: PageId) -> Result<()> {
        self.before(&[id], &[id])?;
        self.tiers.page(id).pinned = true;
        Ok(())
    }

    /// The storage was freed.
    pub fn forget(&mut self, id: PageId) -> Result<()> {
        if self.tiers.pages.get(id).is_some_and(Option::is_some) {
            self.in_use.retain(|&other| other != id);
            let page = self.tiers.remove(id)?;
            if let Some(meter) = &mut self.meter {
                meter.freed(id, page.bytes);
            }
            self.history.record(page.origin, page.life);
        }
        Ok(())
    }

    /// Another micro-batch takes over, or forward gives way to backward.
    pub fn next_turn(&mut self) {
        self.history.next_turn();
    }

    /// Ends a step: every surviving page returns to the device, even if an earlier one could not.
    pub fn finish(&mut self) -> Result<Traffic> {
        // A tensor left without its memory would be worse than a moment above the budget.
        allocator::lift_limit();
        let mut outcome = Ok(());
        for id in 0..self.tiers.pages.len() {
            if self.tiers.pages[id].is_some() {
                outcome = outcome.and(self.tiers.restore(id)).and(self.tiers.settle(id)).and(self.forget(id));
            }
        }
        self.tiers.pages.clear();
        self.history.next_step();
        outcome.and(Ok(std::mem::take(&mut self.tiers.traffic)))
    }

    /// Queues the last operation's pages, and starts writing those that the last step went on to evict.
    fn release_in_use(&mut self, next_inputs: &[PageId]) -> Result<()> {
        while let Some(id) = self.in_use.pop() {
            let page = self.tiers.page(id);
            if !page.pinned && !next_inputs.contains(&id) {
                let (origin, uses) = (page.origin, page.life.uses.len());
                self.tiers.queue(id, Some(self.history.next_use(origin, uses)));
                if self.history.will_be_written(origin, uses) {
                    self.tiers.write(id, Pace::Background)?;
                }
            }
        }
        Ok(())
    }

    /// Keeps the pages from being evicted, and returns the bytes of those that are off the device.
    fn take_into_use(&mut self, inputs: &[PageId]) -> u64 {
        let mut missing = 0;
        for &id in inputs {
            if !self.in_use.contains(&id) {
                self.in_use.push(id);
                self.tiers.queue(id, None);
                let page = self.tiers.page(id);
                page.life.uses.push(self.history.operations());
                missing += if page.place == Place::Device { 0 } else { page.bytes };
            }
        }
        missing
    }

    fn measure(&mut self) -> Result<()> {
        self.usage_bound = self.gauge.usage()? + self.tiers.arriving_on_device();
        Ok(())
    }

    /// Bytes by which taking `bytes` more would eat into the reserve.
    fn excess(&mut self, bytes: u64) -> Result<u64> {
        let Limits { ceiling, reserve } = self.limits;
        if self.usage_bound + bytes + reserve > ceiling {
            self.measure()?;
        }
        Ok((self.usage_bound + bytes + reserve).saturating_sub(ceiling))
    }

    fn make_room(&mut self, bytes: u64) -> Result<()> {
        let mut excess = self.excess(bytes)?;
        while excess > 0
            && let Some(id) = self.tiers.needed_last(Place::Device)
        {
            excess = excess.saturating_sub(self.tiers.evict(id)?);
        }
        self.usage_bound += bytes;
        Ok(())
    }

    /// Starts moving, a tier nearer, the page of the file or the host that is needed soonest. It does not go onto the
    /// device if that would evict another, now or for the next operation.
    fn prefetch(&mut self, from: Place) -> Result<()> {
        let lands_on_device = from == Place::Host || self.tiers.beside_file() == Place::Device;
        // A page in the file needs longer to arrive when it must pass through the host.
        let horizon = if lands_on_device { PREFETCH_HORIZON } else { 2 * PREFETCH_HORIZON };
        let now = self.history.now();
        let soonest = self.tiers.needed(from, now..now + horizon).find(|&id| {
            let page = self.tiers.pages[id].as_ref().expect("queued pages are live");
            !page.is_in_transit() && self.history.will_be_used(page.origin, page.life.uses.len())
        });
        let Some(id) = soonest else { return Ok(()) };
        if lands_on_device {
            let bytes = self.tiers.page(id).bytes;
            if self.excess(bytes + self.limits.reserve / 2)? > 0 {
                return Ok(());
            }
            self.usage_bound += bytes;
        }
        if from == Place::File { self.tiers.read(id, Pace::Background) } else { self.tiers.restore(id) }
    }
}

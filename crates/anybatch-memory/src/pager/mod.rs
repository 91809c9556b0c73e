//! Keeps a step's tensors under a limit by moving their storages off the device between operations.
//!
//! The tensor side reports each operation's inputs and outputs; the pager decides what moves, and when.

mod file;
mod folder;
mod history;
mod pages;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

pub use self::file::PageFile;
pub(crate) use self::file::{bypasses_cache, file_costs};
pub use self::folder::{cache_folder, check_folder};
use self::history::History;
use self::pages::{Pace, Page, Pages, Place};
pub use crate::allocator::SMALLEST_PAGE;
use crate::{Gauge, Result, allocator};

/// The gauge is read at least this often, in operations, to catch growth that is not in pages.
const MEASURE_EVERY: u64 = 32;
/// How many operations ahead pages are read back.
const PREFETCH_HORIZON: u64 = 48;

/// Counts a step's pages from 0, in the order that they were made.
pub type PageId = usize;

/// The tensor side's storages. One may be freed at any moment before the pager hears of it, or become immovable;
/// methods then return `false`.
pub trait Storages: Send + Sync {
    /// Starts copying the page off the device.
    fn write(&mut self, page: PageId) -> Result<bool>;
    /// Frees the page's memory on the device, once its copy is complete.
    fn free(&mut self, page: PageId) -> Result<bool>;
    /// Gives the page its memory again, and starts filling it from the copy.
    fn read(&mut self, page: PageId) -> Result<bool>;
    fn await_read(&mut self, page: PageId) -> Result<()>;
    /// Afterwards, the page may be changed.
    fn drop_copy(&mut self, page: PageId) -> Result<()>;
}

/// How much the pager lets a step use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// The most that the gauge may read, in bytes.
    pub ceiling: u64,
    /// Bytes kept free under the ceiling for the next operation's outputs and workspace.
    pub reserve: u64,
}

/// Where tensors go when they leave the device.
#[derive(Clone, Debug)]
pub struct Backing {
    /// Bytes of host memory to fill first. `None` where the device's memory is the host's.
    pub host: Option<u64>,
    pub folder: PathBuf,
}

/// Bytes moved in one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub written: u64,
    pub read: u64,
    /// The part of `written` and `read` that was not moved in the background.
    pub waited_for: u64,
}

pub struct Pager {
    limits: Limits,
    gauge: Box<dyn Gauge>,
    pages: Pages,
    history: History,
    /// The present operation's pages, which stay on the device until the next one.
    in_use: Vec<PageId>,
    /// The last reading plus what has been allocated since: never less than the truth, as far as pages go.
    usage_bound: u64,
}

impl Pager {
    pub fn new(limits: Limits, gauge: Box<dyn Gauge>, storages: Box<dyn Storages>) -> Self {
        let pages = Pages::new(storages);
        Self { limits, gauge, pages, history: History::default(), in_use: Vec::new(), usage_bound: 0 }
    }

    /// Makes room for an operation and restores its pages. `inputs` includes `written`.
    pub fn before(&mut self, inputs: &[PageId], written: &[PageId]) -> Result<()> {
        self.release_in_use(inputs)?;
        if self.history.operations().is_multiple_of(MEASURE_EVERY) {
            self.measure()?;
        }
        self.history.next_operation();
        let missing = self.take_into_use(inputs);
        self.make_room(missing)?;
        for &id in inputs {
            self.pages.restore(id)?;
        }
        for &id in written {
            self.pages.drop_copy(id)?;
        }
        self.prefetch()
    }

    /// Takes the sizes of the storages that the operation made, and returns the first one's id.
    pub fn after(&mut self, outputs: &[u64]) -> PageId {
        let first = self.pages.all.len();
        for (position, &bytes) in (0..).zip(outputs) {
            self.in_use.push(self.pages.all.len());
            self.pages.all.push(Some(Page::new(bytes, (self.history.moment(), position))));
            self.usage_bound += bytes;
        }
        first
    }

    /// Restores a page whose address is about to escape, and leaves it on the device for good.
    pub fn pin(&mut self, id: PageId) -> Result<()> {
        self.before(&[id], &[id])?;
        self.pages.page(id).pinned = true;
        Ok(())
    }

    /// The storage was freed.
    pub fn forget(&mut self, id: PageId) -> Result<()> {
        if self.pages.all.get(id).is_some_and(Option::is_some) {
            self.in_use.retain(|&other| other != id);
            let page = self.pages.remove(id)?;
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
        let outcome = allocator::without_limit(|| {
            let mut outcome = Ok(());
            for id in 0..self.pages.all.len() {
                if self.pages.all[id].is_some() {
                    outcome = outcome.and(self.pages.restore(id)).and(self.forget(id));
                }
            }
            outcome
        });
        self.pages.all.clear();
        self.history.next_step();
        outcome.and(Ok(std::mem::take(&mut self.pages.traffic)))
    }

    /// Queues the last operation's pages, and starts writing those that the last step went on to evict.
    fn release_in_use(&mut self, next_inputs: &[PageId]) -> Result<()> {
        while let Some(id) = self.in_use.pop() {
            let page = self.pages.page(id);
            if !page.pinned && !next_inputs.contains(&id) {
                let (origin, uses) = (page.origin, page.life.uses.len());
                self.pages.queue(id, Some(self.history.next_use(origin, uses)));
                if self.history.will_be_written(origin, uses) {
                    self.pages.write(id, Pace::Background)?;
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
                self.pages.queue(id, None);
                let page = self.pages.page(id);
                page.life.uses.push(self.history.operations());
                missing += if page.place == Place::Device { 0 } else { page.bytes };
            }
        }
        missing
    }

    fn measure(&mut self) -> Result<()> {
        // Memory outside the tensor pool is resident only once it is filled.
        let unseen = if allocator::is_leased_without_pool() { self.pages.arriving } else { 0 };
        self.usage_bound = self.gauge.usage()? + unseen;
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
            && let Some(id) = self.pages.needed_last()
        {
            excess = excess.saturating_sub(self.pages.evict(id)?);
        }
        self.usage_bound += bytes;
        Ok(())
    }

    /// Starts bringing back the page that is needed soonest, unless that would evict another, now or for the next
    /// operation.
    fn prefetch(&mut self) -> Result<()> {
        let now = self.history.now();
        let soonest = self.pages.needed(now..now + PREFETCH_HORIZON).find(|&id| {
            let page = self.pages.all[id].as_ref().expect("queued pages are live");
            self.history.will_be_used(page.origin, page.life.uses.len())
        });
        let Some(id) = soonest else { return Ok(()) };
        let bytes = self.pages.page(id).bytes;
        if self.excess(bytes + self.limits.reserve / 2)? > 0 {
            return Ok(());
        }
        self.usage_bound += bytes;
        self.pages.read(id, Pace::Background)
    }
}

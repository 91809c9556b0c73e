//! Reading how much of a budget is in use.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use crate::allocator::{self, Reading};
use crate::host::Resident;
use crate::{Error, Result};

pub trait Gauge: Send + Sync {
    /// Bytes that count against the budget now, without an allocator's cache.
    fn usage(&mut self) -> Result<u64>;
    /// Starts watching for the highest usage, which an operation's workspace may hold only briefly.
    fn mark(&mut self) -> Result<()>;
    /// How far usage has risen, at most, since [`Gauge::mark`].
    fn rise(&mut self) -> Result<u64>;
}

/// Touching a few mebibytes of fresh memory takes this long, which bounds what sampling can miss.
const SAMPLE_EVERY: Duration = Duration::from_millis(1);

/// This process's resident set.
///
/// A rise is known exactly in the tensor pool, and sampled by a thread outside it. Resetting the kernel's high-water
/// mark would be exact too, but would falsify the peak that the user's tools report.
pub struct HostGauge {
    shared: Arc<Shared>,
    marked: Option<Reading>,
}

struct Shared {
    statm: File,
    /// Of private memory: library code that is touched for the first time is no operation's workspace.
    highest_outside: AtomicU64,
}

impl Shared {
    fn read(&self) -> io::Result<Reading> {
        let reading = allocator::read(|| Resident::from_statm(&self.statm))?;
        self.highest_outside.fetch_max(reading.outside.private, Ordering::Relaxed);
        Ok(reading)
    }
}

fn sample_until_dropped(shared: &Weak<Shared>) {
    while shared.upgrade().is_some_and(|shared| shared.read().is_ok()) {
        thread::sleep(SAMPLE_EVERY);
    }
}

#[expect(clippy::needless_pass_by_value, reason = "passed to map_err")]
fn unreadable(error: io::Error) -> Error {
    Error::Refused(format!("cannot watch this process's memory in /proc/self/statm: {error}; anybatch needs Linux"))
}

impl HostGauge {
    pub fn new() -> Result<Self> {
        let statm = File::open("/proc/self/statm").map_err(unreadable)?;
        Ok(Self { shared: Arc::new(Shared { statm, highest_outside: AtomicU64::new(0) }), marked: None })
    }
}

impl Gauge for HostGauge {
    fn usage(&mut self) -> Result<u64> {
        self.shared.read().map(|reading| reading.outside.total + reading.live).map_err(unreadable)
    }

    fn mark(&mut self) -> Result<()> {
        allocator::mark();
        let now = self.shared.read().map_err(unreadable)?;
        self.shared.highest_outside.store(now.outside.private, Ordering::Relaxed);
        if self.marked.replace(now).is_none() {
            let shared = Arc::downgrade(&self.shared);
            let sampler = thread::Builder::new().name("anybatch-gauge".into());
            sampler.spawn(move || sample_until_dropped(&shared)).map_err(unreadable)?;
        }
        Ok(())
    }

    fn rise(&mut self) -> Result<u64> {
        let now = self.shared.read().map_err(unreadable)?;
        let marked = self.marked.unwrap_or(now);
        let outside = self.shared.highest_outside.load(Ordering::Relaxed).saturating_sub(marked.outside.private);
        Ok(now.highest_live.saturating_sub(marked.live) + outside)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MIB;

    #[test]
    fn sees_memory_that_came_and_went() {
        let mut gauge = HostGauge::new().unwrap();
        gauge.mark().unwrap();
        let block = std::hint::black_box(vec![1_u8; 200 << 20]);
        thread::sleep(Duration::from_millis(300));
        drop(block);
        assert!(gauge.rise().unwrap() > 150 * MIB);
    }
}

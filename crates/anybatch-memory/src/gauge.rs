//! Reading how much of a budget is in use.

use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use crate::allocator::{self, Reading};
use crate::host::Resident;
use crate::{Error, MIB, Result};

pub trait Gauge: Send + Sync {
    /// Bytes that count against the budget now, without an allocator's cache.
    fn usage(&mut self) -> Result<u64>;
}

/// Touching a few mebibytes of fresh memory takes this long, which bounds what sampling can miss.
const SAMPLE_EVERY: Duration = Duration::from_millis(1);
/// The most that a process is taken to grow by between two such samples.
const GROWTH_PER_SAMPLE: u64 = 8 * MIB;
/// Growth outside the tensor pool up to this is a library's compiled kernel or the heap's rounding, and no workspace.
const NOISE: u64 = MIB;
/// In intervals of [`SAMPLE_EVERY`].
const LONGEST_PAUSE: u64 = 200;

/// This process's resident set.
///
/// A rise is known exactly in the tensor pool, and sampled by a thread outside it. Resetting the kernel's high-water
/// mark would be exact too, but would falsify the peak that the user's tools report.
pub struct HostGauge {
    shared: Arc<Shared>,
    marked: Option<Reading>,
    sampler: Option<thread::Thread>,
}

struct Shared {
    statm: File,
    /// Of private memory: library code that is touched for the first time is no operation's workspace.
    highest_outside: AtomicU64,
    /// From a mark until its rise is asked for.
    is_watched: AtomicBool,
    /// Set before the sampler reads `is_watched`, so that a mark is either seen or wakes it.
    is_pausing: AtomicBool,
}

impl Shared {
    fn read(&self) -> io::Result<Reading> {
        let reading = allocator::read(|| Resident::from_statm(&self.statm))?;
        self.highest_outside.fetch_max(reading.outside.private, Ordering::Relaxed);
        Ok(reading)
    }
}

/// Each sample also sheds the pool's free memory if the ceiling is passed, so sampling goes on between marks. There it
/// pauses for as long as the ceiling is out of reach, since each waking takes a core from the step.
fn sample_until_dropped(shared: &Weak<Shared>) {
    while let Some(shared) = shared.upgrade()
        && let Ok(reading) = shared.read()
    {
        shared.is_pausing.store(true, Ordering::SeqCst);
        if shared.is_watched.load(Ordering::SeqCst) {
            shared.is_pausing.store(false, Ordering::SeqCst);
            thread::sleep(SAMPLE_EVERY);
        } else {
            let intervals = (reading.headroom / GROWTH_PER_SAMPLE).clamp(1, LONGEST_PAUSE);
            thread::park_timeout(SAMPLE_EVERY * intervals as u32);
        }
    }
}

fn start_sampler(shared: Weak<Shared>) -> Result<thread::Thread> {
    match thread::Builder::new().name("anybatch-gauge".into()).spawn(move || sample_until_dropped(&shared)) {
        Ok(sampler) => Ok(sampler.thread().clone()),
        Err(error) => Err(Error::Refused(format!(
            "cannot start the thread that watches this process's memory: {error}; raise the limit on threads \
             (ulimit -u, or the container's limit on processes)"
        ))),
    }
}

#[expect(clippy::needless_pass_by_value, reason = "passed to map_err")]
fn unreadable(error: io::Error) -> Error {
    Error::Refused(format!("cannot watch this process's memory in /proc/self/statm: {error}; anybatch needs Linux"))
}

impl HostGauge {
    pub fn new() -> Result<Self> {
        let shared = Shared {
            statm: File::open("/proc/self/statm").map_err(unreadable)?,
            highest_outside: AtomicU64::new(0),
            is_watched: AtomicBool::new(false),
            is_pausing: AtomicBool::new(false),
        };
        Ok(Self { shared: Arc::new(shared), marked: None, sampler: None })
    }
}

impl Gauge for HostGauge {
    fn usage(&mut self) -> Result<u64> {
        self.shared.read().map(|reading| reading.outside.total + reading.live).map_err(unreadable)
    }
}

impl HostGauge {
    /// Starts watching for the highest usage, which an operation's workspace may hold only briefly.
    pub fn mark(&mut self) -> Result<()> {
        allocator::mark();
        let now = self.shared.read().map_err(unreadable)?;
        self.shared.highest_outside.store(now.outside.private, Ordering::Relaxed);
        self.marked = Some(now);
        self.shared.is_watched.store(true, Ordering::SeqCst);
        match &self.sampler {
            Some(sampler) if self.shared.is_pausing.swap(false, Ordering::SeqCst) => sampler.unpark(),
            Some(_) => {}
            None => self.sampler = Some(start_sampler(Arc::downgrade(&self.shared))?),
        }
        Ok(())
    }

    /// How far usage has risen, at most, since [`HostGauge::mark`].
    pub fn rise(&mut self) -> Result<u64> {
        let now = self.shared.read().map_err(unreadable)?;
        self.shared.is_watched.store(false, Ordering::SeqCst);
        let marked = self.marked.unwrap_or(now);
        let outside = self.shared.highest_outside.load(Ordering::Relaxed).saturating_sub(marked.outside.private);
        Ok(now.highest_live.saturating_sub(marked.live) + outside.saturating_sub(NOISE))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    /// A busy machine may keep the sampler from running for a long while.
    fn wait_until(what: &str, condition: impl Fn() -> bool) {
        let started = Instant::now();
        while !condition() {
            assert!(started.elapsed() < Duration::from_mins(1), "the sampler never {what}");
            thread::sleep(SAMPLE_EVERY);
        }
    }

    #[test]
    fn sees_memory_that_came_and_went() {
        let mut gauge = HostGauge::new().unwrap();
        gauge.mark().and_then(|()| gauge.rise()).unwrap();
        wait_until("paused", || gauge.shared.is_pausing.load(Ordering::SeqCst));
        gauge.mark().unwrap();
        let enough = gauge.marked.unwrap().outside.private + 150 * MIB;
        let block = std::hint::black_box(vec![1_u8; 200 << 20]);
        wait_until("saw the block", || gauge.shared.highest_outside.load(Ordering::Relaxed) > enough);
        drop(block);
        assert!(gauge.rise().unwrap() > 150 * MIB);
    }
}

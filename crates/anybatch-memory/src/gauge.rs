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
    /// Starts watching for the highest usage, which an operation's workspace may hold only briefly.
    fn mark(&mut self) -> Result<()>;
    /// How far usage has risen, at most, since [`Gauge::mark`].
    fn rise(&mut self) -> Result<u64>;
}

/// Touching a few mebibytes of fresh memory takes this long, which bounds what sampling can miss.
const SAMPLE_EVERY: Duration = Duration::from_millis(1);
/// The most that a process is taken to grow by between two such samples.
const GROWTH_A_SAMPLE: u64 = 8 * MIB;
const LONGEST_PAUSE: u32 = 200;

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
            thread::park_timeout(
                SAMPLE_EVERY * (reading.headroom / GROWTH_A_SAMPLE).clamp(1, LONGEST_PAUSE.into()) as u32,
            );
        }
    }
}

#[expect(clippy::needless_pass_by_value, reason = "passed to map_err")]
fn unreadable(error: io::Error) -> Error {
    Error::Refused(format!("cannot watch this process's memory in /proc/self/statm: {error}; anybatch needs Linux"))
}

impl HostGauge {
    pub fn new() -> Result<Self> {
        let statm = File::open("/proc/self/statm").map_err(unreadable)?;
        let (highest_outside, is_watched, is_pausing) = Default::default();
        Ok(Self {
            shared: Arc::new(Shared { statm, highest_outside, is_watched, is_pausing }),
            marked: None,
            sampler: None,
        })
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
        self.marked = Some(now);
        self.shared.is_watched.store(true, Ordering::SeqCst);
        match &self.sampler {
            Some(sampler) if self.shared.is_pausing.swap(false, Ordering::SeqCst) => sampler.unpark(),
            Some(_) => {}
            None => {
                let (shared, sampler) =
                    (Arc::downgrade(&self.shared), thread::Builder::new().name("anybatch-gauge".into()));
                self.sampler =
                    Some(sampler.spawn(move || sample_until_dropped(&shared)).map_err(unreadable)?.thread().clone());
            }
        }
        Ok(())
    }

    fn rise(&mut self) -> Result<u64> {
        let now = self.shared.read().map_err(unreadable)?;
        self.shared.is_watched.store(false, Ordering::SeqCst);
        let marked = self.marked.unwrap_or(now);
        let outside = self.shared.highest_outside.load(Ordering::Relaxed).saturating_sub(marked.outside.private);
        Ok(now.highest_live.saturating_sub(marked.live) + outside)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sees_memory_that_came_and_went() {
        let mut gauge = HostGauge::new().unwrap();
        gauge.mark().and_then(|()| gauge.rise()).unwrap();
        // The sampler is pausing by now.
        thread::sleep(Duration::from_millis(20));
        gauge.mark().unwrap();
        let block = std::hint::black_box(vec![1_u8; 200 << 20]);
        thread::sleep(Duration::from_millis(300));
        drop(block);
        assert!(gauge.rise().unwrap() > 150 * MIB);
    }
}

//! Reading how much of a budget is in use.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use crate::{Error, Result};

pub trait Gauge: Send + Sync {
    /// Bytes that count against the budget now.
    fn usage(&mut self) -> Result<u64>;
    /// Starts watching for the highest usage, which an operation's workspace may hold only briefly.
    fn mark(&mut self) -> Result<()>;
    /// How far usage has risen, at most, since [`Gauge::mark`].
    fn rise(&mut self) -> Result<u64>;
}

/// Touching a mebibyte of fresh memory takes about this long, which bounds what sampling can miss.
const SAMPLE_EVERY: Duration = Duration::from_micros(200);

/// This process's resident set.
///
/// Rises are sampled by a thread. Resetting the kernel's own high-water mark would be exact, but would falsify the
/// peak that the user's tools report.
pub struct HostGauge {
    shared: Arc<Shared>,
    marked: Option<u64>,
}

struct Shared {
    statm: File,
    highest_private: AtomicU64,
}

struct Resident {
    total: u64,
    /// Without mapped files: library code that is touched for the first time is no operation's workspace.
    private: u64,
}

impl Shared {
    fn read(&self) -> io::Result<Resident> {
        let mut line = [0; 160];
        let length = self.statm.read_at(&mut line, 0)?;
        let mut pages = str::from_utf8(&line[..length]).unwrap_or_default().split(' ').skip(1).map(str::parse::<u64>);
        let (Some(Ok(resident)), Some(Ok(shared))) = (pages.next(), pages.next()) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let page = rustix::param::page_size() as u64;
        Ok(Resident { total: resident * page, private: resident.saturating_sub(shared) * page })
    }

    fn sample(&self) -> io::Result<u64> {
        let now = self.read()?.private;
        Ok(self.highest_private.fetch_max(now, Ordering::Relaxed).max(now))
    }
}

fn sample_until_dropped(shared: &Weak<Shared>) {
    while shared.upgrade().is_some_and(|shared| shared.sample().is_ok()) {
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
        Ok(Self { shared: Arc::new(Shared { statm, highest_private: AtomicU64::new(0) }), marked: None })
    }
}

impl Gauge for HostGauge {
    fn usage(&mut self) -> Result<u64> {
        Ok(self.shared.read().map_err(unreadable)?.total)
    }

    fn mark(&mut self) -> Result<()> {
        let now = self.shared.read().map_err(unreadable)?.private;
        self.shared.highest_private.store(now, Ordering::Relaxed);
        if self.marked.replace(now).is_none() {
            let shared = Arc::downgrade(&self.shared);
            let sampler = thread::Builder::new().name("anybatch-gauge".into());
            sampler.spawn(move || sample_until_dropped(&shared)).map_err(unreadable)?;
        }
        Ok(())
    }

    fn rise(&mut self) -> Result<u64> {
        let highest = self.shared.sample().map_err(unreadable)?;
        Ok(self.marked.map_or(0, |marked| highest.saturating_sub(marked)))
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
        let during = gauge.usage().unwrap();
        thread::sleep(Duration::from_millis(200));
        drop(block);
        assert!(during - gauge.usage().unwrap() > 150 * MIB);
        assert!(gauge.rise().unwrap() > 150 * MIB);
    }
}

//! Where a loader's time goes, and how long its consumer waits for it.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A consumer that waits for less than this fraction of its time has little to gain.
const NOTABLE_WAIT: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Read,
    Decode,
    Scale,
    Augment,
    /// Boxes and masks.
    Labels,
}

impl Stage {
    pub const ALL: [Self; 5] = [Self::Read, Self::Decode, Self::Scale, Self::Augment, Self::Labels];

    pub fn name(self) -> &'static str {
        ["read", "decode", "scale", "augment", "labels"][self as usize]
    }

    fn work_and_remedy(self) -> (&'static str, &'static str) {
        match self {
            Self::Read => ("reading files", "put the dataset on a faster disk, or leave memory for the image cache"),
            Self::Decode => ("decoding images", "give the loader more cores, or leave memory for the image cache"),
            Self::Scale => ("resizing images", "give the loader more cores"),
            Self::Augment => ("augmenting images", "give the loader more cores"),
            Self::Labels => ("transforming boxes and masks", "give the loader more cores"),
        }
    }
}

/// Nanoseconds in each stage, over all threads.
#[derive(Default)]
pub(crate) struct Clocks([AtomicU64; Stage::ALL.len()]);

impl Clocks {
    pub(crate) fn start(&self) -> Stopwatch<'_> {
        Stopwatch { clocks: self, since: Instant::now() }
    }

    pub(crate) fn read(&self) -> [Duration; Stage::ALL.len()] {
        self.0.each_ref().map(|clock| Duration::from_nanos(clock.load(Relaxed)))
    }
}

pub(crate) struct Stopwatch<'a> {
    clocks: &'a Clocks,
    since: Instant,
}

impl Stopwatch<'_> {
    /// Counts the time since the last lap against `stage`.
    pub(crate) fn lap(&mut self, stage: Stage) {
        let started = std::mem::replace(&mut self.since, Instant::now());
        self.clocks.0[stage as usize].fetch_add((self.since - started).as_nanos() as u64, Relaxed);
    }
}

/// The consumer's time. It counts from the first batch, which nothing could have made ahead.
#[derive(Default)]
pub(crate) struct ConsumerClock {
    /// When the first batch was handed over, moved on by the length of each pause since.
    started: Option<Instant>,
    paused: Option<Instant>,
    waited: Duration,
}

impl ConsumerClock {
    /// Only the first call counts.
    pub(crate) fn start(&mut self) {
        self.started.get_or_insert_with(Instant::now);
    }

    pub(crate) fn has_started(&self) -> bool {
        self.started.is_some()
    }

    pub(crate) fn pause(&mut self) {
        self.paused.get_or_insert_with(Instant::now);
    }

    pub(crate) fn resume(&mut self) {
        if let (Some(started), Some(paused)) = (&mut self.started, self.paused.take()) {
            *started += paused.elapsed();
        }
    }

    pub(crate) fn add_wait(&mut self, wait: Duration) {
        if self.has_started() {
            self.waited += wait;
        }
    }

    pub(crate) fn waited(&self) -> Duration {
        self.waited
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.started.map_or(Duration::ZERO, |started| self.paused.unwrap_or_else(Instant::now) - started)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    /// Since the consumer's first batch, and without its pauses: what it has spent waiting, and all its time.
    pub waited: Duration,
    pub elapsed: Duration,
    /// Wall time over all threads, in the order of [`Stage::ALL`].
    pub stages: [Duration; Stage::ALL.len()],
    pub threads: usize,
}

impl Report {
    pub fn wait_share(&self) -> f64 {
        if self.elapsed.is_zero() { 0.0 } else { self.waited.div_duration_f64(self.elapsed) }
    }

    /// The slowest stage, if the wait matters.
    pub fn culprit(&self) -> Option<Stage> {
        let slowest = Stage::ALL.into_iter().max_by_key(|&stage| self.stages[stage as usize]);
        slowest.filter(|_| self.wait_share() >= NOTABLE_WAIT)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let threads = format!("{} loader thread{}", self.threads, if self.threads == 1 { "" } else { "s" });
        write!(f, "{:.1}% of the time was spent waiting for data, with {threads}", self.wait_share() * 100.0)?;
        self.culprit().map_or(Ok(()), |stage| {
            let fraction = self.stages[stage as usize].div_duration_f64(self.stages.iter().sum());
            let (work, remedy) = stage.work_and_remedy();
            write!(f, "; {work} takes {:.0}% of the loader's time, so {remedy}", fraction * 100.0)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slowest_stage_is_blamed_only_for_a_notable_wait() {
        let after_waiting = |seconds| Report {
            waited: Duration::from_secs(seconds),
            elapsed: Duration::from_secs(100),
            stages: [1, 6, 1, 1, 1].map(Duration::from_secs),
            threads: 2,
        };
        assert_eq!([9, 11].map(|seconds| after_waiting(seconds).culprit()), [None, Some(Stage::Decode)]);
        assert!(after_waiting(11).to_string().contains("decoding images takes 60% of the loader's time"));
    }
}

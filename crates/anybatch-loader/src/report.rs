//! Where a loader's time goes, and how long its consumer waits for it.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A consumer that waits for less than this share of its time has little to gain.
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
            Self::Scale => ("scaling images", "give the loader more cores"),
            Self::Augment => ("augmenting images", "give the loader more cores"),
            Self::Labels => ("moving boxes and masks", "give the loader more cores"),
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

#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    /// What the consumer has spent waiting since its first batch, which nothing could have made ahead, and all its time.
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
        write!(f, "{:.1}% of the time went in waiting for data, from {threads}", self.wait_share() * 100.0)?;
        self.culprit().map_or(Ok(()), |stage| {
            let share = self.stages[stage as usize].div_duration_f64(self.stages.iter().sum());
            let (work, remedy) = stage.work_and_remedy();
            write!(f, "; {work} takes {:.0}% of their time, so {remedy}", share * 100.0)
        })
    }
}

//! When each frame of a video is shown. The decoder logs that, since a container's packets need not be its frames.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::time::Duration;

use tempfile::NamedTempFile;

/// Filters that log each frame's time in microseconds, before the frame leaves ffmpeg. Only frames with metadata are
/// logged. The log is descriptor 0, since stdout has the frames and stderr the errors.
pub(crate) const LOGGING_FILTERS: &str =
    r"settb=AVTB,metadata=add:key=t:value=1,metadata=print:key=t:direct=1:file='pipe\:0'";
/// An encoder needs times that rise.
const LEAST_STEP: Duration = Duration::from_millis(1);
/// A clock that goes back further than this has been reset, as where two recordings were joined.
const RESET: Duration = Duration::from_secs(1);

pub(crate) struct Timeline {
    log: BufReader<File>,
    interval: Duration,
    /// The decoder's time of the first frame, or where that would be after a reset, in microseconds.
    origin: Option<i64>,
    previous: Option<Duration>,
}

impl Timeline {
    /// Also returns the decoder's end of the log. `interval` serves for frames that have no time.
    pub(crate) fn new(interval: Duration) -> io::Result<(Self, File)> {
        let file = NamedTempFile::new()?;
        Ok((Self { log: BufReader::new(file.reopen()?), interval, origin: None, previous: None }, file.into_file()))
    }

    /// A frame's line is like `frame:3    pts:120000  pts_time:0.12`.
    fn next_logged(&mut self) -> Option<i64> {
        let line = (&mut self.log).lines().map_while(Result::ok).find(|line| line.starts_with("frame:"))?;
        line.split_whitespace().find_map(|word| word.strip_prefix("pts:"))?.parse().ok()
    }

    /// The next frame's time, from the first frame's. That frame must have been read.
    pub(crate) fn advance(&mut self) -> Duration {
        let paced = self.previous.map_or(Duration::ZERO, |previous| previous + self.interval);
        let earliest = self.previous.map_or(Duration::ZERO, |previous| previous + LEAST_STEP);
        let logged = self.next_logged();
        let since_origin = logged.zip(self.origin).and_then(|(logged, origin)| logged.checked_sub(origin));
        let time = match since_origin.and_then(|micros| micros.try_into().ok()).map(Duration::from_micros) {
            Some(time) if time + RESET >= earliest => time.max(earliest),
            _ => {
                self.origin = logged.map(|logged| logged.saturating_sub(paced.as_micros() as i64)).or(self.origin);
                paced
            }
        };
        *self.previous.insert(time)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn times_rise_through_collisions_resets_and_gaps_in_the_log() {
        let (mut timeline, mut log) = Timeline::new(Duration::from_millis(40)).unwrap();
        for pts in ["5000000", "7000000", "7000000", "NOPTS", "7100000", "0", "500000"] {
            writeln!(log, "frame:0    pts:{pts} pts_time:0\nt=1").unwrap();
        }
        assert_eq!([(); 8].map(|()| timeline.advance().as_millis()), [0, 2000, 2001, 2041, 2100, 2140, 2640, 2680]);
    }
}

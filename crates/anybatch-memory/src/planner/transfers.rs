//! Overlaps offloading with the computation, as far as there is room.
//!
//! In forward, a storage stays on the device while it is copied out. In backward, it comes back before it is needed.
//! Each segment has a window for each pass: the bytes that may be on the device for those reasons.
//! `anybatch.step.strategies.offload` follows the windows as this does.

use std::collections::VecDeque;

use super::replay::Replay;

/// Where offloaded storages go. Times are seconds per byte, in one direction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    /// Bytes of host memory beside a GPU.
    pub(crate) host: u64,
    pub(crate) bus: f64,
    pub(crate) file: f64,
    /// On a CPU, copies take their time from the cores that compute.
    pub(crate) overlaps: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Schedule {
    /// By segment.
    pub(crate) forward_windows: Vec<u64>,
    pub(crate) backward_windows: Vec<u64>,
    /// The first this many bytes go to the file, since they have the longest to get there.
    pub(crate) filed_bytes: u64,
    pub(crate) peak: u64,
    pub(crate) seconds: f64,
}

#[derive(Clone, Copy, Default)]
struct Transfer {
    bytes: u64,
    seconds: f64,
    /// 0 for host memory and 1 for the file. Each has a queue per direction.
    lane: usize,
    written_at: f64,
    /// When it is usable on the device. `None` while it is away.
    arrives_at: Option<f64>,
}

struct Timeline {
    transfers: Vec<Transfer>,
    now: f64,
    /// When each lane is next idle: outwards, and inwards.
    idle_at: [[f64; 2]; 2],
    /// On the device, and not needed yet. The one that is needed last comes first.
    waiting: VecDeque<usize>,
}

impl Timeline {
    fn waiting_bytes(&self) -> u64 {
        self.waiting.iter().map(|&at| self.transfers[at].bytes).sum()
    }

    fn write(&mut self, at: usize) {
        let transfer = &mut self.transfers[at];
        let idle_at = &mut self.idle_at[0][transfer.lane];
        *idle_at = idle_at.max(self.now) + transfer.seconds;
        (transfer.written_at, transfer.arrives_at) = (*idle_at, Some(0.0));
        self.waiting.push_back(at);
    }

    fn fetch(&mut self, at: usize) -> f64 {
        let transfer = &mut self.transfers[at];
        *transfer.arrives_at.get_or_insert_with(|| {
            let idle_at = &mut self.idle_at[1][transfer.lane];
            *idle_at = idle_at.max(self.now) + transfer.seconds;
            *idle_at
        })
    }

    fn evict(&mut self, at: usize) {
        self.now = self.now.max(self.transfers[at].written_at);
        self.transfers[at].arrives_at = None;
    }

    fn shrink_to(&mut self, window: u64) {
        while self.waiting_bytes() > window
            && let Some(oldest) = self.waiting.pop_front()
        {
            self.evict(oldest);
        }
    }

    /// Leaves on the device just those of `coming` that fit in the window, in their order.
    fn prefetch(&mut self, coming: &[usize], window: u64) {
        let mut bytes = 0;
        let fits = |&&at: &&usize| {
            bytes += self.transfers[at].bytes;
            bytes <= window
        };
        let wanted = &coming[..coming.iter().take_while(fits).count()];
        for at in std::mem::take(&mut self.waiting) {
            if !wanted.contains(&at) {
                self.evict(at);
            }
        }
        for &at in wanted {
            self.fetch(at);
            self.waiting.push_front(at);
        }
    }
}

/// `room` is what activations may take, and `widest` bounds the windows.
fn windows(replay: &Replay, segments: usize, room: u64, widest: u64) -> (Vec<u64>, Vec<u64>) {
    let (mut forward, mut backward) = (vec![0; segments], vec![0; segments]);
    let mut allowed = u64::MAX;
    for span in replay.spans.iter().rev() {
        allowed = allowed.min(room.saturating_sub(span.peak));
        // What is needed from here on has left the window.
        allowed += span.needs.map_or(0, |at| replay.transfers[at]);
        match span.begins {
            Some(segment) if span.is_backward => backward[segment] = allowed.min(widest),
            Some(segment) => forward[segment] = std::mem::replace(&mut allowed, u64::MAX).min(widest),
            // Backward begins. The last forward window lasts until its first segment.
            None if span.is_backward && span.needs.is_none() && span.saves.is_none() => {
                allowed = room.saturating_sub(span.peak);
            }
            None => {}
        }
    }
    (forward, backward)
}

pub(crate) fn schedule(replay: &Replay, segments: usize, route: Route, room: u64, widest: u64) -> Schedule {
    let computing = replay.spans.iter().map(|span| span.seconds).sum();
    if replay.transfers.is_empty() {
        let none = vec![0; segments];
        let (forward_windows, backward_windows) = (none.clone(), none);
        return Schedule { forward_windows, backward_windows, filed_bytes: 0, peak: replay.peak(), seconds: computing };
    }
    let (forward_windows, backward_windows) = windows(replay, segments, room, widest);
    let (beyond_host, mut filed_bytes) = (replay.transfers.iter().sum::<u64>().saturating_sub(route.host), 0);
    let transfer = |&bytes: &u64| {
        let is_filed = filed_bytes < beyond_host;
        filed_bytes += if is_filed { bytes } else { 0 };
        let seconds = bytes as f64 * (route.bus + if is_filed { route.file } else { 0.0 });
        Transfer { bytes, seconds, lane: is_filed.into(), ..Transfer::default() }
    };
    let transfers = replay.transfers.iter().map(transfer).collect();
    let mut timeline = Timeline { transfers, now: 0.0, idle_at: [[0.0; 2]; 2], waiting: VecDeque::new() };
    let coming: Vec<_> = replay.spans.iter().filter_map(|span| span.needs).collect();
    let (mut arrived, mut window, mut peak) = (0, 0, 0);
    for span in &replay.spans {
        match span.begins {
            Some(segment) if span.is_backward => timeline.prefetch(&coming[arrived..], backward_windows[segment]),
            Some(segment) => window = forward_windows[segment],
            None => {}
        }
        span.saves.inspect(|&at| timeline.write(at));
        if !span.is_backward {
            timeline.shrink_to(window);
        }
        if let Some(at) = span.needs {
            timeline.now = timeline.now.max(timeline.fetch(at));
            timeline.waiting.retain(|&other| other != at);
            arrived += 1;
        }
        peak = peak.max((span.peak + timeline.waiting_bytes()).min(room.max(span.peak)));
        timeline.now += span.seconds;
    }
    let seconds = if route.overlaps {
        // The next step's copies queue behind any that are left.
        timeline.idle_at[0].into_iter().fold(timeline.now, f64::max)
    } else {
        computing + timeline.transfers.iter().map(|transfer| 2.0 * transfer.seconds).sum::<f64>()
    };
    Schedule { forward_windows, backward_windows, filed_bytes, peak, seconds }
}

//! Finding bad images before training does.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::sync_channel;

use anybatch_dataset::Split;

use crate::decode::Decoder;
use crate::error::{LoadError, blame};
use crate::report::Clocks;

/// Decodes the `chosen` images in full, and returns the failures with their indices, in the split's order.
///
/// `progress` gets the number of images done, on the calling thread. If it breaks, the failures so far are returned.
pub fn verify(
    split: &Split,
    chosen: &[usize],
    threads: usize,
    progress: &(dyn Fn(usize) -> ControlFlow<()> + Sync),
) -> Vec<(usize, LoadError)> {
    let next = &AtomicUsize::new(0);
    let mut failures = Vec::new();
    std::thread::scope(|scope| {
        // Bounded, so that threads stay close to what `progress` has seen.
        let (sender, outcomes) = sync_channel(threads);
        for _ in 0..threads.max(1).min(chosen.len()) {
            let sender = sender.clone();
            scope.spawn(move || {
                let (mut decoder, clocks) = (Decoder::default(), Clocks::default());
                while let Some(&index) = chosen.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let sample = split.sample(index);
                    let failure = sample
                        .files()
                        .find_map(|file| blame(file, || decoder.decode(file, &mut clocks.start()).map(|_| ())).err());
                    if sender.send((index, failure)).is_err() {
                        break;
                    }
                }
            });
        }
        drop(sender);
        for (done, (index, failure)) in (1..).zip(outcomes) {
            failures.extend(failure.map(|failure| (index, failure)));
            if progress(done).is_break() {
                break;
            }
        }
    });
    failures.sort_unstable_by_key(|&(index, _)| index);
    failures
}

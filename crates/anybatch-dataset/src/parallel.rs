//! Reading many small files at once, on threads that end with the call.

use std::thread;

use crate::Finding;

/// Fewer items than this are not worth a thread.
const LEAST_SHARE: usize = 64;

/// Maps `items` and gathers their findings, both in the items' order whatever the number of threads.
pub(crate) fn map<T: Sync, U: Send>(
    items: &[T],
    findings: &mut Vec<Finding>,
    work: impl Fn(&T, &mut Vec<Finding>) -> U + Sync,
) -> Vec<U> {
    map_in_shares(items, LEAST_SHARE, findings, work)
}

/// As [`map`], with a thread for as few as `least_share` items.
pub(crate) fn map_in_shares<T: Sync, U: Send>(
    items: &[T],
    least_share: usize,
    findings: &mut Vec<Finding>,
    work: impl Fn(&T, &mut Vec<Finding>) -> U + Sync,
) -> Vec<U> {
    if items.len() <= least_share {
        return items.iter().map(|item| work(item, findings)).collect();
    }
    // The threads mostly wait for the disk, so there are more of them than cores.
    let threads = thread::available_parallelism().map_or(4, |cores| (2 * cores.get()).min(16));
    let work_through = |share: &[T]| {
        let mut found = Vec::new();
        let results: Vec<U> = share.iter().map(|item| work(item, &mut found)).collect();
        (results, found)
    };
    thread::scope(|scope| {
        let started: Vec<_> = items
            .chunks(items.len().div_ceil(threads).max(least_share))
            .map(|share| (share, thread::Builder::new().spawn_scoped(scope, || work_through(share))))
            .collect();
        let mut results = Vec::with_capacity(items.len());
        for (share, thread) in started {
            let (mapped, found) = match thread {
                Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                // A container may allow no more threads.
                Err(_) => work_through(share),
            };
            results.extend(mapped);
            findings.extend(found);
        }
        results
    })
}

//! Reading many small files at once, on threads that end with the call.

use std::thread;

use crate::types::Finding;

/// Fewer items than this are not worth a thread.
const MIN_CHUNK: usize = 64;

/// Maps `items` and gathers their findings, both in the items' order whatever the number of threads.
pub(crate) fn map<T: Sync, U: Send>(
    items: &[T],
    findings: &mut Vec<Finding>,
    work: impl Fn(&T, &mut Vec<Finding>) -> U + Sync,
) -> Vec<U> {
    map_in_chunks(items, MIN_CHUNK, findings, work)
}

/// As [`map`], with a thread for as few as `min_chunk` items.
pub(crate) fn map_in_chunks<T: Sync, U: Send>(
    items: &[T],
    min_chunk: usize,
    findings: &mut Vec<Finding>,
    work: impl Fn(&T, &mut Vec<Finding>) -> U + Sync,
) -> Vec<U> {
    if items.len() <= min_chunk {
        return items.iter().map(|item| work(item, findings)).collect();
    }
    // The threads mostly wait for the disk, so there are more of them than cores.
    let threads = thread::available_parallelism().map_or(4, |cores| (2 * cores.get()).min(16));
    let work_through = |chunk: &[T]| {
        let mut found = Vec::new();
        let results: Vec<U> = chunk.iter().map(|item| work(item, &mut found)).collect();
        (results, found)
    };
    thread::scope(|scope| {
        let started: Vec<_> = items
            .chunks(items.len().div_ceil(threads).max(min_chunk))
            .map(|chunk| (chunk, thread::Builder::new().spawn_scoped(scope, || work_through(chunk))))
            .collect();
        let mut results = Vec::with_capacity(items.len());
        for (chunk, thread) in started {
            let (mapped, found) = match thread {
                Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                // A container may allow no more threads.
                Err(_) => work_through(chunk),
            };
            results.extend(mapped);
            findings.extend(found);
        }
        results
    })
}

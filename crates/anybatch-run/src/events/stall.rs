//! Says so when a run goes quiet, as one does on a machine that has begun to swap.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anybatch_core::{Bytes, duration};
use anybatch_memory::host;

use super::{Event, Observer};

/// Passes events on, and counts each as a sign of life.
struct Watched<'a> {
    observer: &'a dyn Observer,
    alive: Sender<()>,
}

impl Observer for Watched<'_> {
    fn on(&self, event: Event<'_>) {
        self.alive.send(()).ok();
        self.observer.on(event);
    }

    fn wants_to_stop(&self) -> bool {
        self.observer.wants_to_stop()
    }
}

/// Runs `work`, and warns whenever it has sent no event for `patience`.
pub(crate) fn watch<T>(patience: Duration, observer: &dyn Observer, work: impl FnOnce(&dyn Observer) -> T) -> T {
    let (alive, signs) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut last = Instant::now();
            loop {
                match signs.recv_timeout(patience) {
                    Ok(()) => last = Instant::now(),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => observer.on(Event::Warning(&format!(
                        "nothing has finished for {}, and {} of RAM is free; if the machine is swapping, lower \
                         --memory or --host-memory, and otherwise check the disk that holds the data",
                        duration(last.elapsed().as_secs_f64()),
                        Bytes(host::available())
                    ))),
                }
            }
        });
        work(&Watched { observer, alive })
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    impl Observer for Mutex<Sender<String>> {
        fn on(&self, event: Event<'_>) {
            self.lock().unwrap().send(format!("{event:?}")).unwrap();
        }
    }

    #[test]
    fn silence_is_reported_while_it_lasts() {
        let (events, heard) = mpsc::channel();
        let warning = watch(Duration::from_millis(10), &Mutex::new(events), |_| heard.recv().unwrap());
        assert!(warning.contains("nothing has finished for"), "{warning}");
    }
}

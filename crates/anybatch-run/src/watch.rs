//! Shows the progress of a pass over many files, and stops it on Ctrl-C.

use std::ops::ControlFlow;
use std::sync::Mutex;

use crate::{Event, Observer, Result, Runtime};

pub(crate) struct Watch<'a> {
    runtime: &'a dyn Runtime,
    observer: &'a dyn Observer,
    interrupt: Mutex<Result<()>>,
}

impl<'a> Watch<'a> {
    pub(crate) fn new(runtime: &'a dyn Runtime, observer: &'a dyn Observer) -> Self {
        Self { runtime, observer, interrupt: Mutex::new(Ok(())) }
    }

    pub(crate) fn progress(&self, task: &str, done: usize, total: usize) -> ControlFlow<()> {
        self.observer.on(Event::Progress { task, done, total });
        let mut interrupt = self.interrupt.lock().expect("only this thread locks it");
        if interrupt.is_ok() {
            *interrupt = self.runtime.check_interrupt();
        }
        if interrupt.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.interrupt.into_inner().expect("only this thread locked it")
    }
}

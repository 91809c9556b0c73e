//! Ctrl-C, SIGTERM and SIGHUP: holding them back during training, and obeying them during a pass over many files.

use std::ops::ControlFlow;
use std::sync::Mutex;

use anybatch_core::Result;

use super::Runtime;
use crate::events::{Event, Observer};

/// While it lives, the first Ctrl-C and any SIGTERM or SIGHUP are only noted.
pub struct Deferral<'a> {
    runtime: &'a dyn Runtime,
    ends: bool,
}

impl<'a> Deferral<'a> {
    /// One process of a run `speaks`, to say that the signal was heard.
    pub fn begin(runtime: &'a dyn Runtime, speaks: bool) -> Result<Self> {
        runtime.defer_interrupts(speaks).map(|()| Self { runtime, ends: true })
    }

    /// Signals stay deferred after it is dropped.
    pub(crate) fn until_exit(mut self) -> Self {
        self.ends = false;
        self
    }

    /// Once true, it stays so.
    pub fn is_interrupted(&self) -> Result<bool> {
        self.runtime.check_interrupt().and_then(|()| self.runtime.has_deferred_interrupt())
    }
}

impl Drop for Deferral<'_> {
    fn drop(&mut self) {
        if self.ends {
            self.runtime.stop_deferring_interrupts();
        }
    }
}

/// Shows the progress of a pass, and stops it on Ctrl-C.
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

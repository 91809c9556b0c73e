//! The callbacks of a program that runs a command, and the socket to them from a leader in another process.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;
use std::{env, thread};

use serde::{Deserialize, Serialize};

/// Set for a leader whose standard input is the line to callbacks, to whether that has a screen.
const RELAY: &str = "ANYBATCH_RELAY";

pub trait Callbacks: Sync {
    /// Whether messages belong to it rather than to the process's stderr, as in a notebook.
    fn has_screen(&self) -> bool;
    fn show(&self, line: &str);
    /// Gets a line of `metrics.jsonl`, and returns whether the run should stop.
    fn on_row(&self, row: &str) -> bool;
}

/// One JSON line. A row is answered by one byte, so the run stops at the same step as it would in one process.
#[derive(Serialize, Deserialize)]
enum Message {
    Line(String),
    Row(String),
}

/// The leader's end.
pub(crate) struct Relay {
    stream: Mutex<UnixStream>,
    has_screen: bool,
}

impl Relay {
    pub(crate) fn from_environment() -> Option<Self> {
        let has_screen = env::var(RELAY).ok()?.parse().ok()?;
        Some(Self { stream: Mutex::new(io::stdin().as_fd().try_clone_to_owned().ok()?.into()), has_screen })
    }

    fn send(&self, message: &Message) -> io::Result<bool> {
        let (mut stream, mut answer) = (self.stream.lock().expect("nothing panics while sending"), [0]);
        stream.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes())?;
        stream.read_exact(&mut answer).map(|()| answer == [1])
    }
}

impl Callbacks for Relay {
    fn has_screen(&self) -> bool {
        self.has_screen
    }

    fn show(&self, line: &str) {
        self.send(&Message::Line(line.to_owned())).ok();
    }

    fn on_row(&self, row: &str) -> bool {
        self.send(&Message::Row(row.to_owned())).unwrap_or(true)
    }
}

/// The end of the process that started the workers.
pub(crate) struct Listener<'a> {
    callbacks: &'a dyn Callbacks,
    reader: BufReader<UnixStream>,
    unfinished: Vec<u8>,
}

impl<'a> Listener<'a> {
    pub(crate) fn attach(leader: &mut Command, callbacks: &'a dyn Callbacks) -> io::Result<Self> {
        let (own, theirs) = UnixStream::pair()?;
        leader.stdin(OwnedFd::from(theirs)).env(RELAY, callbacks.has_screen().to_string());
        Ok(Self { callbacks, reader: BufReader::new(own), unfinished: Vec::new() })
    }

    /// Passes on one message, or waits for `patience`. A leader that has gone is noticed by its exit.
    pub(crate) fn serve(&mut self, patience: Duration) -> io::Result<()> {
        self.reader.get_ref().set_read_timeout(Some(patience))?;
        match self.reader.read_until(b'\n', &mut self.unfinished) {
            Ok(_) if self.unfinished.ends_with(b"\n") => {
                let stops = match serde_json::from_slice(&std::mem::take(&mut self.unfinished))? {
                    Message::Row(row) => self.callbacks.on_row(&row),
                    Message::Line(line) => {
                        self.callbacks.show(&line);
                        false
                    }
                };
                self.reader.get_ref().write_all(&[stops.into()]).ok();
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => thread::sleep(patience),
        }
        Ok(())
    }
}

//! The page file: its place, its free space, and transfers to and from it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::{env, io, slice, thread};

use crate::ranges::FreeRanges;
use crate::{Bytes, Error, Result};

/// Extents start on a block, so that no transfer shares one with another.
const BLOCK: u64 = 4096;
const TMPFS_MAGIC: u32 = 0x0102_1994;
const RAMFS_MAGIC: u32 = 0x8584_58f6;

/// anybatch's folder in the user's cache.
pub fn cache_folder() -> PathBuf {
    let configured = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = configured.or_else(|| Some(env::home_dir()?.join(".cache")));
    cache.unwrap_or_else(|| "/var/tmp".into()).join("anybatch")
}

/// Refuses a folder that cannot take `bytes` of pages, or whose files are themselves memory.
pub fn check_folder(folder: &Path, bytes: u64) -> Result<()> {
    let refuse =
        |why: String| Error::Refused(format!("cannot page to {}: {why}; choose a --page-dir", folder.display()));
    fs::create_dir_all(folder)
        .and_then(|()| tempfile::tempfile_in(folder))
        .map_err(|error| refuse(error.to_string()))?;
    let disk = rustix::fs::statfs(folder).map_err(|error| refuse(error.to_string()))?;
    if matches!(disk.f_type as u32, TMPFS_MAGIC | RAMFS_MAGIC) {
        return Err(refuse("its files are kept in memory, so paging there would free nothing".into()));
    }
    let free = disk.f_bavail * disk.f_bsize as u64;
    if free < bytes {
        return Err(refuse(format!("a step needs {} there and {} is free", Bytes(bytes), Bytes(free))));
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Write,
    Read,
}

/// A copy between host memory and the file. The memory must stay allocated, and nothing may write to it, until the
/// transfer ends: [`super::Storages`] promises the first, and the pager the second.
pub(super) struct Transfer {
    pub(super) direction: Direction,
    pub(super) address: usize,
    pub(super) bytes: u64,
    pub(super) offset: u64,
}

impl Transfer {
    #[expect(unsafe_code)]
    fn run(&self, file: &File) -> io::Result<()> {
        let (start, length) = (std::ptr::with_exposed_provenance_mut::<u8>(self.address), self.bytes as usize);
        match self.direction {
            // SAFETY: the type's invariant.
            Direction::Write => file.write_all_at(unsafe { slice::from_raw_parts(start, length) }, self.offset),
            // SAFETY: the type's invariant; and no operation reads a page while it is being restored.
            Direction::Read => file.read_exact_at(unsafe { slice::from_raw_parts_mut(start, length) }, self.offset),
        }
    }
}

/// The outcome of a background transfer, to come. The mutex only makes it `Sync`.
pub(super) struct Ticket(Mutex<mpsc::Receiver<io::Result<()>>>);

impl Ticket {
    pub(super) fn wait(self) -> io::Result<()> {
        let outcome = self.0.into_inner().ok().and_then(|outcome| outcome.recv().ok());
        outcome.unwrap_or_else(|| Err(io::ErrorKind::BrokenPipe.into()))
    }

    pub(super) fn poll(&self) -> Option<io::Result<()>> {
        self.0.lock().ok()?.try_recv().ok()
    }
}

type Queue = mpsc::Sender<(Transfer, mpsc::Sender<io::Result<()>>)>;

/// The file has no name, so the kernel reclaims it however the process ends.
pub(super) struct Store {
    file: Arc<File>,
    /// Holes are shorter than the endless range after them, so they are reused before the file grows.
    space: FreeRanges,
    /// A thread for each direction, so that a read never queues behind writes.
    writer: Queue,
    reader: Queue,
}

fn spawn_queue(name: &str, file: Arc<File>) -> io::Result<Queue> {
    let (queue, jobs): (Queue, _) = mpsc::channel();
    thread::Builder::new().name(name.into()).spawn(move || {
        for (transfer, done) in jobs {
            done.send(transfer.run(&file)).ok();
        }
    })?;
    Ok(queue)
}

impl Store {
    pub(super) fn create(folder: &Path) -> Result<Self> {
        check_folder(folder, 0)?;
        let create = || {
            let file = Arc::new(tempfile::tempfile_in(folder)?);
            let writer = spawn_queue("anybatch-write", Arc::clone(&file))?;
            let reader = spawn_queue("anybatch-read", Arc::clone(&file))?;
            let mut space = FreeRanges::new();
            space.insert(0, 1 << 62);
            Ok(Self { file, space, writer, reader })
        };
        create().map_err(|error| failure(folder, &error))
    }

    pub(super) fn take(&mut self, bytes: u64) -> u64 {
        self.space.take(bytes.next_multiple_of(BLOCK)).expect("the last range is endless")
    }

    pub(super) fn give_back(&mut self, offset: u64, bytes: u64) {
        self.space.insert(offset, bytes.next_multiple_of(BLOCK));
    }

    pub(super) fn run(&self, transfer: &Transfer) -> io::Result<()> {
        transfer.run(&self.file)
    }

    pub(super) fn start(&self, transfer: Transfer) -> Ticket {
        let (done, outcome) = mpsc::channel();
        let queue = if transfer.direction == Direction::Write { &self.writer } else { &self.reader };
        // If the thread is gone, `done` is dropped and the ticket reports it.
        queue.send((transfer, done)).ok();
        Ticket(Mutex::new(outcome))
    }
}

pub(super) fn failure(folder: &Path, error: &io::Error) -> Error {
    Error::Failed(format!(
        "paging to {} failed: {error}; free space there, choose another --page-dir, or raise --memory",
        folder.display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_without_room_is_refused() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
        assert!(check_folder(folder, 1 << 60).unwrap_err().to_string().contains("is free"));
    }
}

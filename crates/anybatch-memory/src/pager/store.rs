//! The page file: its free space, and transfers to and from it.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;
use std::{env, io, ptr, slice, thread};

use super::check_folder;
use crate::ranges::FreeRanges;
use crate::{Error, Result};

/// Extents start on a block, so that no transfer shares one with another.
const BLOCK: u64 = 4096;
/// The file's free space at the start: more than any disk, and little enough that offsets cannot overflow.
const ENDLESS: u64 = 1 << 62;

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
    /// Moves `part` of its bytes.
    #[expect(unsafe_code)]
    fn copy(&self, part: Range<u64>, file: &File) -> io::Result<()> {
        assert!(part.start <= part.end && part.end <= self.bytes);
        let start = ptr::with_exposed_provenance_mut::<u8>(self.address + part.start as usize);
        let length = (part.end - part.start) as usize;
        let offset = self.offset + part.start;
        match self.direction {
            // SAFETY: the part is within the transfer's memory, which stays allocated and which nothing writes to.
            Direction::Write => file.write_all_at(unsafe { slice::from_raw_parts(start, length) }, offset),
            // SAFETY: as above, and no operation reads a page while it is being restored.
            Direction::Read => file.read_exact_at(unsafe { slice::from_raw_parts_mut(start, length) }, offset),
        }
    }
}

/// The page file has no name, so the kernel reclaims it however the process ends.
struct PageFile {
    cached: File,
    /// The same file, opened to bypass the kernel's cache.
    direct: Option<File>,
}

impl PageFile {
    fn create(folder: &Path, bypass_cache: bool) -> io::Result<Self> {
        let cached = tempfile::tempfile_in(folder)?;
        let same = format!("/proc/self/fd/{}", cached.as_raw_fd());
        let direct =
            bypass_cache.then(|| File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(same));
        Ok(Self { cached, direct: direct.and_then(io::Result::ok) })
    }

    /// Only whole, aligned blocks can bypass the cache.
    fn run(&self, transfer: &Transfer) -> io::Result<()> {
        match &self.direct {
            Some(direct) if (transfer.address as u64).is_multiple_of(BLOCK) => {
                let in_blocks = transfer.bytes - transfer.bytes % BLOCK;
                transfer.copy(0..in_blocks, direct)?;
                transfer.copy(in_blocks..transfer.bytes, &self.cached)
            }
            _ => transfer.copy(0..transfer.bytes, &self.cached),
        }
    }
}

pub(crate) fn bypasses_cache() -> bool {
    env::var_os("ANYBATCH_PAGE_CACHE").is_some_and(|setting| setting == "off")
}

/// Seconds that a byte takes to a file in `folder` and back: through the kernel's cache, and to the disk itself.
pub(crate) fn file_costs(folder: &Path) -> Option<(f64, f64)> {
    const SAMPLE: u64 = 8 << 20;
    const ROUNDS: u64 = 4;
    check_folder(folder, SAMPLE * ROUNDS).ok()?;
    let mut buffer = vec![1_u8; (SAMPLE + BLOCK) as usize];
    let address = buffer.as_mut_ptr().expose_provenance().next_multiple_of(BLOCK as usize);
    let cost = |bypass_cache| {
        let file = PageFile::create(folder, bypass_cache).ok()?;
        let started = Instant::now();
        for direction in [Direction::Write, Direction::Read] {
            for round in 0..ROUNDS {
                file.run(&Transfer { direction, address, bytes: SAMPLE, offset: round * SAMPLE }).ok()?;
            }
        }
        Some(started.elapsed().as_secs_f64() / (SAMPLE * ROUNDS) as f64)
    };
    cost(bypasses_cache()).zip(cost(true))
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

pub(super) struct Store {
    file: Arc<PageFile>,
    /// Holes are shorter than the endless range after them, so they are reused before the file grows.
    space: FreeRanges,
    /// A thread for each direction, so that a read never queues behind writes.
    writer: Queue,
    reader: Queue,
}

fn spawn_queue(name: &str, file: Arc<PageFile>) -> io::Result<Queue> {
    let (queue, jobs): (Queue, _) = mpsc::channel();
    thread::Builder::new().name(name.into()).spawn(move || {
        for (transfer, done) in jobs {
            done.send(file.run(&transfer)).ok();
        }
    })?;
    Ok(queue)
}

impl Store {
    pub(super) fn create(folder: &Path) -> Result<Self> {
        check_folder(folder, 0)?;
        let create = || {
            let file = Arc::new(PageFile::create(folder, bypasses_cache())?);
            let writer = spawn_queue("anybatch-write", Arc::clone(&file))?;
            let reader = spawn_queue("anybatch-read", Arc::clone(&file))?;
            let mut space = FreeRanges::new();
            space.insert(0, ENDLESS);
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
        self.file.run(transfer)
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

//! The page file, which holds what the pager evicts and what is offloaded past host memory.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;
use std::{env, io};

use super::check_folder;
use crate::{Error, FreeRanges, Result};

/// Extents start on a block, so that no transfer shares one with another.
const BLOCK: u64 = 4096;
/// The file's free space at the start: more than any disk, and little enough that offsets cannot overflow.
const ENDLESS: u64 = 1 << 62;

/// It has no name, so the kernel reclaims it however the process ends. Threads may transfer at the same time.
pub struct PageFile {
    cached: File,
    /// The same file, opened to bypass the kernel's cache.
    direct: Option<File>,
    /// Holes are shorter than the endless range after them, so they are reused before the file grows.
    space: Mutex<FreeRanges>,
    folder: PathBuf,
}

fn failure(folder: &Path, error: &io::Error) -> Error {
    Error::Failed(format!(
        "paging to {} failed: {error}; free space there, choose another --page-dir, or raise --memory",
        folder.display()
    ))
}

impl PageFile {
    pub fn create(folder: &Path) -> Result<Self> {
        check_folder(folder, 0)?;
        Self::open(folder, bypasses_cache()).map_err(|error| failure(folder, &error))
    }

    fn open(folder: &Path, bypass_cache: bool) -> io::Result<Self> {
        let cached = tempfile::tempfile_in(folder)?;
        let same = format!("/proc/self/fd/{}", cached.as_raw_fd());
        let direct =
            bypass_cache.then(|| File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(same));
        let mut space = FreeRanges::new();
        space.insert(0, ENDLESS);
        Ok(Self { cached, direct: direct.and_then(io::Result::ok), space: Mutex::new(space), folder: folder.into() })
    }

    /// The offset of a free extent.
    pub fn take(&self, bytes: u64) -> u64 {
        let mut space = self.space.lock().expect("nothing panics with the lock");
        space.take(bytes.next_multiple_of(BLOCK)).expect("the last range is endless")
    }

    pub fn give_back(&self, offset: u64, bytes: u64) {
        self.space.lock().expect("nothing panics with the lock").insert(offset, bytes.next_multiple_of(BLOCK));
    }

    /// The file for the first so many of these bytes. Only whole, aligned blocks can bypass the cache.
    fn direct_part(&self, bytes: &[u8]) -> (&File, usize) {
        match &self.direct {
            Some(direct) if (bytes.as_ptr().addr() as u64).is_multiple_of(BLOCK) => {
                (direct, bytes.len() - bytes.len() % BLOCK as usize)
            }
            _ => (&self.cached, 0),
        }
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (direct, length) = self.direct_part(bytes);
        let (blocks, rest) = bytes.split_at(length);
        let outcome = direct.write_all_at(blocks, offset).and(self.cached.write_all_at(rest, offset + length as u64));
        outcome.map_err(|error| failure(&self.folder, &error))
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let (direct, length) = self.direct_part(bytes);
        let (blocks, rest) = bytes.split_at_mut(length);
        let outcome = direct.read_exact_at(blocks, offset).and(self.cached.read_exact_at(rest, offset + length as u64));
        outcome.map_err(|error| failure(&self.folder, &error))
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
    let start = buffer.as_ptr().align_offset(BLOCK as usize);
    let sample = &mut buffer[start..][..SAMPLE as usize];
    let mut cost = |bypass_cache| {
        let (file, started) = (PageFile::open(folder, bypass_cache).ok()?, Instant::now());
        (0..ROUNDS).try_for_each(|round| file.write(round * SAMPLE, sample)).ok()?;
        (0..ROUNDS).try_for_each(|round| file.read(round * SAMPLE, sample)).ok()?;
        Some(started.elapsed().as_secs_f64() / (SAMPLE * ROUNDS) as f64)
    };
    cost(bypasses_cache()).zip(cost(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_come_back_with_and_without_the_kernels_cache() {
        let source: Vec<_> = (0..5 * BLOCK).map(|at| (at % 251) as u8).collect();
        for (bypass_cache, misalignment) in [(false, 0), (true, 0), (true, 1)] {
            let file = PageFile::open(env!("CARGO_MANIFEST_DIR").as_ref(), bypass_cache).unwrap();
            let bytes =
                &source[source.as_ptr().align_offset(BLOCK as usize) + misalignment..][..2 * BLOCK as usize + 7];
            let (first, offset) = (file.take(1), file.take(bytes.len() as u64));
            let mut found = vec![0; bytes.len()];
            file.write(offset, bytes).and_then(|()| file.read(offset, &mut found)).unwrap();
            assert_eq!((first, offset, &found[..]), (0, BLOCK, bytes));
        }
    }
}

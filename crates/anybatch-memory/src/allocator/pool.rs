//! Blocks of resident memory that are reused instead of being returned to the kernel.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::ranges::FreeRanges;

const HUGE_PAGE: u64 = 2 << 20;
/// Beyond the most that has been in use, the pool may keep one part in this many in ranges that fit nothing just now.
const SLACK: u64 = 10;
/// No address space has room for a block this long, and below it sums of lengths cannot overflow.
const TOO_LONG: u64 = 1 << 48;
/// Mapped with each range and given back at once. Under a process limit, a tensor is then refused, which can be
/// recovered from, while there is still room for the small allocations whose failure would abort.
const HEADROOM: u64 = 64 << 20;

fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

#[expect(unsafe_code)]
fn unmap(start: u64, length: u64) {
    if length > 0 {
        // SAFETY: callers pass only ranges that the pool mapped and that no block covers.
        unsafe { mm::munmap(pointer(start), length as usize) }.ok();
    }
}

/// Maps memory that starts on a huge page, and makes all of it resident, so that the pool's count is the kernel's.
#[expect(unsafe_code)]
fn map(length: u64) -> Option<u64> {
    let padded = length + HUGE_PAGE + HEADROOM;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new anonymous mapping overlaps nothing.
    let mapping = unsafe { mm::mmap_anonymous(ptr::null_mut(), padded as usize, access, MapFlags::PRIVATE) }.ok()?;
    let first = mapping.expose_provenance() as u64;
    let start = first.next_multiple_of(HUGE_PAGE);
    unmap(first, start - first);
    unmap(start + length, first + padded - start - length);
    // SAFETY: the range was just mapped, and nothing else knows of it.
    unsafe {
        mm::madvise(pointer(start), length as usize, Advice::LinuxHugepage).ok();
        if mm::madvise(pointer(start), length as usize, Advice::LinuxPopulateWrite).is_err() {
            for page in (start..start + length).step_by(page_size() as usize) {
                pointer(page).cast::<u8>().write_volatile(0);
            }
        }
    }
    Some(start)
}

/// The most that a pool may have, in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    /// Exceeded only by blocks.
    pub(super) mapped: u64,
    pub(super) live: u64,
}

#[derive(Debug)]
pub(super) struct Pool {
    free: FreeRanges,
    /// Start to length.
    blocks: BTreeMap<u64, u64>,
    /// Bytes in blocks and free ranges.
    pub(super) mapped: u64,
    /// Bytes in blocks.
    pub(super) live: u64,
    /// The most that `live` has been since the last trim, and since the gauge's last mark.
    pub(super) highest: u64,
    pub(super) highest_since_mark: u64,
}

impl Pool {
    pub(super) const fn new() -> Self {
        Self { free: FreeRanges::new(), blocks: BTreeMap::new(), mapped: 0, live: 0, highest: 0, highest_since_mark: 0 }
    }

    /// `room` is asked only if no free range will do.
    pub(super) fn allocate(&mut self, bytes: u64, room: impl FnOnce(&Self) -> Room) -> Option<u64> {
        let length = bytes.checked_next_multiple_of(page_size()).filter(|&length| length < TOO_LONG)?;
        let start = if let Some(start) = self.free.take(length) {
            start
        } else {
            let room = room(self);
            if self.live + length > room.live {
                return None;
            }
            self.grow(length, room.mapped)?
        };
        self.blocks.insert(start, length);
        self.live += length;
        self.highest = self.highest.max(self.live);
        self.highest_since_mark = self.highest_since_mark.max(self.live);
        Some(start)
    }

    fn grow(&mut self, length: u64, room: u64) -> Option<u64> {
        let highest = self.highest.max(self.live + length);
        let most = room.min(highest + highest / SLACK + 4 * HUGE_PAGE);
        let rounded = length.next_multiple_of(HUGE_PAGE);
        let wanted = if self.live + rounded <= most { rounded } else { length };
        self.shrink_to(most.saturating_sub(wanted));
        let start = map(wanted).or_else(|| {
            self.shrink_to(0);
            map(wanted)
        })?;
        self.mapped += wanted;
        self.free.insert(start + length, wanted - length);
        Some(start)
    }

    /// False if the block is not the pool's.
    pub(super) fn release(&mut self, start: u64) -> bool {
        let Some(length) = self.blocks.remove(&start) else { return false };
        self.live -= length;
        self.free.insert(start, length);
        true
    }

    /// Returns free ranges to the kernel, the least useful first, until no more than `most` is mapped.
    pub(super) fn shrink_to(&mut self, most: u64) {
        while self.mapped > most
            && let Some((start, length)) = self.free.take_scrap((self.mapped - most).next_multiple_of(page_size()))
        {
            unmap(start, length);
            self.mapped -= length;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::MIB;

    #[expect(unsafe_code)]
    fn bytes<'a>((start, length): (u64, u64)) -> &'a mut [u8] {
        // SAFETY: tests pass only blocks that they hold, one at a time.
        unsafe { std::slice::from_raw_parts_mut(pointer(start).cast(), length as usize) }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]

        #[test]
        fn blocks_keep_their_bytes_and_the_room_is_never_passed(
            moves in prop::collection::vec((1..3 * MIB, 0..5_usize), 1..60),
        ) {
            let (mut pool, mut held) = (Pool::new(), Vec::new());
            for (mark, (length, release)) in (1..).zip(moves) {
                match pool.allocate(length, |_| Room { mapped: 12 * MIB, live: 12 * MIB }) {
                    Some(start) => {
                        bytes((start, length)).fill(mark);
                        held.push(((start, length), mark));
                    }
                    None => prop_assert!(pool.live + length.next_multiple_of(page_size()) > 12 * MIB),
                }
                prop_assert!(pool.mapped <= 12 * MIB);
                if release < held.len() {
                    let (block, mark) = held.swap_remove(release);
                    prop_assert!(bytes(block).iter().all(|&byte| byte == mark));
                    prop_assert!(pool.release(block.0) && !pool.release(block.0));
                }
            }
            for (block, _) in held {
                pool.release(block.0);
            }
            pool.shrink_to(0);
            prop_assert_eq!((pool.mapped, pool.live), (0, 0));
        }
    }

    #[test]
    fn a_freed_block_is_reused_without_asking_for_room() {
        let mut pool = Pool::new();
        let first = pool.allocate(4 * MIB, |_| Room { mapped: 64 * MIB, live: 64 * MIB }).unwrap();
        pool.release(first);
        assert_eq!(pool.allocate(3 * MIB, |_| unreachable!()), Some(first));
    }
}

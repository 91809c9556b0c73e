//! Control over glibc's allocator, which otherwise keeps freed tensors and lets RSS drift far above what is live.
//!
//! The settings are the whole process's. With another C library they do nothing.

use crate::pager::SMALLEST_PAGE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// Every block large enough to page goes back to the kernel when freed, so RSS follows the live tensors.
    Tight,
    /// Freed blocks are kept for reuse, which saves page faults and costs memory.
    Roomy,
}

pub fn set(policy: Policy) {
    // 32 MiB is the highest threshold that glibc accepts.
    let (map_from, trim_from) = match policy {
        Policy::Tight => (SMALLEST_PAGE as i32, 1 << 20),
        Policy::Roomy => (32 << 20, i32::MAX),
    };
    glibc::configure(map_from, trim_from);
    if policy == Policy::Tight {
        trim();
    }
}

/// Returns the heap's free pages to the kernel.
pub fn trim() {
    glibc::trim();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code)]
mod glibc {
    pub(super) fn configure(map_from: i32, trim_from: i32) {
        // SAFETY: mallopt takes the allocator's lock and only sets parameters.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, map_from);
            libc::mallopt(libc::M_TRIM_THRESHOLD, trim_from);
            // Micro-batches take turns, so an arena for each one's thread would only strand free memory.
            libc::mallopt(libc::M_ARENA_MAX, 2);
        }
    }

    pub(super) fn trim() {
        // SAFETY: malloc_trim is thread-safe and touches only free blocks.
        unsafe { libc::malloc_trim(0) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod glibc {
    pub(super) fn configure(_map_from: i32, _trim_from: i32) {}
    pub(super) fn trim() {}
}

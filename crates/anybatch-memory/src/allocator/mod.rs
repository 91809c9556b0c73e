//! A caching allocator for PyTorch's CPU tensors, like the one that it has for a GPU's.
//!
//! glibc offers a bad choice. If it keeps freed tensors, RSS drifts to twice what is live. If it returns them, each
//! new tensor is paid for in page faults, which can double a step's time. The pool reuses memory, knows exactly how
//! much it holds, and stays under a ceiling.
//!
//! PyTorch takes every CPU tensor from `posix_memalign` in `libc10.so`, so that library's imports of it and of `free`
//! are pointed here. The pool does not depend on PyTorch's C++ interface. Where a build allocates otherwise, glibc is
//! told to return what is freed, and the user is warned.

mod pool;
mod redirect;

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{env, mem, ptr};

use self::pool::{Pool, Room};
use crate::host::Resident;

/// In bytes. Neither the pool nor the pager takes smaller storages, which cost more to track and move than they free.
pub const SMALLEST_PAGE: u64 = 64 << 10;
/// Every block of the pool starts on a multiple of this.
const ALIGNMENT: usize = 4096;
const LIBRARY: &CStr = c"libc10.so";

struct State {
    pool: Pool,
    /// While there are none, new tensors come from glibc.
    leases: usize,
    /// The RSS past which the pool keeps no free memory.
    ceiling: u64,
    /// The RSS past which it refuses a tensor.
    limit: Option<u64>,
}

static STATE: Mutex<State> = Mutex::new(State { pool: Pool::new(), leases: 0, ceiling: u64::MAX, limit: None });

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn room(pool: &Pool, ceiling: u64, limit: Option<u64>) -> Room {
    let outside = Resident::now().map_or(0, |resident| resident.total.saturating_sub(pool.mapped));
    Room { mapped: ceiling.saturating_sub(outside), live: limit.unwrap_or(u64::MAX).saturating_sub(outside) }
}

/// # Safety
///
/// As for `posix_memalign`, except that the block must go back through [`pooled_free`].
#[expect(unsafe_code)]
unsafe extern "C" fn pooled_memalign(out: *mut *mut c_void, alignment: usize, bytes: usize) -> c_int {
    WAS_CALLED.set(true);
    if bytes as u64 >= SMALLEST_PAGE
        && alignment <= ALIGNMENT
        && let State { pool, leases: 1.., ceiling, limit } = &mut *state()
    {
        let Some(start) = pool.allocate(bytes as u64, |pool| room(pool, *ceiling, *limit)) else {
            return libc::ENOMEM;
        };
        // SAFETY: posix_memalign's caller passes a place for the address.
        unsafe { out.write(ptr::with_exposed_provenance_mut(start as usize)) };
        return 0;
    }
    // SAFETY: the caller's own call.
    unsafe { libc::posix_memalign(out, alignment, bytes) }
}

/// # Safety
///
/// As for `free`, except that the block may also be the pool's.
#[expect(unsafe_code)]
unsafe extern "C" fn pooled_free(block: *mut c_void) {
    if !block.is_null() && block.addr().is_multiple_of(ALIGNMENT) {
        let mut state = state();
        if state.pool.release(block.addr() as u64) {
            if state.leases == 0 {
                state.pool.shrink_to(0);
            }
            return;
        }
    }
    // SAFETY: the caller's own call, for a block that is not the pool's.
    unsafe { libc::free(block) }
}

thread_local! {
    /// Whether this thread has come to [`pooled_memalign`].
    static WAS_CALLED: Cell<bool> = const { Cell::new(false) };
    /// A fork happens with the lock held, so that a child, such as a data loader's worker, never inherits it locked.
    static FORKING: RefCell<Option<MutexGuard<'static, State>>> = const { RefCell::new(None) };
}

extern "C" fn before_fork() {
    FORKING.set(Some(state()));
}

extern "C" fn after_fork_in_parent() {
    FORKING.take();
}

extern "C" fn after_fork_in_child() {
    if let Some(mut state) = FORKING.take() {
        state.leases = 0;
    }
}

/// Returns whether the library's imports now point here.
#[expect(unsafe_code)]
fn redirect_imports() -> bool {
    let Some([frees, memaligns]) = redirect::find(LIBRARY, ["free", "posix_memalign"]) else { return false };
    // SAFETY: both functions keep their originals' contracts, and Python never unloads a module. `free` goes first,
    // so that no block of the pool can reach glibc's.
    unsafe {
        libc::pthread_atfork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child)) == 0
            && frees.iter().all(|slot| slot.point_at(pooled_free as _))
            && memaligns.iter().all(|slot| slot.point_at(pooled_memalign as _))
    }
}

/// Allocates as a tensor does. A build with mimalloc may import `posix_memalign` and still take no tensor from it.
/// `None` if PyTorch has renamed `c10::alloc_cpu` or `c10::free_cpu`.
#[expect(unsafe_code)]
fn do_tensors_come_here() -> Option<bool> {
    let allocate = redirect::resolve(LIBRARY, c"_ZN3c109alloc_cpuEm")?;
    let free = redirect::resolve(LIBRARY, c"_ZN3c108free_cpuEPv")?;
    WAS_CALLED.set(false);
    // SAFETY: the mangled names fix the parameters. The block is too small for the pool to refuse, so nothing throws.
    unsafe {
        let allocate = mem::transmute::<*mut c_void, unsafe extern "C" fn(usize) -> *mut c_void>(allocate);
        mem::transmute::<*mut c_void, unsafe extern "C" fn(*mut c_void)>(free)(allocate(1));
    }
    Some(WAS_CALLED.get())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Installation {
    Working,
    /// By the user.
    Declined,
    Failed,
    Bypassed,
}

fn install() -> Installation {
    if env::var_os("ANYBATCH_ALLOCATOR").is_some_and(|name| name == "system") {
        Installation::Declined
    } else if !redirect_imports() {
        Installation::Failed
    } else if do_tensors_come_here() == Some(false) {
        Installation::Bypassed
    } else {
        Installation::Working
    }
}

/// While one lives, tensors come from the pool. Take it after PyTorch is imported.
#[derive(Debug)]
pub struct Lease(Installation);

impl Lease {
    /// The pool keeps no free memory that would take the process's RSS past `ceiling`.
    pub(crate) fn new(ceiling: u64) -> Self {
        static INSTALLATION: OnceLock<Installation> = OnceLock::new();
        glibc::share_arenas();
        let installation = *INSTALLATION.get_or_init(install);
        if installation != Installation::Working {
            glibc::return_freed_blocks();
        }
        let mut state = state();
        state.leases += 1;
        state.ceiling = ceiling;
        Self(installation)
    }

    /// What the user should know if tensors do not come from the pool after all. A process is given it once.
    pub fn warning(&self) -> Option<String> {
        static WAS_GIVEN: AtomicBool = AtomicBool::new(false);
        let why = match self.0 {
            Installation::Working | Installation::Declined => return None,
            Installation::Failed => "cannot be installed in this PyTorch",
            Installation::Bypassed => "is bypassed, because this PyTorch has its own allocator, such as mimalloc",
        };
        (!WAS_GIVEN.swap(true, Ordering::Relaxed)).then(|| {
            format!(
                "anybatch's CPU allocator {why}. Steps are still planned for the memory budget, but allocations over \
                 the budget are not blocked, so the process may exceed the budget. Leave a margin. Set \
                 ANYBATCH_ALLOCATOR=system to hide this warning"
            )
        })
    }

    /// A tensor that would take RSS past `limit` fails to allocate, as on a full GPU.
    #[expect(clippy::unused_self, reason = "only a holder may set them")]
    pub(crate) fn set_limits(&self, ceiling: u64, limit: Option<u64>) {
        let mut state = state();
        (state.ceiling, state.limit) = (ceiling, limit);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = state();
        state.leases = state.leases.saturating_sub(1);
        if state.leases == 0 {
            state.limit = None;
            drop(state);
            trim();
        }
    }
}

/// Lets tensors pass the limit during `work`.
pub(crate) fn without_limit<T>(work: impl FnOnce() -> T) -> T {
    let limit = state().limit.take();
    let outcome = work();
    state().limit = limit;
    outcome
}

/// Refuses tensors that would take RSS past `limit` during `work`. `None` if tensors do not come from the pool.
pub(crate) fn with_limit<T>(limit: u64, work: impl FnOnce() -> T) -> Option<T> {
    let earlier = {
        let mut state = state();
        (state.leases > 0 && state.pool.live > 0).then(|| state.limit.replace(limit))?
    };
    let outcome = work();
    state().limit = earlier;
    trim();
    Some(outcome)
}

/// Returns all free memory to the kernel.
pub fn trim() {
    let pool = &mut state().pool;
    pool.shrink_to(0);
    pool.highest = pool.live;
    glibc::trim();
}

/// The process's memory, with the pool's part told apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    /// Resident, and not the pool's.
    pub(crate) outside: Resident,
    /// In the pool's blocks: now, and at most since [`mark`].
    pub(crate) live: u64,
    pub(crate) highest_live: u64,
    /// What the process may still grow by before it passes the ceiling.
    pub(crate) headroom: u64,
}

/// Also sheds free memory if growth outside the pool has taken the process past the ceiling.
pub(crate) fn read(resident: impl FnOnce() -> std::io::Result<Resident>) -> std::io::Result<Reading> {
    let State { pool, ceiling, .. } = &mut *state();
    let Resident { total, private } = resident()?;
    let outside = Resident { total: total.saturating_sub(pool.mapped), private: private.saturating_sub(pool.mapped) };
    pool.shrink_to(ceiling.saturating_sub(outside.total));
    Ok(Reading {
        outside,
        live: pool.live,
        highest_live: pool.highest_since_mark,
        headroom: ceiling.saturating_sub(total),
    })
}

pub(crate) fn is_leased_without_pool() -> bool {
    let state = state();
    state.leases > 0 && state.pool.live == 0
}

pub(crate) fn mark() {
    let pool = &mut state().pool;
    pool.highest_since_mark = pool.live;
}

#[cfg(target_env = "gnu")]
#[expect(unsafe_code)]
mod glibc {
    /// Micro-batches take turns, but each one's thread would get an arena, and keep there what it has freed: up to
    /// 64 MiB at the top, which no trimming returns.
    pub(super) fn share_arenas() {
        // SAFETY: mallopt takes the allocator's lock and only sets parameters.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 2) };
    }

    pub(super) fn return_freed_blocks() {
        // SAFETY: mallopt takes the allocator's lock and only sets parameters.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, super::SMALLEST_PAGE as i32);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
        }
    }

    pub(super) fn trim() {
        // SAFETY: malloc_trim is thread-safe and touches only free blocks.
        unsafe { libc::malloc_trim(0) };
    }
}

/// Other C libraries return large blocks without being told to.
#[cfg(not(target_env = "gnu"))]
mod glibc {
    pub(super) fn share_arenas() {}
    pub(super) fn return_freed_blocks() {}
    pub(super) fn trim() {}
}

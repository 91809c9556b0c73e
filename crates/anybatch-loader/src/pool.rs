//! Pixel buffers that are reused, and that several threads fill at once.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// Idle buffers of one size.
pub(crate) struct Pool {
    idle: Mutex<Vec<Vec<u8>>>,
    buffer_bytes: usize,
    /// Buffers beyond this are freed, so a consumer that once held many batches does not cost memory for good.
    most_idle: usize,
}

impl Pool {
    pub(crate) fn new(buffer_bytes: usize, most_idle: usize) -> Arc<Self> {
        Arc::new(Self { idle: Mutex::default(), buffer_bytes, most_idle })
    }

    /// `len` bytes that may hold an earlier batch.
    pub(crate) fn take(self: &Arc<Self>, len: usize) -> Pixels {
        let reused = self.idle().pop();
        Pixels { buffer: reused.unwrap_or_else(|| vec![0; self.buffer_bytes]), len, pool: Arc::downgrade(self) }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Vec<u8>>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A batch's bytes. Dropping them hands the buffer back to the loader, which they may outlive.
pub struct Pixels {
    buffer: Vec<u8>,
    len: usize,
    pool: Weak<Pool>,
}

impl Pixels {
    /// Cuts the bytes into parts of `part_bytes`, which can go to different threads.
    pub(crate) fn lend(mut self, part_bytes: usize) -> (Lent, Vec<Part>) {
        let slices: Vec<NonNull<[u8]>> = self.chunks_exact_mut(part_bytes).map(NonNull::from).collect();
        let owner = Arc::new(self);
        let parts = slices.into_iter().map(|bytes| Part { bytes, _owner: Arc::clone(&owner) }).collect();
        (Lent(owner), parts)
    }
}

impl Deref for Pixels {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

impl DerefMut for Pixels {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.len]
    }
}

impl Drop for Pixels {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            let mut idle = pool.idle();
            if idle.len() < pool.most_idle {
                idle.push(std::mem::take(&mut self.buffer));
            }
        }
    }
}

impl std::fmt::Debug for Pixels {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pixels({} bytes)", self.len)
    }
}

/// Pixels that nothing can reach but their parts.
pub(crate) struct Lent(Arc<Pixels>);

impl Lent {
    pub(crate) fn reclaim(self) -> Pixels {
        Arc::into_inner(self.0).expect("every part is dropped before its pixels are reclaimed")
    }
}

/// The sole access to some of a batch's bytes.
pub(crate) struct Part {
    bytes: NonNull<[u8]>,
    _owner: Arc<Pixels>,
}

#[expect(unsafe_code, reason = "threads that outlive any borrow write to one buffer")]
// SAFETY: a part stands for a `&mut [u8]`, which may be sent.
unsafe impl Send for Part {}

impl Part {
    #[expect(unsafe_code, reason = "threads that outlive any borrow write to one buffer")]
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: `_owner` keeps the heap buffer alive and in place. Parts are disjoint, and neither they nor `Lent`
        // dereference the owner while another part exists.
        unsafe { self.bytes.as_mut() }
    }
}

/// A worker's buffer, which grows to exactly the most that has been asked of it.
#[derive(Default)]
pub(crate) struct Scratch(Vec<u8>);

impl Scratch {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// `len` bytes that may hold an earlier image.
    pub(crate) fn take(&mut self, len: usize) -> &mut [u8] {
        if self.0.len() < len {
            // Freed first, so that the old and the new buffer never count together.
            self.0 = Vec::new();
            self.0 = vec![0; len];
        }
        &mut self.0[..len]
    }
}

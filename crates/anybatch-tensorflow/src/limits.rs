//! What a checkpoint may ask for. `docs/weights.md` states these.

use anybatch_core::MIB;

/// In an archive, this is for all of its index and state files together.
pub(crate) const INDEX_BYTES: u64 = 64 * MIB;
/// Of one tensor's description, which takes several times as much once it is decoded.
pub(crate) const ENTRY_BYTES: u64 = MIB;
pub(crate) const STATE_BYTES: u64 = MIB;
pub(crate) const TENSORS: usize = 100_000;
pub(crate) const NAME_BYTES: u64 = 1024;
pub(crate) const RANK: usize = 32;
pub(crate) const SHARDS: i32 = 10_000;
/// Of all tensors together.
pub(crate) const TENSOR_BYTES: u64 = 16 << 30;
pub(crate) const MEMBERS: usize = 10_000;
/// Of one member's headers, with its long name and its attributes.
pub(crate) const HEADER_BYTES: u64 = MIB;

/// What an archive of this size may unpack to. Trained weights hardly compress, but zeros do.
pub(crate) fn unpacked_bytes(packed: u64) -> u64 {
    packed.saturating_mul(100).clamp(256 * MIB, 64 << 30)
}

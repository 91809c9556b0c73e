//! The sorted table that holds an index, in LevelDB's layout: blocks of keys and values, a block that says where
//! those lie, and a footer that says where that one lies.

use anybatch_dataset::masked_crc;
use prost::encoding::decode_varint;

use crate::{AGAIN, RESAVE, limits};

/// A table's last bytes.
pub(crate) const MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
const FOOTER_BYTES: usize = 48;
/// After each block: how it is compressed, and a checksum of the block and that byte.
const TRAILER_BYTES: usize = 5;

#[derive(Clone, Copy)]
struct Place {
    offset: usize,
    size: usize,
}

fn number(bytes: &mut &[u8]) -> Option<usize> {
    decode_varint(bytes).ok()?.try_into().ok()
}

fn place(bytes: &mut &[u8]) -> Option<Place> {
    Some(Place { offset: number(bytes)?, size: number(bytes)? })
}

fn damaged(offset: usize, how: &str) -> String {
    format!("the block at byte {offset} {how}; {AGAIN}")
}

/// A block's entries, without the restart offsets that follow them.
fn block(table: &[u8], Place { offset, size }: Place) -> Result<&[u8], String> {
    let framed = table.get(offset..).and_then(|rest| rest.get(..size.checked_add(TRAILER_BYTES)?));
    let (checked, &checksum) =
        framed.and_then(<[u8]>::split_last_chunk).ok_or_else(|| damaged(offset, "ends after the file does"))?;
    if masked_crc(checked) != u32::from_le_bytes(checksum) {
        return Err(damaged(offset, "has a bad checksum"));
    }
    match checked[size] {
        0 => {}
        1 => return Err(format!("the block at byte {offset} is compressed with Snappy, which is not read; {RESAVE}")),
        other => return Err(damaged(offset, &format!("has the unknown compression {other}"))),
    }
    let entries = || {
        let (rest, &restarts) = checked[..size].split_last_chunk()?;
        rest.get(..rest.len().checked_sub((u32::from_le_bytes(restarts) as usize).checked_mul(4)?)?)
    };
    entries().ok_or_else(|| damaged(offset, "is malformed"))
}

/// The bytes that a key shares with the one before, the rest of the key, and the value.
fn entry<'a>(bytes: &mut &'a [u8]) -> Option<(usize, &'a [u8], &'a [u8])> {
    let (shared, own, value) = (number(bytes)?, number(bytes)?, number(bytes)?);
    Some((shared, bytes.split_off(..own)?, bytes.split_off(..value)?))
}

type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<(), String>;

fn each_in_block(table: &[u8], at: Place, visit: Visit<'_>) -> Result<(), String> {
    let (mut rest, mut key) = (block(table, at)?, Vec::new());
    while !rest.is_empty() {
        let found = entry(&mut rest).filter(|&(shared, ..)| shared <= key.len());
        let (shared, own, value) = found.ok_or_else(|| damaged(at.offset, "is malformed"))?;
        for (what, size, limit) in
            [("a name", shared + own.len(), limits::NAME_BYTES), ("an entry", value.len(), limits::ENTRY_BYTES)]
        {
            if size as u64 > limit {
                return Err(damaged(at.offset, &format!("has {what} of {size} bytes, over the limit of {limit}")));
            }
        }
        key.truncate(shared);
        key.extend(own);
        visit(&key, value)?;
    }
    Ok(())
}

/// Visits each key with its value. Keys ascend, so none comes twice.
pub(crate) fn each(table: &[u8], visit: Visit<'_>) -> Result<(), String> {
    let footer = table.last_chunk::<FOOTER_BYTES>().filter(|footer| footer.ends_with(&MAGIC));
    let mut footer = &footer.ok_or_else(|| format!("it is cut short, or is not a checkpoint's index; {AGAIN}"))?[..];
    // The first place is that of a block which TensorFlow leaves empty.
    let top = place(&mut footer).and_then(|_| place(&mut footer));
    let top = top.ok_or_else(|| format!("its footer is malformed; {AGAIN}"))?;
    let (mut end, mut previous) = (0, None::<Vec<u8>>);
    each_in_block(table, top, &mut |_, mut value| {
        // Blocks that overlapped would let a small file take any time to check.
        let at = place(&mut value).filter(|at| at.offset >= end).ok_or_else(|| damaged(top.offset, "is malformed"))?;
        end = at.offset.saturating_add(at.size);
        each_in_block(table, at, &mut |key, value| {
            if previous.replace(key.to_vec()).is_some_and(|previous| *previous >= *key) {
                return Err(damaged(at.offset, "has names out of order"));
            }
            visit(key, value)
        })
    })
}

//! What an index says: each tensor's type and shape, and where in which data file its bytes lie.

use anybatch_core::Bytes;
use prost::Message;

use crate::{AGAIN, LFS_POINTER, PULL, RESAVE, limits, table};

/// The version of the format that is read.
const VERSION: i32 = 1;

#[derive(Message)]
struct Header {
    #[prost(int32, tag = 1)]
    shards: i32,
    #[prost(bool, tag = 2)]
    is_big_endian: bool,
    #[prost(message, required, tag = 3)]
    version: Version,
}

#[derive(Message)]
struct Version {
    #[prost(int32, tag = 2)]
    oldest_reader: i32,
}

#[derive(Message)]
struct Description {
    #[prost(int32, tag = 1)]
    dtype: i32,
    #[prost(message, required, tag = 2)]
    shape: Shape,
    #[prost(int32, tag = 3)]
    shard: i32,
    #[prost(uint64, tag = 4)]
    offset: u64,
    #[prost(uint64, tag = 5)]
    size: u64,
    #[prost(fixed32, tag = 6)]
    checksum: u32,
    #[prost(message, repeated, tag = 7)]
    slices: Vec<Slice>,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = 2)]
    axes: Vec<Axis>,
}

#[derive(Message)]
struct Axis {
    #[prost(int64, tag = 1)]
    length: i64,
}

#[derive(Message)]
struct Slice {}

/// The name and the bytes of each numeric value of TensorFlow's `DataType`.
fn numeric(dtype: i32) -> Option<(&'static str, u64)> {
    Some(match dtype {
        1 => ("float32", 4),
        2 => ("float64", 8),
        3 => ("int32", 4),
        4 => ("uint8", 1),
        5 => ("int16", 2),
        6 => ("int8", 1),
        8 => ("complex64", 8),
        9 => ("int64", 8),
        10 => ("bool", 1),
        14 => ("bfloat16", 2),
        17 => ("uint16", 2),
        18 => ("complex128", 16),
        19 => ("float16", 2),
        22 => ("uint32", 4),
        23 => ("uint64", 8),
        _ => return None,
    })
}

/// A numeric tensor, without its values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    /// As TensorFlow and PyTorch both call it, such as `float32`.
    pub dtype: &'static str,
    pub shape: Vec<u64>,
    /// In bytes. It agrees with the type and the shape.
    pub size: u64,
    pub(crate) shard: usize,
    pub(crate) offset: u64,
    pub(crate) checksum: u32,
}

#[derive(Debug)]
pub(crate) struct Index {
    pub(crate) shards: usize,
    /// By name.
    pub(crate) entries: Vec<Entry>,
}

fn shards_in(header: &[u8]) -> Result<usize, String> {
    let Header { shards, is_big_endian, version: Version { oldest_reader } } =
        Header::decode(header).map_err(|_| format!("its header is not that of a V2 checkpoint; {RESAVE}"))?;
    if is_big_endian {
        Err("its numbers are big-endian, which is not read; save it again on a little-endian machine".into())
    } else if oldest_reader > VERSION {
        Err(format!("it needs version {oldest_reader} of the format, and only {VERSION} is read; {RESAVE}"))
    } else if !(1..=limits::SHARDS).contains(&shards) {
        Err(format!("it has {shards} data files, where 1 to {} are read; {RESAVE}", limits::SHARDS))
    } else {
        Ok(shards as usize)
    }
}

/// `None` for a tensor that is not numeric.
fn entry_of(key: &[u8], value: &[u8], shards: usize) -> Result<Option<Entry>, String> {
    let wrong = |how: &str| format!("`{}` {how}; {AGAIN}", String::from_utf8_lossy(key));
    let name = str::from_utf8(key).map_err(|_| wrong("is not UTF-8"))?;
    let Description { dtype, shape: Shape { axes }, shard, offset, size, checksum, slices } =
        Description::decode(value).map_err(|_| wrong("has a malformed entry"))?;
    let Some((dtype, width)) = numeric(dtype) else { return Ok(None) };
    if !slices.is_empty() {
        let remedy = "restore it in TensorFlow and save it without a partitioner";
        return Err(format!("`{name}` is partitioned into {} slices, which is not read; {remedy}", slices.len()));
    } else if axes.len() > limits::RANK {
        return Err(wrong(&format!("has {} dimensions, over the limit of {}", axes.len(), limits::RANK)));
    }
    let shape: Vec<_> = axes.iter().map(|axis| axis.length).collect();
    // An empty tensor's other sides are bounded too, since its strides are their products.
    let full = shape.iter().try_fold(width, |bytes, &side| bytes.checked_mul(u64::try_from(side).ok()?.max(1)));
    let Some(full) = full.filter(|&full| full <= limits::TENSOR_BYTES) else {
        let limit = Bytes(limits::TENSOR_BYTES);
        return Err(wrong(&format!("has the shape {shape:?}, which is negative or over the limit of {limit}")));
    };
    let needed = if shape.contains(&0) { 0 } else { full };
    if size != needed {
        return Err(wrong(&format!("has {size} bytes, but {dtype} of the shape {shape:?} takes {needed}")));
    }
    let shard = (usize::try_from(shard).ok().filter(|&shard| shard < shards))
        .ok_or_else(|| wrong(&format!("is in data file {shard}, but there are {shards}")))?;
    let shape = shape.into_iter().map(i64::cast_unsigned).collect();
    Ok(Some(Entry { name: name.to_owned(), dtype, shape, size, shard, offset, checksum }))
}

impl Index {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        const SMALLER: &str = "save only the model's variables";
        if bytes.starts_with(LFS_POINTER) {
            return Err(PULL.into());
        }
        let headless = || format!("it has no header; {AGAIN}");
        let (mut shards, mut entries, mut count, mut total) = (None, Vec::new(), 0, 0);
        table::each(bytes, &mut |key, value| {
            if key.is_empty() {
                shards = Some(shards_in(value)?);
                return Ok(());
            }
            count += 1;
            if count > limits::TENSORS {
                return Err(format!("it has more than the limit of {} tensors; {SMALLER}", limits::TENSORS));
            }
            // A slice's key begins with a zero. Its tensor has an entry too, under a name that a message can give.
            if key[0] != 0
                && let Some(entry) = entry_of(key, value, shards.ok_or_else(headless)?)?
            {
                total += entry.size;
                entries.push(entry);
            }
            if total > limits::TENSOR_BYTES {
                return Err(format!("its tensors are over the limit of {}; {SMALLER}", Bytes(limits::TENSOR_BYTES)));
            }
            Ok(())
        })?;
        let index = Self { shards: shards.ok_or_else(headless)?, entries };
        // Without overlaps, the tensors take no more memory than the data files have bytes.
        for pair in index.by_shard().iter().flat_map(|numbers| numbers.windows(2)) {
            let (first, second) = (&index.entries[pair[0]], &index.entries[pair[1]]);
            if first.offset.saturating_add(first.size) > second.offset {
                return Err(format!(
                    "`{}` and `{}` overlap at byte {}; {AGAIN}",
                    first.name, second.name, second.offset
                ));
            }
        }
        Ok(index)
    }

    /// For each data file, the numbers of the entries that have bytes in it, by offset.
    pub(crate) fn by_shard(&self) -> Vec<Vec<usize>> {
        let mut shards = vec![Vec::new(); self.shards];
        for (number, entry) in self.entries.iter().enumerate().filter(|(_, entry)| entry.size > 0) {
            shards[entry.shard].push(number);
        }
        for numbers in &mut shards {
            numbers.sort_by_key(|&number| self.entries[number].offset);
        }
        shards
    }
}

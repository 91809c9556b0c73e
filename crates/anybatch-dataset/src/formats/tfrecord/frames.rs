//! A shard's framing: each record is a length, its checksum, the payload and its checksum.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use flate2::read::{MultiGzDecoder, ZlibDecoder};
use prost::bytes::Bytes;

use crate::types::limits::RECORD_BYTES;

const HEADER_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 4;

/// The checksum that frames TFRecords, and so TensorBoard's events: CRC-32C, rotated and offset.
pub fn masked_crc(bytes: &[u8]) -> u32 {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8)
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    masked_crc(bytes).to_le_bytes()
}

fn stated_length(header: &[u8]) -> Option<u64> {
    let (length, rest) = header.split_first_chunk::<8>()?;
    (rest.get(..CHECKSUM_BYTES)? == checksum(length)).then(|| u64::from_le_bytes(*length))
}

fn start_of(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    reader.take(HEADER_BYTES as u64).read_to_end(&mut start)?;
    Ok(start)
}

/// The uncompressed bytes of a gzip or zlib shard; `None` for any other file.
pub(super) fn inflated(shard: &Path) -> io::Result<Option<Box<dyn Read>>> {
    let start = start_of(File::open(shard)?)?;
    // A plain shard's first length may look like either signature.
    Ok(match start[..] {
        _ if stated_length(&start).is_some() => None,
        [0x1f, 0x8b, 8, ..] => Some(Box::new(MultiGzDecoder::new(File::open(shard)?))),
        [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => Some(Box::new(ZlibDecoder::new(File::open(shard)?))),
        _ => None,
    })
}

pub(super) fn begins_with_a_record(file: &Path) -> bool {
    let start = || inflated(file)?.map_or_else(|| start_of(File::open(file)?), start_of);
    start().is_ok_and(|start| stated_length(&start).is_some())
}

pub(super) struct Frame {
    /// From 1.
    pub(super) number: u32,
    /// Where the payload starts in the file.
    pub(super) offset: u64,
    pub(super) payload: Bytes,
    checksum: [u8; 4],
}

impl Frame {
    pub(super) fn is_intact(&self) -> bool {
        checksum(&self.payload) == self.checksum
    }
}

/// The records of a file that is not compressed.
pub(super) struct Frames {
    reader: BufReader<File>,
    pub(super) length: u64,
    pub(super) offset: u64,
    /// That of the record which was last asked for.
    pub(super) number: u32,
}

impl Frames {
    pub(super) fn open(file: &Path) -> io::Result<Self> {
        let file = File::open(file)?;
        Ok(Self { length: file.metadata()?.len(), reader: BufReader::new(file), offset: 0, number: 0 })
    }

    /// After an error, nothing says where the next record starts.
    pub(super) fn next_frame(&mut self) -> Result<Option<Frame>, String> {
        const TRUNCATED: &str = "the file ends before the record does";
        let remaining = self.length - self.offset;
        if remaining == 0 {
            return Ok(None);
        }
        self.number += 1;
        let room = remaining.checked_sub((HEADER_BYTES + CHECKSUM_BYTES) as u64).ok_or(TRUNCATED)?;
        let mut read = |bytes: &mut [u8]| self.reader.read_exact(bytes).map_err(|error| error.to_string());
        let (mut header, mut checksum) = ([0; HEADER_BYTES], [0; CHECKSUM_BYTES]);
        read(&mut header)?;
        let length = stated_length(&header).ok_or("its length has a bad checksum")?;
        if length > RECORD_BYTES {
            return Err(format!("it has {length} bytes, over the limit of {RECORD_BYTES}"));
        } else if length > room {
            return Err(TRUNCATED.into());
        }
        let mut payload = vec![0; length as usize];
        read(&mut payload)?;
        read(&mut checksum)?;
        let offset = self.offset + HEADER_BYTES as u64;
        self.offset = offset + length + CHECKSUM_BYTES as u64;
        Ok(Some(Frame { number: self.number, offset, payload: payload.into(), checksum }))
    }
}

/// Returns the bytes copied. It stops after a header that reading will refuse, or a small file could fill the disk.
pub(super) fn copy_records(mut reader: impl Read, writer: &mut dyn Write) -> io::Result<u64> {
    let mut copied = 0;
    loop {
        let header = start_of(&mut reader)?;
        writer.write_all(&header)?;
        copied += header.len() as u64;
        match stated_length(&header) {
            Some(length @ ..=RECORD_BYTES) => {
                copied += io::copy(&mut reader.by_ref().take(length + CHECKSUM_BYTES as u64), writer)?;
            }
            _ => return Ok(copied),
        }
    }
}

/// How many records a compressed shard yields before it fails.
pub(super) fn whole_records(shard: &Path) -> u32 {
    let Ok(Some(mut reader)) = inflated(shard) else { return 0 };
    let skip_one = || {
        let length = stated_length(&start_of(&mut reader).ok()?)?.checked_add(CHECKSUM_BYTES as u64)?;
        (io::copy(&mut reader.by_ref().take(length), &mut io::sink()).ok()? == length).then_some(())
    };
    std::iter::from_fn(skip_one).count() as u32
}

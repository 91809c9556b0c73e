//! The judged detections of one class, kept until every image has been seen.

use serde::{Deserialize, Serialize};

use crate::matching::Verdicts;
use crate::protocol::AREAS;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) rank: u32,
    pub(crate) verdicts: [Verdicts; AREAS],
}

/// Records per block. Fixed blocks never move or double, so the memory held is the memory used.
const BLOCK: usize = 512;
/// A block, its allocator's header, and its entry in a list that may be doubling.
const BLOCK_BYTES: u64 = (BLOCK * size_of::<Record>() + 16 + 4 * size_of::<Vec<Record>>()) as u64;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Ledger {
    blocks: Vec<Vec<Record>>,
}

impl Ledger {
    /// The most that `ledgers` ledgers take to hold `records` between them, while one of `longest` is ranked.
    pub(crate) fn memory_bytes(records: u64, ledgers: u64, longest: u64) -> u64 {
        let blocks = (records / BLOCK as u64).saturating_add(ledgers);
        blocks.saturating_mul(BLOCK_BYTES).saturating_add(longest.saturating_mul(size_of::<(u32, u32)>() as u64))
    }

    pub(crate) fn push(&mut self, record: Record) {
        match self.blocks.last_mut() {
            Some(block) if block.len() < BLOCK => block.push(record),
            _ => {
                let mut block = Vec::with_capacity(BLOCK);
                block.push(record);
                self.blocks.push(block);
            }
        }
    }

    pub(crate) fn append(&mut self, later: Self) {
        later.blocks.into_iter().flatten().for_each(|record| self.push(record));
    }

    /// Best first, and equals in the order pushed.
    pub(crate) fn ranked(&self) -> impl Iterator<Item = &Record> {
        let mut order = Vec::with_capacity(self.blocks.iter().map(Vec::len).sum());
        order.extend(self.blocks.iter().flatten().map(|record| record.rank).zip(0_u32..));
        order.sort_unstable();
        order.into_iter().map(|(_, index)| &self.blocks[index as usize / BLOCK][index as usize % BLOCK])
    }
}

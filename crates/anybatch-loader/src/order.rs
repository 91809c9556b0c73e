//! Which samples make each batch.

use std::ops::Range;

use anybatch_dataset::Split;

use crate::ragged::is_wide;
use crate::random::Shuffles;

pub(crate) enum Order {
    AsListed,
    Shuffled(Shuffles),
    /// Shuffled samples queue by shape, and a queue that fills is a batch. A rare shape waits, and is never dropped.
    ByAspect {
        shuffles: Shuffles,
        drawn: u64,
        queues: [Vec<usize>; 2],
    },
}

impl Order {
    /// An order whose next batch is that of `first_step`.
    pub(crate) fn by_aspect(shuffles: Shuffles, split: &Split, batch: usize, first_step: u64) -> Self {
        let mut order = Self::ByAspect { shuffles, drawn: 0, queues: Default::default() };
        for _ in 0..first_step {
            order.next_batch(split, 0..batch as u64);
        }
        order
    }

    /// The samples at `positions` of the stream, which must follow those of the last call.
    pub(crate) fn next_batch(&mut self, split: &Split, positions: Range<u64>) -> Vec<usize> {
        match self {
            Self::AsListed => positions.map(|position| position as usize).collect(),
            Self::Shuffled(shuffles) => positions.map(|position| shuffles.sample_at(position)).collect(),
            Self::ByAspect { shuffles, drawn, queues } => loop {
                let sample = shuffles.sample_at(*drawn);
                *drawn += 1;
                let queue = &mut queues[usize::from(is_wide(split.sample(sample).size))];
                queue.push(sample);
                if queue.len() as u64 == positions.end - positions.start {
                    return std::mem::take(queue);
                }
            },
        }
    }
}

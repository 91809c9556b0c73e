//! The record of one probe: its operations, its storages, and what autograd saved. The planner replays it at other
//! sizes and under other strategies. `anybatch.step.profiling.tracer` writes it.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// How far a measured ratio of sizes may be from the square of the pixels' ratio, and still count as quadratic.
const QUADRATIC_TOLERANCE: f64 = 0.15;

/// Each holds an index into the table of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    /// An operation runs.
    Run(usize),
    /// Nothing but autograd refers to a storage any longer.
    Drop(usize),
    /// Autograd saves a tensor, reads it in backward, and releases it.
    Save(usize),
    Read(usize),
    Release(usize),
    /// A module's call begins, and ends.
    Enter(usize),
    Exit(usize),
    Backward,
}

/// Part of a computation that takes the images a few at a time, so that its memory stops growing with the batch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    pub images: f64,
    /// How many images of the probe's size a chunk has room for.
    pub room: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Storage {
    pub bytes: u64,
    /// Whether it is shaped by the weights, like their casts and gradients, and so has one size for any input.
    pub fixed: bool,
    /// It grows with this power of an image's pixels.
    pub power: i32,
    pub chunk: Option<Chunk>,
    /// Whether the model says that it is for a bounded number of regions. Its `power` is then 0.
    #[serde(default)]
    pub per_region: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    pub name: String,
    /// The storages that it reads, and those that it makes.
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    /// Its time, as the bytes of memory traffic that would take as long. The `fixed` parts do not grow with the input.
    pub cost: f64,
    pub fixed_cost: f64,
    /// Bytes that it holds only while it runs.
    pub workspace: u64,
    pub fixed_workspace: u64,
    /// Whether the host waits for its result.
    pub syncs: bool,
}

/// One output of a node of autograd's graph.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Node {
    /// What it can be rebuilt from. `None` if there is no rule for it.
    pub inputs: Option<Vec<usize>>,
    /// 0 for a view.
    pub bytes: u64,
    /// Of rebuilding it, as for an [`Operation`].
    pub cost: f64,
    pub operations: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    /// `None` if it is older than the step, as a weight is.
    pub storage: Option<usize>,
    pub node: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub module: String,
    /// Whether the module is called only this once.
    pub once: bool,
    /// Whether running it a second time would give the same result and change nothing.
    pub repeatable: bool,
    /// What checkpointing it would save.
    pub inputs: Vec<Saved>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub events: Vec<Event>,
    pub operations: Vec<Operation>,
    pub storages: Vec<Storage>,
    pub nodes: Vec<Node>,
    pub saved: Vec<Saved>,
    pub calls: Vec<Call>,
}

impl Trace {
    /// Each storage, under a key that names the same one in a trace at another size. Work on regions is left out,
    /// since its number of operations follows the number of regions.
    fn keyed_storages(&self) -> impl Iterator<Item = ((&str, usize, usize), usize)> {
        let mut seen = HashMap::<&str, usize>::new();
        let is_keyed = |operation: &&Operation| !operation.outputs.iter().any(|&at| self.storages[at].per_region);
        self.operations.iter().filter(is_keyed).flat_map(move |operation| {
            let nth = *seen.entry(&operation.name).and_modify(|count| *count += 1).or_default();
            operation.outputs.iter().enumerate().map(move |(at, &storage)| ((&*operation.name, nth, at), storage))
        })
    }

    /// Finds the storages that do not grow with the pixels, such as a head's on a fixed number of regions, and those
    /// that grow with their square, such as attention's. `smaller` had `ratio` times fewer pixels.
    pub(crate) fn learn_growth(&mut self, smaller: &Self, ratio: f64) {
        let before: HashMap<_, _> = smaller.keyed_storages().map(|(key, at)| (key, &smaller.storages[at])).collect();
        let pairs: Vec<_> = self.keyed_storages().filter_map(|(key, at)| Some((at, before.get(&key)?.bytes))).collect();
        for (at, earlier) in pairs {
            let storage = &mut self.storages[at];
            let growth = storage.bytes as f64 / earlier as f64;
            if storage.bytes == earlier && storage.chunk.is_none() {
                storage.power = 0;
            } else if (growth / (ratio * ratio) - 1.0).abs() < QUADRATIC_TOLERANCE && growth > ratio {
                storage.power = 2;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_is_learnt_from_two_sizes() {
        let trace = |sizes: [u64; 3]| Trace {
            operations: (0..3).map(|at| Operation { outputs: vec![at], ..Operation::default() }).collect(),
            storages: sizes.map(|bytes| Storage { bytes, power: 1, ..Storage::default() }).into(),
            ..Trace::default()
        };
        let mut larger = trace([100, 400, 1600]);
        larger.learn_growth(&trace([100, 100, 100]), 4.0);
        assert_eq!(larger.storages.iter().map(|storage| storage.power).collect::<Vec<_>>(), [0, 1, 2]);
    }

    #[test]
    fn more_work_on_regions_does_not_shift_the_comparison() {
        let trace = |regions: usize, bytes: u64| {
            let mut storages = vec![Storage { bytes: 25, per_region: true, ..Storage::default() }; regions];
            storages.push(Storage { bytes, power: 1, ..Storage::default() });
            let operations = (0..=regions).map(|at| Operation { outputs: vec![at], ..Operation::default() }).collect();
            Trace { operations, storages, ..Trace::default() }
        };
        let mut larger = trace(1, 400);
        larger.learn_growth(&trace(2, 100), 4.0);
        assert_eq!(larger.storages.iter().map(|storage| storage.power).collect::<Vec<_>>(), [0, 1]);
    }
}

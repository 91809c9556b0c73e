//! What a probe finds out about a model, and what that comes to for any number of full-size images.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::pager::SMALLEST_PAGE;
use crate::speeds::Speeds;
use crate::trace::{Event, Operation, Storage, Trace};

/// A module is worth checkpointing if it saves at least one part in this many of all that is saved.
const SMALLEST_BLOCK_DIVISOR: u64 = 500;
/// Checkpointing a module that saves more than one part in this many would need too much back at once.
const LARGEST_BLOCK_DIVISOR: u64 = 4;
/// A segment ends at the next module once it has saved one part in this many.
const SEGMENT_DIVISOR: u64 = 48;

/// How the images of a group affect one another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Coupling {
    /// Only through the loss's counts, so micro-batches may run one after another.
    #[default]
    Counts,
    /// Through BatchNorm too, so micro-batches must synchronise it.
    BatchNorm,
    /// In some other way, given here, so the group cannot be cut.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub trace: Trace,
    /// How many images the probe ran.
    pub images: usize,
    /// The fewest that the model takes. BatchNorm on one value per image needs two.
    pub fewest_images: usize,
    /// A full-size image has this many times the pixels of one of those.
    pub enlargement: f64,
    pub coupling: Coupling,
    /// The modules whose calls can be cut by themselves, so that the loss runs once on their gathered outputs.
    pub network: Vec<String>,
    /// Why the loss cannot run in micro-batches.
    pub loss_obstacle: Option<String>,
    /// Whether the model draws random numbers, as dropout does.
    pub random: bool,
    /// Of the probe's largest draw.
    pub drawn_bytes: u64,
    /// Why activations cannot be rebuilt.
    pub rebuild_obstacle: Option<String>,
    /// Whether saved-tensor hooks may be active throughout, as rebuilding and offloading need.
    pub allows_hooks: bool,
}

impl Default for Profile {
    fn default() -> Self {
        let (trace, coupling) = (Trace::default(), Coupling::default());
        Self {
            trace,
            images: 1,
            fewest_images: 1,
            enlargement: 1.0,
            coupling,
            network: Vec::new(),
            loss_obstacle: None,
            random: false,
            drawn_bytes: 0,
            rebuild_obstacle: None,
            allows_hooks: true,
        }
    }
}

/// All that the planner knows of a model and its device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurements {
    /// Bytes in use between steps: libraries, weights, gradients, the optimizer's state and the EMA.
    pub fixed: u64,
    pub train: Profile,
    pub evaluate: Profile,
    pub speeds: Speeds,
    /// Whether the budget cut the measuring short, so that a larger budget should measure again.
    pub is_partial: bool,
}

/// A trace's tables for some number of full-size images. Sizes are bytes.
pub(crate) struct Sizes {
    pub(crate) storages: Vec<u64>,
    pub(crate) workspaces: Vec<u64>,
    pub(crate) costs: Vec<f64>,
    /// What a node's bytes and cost are multiplied by.
    pub(crate) node_growth: f64,
    /// The most that one operation needs at once: inputs, outputs and workspace. Paging cannot go below it.
    pub(crate) working: u64,
    /// The most that one operation adds: outputs and workspace.
    pub(crate) surge: u64,
}

impl Profile {
    /// For `factor` times the pixels.
    pub fn scaled(self, factor: f64) -> Self {
        Self { enlargement: self.enlargement * factor, ..self }
    }

    /// What the work on a storage is multiplied by, and what its size is.
    fn growth(&self, storage: &Storage, images: usize) -> (f64, f64) {
        if storage.fixed {
            return (1.0, 1.0);
        }
        let by_pixels = self.enlargement.powi(storage.power);
        let work = by_pixels * images as f64 / self.images as f64;
        let at_once = |room: f64| (room / self.enlargement).floor().clamp(1.0, images as f64);
        (work, storage.chunk.map_or(work, |chunk| by_pixels * at_once(chunk.room) / chunk.images))
    }

    pub(crate) fn sizes(&self, images: usize) -> Sizes {
        let trace = &self.trace;
        let growths: Vec<_> = trace.storages.iter().map(|storage| self.growth(storage, images)).collect();
        let storages: Vec<_> = trace
            .storages
            .iter()
            .zip(&growths)
            .map(|(storage, (_, size))| (storage.bytes as f64 * size) as u64)
            .collect();
        // An operation grows as the largest of its activations does.
        let growth_of = |operation: &Operation| {
            let activations =
                operation.inputs.iter().chain(&operation.outputs).filter(|&&at| !trace.storages[at].fixed);
            activations.max_by_key(|&&at| trace.storages[at].bytes).map_or((1.0, 1.0), |&at| growths[at])
        };
        let (mut workspaces, mut costs, mut working, mut surge) = (Vec::new(), Vec::new(), 0, 0);
        for operation in &trace.operations {
            let (work, size) = growth_of(operation);
            let workspace = (operation.workspace as f64 * size) as u64 + operation.fixed_workspace;
            let bytes = |of: &[usize]| of.iter().map(|&at| storages[at]).sum::<u64>();
            surge = surge.max(workspace + bytes(&operation.outputs));
            working = working.max(workspace + bytes(&operation.outputs) + bytes(&operation.inputs));
            workspaces.push(workspace);
            costs.push(operation.cost * work + operation.fixed_cost);
        }
        let node_growth = self.enlargement * images as f64 / self.images as f64;
        Sizes { storages, workspaces, costs, node_growth, working, surge }
    }

    /// A bound on what the loss holds when it runs once, on the gathered outputs of this many images.
    pub(crate) fn gathered_of(&self, images: usize) -> u64 {
        let (trace, sizes) = (&self.trace, self.sizes(images));
        let mut is_saved = vec![false; trace.storages.len()];
        trace.saved.iter().filter_map(|saved| saved.storage).for_each(|at| is_saved[at] = true);
        let (mut held, mut live, mut peak) = (vec![0; trace.storages.len()], 0, 0);
        // After the network, each tensor may have a gradient beside it.
        let (mut inside, mut copies) = (None, 1);
        for &event in trace.events.iter().take_while(|&&event| event != Event::Backward) {
            match event {
                Event::Enter(call) if inside.is_none() && self.network.contains(&trace.calls[call].module) => {
                    (inside, copies) = (Some(call), 2);
                }
                Event::Exit(call) if inside == Some(call) => inside = None,
                Event::Run(at) if inside.is_none() => {
                    for &storage in trace.operations[at].inputs.iter().chain(&trace.operations[at].outputs) {
                        if held[storage] == 0 {
                            held[storage] = copies * sizes.storages[storage];
                            live += held[storage];
                        }
                    }
                    peak = peak.max(live + sizes.workspaces[at]);
                }
                Event::Drop(storage) if !is_saved[storage] => live -= std::mem::take(&mut held[storage]),
                _ => {}
            }
        }
        peak
    }

    /// The most that one operation on this many images adds.
    pub fn surge_of(&self, images: usize) -> u64 {
        self.sizes(images).surge
    }

    /// The most that one operation on this many images needs.
    pub fn working_of(&self, images: usize) -> u64 {
        self.sizes(images).working
    }
}

impl Sizes {
    /// A bound on the bytes in storages that are too small to page.
    pub(crate) fn unpageable(&self, trace: &Trace) -> u64 {
        let mut kept = vec![false; self.storages.len()];
        trace.saved.iter().filter_map(|saved| saved.storage).for_each(|at| kept[at] = true);
        self.storages
            .iter()
            .zip(kept)
            .filter(|&(&bytes, kept)| kept && bytes < SMALLEST_PAGE)
            .map(|(bytes, _)| bytes)
            .sum()
    }
}

/// A call that can be checkpointed.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub(crate) call: usize,
    /// From its `Enter` to its `Exit`.
    pub(crate) events: Range<usize>,
}

impl Block {
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.events.start < other.events.end && other.events.start < self.events.end
    }
}

/// The parts of the forward pass that a plan decides about.
///
/// A segment runs from one module's entry to the next segment's. Segment 0 starts with the pass. Blocks may nest, and
/// each begins a segment.
pub(crate) struct Outline {
    /// In the order that they begin.
    pub(crate) blocks: Vec<Block>,
    /// The name of the module that begins each segment. That of segment 0 is empty.
    pub(crate) segments: Vec<String>,
    /// By call: the segment that it begins, and the block that it is.
    pub(crate) segment_of: Vec<Option<usize>>,
    pub(crate) block_of: Vec<Option<usize>>,
}

impl Outline {
    /// It does not depend on the number of images, so that a plan's names mean the same for any micro-batch.
    pub(crate) fn of(profile: &Profile) -> Self {
        let (trace, sizes) = (&profile.trace, profile.sizes(1).storages);
        // By event, the bytes saved before it.
        let (mut before, mut total, mut is_saved) = (Vec::new(), 0, vec![false; sizes.len()]);
        let (mut spans, mut made_at) = (vec![0..0; trace.calls.len()], vec![0; sizes.len()]);
        for (at, event) in trace.events.iter().enumerate() {
            before.push(total);
            match *event {
                Event::Save(saved) => {
                    let storage = trace.saved[saved].storage.filter(|&at| !is_saved[at] && !trace.storages[at].fixed);
                    storage.inspect(|&at| (is_saved[at], total) = (true, total + sizes[at]));
                }
                Event::Run(operation) => {
                    trace.operations[operation].outputs.iter().for_each(|&made| made_at[made] = at);
                }
                Event::Enter(call) => spans[call] = at..at,
                Event::Exit(call) => spans[call].end = at,
                _ => {}
            }
        }
        // What it saves of its own making, less what others go on to use.
        let freed_by = |span: &Range<usize>| {
            let events = &trace.events[span.clone()];
            let is_saved_here = |storage| {
                events.iter().any(|event| matches!(*event, Event::Save(at) if trace.saved[at].storage == Some(storage)))
            };
            let dropped = events.iter().filter_map(|event| if let Event::Drop(at) = *event { Some(at) } else { None });
            dropped
                .filter(|&at| is_saved[at] && made_at[at] > span.start && is_saved_here(at))
                .map(|at| sizes[at])
                .sum::<u64>()
        };
        let calls = trace.calls.len();
        let mut outline = Self {
            blocks: Vec::new(),
            segments: vec![String::new()],
            segment_of: vec![None; calls],
            block_of: vec![None; calls],
        };
        let mut segment_start = 0;
        for (index, (call, span)) in trace.calls.iter().zip(&spans).enumerate() {
            let is_block = call.repeatable
                && before[span.end] - before[span.start] <= total / LARGEST_BLOCK_DIVISOR
                && freed_by(span) > total / SMALLEST_BLOCK_DIVISOR;
            if is_block {
                outline.block_of[index] = Some(outline.blocks.len());
                outline.blocks.push(Block { call: index, events: span.clone() });
            }
            if !call.module.is_empty()
                && (is_block || call.once && before[span.start] - segment_start > total / SEGMENT_DIVISOR)
            {
                outline.segment_of[index] = Some(outline.segments.len());
                outline.segments.push(call.module.clone());
                segment_start = before[span.start];
            }
        }
        outline
    }

    /// By block: whether no other encloses it.
    pub(crate) fn outermost(&self) -> Vec<bool> {
        let mut reached = 0;
        let is_outermost = |block: &Block| {
            let is_outside = block.events.start >= reached;
            reached = reached.max(block.events.end);
            is_outside
        };
        self.blocks.iter().map(is_outermost).collect()
    }
}

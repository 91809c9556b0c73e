//! Replays a trace under a mix of strategies, for its memory and its time.
//!
//! It follows the rules of `anybatch.step.strategies.saved_tensors`, and `tests/test_planning.py` holds the two together. Tensors
//! that are older than the step cost nothing here, although a large one that is no parameter is copied when offloading.

use std::ops::Range;

use crate::pager::SMALLEST_PAGE;
use crate::profile::{Outline, Sizes};
use crate::speeds::Clock;
use crate::trace::{Event, Saved, Trace};

/// A tensor is kept if rebuilding it would take a longer chain of operations than this, which bounds what is alive
/// while a long run of residual sums is rebuilt.
pub const LONGEST_REBUILD: u32 = 8;
/// The host's time for a saved-tensor hook, and for starting a copy, as so many operations'.
const HOOK_LAUNCHES: f64 = 0.5;
const COPY_LAUNCHES: f64 = 5.0;

/// What a plan does with the tensors that autograd saves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mix {
    /// By segment.
    pub(crate) rebuilt: Vec<bool>,
    pub(crate) offloaded: Vec<bool>,
    /// By block. No two overlap.
    pub(crate) recomputed: Vec<bool>,
}

impl Mix {
    pub(crate) fn plain(outline: &Outline) -> Self {
        let none = vec![false; outline.segments.len()];
        Self { rebuilt: none.clone(), offloaded: none, recomputed: vec![false; outline.blocks.len()] }
    }

    fn has_hooks(&self) -> bool {
        self.rebuilt.contains(&true) || self.offloaded.contains(&true)
    }
}

/// A stretch of the step in which no segment begins, and no offloaded storage is saved or first needed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span {
    /// The segment that begins with it, in forward or in backward.
    pub(crate) begins: Option<usize>,
    /// The transfer whose storage is saved as it begins, or is first needed.
    pub(crate) saves: Option<usize>,
    pub(crate) needs: Option<usize>,
    pub(crate) is_backward: bool,
    /// If offloaded storages leave at once and come back at the last moment.
    pub(crate) peak: u64,
    /// Without any wait for a copy.
    pub(crate) seconds: f64,
}

#[derive(Debug)]
pub(crate) struct Replay {
    pub(crate) spans: Vec<Span>,
    /// The bytes of each offloaded storage, in the order that they are saved.
    pub(crate) transfers: Vec<u64>,
}

impl Replay {
    pub(crate) fn peak(&self) -> u64 {
        self.spans.iter().map(|span| span.peak).max().unwrap_or(0)
    }
}

#[derive(Clone)]
enum Source {
    /// Older than the step.
    Weight,
    Stored(usize),
    /// A node, and its inputs' places in `Replayer::operands`.
    Rebuilt(usize, Range<usize>),
}

#[derive(Clone)]
struct Value {
    source: Source,
    /// Saves, and values that have yet to be rebuilt from it.
    holders: u32,
    depth: u32,
    is_made: bool,
}

#[derive(Clone, Copy, Default)]
struct Held {
    by_model: bool,
    /// How many values hold it.
    values: u32,
    transfer: Option<usize>,
    is_away: bool,
    /// Holders of its second instance, which a checkpointed block makes in backward.
    twins: u32,
}

impl Held {
    fn is_on_device(self) -> bool {
        self.by_model || (self.values > 0 && !self.is_away)
    }
}

#[derive(Clone, Copy)]
enum Fate {
    Unsaved,
    Value { value: usize, segment: usize },
    InBlock { block: usize, twin: Option<usize> },
}

#[derive(Clone, Default)]
struct Checkpoint {
    inputs: Vec<usize>,
    segment: usize,
    /// Its saves that are not yet released, and the event after its last.
    saves: u32,
    stop: usize,
    has_rerun: bool,
}

struct Replayer<'a> {
    trace: &'a Trace,
    outline: &'a Outline,
    sizes: &'a Sizes,
    mix: &'a Mix,
    hook_launches: f64,
    clock: Clock,
    live: u64,
    segment: usize,
    inside: Option<usize>,
    storages: Vec<Held>,
    values: Vec<Value>,
    operands: Vec<usize>,
    /// By node, its latest value.
    known: Vec<Option<usize>>,
    fates: Vec<Fate>,
    checkpoints: Vec<Checkpoint>,
    span_start: f64,
    replay: Replay,
}

pub(crate) fn replay(trace: &Trace, outline: &Outline, sizes: &Sizes, mix: &Mix, clock: Clock) -> Replay {
    let mut replayer = Replayer {
        trace,
        outline,
        sizes,
        mix,
        hook_launches: if mix.has_hooks() { HOOK_LAUNCHES } else { 0.0 },
        clock,
        live: 0,
        segment: 0,
        inside: None,
        storages: vec![Held::default(); trace.storages.len()],
        values: Vec::with_capacity(2 * trace.saved.len()),
        operands: Vec::new(),
        known: vec![None; trace.nodes.len()],
        fates: vec![Fate::Unsaved; trace.saved.len()],
        checkpoints: vec![Checkpoint::default(); outline.blocks.len()],
        span_start: 0.0,
        replay: Replay { spans: vec![Span { begins: Some(0), ..Span::default() }], transfers: Vec::new() },
    };
    for (at, &event) in trace.events.iter().enumerate() {
        replayer.follow(at, event);
    }
    replayer.span().seconds = replayer.clock.now() - replayer.span_start;
    replayer.replay
}

impl Replayer<'_> {
    fn span(&mut self) -> &mut Span {
        self.replay.spans.last_mut().expect("a replay starts with a span")
    }

    fn begin(&mut self, next: Span) {
        let now = self.clock.now();
        self.span().seconds = now - std::mem::replace(&mut self.span_start, now);
        let is_backward = self.span().is_backward || next.is_backward;
        self.replay.spans.push(Span { peak: self.live, is_backward, ..next });
    }

    fn reach(&mut self, workspace: u64) {
        let bytes = self.live + workspace;
        let span = self.span();
        span.peak = span.peak.max(bytes);
    }

    fn change(&mut self, storage: usize, change: impl FnOnce(&mut Held)) {
        let held = &mut self.storages[storage];
        let instances = |held: &Held| u64::from(held.is_on_device()) + u64::from(held.twins > 0);
        self.live -= instances(held) * self.sizes.storages[storage];
        change(held);
        self.live += instances(held) * self.sizes.storages[storage];
    }

    fn run(&mut self, index: usize, make: fn(&mut Held)) {
        let operation = &self.trace.operations[index];
        operation.outputs.iter().for_each(|&storage| self.change(storage, make));
        self.reach(self.sizes.workspaces[index]);
        self.clock.run(1.0, self.sizes.costs[index]);
        if operation.syncs {
            self.clock.sync();
        }
    }

    fn follow(&mut self, at: usize, event: Event) {
        match event {
            Event::Run(operation) => self.run(operation, |held| held.by_model = true),
            Event::Drop(storage) => self.change(storage, |held| held.by_model = false),
            Event::Enter(call) => self.enter(call),
            Event::Exit(call) => self.inside = self.inside.filter(|&block| self.outline.blocks[block].call != call),
            Event::Save(saved) => {
                self.fates[saved] = if let Some(block) = self.inside {
                    self.clock.run(HOOK_LAUNCHES, 0.0);
                    self.checkpoints[block].saves += 1;
                    self.checkpoints[block].stop = at + 1;
                    Fate::InBlock { block, twin: None }
                } else {
                    Fate::Value { value: self.pack(self.trace.saved[saved]), segment: self.segment }
                };
            }
            Event::Read(saved) => match self.fates[saved] {
                Fate::Value { value, segment } => self.unpack(value, segment),
                Fate::InBlock { block, .. } if !self.checkpoints[block].has_rerun => self.rerun(block),
                _ => {}
            },
            Event::Release(saved) => self.release_save(saved),
            Event::Backward => {
                self.segment = self.outline.segments.len();
                self.begin(Span { is_backward: true, ..Span::default() });
            }
        }
    }

    fn enter(&mut self, call: usize) {
        if let Some(segment) = self.outline.segment_of[call] {
            self.segment = segment;
            self.begin(Span { begins: Some(segment), ..Span::default() });
        }
        if let Some(block) = self.outline.block_of[call].filter(|&block| self.mix.recomputed[block]) {
            let inputs = self.trace.calls[call].inputs.iter().map(|&saved| self.pack(saved)).collect();
            self.checkpoints[block] = Checkpoint { inputs, segment: self.segment, ..Checkpoint::default() };
            self.clock.run(2.0 * COPY_LAUNCHES, 0.0);
            self.inside = Some(block);
        }
    }

    fn add(&mut self, source: Source, depth: u32, node: Option<usize>) -> usize {
        self.values.push(Value { source, holders: 1, depth, is_made: false });
        node.inspect(|&node| self.known[node] = Some(self.values.len() - 1));
        self.values.len() - 1
    }

    fn pack(&mut self, Saved { storage, node }: Saved) -> usize {
        self.clock.run(self.hook_launches, 0.0);
        let Some(storage) = storage else { return self.add(Source::Weight, 0, node) };
        // A save during backward, as for a second derivative, is past the last segment.
        let applies = |choices: &[bool]| choices.get(self.segment) == Some(&true);
        let (rebuilds, offloads) = (applies(&self.mix.rebuilt), applies(&self.mix.offloaded));
        let (is_new, bytes) = (self.storages[storage].values == 0, self.sizes.storages[storage]);
        if let Some(value) =
            node.filter(|_| rebuilds && is_new).and_then(|node| self.resolve(node, 2 * LONGEST_REBUILD))
        {
            return value;
        }
        let transfer = (is_new && offloads && bytes >= SMALLEST_PAGE).then_some(self.replay.transfers.len());
        self.change(storage, |held| {
            held.values += 1;
            if is_new {
                (held.transfer, held.is_away) = (transfer, transfer.is_some());
            }
        });
        if transfer.is_some() {
            self.replay.transfers.push(bytes);
            self.clock.run(COPY_LAUNCHES, 0.0);
            self.begin(Span { saves: transfer, ..Span::default() });
        }
        self.add(Source::Stored(storage), 0, node)
    }

    /// The node's value, with one more holder, if it is held already or can be rebuilt from what is.
    fn resolve(&mut self, index: usize, hops: u32) -> Option<usize> {
        if let Some(value) = self.known[index].filter(|&value| self.values[value].holders > 0) {
            self.values[value].holders += 1;
            return Some(value);
        }
        let node = &self.trace.nodes[index];
        let wanted = node.inputs.as_ref().filter(|_| hops > 0)?;
        let inputs: Vec<_> = wanted.iter().map_while(|&input| self.resolve(input, hops - 1)).collect();
        let depth = inputs.iter().map(|&input| self.values[input].depth).max().unwrap_or(0) + u32::from(node.bytes > 0);
        if inputs.len() < wanted.len() || depth > LONGEST_REBUILD {
            self.release_all(&inputs);
            return None;
        }
        self.clock.run(HOOK_LAUNCHES, 0.0);
        let start = self.operands.len();
        self.operands.extend(inputs);
        Some(self.add(Source::Rebuilt(index, start..self.operands.len()), depth, Some(index)))
    }

    fn node_bytes(&self, node: usize) -> u64 {
        (self.trace.nodes[node].bytes as f64 * self.sizes.node_growth) as u64
    }

    fn unpack(&mut self, value: usize, segment: usize) {
        self.clock.run(self.hook_launches, 0.0);
        if self.span().is_backward && segment < self.segment {
            self.segment = segment;
            self.begin(Span { begins: Some(segment), ..Span::default() });
        }
        self.make(value);
    }

    fn make(&mut self, value: usize) {
        match self.values[value].source.clone() {
            Source::Stored(storage) if self.storages[storage].is_away => {
                let Held { transfer, by_model, .. } = self.storages[storage];
                if !by_model {
                    self.clock.run(COPY_LAUNCHES, 0.0);
                    self.begin(Span { needs: transfer, ..Span::default() });
                }
                self.change(storage, |held| held.is_away = false);
                self.reach(0);
            }
            Source::Rebuilt(node, operands) if !self.values[value].is_made => {
                operands.clone().for_each(|at| self.make(self.operands[at]));
                self.values[value].is_made = true;
                self.live += self.node_bytes(node);
                self.reach(0);
                let rule = &self.trace.nodes[node];
                self.clock.run(f64::from(rule.operations), rule.cost * self.sizes.node_growth);
                // A view goes on holding what it views.
                if rule.bytes > 0 {
                    operands.for_each(|at| self.release(self.operands[at]));
                }
            }
            _ => {}
        }
    }

    fn release(&mut self, value: usize) {
        self.values[value].holders -= 1;
        match self.values[value].clone() {
            Value { holders: 1.., .. } | Value { source: Source::Weight, .. } => {}
            Value { source: Source::Stored(storage), .. } => self.change(storage, |held| held.values -= 1),
            Value { source: Source::Rebuilt(node, _), is_made: true, .. } if self.trace.nodes[node].bytes > 0 => {
                self.live -= self.node_bytes(node);
            }
            Value { source: Source::Rebuilt(_, operands), .. } => {
                operands.for_each(|at| self.release(self.operands[at]));
            }
        }
    }

    fn release_all(&mut self, values: &[usize]) {
        for &value in values {
            self.release(value);
        }
    }

    fn release_save(&mut self, saved: usize) {
        match std::mem::replace(&mut self.fates[saved], Fate::Unsaved) {
            Fate::Value { value, .. } => self.release(value),
            Fate::InBlock { block, twin } => {
                twin.inspect(|&storage| self.change(storage, |held| held.twins -= 1));
                self.checkpoints[block].saves -= 1;
                if self.checkpoints[block].saves == 0 && self.inside != Some(block) {
                    let inputs = std::mem::take(&mut self.checkpoints[block].inputs);
                    self.release_all(&inputs);
                }
            }
            Fate::Unsaved => {}
        }
    }

    /// Runs a checkpointed block again, as far as its last save.
    fn rerun(&mut self, block: usize) {
        self.checkpoints[block].has_rerun = true;
        let Checkpoint { inputs, segment, stop, .. } = self.checkpoints[block].clone();
        for input in inputs {
            self.unpack(input, segment);
        }
        self.clock.run(4.0 * COPY_LAUNCHES, 0.0);
        let mut locals = Vec::new();
        for &event in &self.trace.events[self.outline.blocks[block].events.start..stop] {
            match event {
                Event::Run(operation) => {
                    self.run(operation, |held| held.twins += 1);
                    locals.extend(&self.trace.operations[operation].outputs);
                }
                Event::Drop(storage) if locals.contains(&storage) => {
                    locals.retain(|&other| other != storage);
                    self.change(storage, |held| held.twins -= 1);
                }
                Event::Save(saved) if matches!(self.fates[saved], Fate::InBlock { .. }) => {
                    self.clock.run(2.0 * HOOK_LAUNCHES, 0.0);
                    let twin = self.trace.saved[saved].storage.filter(|&storage| self.storages[storage].twins > 0);
                    twin.inspect(|&storage| self.storages[storage].twins += 1);
                    self.fates[saved] = Fate::InBlock { block, twin };
                }
                _ => {}
            }
        }
        for storage in locals {
            self.change(storage, |held| held.twins -= 1);
        }
    }
}

//! What a probe finds out about a model.

use serde::{Deserialize, Serialize};

/// A module may be recomputed whole if it holds no more than this share of the peak. A larger one would need too much
/// of it back at once, so its parts are considered instead.
const LARGEST_BLOCK_SHARE: u64 = 4;
/// Below this share of the peak, a module saves less than its bookkeeping is worth.
const SMALLEST_BLOCK_SHARE: u64 = 500;

/// How the images of a group affect one another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Coupling {
    /// Only through the loss's counts, so micro-batches may run one after another.
    #[default]
    Counts,
    /// Through BatchNorm too, so micro-batches must meet.
    BatchNorm,
    /// In some other way, given here, so the group cannot be cut.
    Unknown(String),
}

/// One call of a module during a probe's forward pass.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub module: String,
    /// How many calls enclose it.
    pub depth: u32,
    /// Whether running it a second time would give the same result and change nothing.
    pub repeatable: bool,
    /// Bytes that it left alive for backward, apart from its output.
    pub held: u64,
    /// Bytes alive when it returned.
    pub live_after: u64,
    pub seconds: f64,
}

/// The outermost calls that are worth recomputing, from all calls in the order that they began.
pub fn blocks_among(calls: Vec<Call>, peak: u64) -> Vec<Call> {
    let mut blocks: Vec<Call> = Vec::new();
    let mut inside = None;
    for call in calls {
        inside = inside.filter(|&depth| call.depth > depth);
        let sized = (peak / SMALLEST_BLOCK_SHARE + 1..=peak / LARGEST_BLOCK_SHARE).contains(&call.held);
        if inside.is_none() && call.repeatable && sized {
            inside = Some(call.depth);
            blocks.push(call);
        }
    }
    blocks
}

/// What one image needs. Sizes are bytes beyond what the process held before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// The most alive at once when nothing is paged or recomputed.
    pub peak: u64,
    /// The most that one operation needs at once: inputs, outputs and workspace. Paging cannot go below it.
    pub working: u64,
    /// The most that one operation adds: outputs and workspace.
    pub surge: u64,
    /// The most alive at once in storages too small to page.
    pub unpageable: u64,
    /// Tensors shaped by the weights, such as their casts and gradients, which do not grow with the images and are
    /// left out of the sizes above: the most that forward leaves alive, and the most that one operation adds.
    pub weights_held: u64,
    pub weights_surge: u64,
    pub operations: u64,
    /// Time inside operations.
    pub seconds: f64,
    /// The part of that which a micro-batch pays once, whatever its size.
    pub launch_seconds: f64,
    /// Time between them, in Python and the pager. Every micro-batch pays it, whatever its size.
    pub overhead_seconds: f64,
    pub coupling: Coupling,
    /// Whether the model draws from PyTorch's global generator, as dropout does.
    pub random: bool,
    /// What can be recomputed, in the order of the forward pass.
    pub blocks: Vec<Call>,
}

impl Profile {
    /// For `factor` times the pixels. Upwards it is a bound, since no operation's memory grows faster than they do.
    pub fn scaled(mut self, factor: f64) -> Self {
        let blocks = self.blocks.iter_mut().flat_map(|block| [&mut block.held, &mut block.live_after]);
        for bytes in [&mut self.peak, &mut self.working, &mut self.surge].into_iter().chain(blocks) {
            *bytes = (*bytes as f64 * factor) as u64;
        }
        let seconds = self.launch_seconds + (self.seconds - self.launch_seconds) * factor;
        let stretch = seconds / self.seconds.max(f64::MIN_POSITIVE);
        self.blocks.iter_mut().for_each(|block| block.seconds *= stretch);
        Self { seconds, ..self }
    }

    /// The most that one operation on this many images adds.
    pub fn surge_of(&self, images: usize) -> u64 {
        images as u64 * self.surge + self.weights_surge
    }

    /// The most that one operation on this many images needs.
    pub fn working_of(&self, images: usize) -> u64 {
        images as u64 * self.working + 2 * self.weights_surge
    }

    /// The peak for one image.
    pub(crate) fn peak_alone(&self) -> u64 {
        self.peak + self.weights_held + self.weights_surge
    }

    /// Indices of the blocks, those that free the most for their time first.
    pub(crate) fn blocks_by_worth(&self) -> Vec<usize> {
        let cost = |index: usize| self.blocks[index].seconds / self.blocks[index].held as f64;
        let mut order: Vec<_> = (0..self.blocks.len()).collect();
        order.sort_by(|&first, &second| cost(first).total_cmp(&cost(second)));
        order
    }

    /// The peak when the blocks at these indices drop what they hold, and make it again in backward.
    pub(crate) fn peak_recomputing(&self, chosen: &[usize]) -> u64 {
        let (mut dropped, mut backward_peak) = (0, 0);
        for (index, block) in self.blocks.iter().enumerate() {
            // Backward reaches a block with everything after it freed, and needs room for a gradient's operation.
            backward_peak = backward_peak.max(block.live_after.saturating_sub(dropped) + self.surge);
            dropped += if chosen.contains(&index) { block.held } else { 0 };
        }
        self.peak.saturating_sub(dropped).max(backward_peak).max(self.working).min(self.peak)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_the_outermost_repeatable_calls_of_a_useful_size() {
        let call = |module: &str, depth, repeatable, held| Call {
            module: module.into(),
            depth,
            repeatable,
            held,
            live_after: 0,
            seconds: 0.0,
        };
        let calls = vec![
            call("net", 0, true, 900),
            call("net.stage", 1, true, 200),
            call("net.stage.unit", 2, true, 100),
            call("net.stateful", 1, false, 200),
            call("net.stateful.unit", 2, true, 100),
            call("net.pool", 1, true, 0),
        ];
        let names: Vec<_> = blocks_among(calls, 1000).into_iter().map(|block| block.module).collect();
        assert_eq!(names, ["net.stage", "net.stateful.unit"]);
    }
}

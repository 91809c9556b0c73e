//! A made-up model, for tests that need a profile and have no PyTorch.

use crate::trace::{Call, Event, Node, Operation, Saved, Storage, Trace};
use crate::{Coupling, Profile};

impl Trace {
    fn run(&mut self, inputs: &[usize], bytes: u64, cost: f64) -> usize {
        let made = self.storages.len();
        self.storages.push(Storage { bytes, power: 1, ..Storage::default() });
        self.events.push(Event::Run(self.operations.len()));
        self.operations.push(Operation { inputs: inputs.into(), outputs: vec![made], cost, ..Operation::default() });
        made
    }

    /// In forward, storage `n` is the output of node `n`.
    fn save(&mut self, storage: usize) {
        self.events.push(Event::Save(self.saved.len()));
        self.saved.push(Saved { storage: Some(storage), node: Some(storage) });
    }
}

/// A chain of modules, each two convolutions with an activation after each. Every operation saves its input, and
/// makes `bytes` per image. One image costs 1 in all, and an activation a ninth of a convolution.
pub fn chain(modules: usize, bytes: u64, coupling: Coupling) -> Profile {
    let (mut trace, unit) = (Trace::default(), 1.0 / (60 * modules) as f64);
    let cost = |layer: usize| if layer.is_multiple_of(2) { 9.0 * unit } else { unit };
    let mut x = trace.run(&[], bytes, 0.0);
    trace.nodes.push(Node::default());
    for module in 0..modules {
        let inputs = vec![Saved { storage: Some(x), node: Some(x) }];
        trace.calls.push(Call { module: module.to_string(), once: true, repeatable: true, inputs });
        trace.events.push(Event::Enter(module));
        for layer in 0..4 {
            trace.save(x);
            let y = trace.run(&[x], bytes, cost(layer));
            trace.nodes.push(Node { inputs: (layer % 2 == 1).then(|| vec![x]), bytes, cost: unit, operations: 1 });
            trace.events.push(Event::Drop(std::mem::replace(&mut x, y)));
        }
        trace.events.push(Event::Exit(module));
    }
    trace.events.push(Event::Backward);
    for saved in (0..4 * modules).rev() {
        trace.events.push(Event::Read(saved));
        let gradient = trace.run(&[x, saved], bytes, 2.0 * cost(saved));
        trace.events.extend([Event::Release(saved), Event::Drop(std::mem::replace(&mut x, gradient))]);
    }
    Profile { trace, coupling, ..Profile::default() }
}

//! The pager against a simulated device whose tensors are byte vectors.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use proptest::prelude::*;

use super::*;

const PAGE: u64 = SMALLEST_PAGE;

#[derive(Default)]
struct Memory {
    device: HashMap<PageId, Vec<u8>>,
    copies: HashMap<PageId, Vec<u8>>,
    highest: u64,
}

impl Memory {
    fn usage(&self) -> u64 {
        self.device.values().map(|bytes| bytes.len() as u64).sum()
    }
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Memory>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Memory> {
        self.0.lock().unwrap()
    }
}

impl Gauge for Shared {
    fn usage(&mut self) -> Result<u64> {
        Ok(self.lock().usage())
    }
}

/// A page that is read back holds zeros until it is waited for.
impl Storages for Shared {
    fn write(&mut self, page: PageId) -> Result<bool> {
        let mut memory = self.lock();
        let bytes = memory.device[&page].clone();
        Ok(memory.copies.insert(page, bytes).is_none())
    }
    fn free(&mut self, page: PageId) -> Result<bool> {
        Ok(self.lock().device.remove(&page).is_some())
    }
    fn read(&mut self, page: PageId) -> Result<bool> {
        Ok(self.lock().device.insert(page, vec![0; PAGE as usize]).is_none())
    }
    fn await_read(&mut self, page: PageId) -> Result<()> {
        let mut memory = self.lock();
        let bytes = memory.copies[&page].clone();
        memory.device.insert(page, bytes);
        Ok(())
    }
    fn drop_copy(&mut self, page: PageId) -> Result<()> {
        self.lock().copies.remove(&page).unwrap();
        Ok(())
    }
}

/// Runs operations, and checks every input against what it should hold.
struct Machine {
    pager: Pager,
    memory: Shared,
    expected: HashMap<PageId, u8>,
}

impl Machine {
    fn new(pages: u64) -> Self {
        let memory = Shared(Arc::default());
        let limits = Limits { ceiling: pages * PAGE, reserve: PAGE };
        let pager = Pager::new(limits, Box::new(memory.clone()), Box::new(memory.clone()));
        Self { pager, memory, expected: HashMap::new() }
    }

    fn check(&self, id: PageId) {
        assert!(self.memory.lock().device[&id] == vec![self.expected[&id]; PAGE as usize], "page {id} is wrong");
    }

    fn fill(&mut self, id: PageId, value: u8) {
        let mut memory = self.memory.lock();
        memory.device.entry(id).or_insert_with(|| vec![0; PAGE as usize]).fill(value);
        memory.highest = memory.highest.max(memory.usage());
        self.expected.insert(id, value);
    }

    fn read(&mut self, inputs: &[PageId], written: &[PageId]) {
        self.pager.before(inputs, written).unwrap();
        for &id in inputs {
            self.check(id);
        }
    }

    fn make(&mut self, inputs: &[PageId]) -> PageId {
        self.read(inputs, &[]);
        let id = self.pager.after(&[PAGE]);
        self.fill(id, id as u8 + 1);
        id
    }

    fn free(&mut self, id: PageId) {
        self.pager.forget(id).unwrap();
        self.expected.remove(&id);
        self.memory.lock().device.remove(&id);
    }

    fn finish(&mut self) -> Traffic {
        let traffic = self.pager.finish().unwrap();
        for &id in self.expected.keys() {
            self.check(id);
        }
        assert!(self.memory.lock().copies.is_empty());
        self.expected.clear();
        self.memory.lock().device.clear();
        traffic
    }

    fn forward_and_backward(&mut self, layers: usize) -> Traffic {
        let mut saved = vec![self.make(&[])];
        for layer in 1..layers {
            saved.push(self.make(&[saved[layer - 1]]));
        }
        for id in saved.into_iter().rev() {
            self.read(&[id], &[]);
            self.free(id);
        }
        self.finish()
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    /// The second program runs with the first one's history, which mispredicts it.
    #[test]
    fn any_program_keeps_its_bytes_and_its_ceiling(
        programs in prop::collection::vec(prop::collection::vec((0..6_u8, 0..99_usize, 0..99_usize), 1..60), 2),
        pages in 3..8_u64,
    ) {
        let mut machine = Machine::new(pages);
        for program in [&programs[0], &programs[1], &programs[1]] {
            let mut live = vec![machine.make(&[])];
            for &(action, first, second) in program {
                let (position, other) = (first % live.len(), live[second % live.len()]);
                match action {
                    0 if live.len() > 1 => machine.free(live.swap_remove(position)),
                    1 => {
                        machine.read(&[live[position], other], &[other]);
                        machine.fill(other, first as u8);
                    }
                    2 => machine.pager.next_turn(),
                    _ => live.push(machine.make(&[live[position], other])),
                }
            }
            machine.finish();
        }
        prop_assert!(machine.memory.lock().highest <= pages * PAGE);
    }
}

#[test]
fn only_the_excess_is_written_and_later_steps_move_it_in_the_background() {
    let mut machine = Machine::new(10);
    let first = machine.forward_and_backward(30);
    assert_eq!((first.written, first.read, first.waited_for), (21 * PAGE, 21 * PAGE, 42 * PAGE));
    let second = machine.forward_and_backward(30);
    assert_eq!((second.written, second.read, second.waited_for), (21 * PAGE, 21 * PAGE, 0));
}

#[test]
fn a_step_that_fits_moves_nothing() {
    assert_eq!(Machine::new(31).forward_and_backward(30), Traffic::default());
}

#[test]
fn history_beats_recency_when_micro_batches_take_turns() {
    let mut machine = Machine::new(10);
    let mut step = || {
        let pages: Vec<_> = (0..12).map(|_| machine.make(&[])).collect();
        for &id in pages.iter().cycle().take(120) {
            machine.read(&[id], &[]);
        }
        machine.finish().read
    };
    let (by_recency, by_next_use) = (step(), step());
    assert!(by_next_use * 3 < by_recency, "{by_next_use} against {by_recency}");
}

#[test]
fn a_pinned_page_stays() {
    let mut machine = Machine::new(4);
    let pinned = machine.make(&[]);
    for round in 0..12 {
        if round == 6 {
            assert!(!machine.memory.lock().device.contains_key(&pinned));
            machine.pager.pin(pinned).unwrap();
        }
        machine.make(&[]);
    }
    machine.check(pinned);
}

//! When each page was used in the last step, which predicts when it will be used in this one.

use std::collections::HashMap;

/// A point in a step. A turn is one micro-batch's run between two synchronisations. Counting operations again in each
/// turn keeps a branch that depends on the data from shifting the rest of the step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Moment {
    turn: u32,
    operation: u32,
}

/// What names a page from one step to the next: the operation that made it, and which of its outputs it is.
pub(super) type Origin = (Moment, u32);

/// When one page was used.
#[derive(Default)]
pub(super) struct Life {
    /// The step's operation count at each use.
    pub(super) uses: Vec<u64>,
    /// The operation count when it was freed, or when the step ended.
    pub(super) end: u64,
    /// How many uses it had had, each time that it was evicted.
    pub(super) written_after: Vec<usize>,
}

#[derive(Default)]
struct Step {
    /// The operation count at which each turn after the first began.
    turn_starts: Vec<u64>,
    lives: HashMap<Origin, Life>,
}

#[derive(Default)]
pub(super) struct History {
    last: Option<Step>,
    current: Step,
    moment: Moment,
    operations: u64,
}

impl History {
    pub(super) fn next_operation(&mut self) {
        self.moment.operation += 1;
        self.operations += 1;
    }

    pub(super) fn next_turn(&mut self) {
        self.moment = Moment { turn: self.moment.turn + 1, operation: 0 };
        self.current.turn_starts.push(self.operations);
    }

    pub(super) fn moment(&self) -> Moment {
        self.moment
    }

    pub(super) fn operations(&self) -> u64 {
        self.operations
    }

    pub(super) fn record(&mut self, origin: Origin, life: Life) {
        self.current.lives.insert(origin, Life { end: self.operations, ..life });
    }

    pub(super) fn next_step(&mut self) {
        *self = Self { last: Some(std::mem::take(&mut self.current)), ..Self::default() };
    }

    /// The present moment on the last step's count of operations.
    pub(super) fn now(&self) -> u64 {
        let turn = (self.moment.turn as usize).checked_sub(1);
        let start = turn.and_then(|turn| self.last.as_ref()?.turn_starts.get(turn));
        start.map_or(self.operations, |start| start + u64::from(self.moment.operation))
    }

    fn last_life(&self, origin: Origin) -> Option<&Life> {
        self.last.as_ref()?.lives.get(&origin)
    }

    /// When a page that has had `uses` uses is next needed, on the scale of [`History::now`].
    ///
    /// In the first step the least recently used page counts as the furthest off, which is right for activations:
    /// backward reads them in reverse.
    pub(super) fn next_use(&self, origin: Origin, uses: usize) -> u64 {
        match self.last_life(origin) {
            Some(life) => life.uses.get(uses).copied().unwrap_or(life.end),
            None if self.last.is_some() => self.now(),
            None => u64::MAX - self.operations,
        }
    }

    pub(super) fn will_be_used(&self, origin: Origin, uses: usize) -> bool {
        self.last_life(origin).is_some_and(|life| uses < life.uses.len())
    }

    pub(super) fn will_be_written(&self, origin: Origin, uses: usize) -> bool {
        self.last_life(origin).is_some_and(|life| life.written_after.contains(&uses))
    }
}

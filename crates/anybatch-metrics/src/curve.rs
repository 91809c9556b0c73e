//! An interpolated precision-recall curve, built in one pass and in fixed memory.

use crate::matching::Verdict;
use crate::protocol::{RECALL_LEVELS, recall_level};

pub(crate) struct Curve {
    objects: u64,
    true_positives: u64,
    false_positives: u64,
    /// The highest recall level reached so far.
    level: usize,
    /// The best precision seen while each level was the highest reached.
    best: [f64; RECALL_LEVELS],
}

impl Curve {
    pub(crate) fn new(objects: u64) -> Self {
        Self { objects, true_positives: 0, false_positives: 0, level: 0, best: [0.0; RECALL_LEVELS] }
    }

    /// Verdicts must come best score first. Precision peaks only at a true positive, so only those are sampled.
    pub(crate) fn push(&mut self, verdict: Verdict) {
        match verdict {
            Verdict::Ignored => {}
            Verdict::FalsePositive => self.false_positives += 1,
            Verdict::TruePositive => {
                self.true_positives += 1;
                let recall = self.true_positives as f64 / self.objects as f64;
                while self.level + 1 < RECALL_LEVELS && recall >= recall_level(self.level + 1) {
                    self.level += 1;
                }
                let precision = self.true_positives as f64 / (self.true_positives + self.false_positives) as f64;
                self.best[self.level] = self.best[self.level].max(precision);
            }
        }
    }

    /// For each recall level, the best precision at that recall or more.
    pub(crate) fn envelope(&self) -> [f64; RECALL_LEVELS] {
        let mut envelope = self.best;
        for level in (1..RECALL_LEVELS).rev() {
            envelope[level - 1] = envelope[level - 1].max(envelope[level]);
        }
        envelope
    }

    /// `None` with no objects.
    pub(crate) fn average_precision(&self) -> Option<f64> {
        (self.objects > 0).then(|| self.envelope().iter().rev().sum::<f64>() / RECALL_LEVELS as f64)
    }

    pub(crate) fn recall(&self) -> Option<f64> {
        (self.objects > 0).then(|| self.true_positives as f64 / self.objects as f64)
    }
}

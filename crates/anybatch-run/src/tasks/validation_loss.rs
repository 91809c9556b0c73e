//! The loss on the validation images, as if they were one group.

use serde::{Deserialize, Serialize};

use crate::backend::LossTerm;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ValidationLoss {
    terms: Vec<LossTerm>,
    /// Whether some image gave no loss.
    has_gaps: bool,
}

impl ValidationLoss {
    pub(super) fn add_image(&mut self, terms: &[LossTerm]) {
        self.has_gaps |= terms.is_empty();
        self.add(terms);
    }

    pub(super) fn append(&mut self, later: &Self) {
        self.has_gaps |= later.has_gaps;
        self.add(&later.terms);
    }

    fn add(&mut self, terms: &[LossTerm]) {
        for term in terms {
            match self.terms.iter_mut().find(|known| known.name == term.name) {
                Some(known) => (known.total, known.count) = (known.total + term.total, known.count + term.count),
                None => self.terms.push(term.clone()),
            }
        }
    }

    /// Each term's name and value. None if it was not computed for every image.
    pub(super) fn values(self) -> Vec<(String, f64)> {
        let value = |LossTerm { name, total, count, min_count }| {
            let divisor = f64::max(count, min_count);
            (name, if divisor > 0.0 { total / divisor } else { 0.0 })
        };
        self.terms.into_iter().filter(|_| !self.has_gaps).map(value).collect()
    }
}

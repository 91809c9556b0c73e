//! Images with more objects than a limit on detections lets a model find.

use anybatch_dataset::{Role, Split};

/// Each image's objects that count: all of them, and those of its most frequent class.
#[derive(Clone, Debug, Default)]
pub struct Density(Vec<[usize; 2]>);

/// The images that pass a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Excess {
    pub images: usize,
    /// The objects in the densest of them.
    pub most: usize,
}

impl Density {
    pub fn of(split: &Split) -> Self {
        let mut density = Self::default();
        for sample in split.samples() {
            density.add(sample.objects.iter().map(|object| (object.class, object.role)));
        }
        density
    }

    pub(crate) fn add(&mut self, objects: impl Iterator<Item = (u32, Role)>) {
        let mut classes: Vec<_> = objects.filter(|(_, role)| *role == Role::Ordinary).map(|(class, _)| class).collect();
        classes.sort_unstable();
        self.0.push([classes.len(), classes.chunk_by(PartialEq::eq).map(<[_]>::len).max().unwrap_or(0)]);
    }

    pub fn over_in_all(&self, limit: usize) -> Option<Excess> {
        self.over(0, limit)
    }

    pub fn over_in_a_class(&self, limit: usize) -> Option<Excess> {
        self.over(1, limit)
    }

    fn over(&self, column: usize, limit: usize) -> Option<Excess> {
        let counts = self.0.iter().map(|counts| counts[column]).filter(|&count| count > limit);
        Some(Excess { images: counts.clone().count(), most: counts.max()? })
    }
}

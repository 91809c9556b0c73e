//! Free ranges of an address space or a file.

use std::collections::{BTreeMap, BTreeSet};

/// Neighbours are merged, so no two ranges touch.
#[derive(Debug, Default)]
pub struct FreeRanges {
    /// Start to length.
    by_start: BTreeMap<u64, u64>,
    /// Length, then start.
    by_length: BTreeSet<(u64, u64)>,
}

impl FreeRanges {
    pub(crate) const fn new() -> Self {
        Self { by_start: BTreeMap::new(), by_length: BTreeSet::new() }
    }

    fn remove(&mut self, start: u64) -> Option<u64> {
        let length = self.by_start.remove(&start)?;
        self.by_length.remove(&(length, start));
        Some(length)
    }

    pub fn insert(&mut self, mut start: u64, mut length: u64) {
        if length == 0 {
            return;
        }
        length += self.remove(start + length).unwrap_or(0);
        if let Some((&before, &reach)) = self.by_start.range(..start).next_back()
            && before + reach == start
        {
            self.remove(before);
            (start, length) = (before, reach + length);
        }
        self.by_start.insert(start, length);
        self.by_length.insert((length, start));
    }

    /// Takes the front of the shortest range that is long enough.
    pub fn take(&mut self, length: u64) -> Option<u64> {
        let &(found, start) = self.by_length.range((length, 0)..).next()?;
        self.remove(start);
        self.insert(start + length, found - length);
        Some(start)
    }

    /// Takes up to `most` from the back of the shortest range, and returns its start and length.
    pub(crate) fn take_scrap(&mut self, most: u64) -> Option<(u64, u64)> {
        let &(length, start) = self.by_length.first()?;
        let kept = length.saturating_sub(most);
        self.remove(start);
        self.insert(start, kept);
        Some((start + kept, length - kept))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn taken_ranges_never_overlap_and_merge_when_they_come_back(
            moves in prop::collection::vec((1..400_u64, 0..6_usize), 1..80),
        ) {
            let (mut free, mut held) = (FreeRanges::new(), Vec::<(u64, u64)>::new());
            free.insert(0, 40_000);
            for (length, release) in moves {
                let start = free.take(length).unwrap();
                prop_assert!(held.iter().all(|&(other, reach)| start + length <= other || other + reach <= start));
                held.push((start, length));
                if release < held.len() {
                    let (start, length) = held.swap_remove(release);
                    free.insert(start, length);
                }
            }
            for (start, length) in held {
                free.insert(start, length);
            }
            prop_assert_eq!(free.take_scrap(u64::MAX), Some((0, 40_000)));
        }
    }

    #[test]
    fn the_closest_fit_is_taken() {
        let mut free = FreeRanges::new();
        free.insert(0, 9);
        free.insert(20, 4);
        assert_eq!([free.take(3), free.take(3), free.take(7)], [Some(20), Some(0), None]);
    }
}

//! AP over a stream of images.

use std::collections::BTreeSet;

use anybatch_dataset::mask::Runs;
use anybatch_dataset::{Object, Role, Sample};
use serde::{Deserialize, Serialize};

use crate::curve::Curve;
use crate::ledger::{Ledger, Record};
use crate::matching::{Candidate, Matcher, Region, Target, Verdict};
use crate::protocol::{ALL_AREAS, AREAS, RECALL_LIMITS, REPORTED_THRESHOLDS, THRESHOLDS};
use crate::{Detection, Statistics};

/// Working room for one image's objects: enough for about 10,000.
const OBJECT_SCRATCH_BYTES: u64 = 3 << 20;

/// [`Statistics::stats`] for one class alone.
type ClassStats = [Option<f64>; 12];

/// What has been seen of one class.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Tally {
    objects: [u64; AREAS],
    /// True positives over all thresholds, among each image's first few detections.
    right_within: [u64; RECALL_LIMITS.len()],
    ledger: Ledger,
}

/// Detections with equal scores rank in the order added.
#[derive(Serialize, Deserialize)]
pub struct Evaluator {
    tallies: Vec<Tally>,
    max_scored: usize,
}

impl Evaluator {
    /// The best `max_scored` detections of each image and class count. COCO's is [`crate::COCO_MAX_SCORED`].
    pub fn new(classes: usize, max_scored: usize) -> Self {
        Self { tallies: vec![Tally::default(); classes], max_scored }
    }

    /// The most memory that an evaluator takes from `new` to the end of `finish`, for images of up to 10,000 objects.
    pub fn memory_bytes(images: usize, detections_per_image: usize, classes: usize, max_scored: usize) -> u64 {
        let (images, detections, classes) = (images as u64, detections_per_image as u64, classes as u64);
        let kept = |classes: u64| images.saturating_mul(detections.min(classes.saturating_mul(max_scored as u64)));
        let parts = [
            Ledger::memory_bytes(kept(classes), classes, kept(1)),
            // Each class's tally, its statistics and its entries in the result.
            classes
                .saturating_mul((size_of::<Tally>() + size_of::<ClassStats>() + 2 * size_of::<Option<f64>>()) as u64),
            // A stable sort may take as much again.
            detections.saturating_mul(2 * size_of::<Candidate>() as u64),
            OBJECT_SCRATCH_BYTES,
        ];
        parts.into_iter().fold(0, u64::saturating_add)
    }

    /// Adds one image. A detection that is not finite, as a diverging model makes, is wrong; a NaN score ranks last.
    ///
    /// # Panics
    ///
    /// If a class is not below the number given to [`Self::new`].
    pub fn add(&mut self, truth: &[Object], detections: &[Detection]) {
        self.add_image(truth.iter().map(Target::of_box).collect(), detections.iter().map(Candidate::of_box).collect());
    }

    /// As [`Self::add`], by masks. Neither finding nor missing an object that has none is scored.
    pub fn add_masks(&mut self, truth: Sample<'_>, detections: impl Iterator<Item = (Detection, Runs)>) {
        let target = |(index, &Object { xyxy, class, area, role })| {
            let mask = truth.mask(index).map(|shape| Region::of_runs(shape.runs(truth.size)));
            let role = if mask.is_none() && role == Role::Ordinary { Role::Difficult } else { role };
            Target { region: mask.unwrap_or_else(|| Region::of_box(xyxy)), area: area.into(), class, role }
        };
        let candidates = detections.map(|(detection, runs)| Candidate::new(&detection, Region::of_runs(runs)));
        self.add_image(truth.objects.iter().enumerate().map(target).collect(), candidates.collect());
    }

    pub(crate) fn add_image(&mut self, mut targets: Vec<Target>, mut candidates: Vec<Candidate>) {
        // An ignored region is a crowd of each class that is found in the image.
        for region in targets.extract_if(.., |target| target.role == Role::Ignored).collect::<Vec<_>>() {
            let classes: BTreeSet<_> = candidates.iter().map(|candidate| candidate.class).collect();
            targets.extend(classes.into_iter().map(|class| Target { class, role: Role::Crowd, ..region.clone() }));
        }
        // Both sorts are stable, because the order given breaks ties.
        targets.sort_by_key(|target| target.class);
        candidates.sort_by_key(|candidate| (candidate.class, candidate.rank));
        for target in &targets {
            for (area, objects) in self.tallies[target.class as usize].objects.iter_mut().enumerate() {
                *objects += u64::from(target.counts_in(area));
            }
        }
        for of_class in candidates.chunk_by(|a, b| a.class == b.class) {
            let class = of_class[0].class;
            let start = targets.partition_point(|target| target.class < class);
            let end = targets.partition_point(|target| target.class <= class);
            self.tallies[class as usize].judge(&targets[start..end], &of_class[..of_class.len().min(self.max_scored)]);
        }
    }

    /// As if the images of `later` had been added here.
    pub fn append(&mut self, later: Self) {
        for (tally, later) in self.tallies.iter_mut().zip(later.tallies) {
            tally.append(later);
        }
    }

    pub fn finish(self) -> Statistics {
        let by_class: Vec<_> = self.tallies.iter().map(Tally::stats).collect();
        Statistics {
            stats: std::array::from_fn(|stat| mean(by_class.iter().map(|stats| stats[stat]))),
            per_class: by_class.iter().map(|stats| stats[0]).collect(),
            per_class_ap50: by_class.iter().map(|stats| stats[1]).collect(),
        }
    }
}

impl Tally {
    /// Takes one image's objects and detections of this class. The detections must come best first.
    fn judge(&mut self, targets: &[Target], candidates: &[Candidate]) {
        let mut matcher = Matcher::new(targets);
        for (position, candidate) in candidates.iter().enumerate() {
            let verdicts = matcher.judge(candidate);
            let true_positives =
                verdicts[ALL_AREAS].unpack().iter().filter(|&&verdict| verdict == Verdict::TruePositive).count();
            for (total, limit) in self.right_within.iter_mut().zip(RECALL_LIMITS) {
                *total += if position < limit { true_positives as u64 } else { 0 };
            }
            self.ledger.push(Record { rank: candidate.rank, verdicts });
        }
    }

    fn append(&mut self, later: Self) {
        for (objects, more) in self.objects.iter_mut().zip(later.objects) {
            *objects += more;
        }
        for (true_positives, more) in self.right_within.iter_mut().zip(later.right_within) {
            *true_positives += more;
        }
        self.ledger.append(later.ledger);
    }

    fn stats(&self) -> ClassStats {
        let mut curves = self.objects.map(|objects| std::array::from_fn::<_, THRESHOLDS, _>(|_| Curve::new(objects)));
        for record in self.ledger.ranked() {
            for (curves, verdicts) in curves.iter_mut().zip(record.verdicts) {
                for (curve, verdict) in curves.iter_mut().zip(verdicts.unpack()) {
                    curve.push(verdict);
                }
            }
        }
        let over_thresholds = |stat: fn(&Curve) -> _| curves.each_ref().map(|curves| mean(curves.iter().map(stat)));
        let [ap, ap_small, ap_medium, ap_large] = over_thresholds(Curve::average_precision);
        let [recall, small, medium, large] = over_thresholds(Curve::recall);
        let [ap_loose, ap_strict] =
            REPORTED_THRESHOLDS.map(|threshold| curves[ALL_AREAS][threshold].average_precision());
        let chances = self.objects[ALL_AREAS] * THRESHOLDS as u64;
        let [with_one, with_ten] =
            self.right_within.map(|true_positives| (chances > 0).then(|| true_positives as f64 / chances as f64));
        [ap, ap_loose, ap_strict, ap_small, ap_medium, ap_large, with_one, with_ten, recall, small, medium, large]
    }
}

/// Of the values that exist.
fn mean(values: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    let (sum, count) = values.flatten().fold((0.0, 0_u32), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

//! What becomes of each object and each detection at one confidence threshold.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::judging::{HIT_IOU, Image, Judged};
use super::{ClassDiagnosis, ErrorKind};
use crate::{Detection, box_iou};

pub(super) const WORST_IMAGES: usize = 20;
const MOST_UNLABELLED: usize = 100;
/// A detection below this is no reason to doubt the labels, however low the threshold is.
const CONFIDENT: f32 = 0.5;
/// Where each range of sizes begins: the square root of a box's area, in the pixels of its file.
const SIZE_RANGES: [u32; 7] = [0, 8, 16, 32, 64, 128, 256];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// A detection, with its score.
    Hit(f32),
    FalseAlarm(f32, ErrorKind),
    /// An object that a detection of another class is on. That detection has no mark of its own.
    Confused {
        class: u32,
        score: f32,
    },
    /// An object with a detection of its class nearby.
    Mislocated,
    /// An object whose hit has this score, which does not pass the threshold.
    LowConfidence(f32),
    Undetected,
}

#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub xyxy: [f32; 4],
    pub class: u32,
    pub outcome: Outcome,
}

/// The objects without a hit, by their [`Outcome`].
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Misses {
    pub wrong_class: u64,
    pub wrong_location: u64,
    pub low_confidence: u64,
    pub undetected: u64,
}

/// A cell of the confusion matrix. `None` is the background.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Confusion {
    pub truth: Option<u32>,
    pub predicted: Option<u32>,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct SizeRecall {
    pub from: u32,
    pub below: Option<u32>,
    pub objects: u64,
    pub recall: f64,
}

#[derive(Clone, Debug)]
pub struct WorstImage {
    pub image: usize,
    pub objects: usize,
    /// A confused object is a miss and a false alarm, but one error.
    pub errors: usize,
    pub misses: usize,
    pub false_alarms: usize,
    pub marks: Vec<Mark>,
}

#[derive(Clone, Copy, Debug)]
pub struct Unlabelled {
    pub image: usize,
    pub detection: Detection,
}

pub(super) struct Review {
    pub(super) confusion: Vec<Confusion>,
    /// For each of [`ErrorKind::ALL`].
    pub(super) errors: [u64; 6],
    pub(super) recall_by_size: Vec<SizeRecall>,
    pub(super) worst_images: Vec<WorstImage>,
    pub(super) unlabelled: (Vec<Unlabelled>, usize),
}

impl Image {
    /// The detections that pass the threshold, and the rest.
    fn split_at(&self, conf: f32) -> (&[Judged], &[Judged]) {
        self.detections.split_at(self.detections.partition_point(|found| found.score > conf))
    }

    /// One for each label, in order, and then one for each false alarm.
    fn marks(&self, conf: f32) -> Vec<Mark> {
        let (kept, dropped) = self.split_at(conf);
        let unseen =
            self.labels.iter().map(|own| Mark { xyxy: own.xyxy, class: own.class, outcome: Outcome::Undetected });
        let mut marks: Vec<_> = unseen.collect();
        // A later outcome replaces an earlier one.
        for found in dropped.iter().filter(|found| found.error.is_none()) {
            marks[found.label as usize].outcome = Outcome::LowConfidence(found.score);
        }
        for found in kept.iter().filter(|found| found.error == Some(ErrorKind::Location)) {
            marks[found.label as usize].outcome = Outcome::Mislocated;
        }
        for found in kept.iter().filter(|found| found.error.is_none()) {
            marks[found.label as usize].outcome = Outcome::Hit(found.score);
        }

        let mut wrong: Vec<_> = kept.iter().filter_map(|found| Some(Some((found, found.error?)))).collect();
        let mut pairs = Vec::new();
        for (label, mark) in marks.iter().enumerate().filter(|(_, mark)| !matches!(mark.outcome, Outcome::Hit(_))) {
            let others = wrong.iter().flatten().enumerate().filter(|(_, (found, _))| found.class != mark.class);
            let overlaps = others.map(|(index, (found, _))| (box_iou(found.xyxy, mark.xyxy), label, index));
            pairs.extend(overlaps.filter(|(iou, ..)| *iou >= HIT_IOU as f32));
        }
        pairs.sort_by(|one, other| other.0.total_cmp(&one.0));
        for (_, label, index) in pairs {
            if !matches!(marks[label].outcome, Outcome::Confused { .. })
                && let Some((found, _)) = wrong[index].take()
            {
                marks[label].outcome = Outcome::Confused { class: found.class, score: found.score };
            }
        }
        let alarm = |(found, kind): (&Judged, _)| Mark {
            xyxy: found.xyxy,
            class: found.class,
            outcome: Outcome::FalseAlarm(found.score, kind),
        };
        marks.extend(wrong.into_iter().flatten().map(alarm));
        marks
    }

    fn count_errors(&self, conf: f32, errors: &mut [u64; 6]) {
        let mut is_missed = vec![true; self.labels.len()];
        for found in self.split_at(conf).0 {
            found.error.inspect(|&kind| errors[kind as usize] += 1);
            if found.has_label() {
                is_missed[found.label as usize] = false;
            }
        }
        errors[ErrorKind::Missed as usize] += is_missed.into_iter().map(u64::from).sum::<u64>();
    }
}

impl Mark {
    /// Adds it to its classes, and returns its truth and its prediction.
    fn count(&self, classes: &mut [ClassDiagnosis]) -> (Option<u32>, Option<u32>) {
        let (own, class) = (&mut classes[self.class as usize], Some(self.class));
        let (count, cell) = match self.outcome {
            Outcome::Hit(_) => (&mut own.hits, (class, class)),
            Outcome::FalseAlarm(..) => (&mut own.false_alarms, (None, class)),
            Outcome::Confused { class: other, .. } => {
                own.misses.wrong_class += 1;
                (&mut classes[other as usize].false_alarms, (class, Some(other)))
            }
            Outcome::Mislocated => (&mut own.misses.wrong_location, (class, None)),
            Outcome::LowConfidence(_) => (&mut own.misses.low_confidence, (class, None)),
            Outcome::Undetected => (&mut own.misses.undetected, (class, None)),
        };
        *count += 1;
        cell
    }

    fn size_range(&self) -> usize {
        let [left, top, right, bottom] = self.xyxy;
        let size = ((right - left) * (bottom - top)).sqrt();
        SIZE_RANGES.partition_point(|&from| from as f32 <= size).saturating_sub(1)
    }
}

fn worst_image(image: usize, own: &Image, conf: f32) -> WorstImage {
    let (marks, objects) = (own.marks(conf), own.labels.len());
    let hits = marks.iter().filter(|mark| matches!(mark.outcome, Outcome::Hit(_))).count();
    let (misses, false_alarms) = (objects - hits, own.split_at(conf).0.len() - hits);
    WorstImage { image, objects, errors: marks.len() - hits, misses, false_alarms, marks }
}

fn unlabelled(images: &[Image], conf: f32) -> (Vec<Unlabelled>, usize) {
    let (mut best, mut count) = (Vec::new(), 0);
    let trim = |best: &mut Vec<Unlabelled>| {
        best.sort_by(|one, other| other.detection.score.total_cmp(&one.detection.score));
        best.truncate(MOST_UNLABELLED);
    };
    for (image, own) in images.iter().enumerate() {
        let confident = own.split_at(conf.max(CONFIDENT)).0.iter();
        for &Judged { xyxy, score, class, .. } in confident.filter(|own| own.error == Some(ErrorKind::Background)) {
            best.push(Unlabelled { image, detection: Detection { xyxy, score, class } });
            count += 1;
        }
        if best.len() > 4 * MOST_UNLABELLED {
            trim(&mut best);
        }
    }
    trim(&mut best);
    (best, count)
}

/// Adds each class's hits, misses and false alarms to `classes`.
pub(super) fn at(conf: f64, images: &[Image], classes: &mut [ClassDiagnosis]) -> Review {
    let conf = conf as f32;
    let (mut cells, mut errors, mut by_size) = (BTreeMap::new(), [0; 6], [[0_u64; 2]; SIZE_RANGES.len()]);
    let mut ranked = Vec::new();
    for (index, image) in images.iter().enumerate() {
        let own = worst_image(index, image, conf);
        for mark in &own.marks {
            let (truth, predicted) = mark.count(classes);
            *cells.entry((truth, predicted)).or_insert(0) += 1;
            if truth.is_some() {
                let [objects, hits] = &mut by_size[mark.size_range()];
                (*objects, *hits) = (*objects + 1, *hits + u64::from(truth == predicted));
            }
        }
        image.count_errors(conf, &mut errors);
        ranked.extend((own.errors > 0).then_some((Reverse(own.errors), index)));
    }
    ranked.sort_unstable();
    let size_recall = |(range, [objects, hits]): (usize, [u64; 2])| SizeRecall {
        from: SIZE_RANGES[range],
        below: SIZE_RANGES.get(range + 1).copied(),
        objects,
        recall: hits as f64 / objects as f64,
    };
    Review {
        confusion: cells.into_iter().map(|((truth, predicted), count)| Confusion { truth, predicted, count }).collect(),
        errors,
        recall_by_size: by_size.into_iter().enumerate().filter(|(_, own)| own[0] > 0).map(size_recall).collect(),
        worst_images: ranked.iter().take(WORST_IMAGES).map(|&(_, at)| worst_image(at, &images[at], conf)).collect(),
        unlabelled: unlabelled(images, conf),
    }
}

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

        for (found, kind) in kept.iter().filter_map(|found| Some((found, found.error?))) {
            let is_open = |label: usize| {
                marks[label].class != found.class
                    && !matches!(marks[label].outcome, Outcome::Hit(_) | Outcome::Confused { .. })
            };
            let Judged { xyxy, class, score, .. } = *found;
            match self.label_under(found, is_open) {
                Some(label) => marks[label].outcome = Outcome::Confused { class, score },
                None => marks.push(Mark { xyxy, class, outcome: Outcome::FalseAlarm(score, kind) }),
            }
        }
        marks
    }

    /// Of the labels that are open, the one with the highest IoU, if that is enough for a hit.
    fn label_under(&self, found: &Judged, is_open: impl Fn(usize) -> bool) -> Option<usize> {
        let overlaps = self.labels.iter().map(|label| box_iou(found.xyxy, label.xyxy)).enumerate();
        let enough = overlaps.filter(|&(label, iou)| iou >= HIT_IOU as f32 && is_open(label));
        enough.min_by(|one, other| other.1.total_cmp(&one.1)).map(|(label, _)| label)
    }

    /// Each cell's truth and prediction. An object goes to the most confident detection on it, of whatever class.
    fn count_confusion(&self, conf: f32, cells: &mut BTreeMap<(Option<u32>, Option<u32>), u64>) {
        let mut predicted = vec![None; self.labels.len()];
        for found in self.split_at(conf).0 {
            match self.label_under(found, |label| predicted[label].is_none()) {
                Some(label) => predicted[label] = Some(found.class),
                None => *cells.entry((None, Some(found.class))).or_default() += 1,
            }
        }
        for (label, predicted) in self.labels.iter().zip(predicted) {
            *cells.entry((Some(label.class), predicted)).or_default() += 1;
        }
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
    fn add_to(&self, classes: &mut [ClassDiagnosis]) {
        let own = &mut classes[self.class as usize];
        match self.outcome {
            Outcome::Hit(_) => own.hits += 1,
            Outcome::FalseAlarm(..) => own.false_alarms += 1,
            Outcome::Confused { class, .. } => {
                own.misses.wrong_class += 1;
                classes[class as usize].false_alarms += 1;
            }
            Outcome::Mislocated => own.misses.wrong_location += 1,
            Outcome::LowConfidence(_) => own.misses.low_confidence += 1,
            Outcome::Undetected => own.misses.undetected += 1,
        }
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
        own.marks.iter().for_each(|mark| mark.add_to(classes));
        for mark in &own.marks[..own.objects] {
            let [objects, hits] = &mut by_size[mark.size_range()];
            (*objects, *hits) = (*objects + 1, *hits + u64::from(matches!(mark.outcome, Outcome::Hit(_))));
        }
        image.count_confusion(conf, &mut cells);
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

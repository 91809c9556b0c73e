//! What follows from each class's detections in the order of their scores: the curves, and what errors cost in AP.

use super::judging::Image;
use super::{ClassDiagnosis, ErrorKind, MeanRates, Rates};
use crate::curve::Curve;
use crate::matching::{Verdict, rank};
use crate::protocol::RECALL_LEVELS;

/// The best threshold is a multiple of one over this.
const FINE_STEPS: usize = 1000;
/// The curves have a point at each multiple of one over this, from 0 up to but without 1.
pub const THRESHOLD_STEPS: usize = 100;
pub(super) const ENTRY_BYTES: usize = size_of::<Entry>();

#[derive(Clone, Debug)]
pub struct Curves {
    /// By threshold.
    pub rates: Vec<Rates>,
    /// COCO's interpolated precision, at recalls of 0, 0.01, and so on up to 1.
    pub precision_by_recall: Vec<f64>,
    /// The threshold with the highest F1, and that F1. `None` if F1 is 0 at every threshold.
    pub best: Option<(f64, f64)>,
}

impl Curves {
    pub(super) const BYTES: usize = THRESHOLD_STEPS * size_of::<Rates>() + RECALL_LEVELS * size_of::<f64>() + 32;

    fn new(fine: &[Rates], precision_by_recall: Vec<f64>, floor: f64) -> Self {
        let rates = fine.iter().step_by(FINE_STEPS / THRESHOLD_STEPS).copied().collect();
        Self { rates, precision_by_recall, best: best_threshold(fine, floor) }
    }
}

fn threshold(step: usize) -> f64 {
    step as f64 / FINE_STEPS as f64
}

/// The middle of the first run of thresholds that are equally good, which is the least sensitive to new images.
fn best_threshold(fine: &[Rates], floor: f64) -> Option<(f64, f64)> {
    let f1 = |step: usize| fine[step].f1.unwrap_or(0.0);
    let measured = (0..FINE_STEPS).filter(|&step| threshold(step) >= floor);
    let highest = measured.clone().map(f1).reduce(f64::max).filter(|&highest| highest > 0.0)?;
    let first = measured.clone().find(|&step| f1(step) >= highest)?;
    let last = (first..FINE_STEPS).take_while(|&step| f1(step) >= highest).last()?;
    Some((threshold(first.midpoint(last)), highest))
}

#[derive(Clone, Copy)]
enum Role {
    Hit,
    Error(ErrorKind),
    /// A location error that becomes a hit when those are corrected.
    Relocated,
    /// In the class that a class error moves to when those are corrected. Until then it is not there.
    Reclassified,
}

struct Entry {
    class: u32,
    score: f32,
    /// Equal scores rank in the order added.
    position: u32,
    role: Role,
}

impl Entry {
    fn verdict(&self, corrected: Option<ErrorKind>) -> Verdict {
        match (self.role, corrected) {
            (Role::Hit, _)
            | (Role::Relocated, Some(ErrorKind::Location))
            | (Role::Reclassified, Some(ErrorKind::Class)) => Verdict::TruePositive,
            (Role::Reclassified, _) => Verdict::Ignored,
            (Role::Error(own), Some(corrected)) if own == corrected => Verdict::Ignored,
            (Role::Error(_) | Role::Relocated, _) => Verdict::FalsePositive,
        }
    }
}

/// By class, and then best first.
fn entries(images: &[Image]) -> Vec<Entry> {
    let mut entries = Vec::with_capacity(images.iter().map(|own| own.detections.len() + own.labels.len()).sum());
    for image in images {
        for found in &image.detections {
            let mut push = |class, role| {
                entries.push(Entry { class, score: found.score, position: entries.len() as u32, role });
            };
            match (found.error, found.is_correctable) {
                (None, _) => push(found.class, Role::Hit),
                (Some(ErrorKind::Location), true) => push(found.class, Role::Relocated),
                (Some(kind), is_correctable) => {
                    push(found.class, Role::Error(kind));
                    if is_correctable {
                        push(image.labels[found.label as usize].class, Role::Reclassified);
                    }
                }
            }
        }
    }
    entries.sort_unstable_by_key(|entry| (entry.class, rank(entry.score), entry.position));
    entries
}

fn curve_of(entries: &[Entry], objects: u64, corrected: Option<ErrorKind>) -> Curve {
    let mut curve = Curve::new(objects);
    for entry in entries {
        curve.push(entry.verdict(corrected));
    }
    curve
}

fn fine_rates(entries: &[Entry], objects: u64) -> Vec<Rates> {
    let (mut rates, mut rest) = (vec![Rates::default(); FINE_STEPS], entries.iter().peekable());
    let (mut hits, mut detections) = (0, 0);
    for step in (0..FINE_STEPS).rev() {
        while let Some(entry) = rest.next_if(|entry| entry.score > threshold(step) as f32) {
            hits += u64::from(entry.verdict(None) == Verdict::TruePositive);
            detections += u64::from(entry.verdict(None) != Verdict::Ignored);
        }
        rates[step] = Rates::of(hits, detections, objects);
    }
    rates
}

/// Gives each class its curves. Returns their mean, and the cost of each of [`ErrorKind::ALL`].
pub(super) fn sweep(images: &[Image], classes: &mut [ClassDiagnosis], floor: f64) -> (Option<Curves>, [f64; 6]) {
    let mut missed = vec![0; classes.len()];
    for label in images.iter().flat_map(|image| &image.labels) {
        missed[label.class as usize] += u64::from(label.is_missed);
    }
    let entries = entries(images);
    let (mut rest, mut scored) = (&entries[..], 0_u32);
    let (mut means, mut precisions) = (vec![MeanRates::default(); FINE_STEPS], vec![0.0; RECALL_LEVELS]);
    // For each kind: the summed AP with that kind corrected, and the number of classes in the sum.
    let mut corrected = [(0.0, 0_u32); 6];
    for (number, class) in classes.iter_mut().enumerate() {
        let own;
        (own, rest) = rest.split_at(rest.partition_point(|entry| entry.class as usize <= number));
        if class.objects == 0 {
            continue;
        }
        for (kind, (sum, count)) in ErrorKind::ALL.into_iter().zip(&mut corrected) {
            let objects = class.objects - if kind == ErrorKind::Missed { missed[number] } else { 0 };
            if let Some(ap) = curve_of(own, objects, Some(kind)).average_precision() {
                (*sum, *count) = (*sum + ap, *count + 1);
            }
        }
        let (fine, envelope) = (fine_rates(own, class.objects), curve_of(own, class.objects, None).envelope());
        means.iter_mut().zip(&fine).for_each(|(mean, &rates)| mean.add(rates));
        precisions.iter_mut().zip(envelope).for_each(|(sum, precision)| *sum += precision);
        class.curves = Some(Curves::new(&fine, envelope.into(), floor));
        scored += 1;
    }
    if scored == 0 {
        return (None, [0.0; 6]);
    }
    let precisions: Vec<_> = precisions.into_iter().map(|sum| sum / f64::from(scored)).collect();
    let ap50 = precisions.iter().sum::<f64>() / RECALL_LEVELS as f64;
    // With every object missed, correcting that leaves no class, and nothing wrong.
    let costs = corrected.map(|(sum, count)| (if count == 0 { 1.0 } else { sum / f64::from(count) } - ap50).max(0.0));
    let fine: Vec<_> = means.into_iter().map(MeanRates::mean).collect();
    (Some(Curves::new(&fine, precisions, floor)), costs)
}

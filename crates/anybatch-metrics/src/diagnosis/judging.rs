//! One image's detections, each as a hit or as an error of one kind.

use anybatch_dataset::Role;
use serde::{Deserialize, Serialize};

use super::ErrorKind;
use crate::matching::{Candidate, Target, iou};
use crate::sizes::Resizing;

pub(super) const HIT_IOU: f64 = 0.5;
/// TIDE's: up to this, a detection is not near an object.
const BACKGROUND_IOU: f64 = 0.1;

/// An object that counts.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Label {
    pub(super) xyxy: [f32; 4],
    pub(super) class: u32,
    /// Whether it is a [`ErrorKind::Missed`] at every threshold.
    pub(super) is_missed: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Judged {
    pub(super) xyxy: [f32; 4],
    pub(super) score: f32,
    pub(super) class: u32,
    /// `None` for a hit.
    pub(super) error: Option<ErrorKind>,
    /// The index of the label of a hit, a class error or a location error.
    pub(super) label: u32,
    /// Whether it is the best class or location error about an object without a hit. Corrected, it would be the hit.
    pub(super) is_correctable: bool,
}

/// Detections inside crowds and ignored regions are left out.
#[derive(Serialize, Deserialize)]
pub(super) struct Image {
    pub(super) labels: Box<[Label]>,
    /// Best first.
    pub(super) detections: Box<[Judged]>,
    pub(super) resizing: Option<Resizing>,
}

/// An index with its IoU.
type Nearest = (usize, f64);

fn error_of(same_class: Nearest, other_class: Nearest) -> (ErrorKind, usize) {
    if (BACKGROUND_IOU..=HIT_IOU).contains(&same_class.1) {
        (ErrorKind::Location, same_class.0)
    } else if other_class.1 >= HIT_IOU {
        (ErrorKind::Class, other_class.0)
    } else if same_class.1 > HIT_IOU {
        (ErrorKind::Duplicate, 0)
    } else if other_class.1 <= BACKGROUND_IOU {
        (ErrorKind::Background, 0)
    } else {
        (ErrorKind::Both, 0)
    }
}

/// Whether one of the regions that do not count takes the candidate. A difficult object takes only one.
fn is_absorbed(candidate: &Candidate, regions: &mut Vec<&Target>) -> bool {
    let overlaps =
        regions.iter().enumerate().filter(|(_, own)| own.class == candidate.class || own.role == Role::Ignored);
    let overlaps = overlaps.map(|(index, region)| (index, iou(&candidate.region, region)));
    let best = overlaps.filter(|(_, iou)| *iou >= HIT_IOU).max_by(|one, other| one.1.total_cmp(&other.1));
    if let Some((index, _)) = best.filter(|&(index, _)| regions[index].role == Role::Difficult) {
        regions.remove(index);
    }
    best.is_some()
}

impl Image {
    pub(super) fn judge(targets: &[Target], candidates: &[Candidate], resizing: Option<Resizing>) -> Self {
        let (objects, mut regions): (Vec<_>, Vec<_>) = targets.iter().partition(|own| own.role == Role::Ordinary);
        let mut ranked: Vec<_> = candidates.iter().collect();
        ranked.sort_by_key(|candidate| candidate.rank);
        let mut is_taken = vec![false; objects.len()];
        let mut detections = Vec::with_capacity(ranked.len());
        for candidate in ranked {
            let (mut free, mut nearest) = (None::<Nearest>, [(0, 0.0); 2]);
            for (index, object) in objects.iter().enumerate() {
                let (iou, is_other) = (iou(&candidate.region, object), object.class != candidate.class);
                if iou > nearest[usize::from(is_other)].1 {
                    nearest[usize::from(is_other)] = (index, iou);
                }
                // The last of equals, as in COCO's matching.
                if !is_other && !is_taken[index] && iou >= free.map_or(HIT_IOU, |(_, best)| best) {
                    free = Some((index, iou));
                }
            }
            let (error, label) = match free {
                Some((index, _)) => {
                    is_taken[index] = true;
                    (None, index)
                }
                None if is_absorbed(candidate, &mut regions) => continue,
                None => {
                    let (kind, label) = error_of(nearest[0], nearest[1]);
                    (Some(kind), label)
                }
            };
            let (xyxy, &Candidate { score, class, .. }) = (candidate.region.xyxy(), candidate);
            let score = if score.is_nan() { f32::NEG_INFINITY } else { score };
            detections.push(Judged { xyxy, score, class, error, label: label as u32, is_correctable: false });
        }
        for found in detections.iter_mut().filter(|found| found.error.is_some() && found.has_label()) {
            found.is_correctable = !std::mem::replace(&mut is_taken[found.label as usize], true);
        }
        let label = |(object, is_taken): (&&Target, bool)| Label {
            xyxy: object.region.xyxy(),
            class: object.class,
            is_missed: !is_taken,
        };
        Self { labels: objects.iter().zip(is_taken).map(label).collect(), detections: detections.into(), resizing }
    }
}

impl Judged {
    pub(super) fn has_label(&self) -> bool {
        matches!(self.error, None | Some(ErrorKind::Class | ErrorKind::Location))
    }
}

//! Matching one image's detections of one class to its objects.

use anybatch_dataset::mask::Runs;
use anybatch_dataset::{Object, Role};

use crate::Detection;
use crate::protocol::{AREA_RANGES, AREAS, THRESHOLDS, iou_threshold};

/// What is compared. Boxes are left, top, width and height, as pycocotools computes with them.
#[derive(Clone)]
pub(crate) enum Region {
    Box([f64; 4]),
    Mask { xywh: [f64; 4], area: f64, runs: Runs },
}

impl Region {
    /// A box that is not finite or is inside out becomes one with no area, which matches nothing.
    pub(crate) fn of_box(xyxy: [f32; 4]) -> Self {
        let [x1, y1, x2, y2] = if xyxy.iter().all(|side| side.is_finite()) { xyxy.map(f64::from) } else { [0.0; 4] };
        Self::Box([x1, y1, (x2 - x1).max(0.0), (y2 - y1).max(0.0)])
    }

    pub(crate) fn of_runs(runs: Runs) -> Self {
        let [left, top, right, bottom] = runs.bounds().unwrap_or_default().map(f64::from);
        Self::Mask { xywh: [left, top, right - left, bottom - top], area: runs.area() as f64, runs }
    }

    pub(crate) fn area(&self) -> f64 {
        match *self {
            Self::Box([_, _, width, height]) => width * height,
            Self::Mask { area, .. } => area,
        }
    }

    fn xywh(&self) -> [f64; 4] {
        let (Self::Box(xywh) | Self::Mask { xywh, .. }) = self;
        *xywh
    }

    pub(crate) fn xyxy(&self) -> [f32; 4] {
        let [x, y, width, height] = self.xywh();
        [x, y, x + width, y + height].map(|edge| edge as f32)
    }

    fn shared_area(&self, other: &Self) -> f64 {
        let [x, y, width, height] = self.xywh();
        let [other_x, other_y, other_width, other_height] = other.xywh();
        let across = (x + width).min(other_x + other_width) - x.max(other_x);
        let down = (y + height).min(other_y + other_height) - y.max(other_y);
        match (self, other) {
            _ if across <= 0.0 || down <= 0.0 => 0.0,
            (Self::Mask { runs, .. }, Self::Mask { runs: other, .. }) => runs.shared_area(other) as f64,
            _ => across * down,
        }
    }
}

/// A ground-truth object.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) region: Region,
    pub(crate) area: f64,
    pub(crate) class: u32,
    pub(crate) role: Role,
}

impl Target {
    pub(crate) fn of_box(&Object { xyxy, class, area, role }: &Object) -> Self {
        Self { region: Region::of_box(xyxy), area: area.into(), class, role }
    }

    /// Whether missing it lowers the recall of an area range.
    pub(crate) fn counts_in(&self, area: usize) -> bool {
        self.role == Role::Ordinary && AREA_RANGES[area].contains(&self.area)
    }
}

pub(crate) struct Candidate {
    pub(crate) region: Region,
    pub(crate) area: f64,
    pub(crate) score: f32,
    /// Lower for a higher score and equal for an equal one. A file's scores may differ only in `f64`.
    pub(crate) rank: u32,
    pub(crate) class: u32,
}

impl Candidate {
    pub(crate) fn new(&Detection { score, class, .. }: &Detection, region: Region) -> Self {
        Self { area: region.area(), region, score, rank: rank(score), class }
    }

    pub(crate) fn of_box(detection: &Detection) -> Self {
        Self::new(detection, Region::of_box(detection.xyxy))
    }
}

/// An integer that falls as the score rises.
pub(crate) fn rank(score: f32) -> u32 {
    if score.is_nan() {
        return u32::MAX;
    }
    // Adding zero turns -0 into 0. A float's bits rise with its magnitude, under a sign bit that is set if negative.
    let bits = (score + 0.0).to_bits();
    if score < 0.0 { bits } else { (u32::MAX >> 1) - bits }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Ignored,
    TruePositive,
    FalsePositive,
}

/// A verdict at each threshold, as the digits of a number in base 3: ten of them just fit 16 bits.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Verdicts(u16);

impl Verdicts {
    pub(crate) fn pack(verdicts: [Verdict; THRESHOLDS]) -> Self {
        Self(verdicts.iter().rev().fold(0, |digits, &verdict| digits * 3 + verdict as u16))
    }

    pub(crate) fn unpack(self) -> [Verdict; THRESHOLDS] {
        let mut digits = self.0;
        std::array::from_fn(|_| {
            let verdict = [Verdict::Ignored, Verdict::TruePositive, Verdict::FalsePositive][usize::from(digits % 3)];
            digits /= 3;
            verdict
        })
    }
}

/// Greedy matching at every threshold and area range at once. Memory grows with objects, not objects × detections.
pub(crate) struct Matcher<'a> {
    targets: &'a [Target],
    /// For each target, whether an earlier candidate has it.
    taken: Vec<[[bool; THRESHOLDS]; AREAS]>,
    /// The targets that the current candidate overlaps enough for any threshold, with the IoU.
    near: Vec<(usize, f64)>,
}

impl<'a> Matcher<'a> {
    pub(crate) fn new(targets: &'a [Target]) -> Self {
        Self { targets, taken: vec![Default::default(); targets.len()], near: Vec::new() }
    }

    /// Candidates must come best first.
    pub(crate) fn judge(&mut self, candidate: &Candidate) -> [Verdicts; AREAS] {
        let ious = self.targets.iter().map(|target| iou(&candidate.region, target)).enumerate();
        self.near.clear();
        self.near.extend(ious.filter(|(_, iou)| *iou >= iou_threshold(0)));

        std::array::from_fn(|area| {
            let is_other_size =
                candidate.area < *AREA_RANGES[area].start() || candidate.area > *AREA_RANGES[area].end();
            let unmatched = if is_other_size { Verdict::Ignored } else { Verdict::FalsePositive };
            Verdicts::pack(std::array::from_fn(|threshold| self.take(area, threshold).unwrap_or(unmatched)))
        })
    }

    /// Takes the free target with the highest IoU, the last of equals. One that counts beats any that does not.
    fn take(&mut self, area: usize, threshold: usize) -> Option<Verdict> {
        let (counts, _, index) = self
            .near
            .iter()
            .filter(|&&(index, iou)| iou >= iou_threshold(threshold) && !self.taken[index][area][threshold])
            .map(|&(index, iou)| (self.targets[index].counts_in(area), iou, index))
            .max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
        // A crowd absorbs any number of detections.
        self.taken[index][area][threshold] = self.targets[index].role != Role::Crowd;
        Some(if counts { Verdict::TruePositive } else { Verdict::Ignored })
    }
}

/// Intersection over union; for a crowd, over the detection alone.
pub(crate) fn iou(found: &Region, target: &Target) -> f64 {
    let area = match (found, &target.region) {
        // An object without a mask is compared by boxes.
        (Region::Mask { xywh, .. }, Region::Box(_)) => Region::Box(*xywh).area(),
        _ => found.area(),
    };
    match (found.shared_area(&target.region), target.role) {
        (0.0, _) => 0.0,
        (shared, Role::Crowd | Role::Ignored) => shared / area,
        (shared, _) => shared / (area + target.region.area() - shared),
    }
}

//! COCO's parameters. Thresholds are rounded as `numpy.linspace` rounds them, which decides exact ties.

use std::ops::RangeInclusive;

pub(crate) const THRESHOLDS: usize = 10;
/// The thresholds at which AP is also reported: those of an IoU of 0.5 and of 0.75.
pub(crate) const REPORTED_THRESHOLDS: [usize; 2] = [0, 5];
pub(crate) const RECALL_LEVELS: usize = 101;

/// The best-scored detections that count, for each image and class.
pub const COCO_MAX_SCORED: usize = 100;
/// The smaller limits at which recall is also reported.
pub(crate) const RECALL_LIMITS: [usize; 2] = [1, 10];

/// All, small, medium and large, in square pixels. An area on a boundary is in both ranges.
pub(crate) const AREA_RANGES: [RangeInclusive<f64>; AREAS] = [0.0..=1e10, 0.0..=1024.0, 1024.0..=9216.0, 9216.0..=1e10];
pub(crate) const AREAS: usize = 4;
pub(crate) const ALL_AREAS: usize = 0;

/// From 0.5 to 0.95.
pub(crate) fn iou_threshold(index: usize) -> f64 {
    index as f64 * ((0.95 - 0.5) / 9.0) + 0.5
}

/// From 0 to 1.
pub(crate) fn recall_level(index: usize) -> f64 {
    index as f64 * 0.01
}

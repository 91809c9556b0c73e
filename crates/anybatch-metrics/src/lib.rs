//! PSNR and SSIM; COCO average precision for boxes and masks, equal to pycocotools'; and the diagnosis of a detector.
//!
//! Each image is matched when it is added, and for AP only twelve bytes per detection are kept. Evaluation has to be
//! planned inside a run's memory budget, which is why this is not hotcoco: that keeps about twenty, and a record for each
//! image and class, with no bound that could be promised.

mod curve;
mod density;
mod diagnosis;
mod evaluator;
mod files;
mod ledger;
mod matching;
mod paste;
mod protocol;
mod quality;
mod sizes;

pub use density::{Density, Excess};
pub use diagnosis::{
    ClassDiagnosis, Confusion, Curves, Diagnoser, Diagnosis, ErrorKind, Errors, Mark, Misses, Outcome, Rates,
    SizeRecall, THRESHOLD_STEPS, Unlabelled, WorstImage,
};
pub use evaluator::Evaluator;
pub use files::ResultsFile;
pub use paste::SoftMask;
pub use protocol::COCO_MAX_SCORED;
pub use quality::Quality;
pub use sizes::{LEARNABLE_SIDE, Resizing, Sizes, TINY_SIDE, shorter_side};

/// Ultralytics' threshold for showing a box. A recipe's own is for scoring, and lets through what nobody wants to see.
pub const DEFAULT_CONF: f64 = 0.25;

/// Of two boxes as in [`Detection`].
pub fn box_iou(a: [f32; 4], b: [f32; 4]) -> f32 {
    let area = |[left, top, right, bottom]: [f32; 4]| (right - left).max(0.0) * (bottom - top).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    shared / (area(a) + area(b) - shared)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Detection {
    /// Left, top, right, bottom, in the pixels of the truth.
    pub xyxy: [f32; 4],
    pub score: f32,
    pub class: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Statistics {
    /// In pycocotools' order: AP, AP at 0.5 and 0.75, AP of small, medium and large objects; recall with 1, 10 and 100
    /// detections, recall of small, medium and large objects. `None` where there is no object to find.
    pub stats: [Option<f64>; 12],
    /// Each class's AP over all thresholds and sizes; `None` where it has no object to find.
    pub per_class: Vec<Option<f64>>,
    pub per_class_ap50: Vec<Option<f64>>,
}

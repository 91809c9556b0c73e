//! PSNR and SSIM, and COCO average precision for boxes and masks, equal to pycocotools' and computed as images arrive.
//!
//! Each image is matched when it is added, and only twelve bytes per detection are kept. Evaluation has to be planned
//! inside a run's memory budget, which is why this is not hotcoco: that keeps about twenty, and a record for each image
//! and class, with no bound that could be promised.

mod curve;
mod evaluator;
mod files;
mod ledger;
mod matching;
mod paste;
mod protocol;
mod quality;

pub use evaluator::Evaluator;
pub use files::score_files;
pub use paste::SoftMask;
pub use quality::Quality;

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
}

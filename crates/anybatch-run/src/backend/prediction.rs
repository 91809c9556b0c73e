//! What a model gives for one image.

use anybatch_dataset::Size;
use anybatch_dataset::mask::Runs;
use anybatch_loader::Frame;
use anybatch_metrics::{Detection, SoftMask};
use serde::{Deserialize, Serialize};

/// In the pixels of the model's input. A task fills in the parts that it has.
#[derive(Clone, Debug, Default)]
pub struct Prediction {
    /// Best first, after NMS.
    pub detections: Vec<Detection>,
    /// What `predict` would give, if that keeps only each box's best class and these detections do not.
    pub deployed: Option<Vec<Detection>>,
    /// One for each detection, or none.
    pub masks: Vec<PredictedMask>,
    /// A restored image, as RGB.
    pub image: Vec<u8>,
    /// The image's loss, if it was asked for and could be computed.
    pub loss: Vec<LossTerm>,
}

/// Over several images, totals and counts add up. The term is then `total / max(count, min_count)`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LossTerm {
    pub name: String,
    pub total: f64,
    pub count: f64,
    pub min_count: f64,
}

/// A grid of probabilities that is stretched over a rectangle.
#[derive(Clone, Debug)]
pub struct PredictedMask {
    pub xyxy: [f32; 4],
    pub grid: Size,
    pub probabilities: Vec<f32>,
    /// A box that the mask is cut to.
    pub within: Option<[f32; 4]>,
}

impl PredictedMask {
    /// As pixels of an image of this size. `moved` takes a rectangle into that image.
    pub(crate) fn paste(&self, moved: impl Fn([f32; 4]) -> [f32; 4], image: Size) -> Runs {
        SoftMask { rows: &self.probabilities, grid: self.grid }.paste(moved(self.xyxy), self.within.map(moved), image)
    }
}

pub(crate) fn on_source(detections: &[Detection], frame: Frame) -> Vec<Detection> {
    detections.iter().map(|found| Detection { xyxy: frame.to_source(found.xyxy), ..*found }).collect()
}

impl Prediction {
    /// The detections in the pixels of the image's file.
    pub(crate) fn detections_on_source(&self, frame: Frame) -> Vec<Detection> {
        on_source(&self.detections, frame)
    }

    pub(crate) fn masks_on_source(&self, frame: Frame) -> impl Iterator<Item = Runs> {
        self.masks.iter().map(move |mask| mask.paste(|xyxy| frame.to_source_plane(xyxy), frame.source()))
    }
}

//! Images that are decoded already, on their way to a detector and back.

use std::path::Path;
use std::sync::Arc;

use anybatch_dataset::mask::Runs;
use anybatch_dataset::{Sample, Size, Split};
use anybatch_loader::{Fitted, Frame};
use anybatch_metrics::Detection;
use anybatch_recipe::Recipe;

use crate::backend::{Images, Prediction};
use crate::data::Preprocessing;
use crate::tasks::task_of;

/// One image's objects in its own pixels, best first. There is a mask for each, or for none.
pub struct Found {
    pub size: Size,
    pub detections: Vec<Detection>,
    pub masks: Vec<Runs>,
}

impl Found {
    pub(super) fn new(prediction: &Prediction, frame: Frame) -> Self {
        let (size, detections) = (frame.source(), prediction.detections_on_source(frame));
        Self { size, detections, masks: prediction.masks_on_source(frame).collect() }
    }
}

/// A split that stands for any images of this size.
pub(super) fn of_size(size: Size) -> Split {
    [Sample::new(Path::new(""), size, &[])].into_iter().collect()
}

/// As for a dataset of only this size, so that what is found in an image does not depend on the others.
pub(crate) fn input_for(recipe: &Recipe, size: Size) -> Preprocessing {
    task_of(recipe).evaluation_input(recipe, &of_size(size))
}

/// A batch of images of one size.
pub struct Prepared {
    pub images: Arc<Images>,
    frame: Frame,
}

impl Prepared {
    pub(crate) fn new(recipe: &Recipe, fitted: &[Fitted]) -> Self {
        let frame = fitted[0].frame;
        let images = input_for(recipe, frame.source()).images_of(fitted);
        Self { images: Arc::new(Images { best_class_only: recipe.spec.nms.best_class_only, ..images }), frame }
    }

    /// For any of the images.
    pub fn found(&self, prediction: &Prediction) -> Found {
        Found::new(prediction, self.frame)
    }
}

//! COCO's statistics for boxes, and for masks.

use anybatch_dataset::Sample;
use anybatch_loader::Frame;

use crate::backend::{Images, Prediction};
use crate::events::{ObjectScores, Scores};
use crate::tasks::Evaluator;

/// A predicted mask as runs: a few spans in each of a thousand columns.
const MASK_BYTES: u64 = 64 << 10;

pub(super) struct CocoEvaluator {
    classes: Vec<String>,
    boxes: anybatch_metrics::Evaluator,
    masks: Option<anybatch_metrics::Evaluator>,
}

impl CocoEvaluator {
    pub(super) fn new(classes: &[String], has_masks: bool) -> Self {
        let empty = || anybatch_metrics::Evaluator::new(classes.len());
        Self { classes: classes.to_vec(), boxes: empty(), masks: has_masks.then(empty) }
    }

    pub(super) fn memory_bytes(images: usize, max_det: usize, classes: usize, has_masks: bool, copies: u64) -> u64 {
        let each = copies * anybatch_metrics::Evaluator::memory_bytes(images, max_det, classes);
        each + if has_masks { each + max_det as u64 * MASK_BYTES } else { 0 }
    }
}

impl Evaluator for CocoEvaluator {
    fn add(&mut self, sample: Sample<'_>, frame: Frame, _: &Images, _: usize, prediction: &Prediction) {
        let found = prediction.detections_on_source(frame);
        self.boxes.add(sample.objects, &found);
        if let Some(masks) = &mut self.masks {
            masks.add_masks(sample, found.into_iter().zip(prediction.masks_on_source(frame, sample.size)));
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(&(&self.boxes, &self.masks)).expect("an evaluator is numbers")
    }

    fn append(&mut self, message: &[u8]) -> postcard::Result<()> {
        let (boxes, masks): (_, Option<_>) = postcard::from_bytes(message)?;
        self.boxes.append(boxes);
        self.masks.iter_mut().zip(masks).for_each(|(own, other)| own.append(other));
        Ok(())
    }

    fn finish(self: Box<Self>) -> Scores {
        let (boxes, masks) = (self.boxes.finish(), self.masks.map(anybatch_metrics::Evaluator::finish));
        Scores::Objects(Box::new(ObjectScores { classes: self.classes, boxes, masks }))
    }
}

//! Scores a model on a split.

use std::cell::OnceCell;
use std::sync::Arc;

use anybatch_dataset::Split;
use anybatch_loader::{Appetite, Augment, Loader, Reuse};
use anybatch_metrics::{Detection, Evaluator};

use crate::framing::Framing;
use crate::recipe::Recipe;
use crate::{Backend, Error, Event, Images, Observer, Result, Scores};

/// A predicted mask as runs: a few spans in each of a thousand columns.
const MASK_BYTES: u64 = 64 << 10;

pub(crate) struct Evaluation<'a> {
    recipe: &'a Recipe,
    pub(crate) split: Arc<Split>,
    pub(crate) framing: Framing,
    appetite: OnceCell<Appetite>,
}

impl<'a> Evaluation<'a> {
    pub(crate) fn new(recipe: &'a Recipe, split: Arc<Split>) -> Self {
        Self { recipe, framing: Framing::for_evaluation(recipe, &split), split, appetite: OnceCell::new() }
    }

    /// Host memory beside the model's. A larger batch's pixels are a small part of what the planner allows an image.
    pub(crate) fn memory_bytes(&self, threads: usize) -> u64 {
        let config = self.framing.loader(threads.min(self.recipe.batch), threads, 0);
        let appetite = self.appetite.get_or_init(|| Appetite::of(&self.split, &config, &Augment::default()));
        let Recipe { eval, classes, model, .. } = self.recipe;
        let scoring = Evaluator::memory_bytes(self.split.len(), eval.max_det, classes.len());
        let masks = if model.predicts_masks() { scoring + eval.max_det as u64 * MASK_BYTES } else { 0 };
        appetite.bytes(&config, Reuse::default()) + scoring + masks
    }

    pub(crate) fn run(
        &self,
        backend: &mut dyn Backend,
        batch: usize,
        threads: usize,
        observer: &dyn Observer,
    ) -> Result<Scores> {
        let Recipe { classes, model, .. } = self.recipe;
        let mut boxes = Evaluator::new(classes.len());
        let mut masks = model.predicts_masks().then(|| Evaluator::new(classes.len()));
        let (mut done, total) = (0, self.split.len());
        for batch in Loader::evaluation(Arc::clone(&self.split), self.framing.loader(batch, threads, 0)) {
            let mut batch = batch.map_err(|error| Error::Failed(error.to_string()))?;
            let (samples, frames) = (std::mem::take(&mut batch.samples), std::mem::take(&mut batch.frames));
            let predictions = backend.predict(Arc::new(Images::new(batch, self.framing.is_ragged())))?;
            for ((prediction, sample), frame) in predictions.iter().zip(samples).zip(frames) {
                let sample = self.split.sample(sample);
                let on_source = |found: &Detection| Detection { xyxy: frame.to_source(found.xyxy), ..*found };
                let found: Vec<_> = prediction.detections.iter().map(on_source).collect();
                boxes.add(sample.objects, &found);
                if let Some(masks) = &mut masks {
                    let pasted = found.iter().zip(prediction.masks());
                    masks.add_masks(sample, pasted.map(|(&found, mask)| (found, mask.paste(found.xyxy, sample.size))));
                }
                done += 1;
            }
            observer.on(Event::Progress { task: "evaluating", done, total });
        }
        Ok(Scores { classes: classes.clone(), boxes: boxes.finish(), masks: masks.map(Evaluator::finish) })
    }
}

//! Scores a model on a split.

use std::sync::Arc;

use anybatch_dataset::Split;
use anybatch_loader::{Augment, Loader};
use anybatch_metrics::{BoxEvaluator, Detection};

use crate::framing::Framing;
use crate::recipe::Recipe;
use crate::suppress::suppress;
use crate::{Backend, Error, Event, Images, Observer, Result, Scores};

pub(crate) struct Evaluation<'a> {
    recipe: &'a Recipe,
    pub(crate) split: Arc<Split>,
    pub(crate) framing: Framing,
}

impl<'a> Evaluation<'a> {
    pub(crate) fn new(recipe: &'a Recipe, split: Arc<Split>) -> Self {
        Self { recipe, framing: Framing::for_evaluation(recipe, &split), split }
    }

    /// Host memory beside the model's. A larger batch's pixels are a small part of what the planner allows an image.
    pub(crate) fn memory_bytes(&self, threads: usize) -> u64 {
        let config = self.framing.loader(threads.min(self.recipe.batch), threads, 0);
        Loader::memory_bytes(&self.split, &config, &Augment::default())
            + BoxEvaluator::memory_bytes(self.split.len(), self.recipe.eval.max_det, self.recipe.classes.len())
    }

    pub(crate) fn run(
        &self,
        backend: &mut dyn Backend,
        batch: usize,
        threads: usize,
        observer: &dyn Observer,
    ) -> Result<Scores> {
        let Recipe { classes, eval, .. } = self.recipe;
        let mut evaluator = BoxEvaluator::new(classes.len());
        let (mut done, total) = (0, self.split.len());
        for batch in Loader::evaluation(Arc::clone(&self.split), self.framing.loader(batch, threads, 0)) {
            let mut batch = batch.map_err(|error| Error::Failed(error.to_string()))?;
            let (samples, frames) = (std::mem::take(&mut batch.samples), std::mem::take(&mut batch.frames));
            for ((candidates, sample), frame) in
                backend.predict(Arc::new(Images::new(batch, self.framing.is_ragged())))?.iter().zip(samples).zip(frames)
            {
                let kept = suppress(candidates, eval.iou as f32, eval.max_det).into_iter();
                let found: Vec<_> =
                    kept.map(|found| Detection { xyxy: frame.to_source(found.xyxy), ..found }).collect();
                evaluator.add(self.split.sample(sample).objects, &found);
                done += 1;
            }
            observer.on(Event::Progress { task: "evaluating", done, total });
        }
        Ok(Scores { classes: classes.clone(), boxes: evaluator.finish() })
    }
}

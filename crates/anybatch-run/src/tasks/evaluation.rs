//! Scores a model on a split. Each worker takes consecutive samples, so the scores are those of one worker.

use std::cell::OnceCell;
use std::mem::take;
use std::sync::Arc;

use anybatch_core::{Error, Result};
use anybatch_dataset::Split;
use anybatch_loader::{Augment, Loader, LoaderMemory, Reuse, Share};
use anybatch_recipe::Recipe;
use anybatch_report::Figure;

use super::{Evaluator, PREVIEWS, Shown, Task, task_of};
use crate::backend::Model;
use crate::data::Preprocessing;
use crate::distributed::{Collectives, Worker};
use crate::events::{Event, Observer, Scores};
use crate::placement::PlannedModel;

/// Between workers an evaluator is also there as a message: in Python, on its way, and read again.
const COPIES_IN_TRANSIT: u64 = 5;

pub(crate) struct Evaluation<'a> {
    recipe: &'a Recipe,
    task: &'static dyn Task,
    /// This worker's part.
    split: Arc<Split>,
    /// Over all workers.
    pub(crate) samples: usize,
    is_alone: bool,
    pub(crate) input: Preprocessing,
    loader_memory: OnceCell<LoaderMemory>,
}

/// This worker's part of an evaluation.
pub(crate) struct Partial {
    evaluator: Box<dyn Evaluator>,
    /// For the report.
    pub(crate) comparisons: Vec<Vec<Figure>>,
}

impl<'a> Evaluation<'a> {
    pub(crate) fn new(recipe: &'a Recipe, split: Arc<Split>, worker: &Worker) -> Self {
        let task = task_of(recipe);
        let (input, mut split) = (task.evaluation_input(recipe, &split), task.evaluation_samples(split));
        let (samples, is_alone) = (split.len(), worker.ranks == 1);
        if !is_alone {
            let Share { start, end } = Share::even(worker.rank, worker.ranks, samples);
            split = Arc::new((start..end).map(|index| split.sample(index)).collect());
        }
        Self { recipe, task, split, samples, is_alone, input, loader_memory: OnceCell::new() }
    }

    /// Host memory beside the model's. A larger batch's pixels are a small part of what the planner allows an image.
    pub(crate) fn memory_bytes(&self, threads: usize) -> u64 {
        let config = self.input.loader(threads.min(self.recipe.batch), threads, 0);
        let loader = self.loader_memory.get_or_init(|| LoaderMemory::of(&self.split, &config, &Augment::default()));
        let copies = if self.is_alone { 1 } else { COPIES_IN_TRANSIT };
        loader.bytes(&config, Reuse::default())
            + self.task.evaluator_bytes(self.recipe, self.samples, self.input.canvas, copies)
    }

    /// Returns early, with only some of the samples, once `is_interrupted`.
    pub(crate) fn run(
        &self,
        planned: &mut PlannedModel,
        observer: &dyn Observer,
        is_interrupted: &dyn Fn() -> Result<bool>,
    ) -> Result<Partial> {
        planned.infer(observer, |model, batch, threads| {
            let batch = if self.task.predicts_batches() { batch } else { threads.min(self.recipe.batch) };
            let loader = Loader::evaluation(Arc::clone(&self.split), self.input.loader(batch, threads, 0));
            self.predict_all(loader, model, observer, is_interrupted)
        })
    }

    fn predict_all(
        &self,
        loader: Loader,
        model: &mut dyn Model,
        observer: &dyn Observer,
        is_interrupted: &dyn Fn() -> Result<bool>,
    ) -> Result<Partial> {
        let (mut evaluator, mut comparisons, mut done) = (self.task.evaluator(self.recipe), Vec::new(), 0);
        for batch in loader {
            let mut batch = batch.map_err(|error| Error::Failed(error.to_string()))?;
            let (samples, frames) = (take(&mut batch.samples), take(&mut batch.frames));
            let images = &Arc::new(self.input.images(batch));
            for (index, prediction) in model.predict(Arc::clone(images))?.iter().enumerate() {
                let sample = self.split.sample(samples[index]);
                if comparisons.len() < PREVIEWS {
                    let shown = Shown { images, index, sample, classes: &self.recipe.classes };
                    comparisons.push(self.task.compare(shown, prediction));
                }
                evaluator.add(sample, frames[index], images, index, prediction);
            }
            done += samples.len();
            observer.on(Event::Progress { task: "evaluating", done, total: self.split.len() });
            if is_interrupted()? {
                break;
            }
        }
        Ok(Partial { evaluator, comparisons })
    }

    /// Every worker must call it.
    pub(crate) fn finish(&self, own: Partial, collectives: &mut dyn Collectives) -> Result<Scores> {
        if self.is_alone {
            return Ok(own.evaluator.finish());
        }
        let (message, mut whole) = (own.evaluator.to_bytes(), self.task.evaluator(self.recipe));
        drop(own);
        for message in collectives.all_gather(message)? {
            whole
                .append(&message)
                .map_err(|error| Error::Failed(format!("cannot read a worker's scores ({error})")))?;
        }
        Ok(whole.finish())
    }
}

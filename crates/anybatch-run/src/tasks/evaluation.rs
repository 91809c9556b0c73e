//! Scores a model on a split. Each worker takes consecutive samples, so the scores are those of one worker.

use std::cell::OnceCell;
use std::mem::take;
use std::sync::Arc;

use anybatch_core::{Error, Result};
use anybatch_dataset::Split;
use anybatch_loader::{Augment, ImageReader, Loader, LoaderMemory, Reuse, Share};
use anybatch_recipe::Recipe;
use anybatch_report::{DiagnosisSection, Figure};

use super::detection::sliced_bytes;
use super::validation_loss::ValidationLoss;
use super::{Evaluator, Finder, Labelled, PREVIEWS, Shown, Task, gallery, task_of};
use crate::backend::{Images, Model};
use crate::data::Preprocessing;
use crate::distributed::{Collectives, Worker};
use crate::events::{Event, Observer, Scores};
use crate::placement::PlannedModel;

/// Between workers an evaluator is also there as a message: in Python, on its way, and read again.
const COPIES_IN_TRANSIT: u64 = 5;
/// The report has about thirty pictures of up to this many pixels. Each is there twice, at a third of a byte per pixel.
const REPORT_PIXELS: u64 = 1 << 20;
const REPORT_BYTES_A_PIXEL: u64 = 20;

pub(crate) struct Evaluation<'a> {
    recipe: &'a Recipe,
    task: &'static dyn Task,
    /// This worker's part.
    split: Arc<Split>,
    /// All workers' samples, and where this one's begin.
    pub(crate) samples: Arc<Split>,
    first: usize,
    is_alone: bool,
    pub(crate) input: Preprocessing,
    /// One of these is needed. Either reads every image's header.
    loader_memory: OnceCell<LoaderMemory>,
    sliced_bytes: OnceCell<u64>,
}

/// This worker's part of an evaluation.
pub(crate) struct Partial {
    evaluator: Box<dyn Evaluator>,
    loss: ValidationLoss,
    /// For the report.
    pub(crate) comparisons: Vec<Vec<Figure>>,
}

impl<'a> Evaluation<'a> {
    pub(crate) fn new(recipe: &'a Recipe, split: Arc<Split>, worker: &Worker) -> Self {
        let task = task_of(recipe);
        let (input, samples) = (task.evaluation_input(recipe, &split), task.evaluation_samples(split));
        let (Share { start, end }, is_alone) =
            (Share::even(worker.rank, worker.ranks, samples.len()), worker.ranks == 1);
        let split =
            if is_alone { Arc::clone(&samples) } else { Arc::new((start..end).map(|at| samples.sample(at)).collect()) };
        Self {
            recipe,
            task,
            split,
            samples,
            first: start,
            is_alone,
            input,
            loader_memory: OnceCell::new(),
            sliced_bytes: OnceCell::new(),
        }
    }

    /// Host memory beside the model's. A larger batch's pixels are a small part of what the planner allows an image.
    pub(crate) fn memory_bytes(&self, threads: usize) -> u64 {
        let config = self.input.loader(threads.min(self.recipe.batch), threads, 0);
        let loading = if self.recipe.tile.is_some() {
            *self
                .sliced_bytes
                .get_or_init(|| sliced_bytes(self.recipe, &self.split, ImageReader::memory_bytes(&self.split)))
        } else {
            let loader = self.loader_memory.get_or_init(|| LoaderMemory::of(&self.split, &config, &Augment::default()));
            loader.bytes(&config, Reuse::default())
        };
        let copies = if self.is_alone { 1 } else { COPIES_IN_TRANSIT };
        let pictured = self.samples.samples().map(|sample| sample.size.pixels()).max().unwrap_or(0).min(REPORT_PIXELS);
        loading
            + REPORT_BYTES_A_PIXEL * pictured
            + self.task.evaluator_bytes(self.recipe, &self.samples, self.input.canvas, copies)
    }

    /// Returns early, with only some of the samples, once `is_interrupted`. With an `epoch`, as in [`Images`], it also
    /// computes the loss.
    pub(crate) fn run(
        &self,
        planned: &mut PlannedModel,
        epoch: Option<(u64, u64)>,
        observer: &dyn Observer,
        is_interrupted: &dyn Fn() -> Result<bool>,
    ) -> Result<Partial> {
        planned.infer(observer, |model, batch, threads| {
            if self.recipe.tile.is_some() {
                let finder = Finder { recipe: self.recipe, batch, predict: &mut |images| model.predict(images) };
                return self.predict_in_windows(finder, epoch, observer, is_interrupted);
            }
            let batch = if self.task.predicts_batches() { batch } else { threads.min(self.recipe.batch) };
            let loader = Loader::evaluation(Arc::clone(&self.split), self.input.loader(batch, threads, 0));
            self.predict_all(loader, model, epoch, observer, is_interrupted)
        })
    }

    fn predict_in_windows(
        &self,
        mut finder: Finder<'_, '_>,
        epoch: Option<(u64, u64)>,
        observer: &dyn Observer,
        is_interrupted: &dyn Fn() -> Result<bool>,
    ) -> Result<Partial> {
        let (mut evaluator, mut loss) = (self.task.evaluator(self.recipe), ValidationLoss::default());
        let (mut reader, config) = (ImageReader::default(), self.input.loader(1, 1, 0));
        for (index, sample) in self.split.samples().enumerate() {
            let image = reader.read(sample).map_err(|error| Error::Failed(error.to_string()))?;
            let add_loss = &mut |terms: &[_]| loss.add_image(terms);
            let labelled = epoch.map(|epoch| Labelled { sample, number: self.first + index, epoch, add_loss });
            evaluator.add_merged(sample, finder.find_in_windows(image, labelled)?, config.scale(sample.size));
            observer.on(Event::Progress { task: "evaluating", done: index + 1, total: self.split.len() });
            if is_interrupted()? {
                break;
            }
        }
        Ok(Partial { evaluator, loss, comparisons: Vec::new() })
    }

    fn predict_all(
        &self,
        loader: Loader,
        model: &mut dyn Model,
        epoch: Option<(u64, u64)>,
        observer: &dyn Observer,
        is_interrupted: &dyn Fn() -> Result<bool>,
    ) -> Result<Partial> {
        let (mut evaluator, mut comparisons, mut done) = (self.task.evaluator(self.recipe), Vec::new(), 0);
        let mut loss = ValidationLoss::default();
        for batch in loader {
            let mut batch = batch.map_err(|error| Error::Failed(error.to_string()))?;
            let (samples, frames) = (take(&mut batch.samples), take(&mut batch.frames));
            // The loader's seeds follow an image's place in this worker's part.
            let seeds = samples.iter().map(|sample| (self.first + sample) as u64).collect();
            let (wants_loss, epoch) = (epoch.is_some(), epoch.unwrap_or((0, 1)));
            let images = &Arc::new(Images { epoch, seeds, wants_loss, ..self.input.images(batch) });
            for (index, prediction) in model.predict(Arc::clone(images))?.iter().enumerate() {
                let sample = self.split.sample(samples[index]);
                if comparisons.len() < PREVIEWS {
                    let shown = Shown { images, index, sample, classes: &self.recipe.classes };
                    comparisons.push(self.task.compare(shown, prediction));
                }
                evaluator.add(sample, frames[index], images, index, prediction);
                loss.add_image(&prediction.loss);
            }
            done += samples.len();
            observer.on(Event::Progress { task: "evaluating", done, total: self.split.len() });
            if is_interrupted()? {
                break;
            }
        }
        Ok(Partial { evaluator, loss, comparisons })
    }

    /// Every worker must call it. Returns the scores and the loss's terms. `conf` is as for [`Evaluator::finish`].
    pub(crate) fn finish(
        &self,
        own: Partial,
        conf: Option<f64>,
        collectives: &mut dyn Collectives,
    ) -> Result<(Scores, Vec<(String, f64)>)> {
        if self.is_alone {
            return Ok((own.evaluator.finish(&self.samples, conf), own.loss.values()));
        }
        // Not JSON, which cannot hold a loss that is not finite.
        let mut message = postcard::to_stdvec(&own.loss).expect("a loss is names and numbers");
        message.append(&mut own.evaluator.to_bytes());
        drop(own);
        let (mut whole, mut loss) = (self.task.evaluator(self.recipe), ValidationLoss::default());
        for message in collectives.all_gather(message)? {
            let read = postcard::take_from_bytes(&message).and_then(|(part, rest)| {
                loss.append(&part);
                whole.append(rest)
            });
            read.map_err(|error| Error::Failed(format!("cannot read a worker's scores ({error})")))?;
        }
        Ok((whole.finish(&self.samples, conf), loss.values()))
    }

    /// For the report, under the words `subject`. It reads the worst images again.
    pub(crate) fn diagnose(
        &self,
        scores: &Scores,
        subject: String,
        trained_objects: Option<&[u64]>,
    ) -> Option<DiagnosisSection> {
        let Scores::Objects(scores) = scores else { return None };
        let pictures = gallery(scores, |image| (self.samples.sample(image).size, Some(self.samples.sample(image))));
        Some(scores.diagnosed(trained_objects).section(subject, &pictures))
    }
}

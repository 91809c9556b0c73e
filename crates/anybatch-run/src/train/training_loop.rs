//! The training loop.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anybatch_core::{Error, Result};
use anybatch_dataset::{Split, counted};
use anybatch_loader::{LoadError, Loader};
use anybatch_recipe::{Interval, Length, Precision, Recipe, rates};

use super::stopping::Stop;
use crate::backend::{Deferral, Gradient, Images};
use crate::data::Preprocessing;
use crate::distributed::{exchange, hear_leader};
use crate::events::{EvalRow, Event, Observer, StepRow};
use crate::placement::PlannedModel;
use crate::report::Journal;
use crate::store::{BEST, LAST, Progress, RunFolder};
use crate::tasks::{Evaluation, PREVIEWS, Shown, task_of};

/// As in PyTorch's `GradScaler`, the loss scale halves on overflow, and doubles after this many steps without one.
const STEPS_TO_DOUBLE: u64 = 2000;
const SMALLEST_LOSS_SCALE: f64 = 1.0 / 1024.0;
const MOST_SKIPPED_IN_A_ROW: u32 = 5;
/// A wait for data is warned of once it has lasted this long, by when the loader has all the threads that it can use.
const PATIENCE_WITH_DATA: Duration = Duration::from_secs(10);

pub(crate) struct Training<'a> {
    pub(crate) recipe: &'a Recipe,
    pub(crate) length: Length,
    pub(crate) split: &'a Split,
    pub(crate) input: &'a Preprocessing,
    pub(crate) evaluation: &'a Evaluation<'a>,
    pub(crate) eval_every: Interval,
    pub(crate) checkpoint_every: Interval,
    pub(crate) planned: &'a mut PlannedModel,
    /// Only the leader has one.
    pub(crate) folder: Option<RunFolder>,
    pub(crate) observer: &'a dyn Observer,
    pub(crate) journal: &'a Journal<'a>,
    pub(crate) deferral: &'a Deferral<'a>,
}

/// When each was last done.
struct Clocks {
    evaluated: Instant,
    checkpointed: Instant,
}

fn unsaved(step: u64, error: Error) -> Error {
    match error {
        Error::Failed(_) | Error::OutOfMemory(_) => Error::Failed(format!("step {step} was not saved: {error}")),
        _ => error,
    }
}

impl Training<'_> {
    /// `loader` begins with the step after those of `progress`. Returns what stopped the run early, if anything did.
    pub(crate) fn run(mut self, mut loader: Loader, mut progress: Progress) -> Result<Option<Stop>> {
        if self.length.steps == 0 {
            return self.save_weights(LAST).map(|()| None);
        }
        if self.recipe.patience > 0 && (self.eval_every == Interval::Never || self.evaluation.samples.is_empty()) {
            self.observer.on(Event::Warning("--patience has no effect, since this run has no evaluations"));
        }
        let mut clocks = Clocks { evaluated: Instant::now(), checkpointed: Instant::now() };
        let mut stop =
            if progress.owes_evaluation { self.save_and_evaluate(&mut progress, None, &mut clocks)? } else { None };
        let mut has_warned = false;
        while stop.is_none() && progress.step < self.length.steps && !progress.is_out_of_patience(self.recipe) {
            let row = self.step(&mut loader, &mut progress)?;
            self.folder.iter_mut().try_for_each(|folder| folder.record(&row))?;
            self.observer.on(Event::Stepped(&row));
            loader.pause();
            let report = loader.report();
            if !has_warned && report.waited >= PATIENCE_WITH_DATA && report.culprit().is_some() {
                self.observer.on(Event::Trouble(&report.to_string()));
                has_warned = true;
            }
            progress.owes_evaluation =
                !self.evaluation.samples.is_empty() && self.is_due(self.eval_every, row.step, clocks.evaluated);
            stop = self.synchronise(&mut progress)?;
            stop = self.save_and_evaluate(&mut progress, stop, &mut clocks)?;
        }
        let why = match stop {
            Some(Stop::Asked) => Some("a callback raised StopTraining".to_owned()),
            None if progress.step < self.length.steps => Some(format!(
                "early stopping, since the score has not improved and --patience is {}",
                self.recipe.patience
            )),
            _ => None,
        };
        why.inspect(|why| self.observer.on(Event::Fact("stopped", &format!("after step {}: {why}", progress.step))));
        self.observer.on(Event::Fact("loader", &loader.report().to_string()));
        Ok(stop)
    }

    /// Each worker has its own signals, clock and plan. All stop if one must, and evaluate when the leader would.
    fn synchronise(&mut self, progress: &mut Progress) -> Result<Option<Stop>> {
        let own = (
            Stop::requested(self.deferral, self.observer)?,
            progress.owes_evaluation,
            self.planned.active.plan().method(),
        );
        let all = exchange(self.planned.backend.as_mut(), &own)?;
        let stop = all.iter().filter_map(|(stop, ..)| *stop).max();
        progress.owes_evaluation = all[0].1;
        progress.plans = all.into_iter().map(|(.., plan)| plan).collect();
        Ok(stop)
    }

    /// Saves and evaluates, as far as those are due after a step. An interrupted run leaves evaluating to its resume.
    fn save_and_evaluate(
        &mut self,
        progress: &mut Progress,
        mut stop: Option<Stop>,
        clocks: &mut Clocks,
    ) -> Result<Option<Stop>> {
        let ends_epoch = progress.step == self.length.steps || progress.step.is_multiple_of(self.length.steps_an_epoch);
        if ends_epoch || progress.owes_evaluation || stop.is_some() {
            self.save_weights(LAST).map_err(|error| unsaved(progress.step, error))?;
        }
        if progress.owes_evaluation && stop != Some(Stop::Interrupted) {
            stop = self.evaluate(progress)?;
            clocks.evaluated = Instant::now();
        }
        let ends = progress.step == self.length.steps || progress.is_out_of_patience(self.recipe);
        // One that an interrupt left must not stay the newest, or a finished run could be wound back to it.
        let keeps_any = || self.folder.as_ref().is_some_and(|folder| folder.checkpoints.are_kept());
        if stop.is_some()
            || (ends && keeps_any())
            || self.is_due(self.checkpoint_every, progress.step, clocks.checkpointed)
        {
            self.save_checkpoint(progress)?;
            clocks.checkpointed = Instant::now();
        }
        Ok(stop)
    }

    fn save_checkpoint(&mut self, progress: &Progress) -> Result<()> {
        let save = |folder: &RunFolder| folder.save_checkpoint(progress, self.planned.backend.as_mut());
        self.folder.iter().try_for_each(save).map_err(|error| unsaved(progress.step, error))
    }

    /// For a run that is ending with another error, which stays the one that is returned.
    fn save_before_failing(&mut self, progress: &Progress) {
        self.save_checkpoint(progress).unwrap_or_else(|error| self.observer.on(Event::Warning(&error.to_string())));
    }

    fn save_weights(&mut self, name: &str) -> Result<()> {
        self.folder.iter().try_for_each(|folder| folder.save_weights(name, self.planned.backend.as_mut()))
    }

    /// An image that can no longer be read ends the run between two steps, so nothing need be lost.
    fn unreadable(&mut self, error: &LoadError, progress: &Progress) -> Error {
        if progress.step > 0 {
            self.save_before_failing(progress);
        }
        Error::Failed(format!("cannot load {}: {}; put the file back as it was", error.path.display(), error.reason))
    }

    /// As in [`Images`].
    fn epoch_of(&self, step: u64) -> (u64, u64) {
        ((step - 1) / self.length.steps_an_epoch, self.length.epochs())
    }

    fn step(&mut self, loader: &mut Loader, progress: &mut Progress) -> Result<StepRow> {
        let (step, started) = (progress.step + 1, Instant::now());
        let batch = loader.next().expect("the loader has a batch for every step");
        let mut batch = batch.map_err(|error| self.unreadable(&error, progress))?;
        let samples = std::mem::take(&mut batch.samples);
        let rates = rates(self.recipe, self.length, step - 1);
        let mut images = Images { epoch: self.epoch_of(step), ..self.input.images(batch) };
        if !self.recipe.transform.is_empty() {
            images = self.planned.backend.transform(Arc::new(images))?;
        }
        let waited = started.elapsed();
        if self.recipe.spec.needs_group_objects {
            images.all_objects = exchange(self.planned.backend.as_mut(), &images.objects())?.concat();
        }
        let (images, classes) = (Arc::new(images), &self.recipe.classes);
        let preview = |(index, &sample)| {
            task_of(self.recipe).preview(Shown { images: &images, index, sample: self.split.sample(sample), classes })
        };
        self.journal.show_batch(step, || samples.iter().enumerate().take(PREVIEWS).map(preview).collect());
        let Gradient { terms, finite: updated, .. } = self.differentiate(&images, progress)?;
        drop(images);
        if updated {
            self.planned.backend.update(rates)?;
        }

        progress.skipped_in_a_row = if updated { 0 } else { progress.skipped_in_a_row + 1 };
        let may_skip = if self.recipe.precision == Precision::Fp16 { MOST_SKIPPED_IN_A_ROW } else { 0 };
        if progress.skipped_in_a_row > may_skip {
            return Err(self.divergence(step, &terms, samples));
        } else if !updated {
            self.observer.on(Event::Warning(&format!("step {step} overflowed fp16 and was skipped")));
        }
        progress.step = step;
        Ok(StepRow {
            step,
            epoch: step.div_ceil(self.length.steps_an_epoch),
            images: self.recipe.batch,
            loss: terms.iter().map(|(_, value)| value).sum(),
            terms: StepRow::terms(terms),
            lr: rates.lr,
            step_seconds: started.elapsed().saturating_sub(waited).as_secs_f64(),
            data_wait_seconds: waited.as_secs_f64(),
            peak_bytes: self.planned.backend.peak()?,
            strategy: self.planned.active.plan().strategy.to_string(),
            micro_batch: self.planned.active.plan().micro_batch,
            skipped: !updated,
        })
    }

    /// Under fp16, a gradient that overflows is computed again at a lower scale, so the batch is not lost.
    fn differentiate(&mut self, images: &Arc<Images>, progress: &mut Progress) -> Result<Gradient> {
        if self.recipe.precision != Precision::Fp16 {
            return self.planned.differentiate(images, 1.0, self.observer);
        }
        if progress.steps_at_this_scale == STEPS_TO_DOUBLE {
            (progress.loss_scale, progress.steps_at_this_scale) = (progress.loss_scale * 2.0, 0);
        }
        loop {
            let gradient = self.planned.differentiate(images, progress.loss_scale, self.observer)?;
            let scale_is_to_blame = !gradient.finite && gradient.terms.iter().all(|(_, value)| value.is_finite());
            if !scale_is_to_blame || progress.loss_scale <= SMALLEST_LOSS_SCALE {
                progress.steps_at_this_scale += 1;
                return Ok(gradient);
            }
            (progress.loss_scale, progress.steps_at_this_scale) = (progress.loss_scale / 2.0, 0);
        }
    }

    /// All workers come here together.
    fn divergence(&mut self, step: u64, terms: &[(String, f64)], samples: Vec<usize>) -> Error {
        let samples = exchange(self.planned.backend.as_mut(), &samples).map_or(samples, |all| all.concat());
        let culprit = terms.iter().find(|(_, value)| !value.is_finite());
        let what = culprit.map_or("the gradient is not finite".into(), |(name, value)| format!("{name} is {value}"));
        let images: Vec<_> = samples.iter().map(|&index| self.split.sample(index).to_string()).collect();
        Error::Diverged(format!(
            "at step {step}, {what}; lower --lr, lengthen --warmup or raise --precision. The step's images:\n  {}",
            images.join("\n  ")
        ))
    }

    fn is_due(&self, interval: Interval, step: u64, last: Instant) -> bool {
        match interval {
            Interval::Never => false,
            _ if step == self.length.steps => true,
            Interval::Every(span) => step.is_multiple_of(self.length.steps_in(span).max(1)),
            Interval::After(time) => last.elapsed() >= time,
        }
    }

    fn evaluate(&mut self, progress: &mut Progress) -> Result<Option<Stop>> {
        let (step, started) = (progress.step, Instant::now());
        let epoch = Some(self.epoch_of(step));
        let own = self.evaluation.run(self.planned, epoch, self.observer, &|| self.deferral.is_interrupted());
        // Predicting changes nothing, so the steps before a failure can still be kept.
        let mut own = own.inspect_err(|error| {
            if matches!(error, Error::Failed(_)) {
                self.save_before_failing(progress);
            }
        })?;
        if let stop @ Some(Stop::Interrupted) = self.synchronise(progress)? {
            return Ok(stop);
        }
        self.journal.show_comparisons(step, std::mem::take(&mut own.comparisons));
        let (eval, terms) = self.evaluation.finish(own, None, self.planned.backend.as_mut())?;
        let eval_seconds = started.elapsed().as_secs_f64();
        // Workers on different machines may round differently, and all must stop at the same step.
        let score = f64::from_bits(hear_leader(self.planned.backend.as_mut(), &eval.merit().unwrap_or(0.0).to_bits())?);
        let has_risen = progress.best_score.is_none_or(|best| score > best);
        progress.evaluations_without_gain = if has_risen { 0 } else { progress.evaluations_without_gain + 1 };
        // A tie goes to the weights that have trained longer.
        let is_best = progress.best_score.is_none_or(|best| score >= best);
        if is_best {
            self.save_weights(BEST)?;
            progress.best_score = Some(score);
        }
        self.journal.show_diagnosis(is_best, || {
            let weights = if is_best { "the best weights" } else { "not the best weights, but those" };
            let subject = format!(
                "{weights} from step {step}, on {}",
                counted(self.evaluation.samples.len(), "validation image")
            );
            self.evaluation.diagnose(&eval, subject, Some(&self.split.objects_by_class(self.recipe.classes.len())))
        });
        let val_loss = terms.iter().map(|(_, value)| *value).reduce(|sum, value| sum + value);
        let epoch = step.div_ceil(self.length.steps_an_epoch);
        let row = EvalRow { step, epoch, eval, val_loss, val_terms: StepRow::terms(terms), eval_seconds };
        self.folder.iter_mut().try_for_each(|folder| folder.record(&row))?;
        self.observer.on(Event::Evaluated { row: &row, is_best });
        progress.owes_evaluation = false;
        self.synchronise(progress)
    }
}

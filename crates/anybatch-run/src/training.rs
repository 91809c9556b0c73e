//! The training loop.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anybatch_dataset::Split;
use anybatch_loader::Loader;

use crate::checkpoint::Progress;
use crate::evaluate::Evaluation;
use crate::folder::{BEST, LAST, RunFolder};
use crate::placed::Placed;
use crate::recipe::{FORMAT_VERSION, Precision, Recipe, Span};
use crate::schedule::{Length, rates};
use crate::worker::{exchange, hear_leader};
use crate::{Error, EvalRow, Event, Gradient, Images, Observer, Result, StepRow};

/// As PyTorch's `GradScaler`: start here, halve on overflow, and double after this many steps without one.
const FIRST_LOSS_SCALE: f64 = 65_536.0;
const STEPS_TO_DOUBLE: u64 = 2000;
const SMALLEST_LOSS_SCALE: f64 = 1.0 / 1024.0;
const MOST_SKIPPED_IN_A_ROW: u32 = 5;
/// A wait for data is warned of once it has lasted this long, by when the loader has all the threads that it can use.
const PATIENCE_WITH_DATA: Duration = Duration::from_secs(10);

/// How often something happens during a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interval {
    Every(Span),
    After(Duration),
    Never,
}

impl FromStr for Interval {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let minutes = text.strip_suffix("min").and_then(|minutes| minutes.parse::<f64>().ok());
        let time = minutes.and_then(|minutes| Duration::try_from_secs_f64(minutes * 60.0).ok());
        (time.map(Self::After).or(text.parse().ok().filter(|_| text != "0").map(Self::Every)))
            .or((text == "never").then_some(Self::Never))
            .ok_or_else(|| format!("`{text}` is not an interval; write it like 5ep, 500step, 10min or never"))
    }
}

pub(crate) struct Training<'a> {
    pub(crate) recipe: &'a Recipe,
    pub(crate) length: Length,
    pub(crate) split: &'a Split,
    pub(crate) ragged: bool,
    pub(crate) evaluation: &'a Evaluation<'a>,
    pub(crate) eval_every: Interval,
    pub(crate) checkpoint_every: Interval,
    pub(crate) placed: Placed,
    /// Only the leader has one.
    pub(crate) folder: Option<RunFolder>,
    pub(crate) observer: &'a dyn Observer,
}

impl Progress {
    pub(crate) fn at_start(recipe: &Recipe, data: String) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            data,
            step: 0,
            loss_scale: if recipe.precision == Precision::Fp16 { FIRST_LOSS_SCALE } else { 1.0 },
            steps_at_this_scale: 0,
            skipped_in_a_row: 0,
            best_score: None,
            evaluations_without_gain: 0,
            metrics_bytes: 0,
        }
    }

    pub(crate) fn is_out_of_patience(&self, recipe: &Recipe) -> bool {
        recipe.patience > 0 && self.evaluations_without_gain >= recipe.patience
    }
}

impl Training<'_> {
    /// `loader` begins with the step after those of `progress`.
    pub(crate) fn run(mut self, mut loader: Loader, mut progress: Progress) -> Result<()> {
        if self.length.steps == 0 {
            return self.save_weights(LAST);
        }
        if self.recipe.patience > 0 && (self.eval_every == Interval::Never || self.evaluation.images == 0) {
            self.observer.on(Event::Warning("patience counts evaluations, and this run has none"));
        }
        let (mut has_warned, mut evaluated, mut checkpointed) = (false, Instant::now(), Instant::now());
        for step in progress.step + 1..=self.length.steps {
            if progress.is_out_of_patience(self.recipe) {
                let (done, patience) = (progress.step, self.recipe.patience);
                let why = format!("after step {done}: the score has not risen, and patience is {patience}");
                self.observer.on(Event::Fact("stopped", &why));
                break;
            }
            let row = self.step(step, &mut loader, &mut progress)?;
            progress.step = step;
            self.folder.iter_mut().try_for_each(|folder| folder.record(&row))?;
            self.observer.on(Event::Stepped(&row));
            loader.pause();
            let report = loader.report();
            if !has_warned && report.waited >= PATIENCE_WITH_DATA && report.culprit().is_some() {
                self.observer.on(Event::Trouble(&report.to_string()));
                has_warned = true;
            }
            let mut evaluates = self.evaluation.images > 0 && self.is_due(self.eval_every, step, evaluated);
            if matches!(self.eval_every, Interval::After(_)) {
                // Each worker has a clock of its own.
                evaluates = hear_leader(self.placed.backend.as_mut(), &evaluates)?;
            }
            if evaluates || step == self.length.steps || step.is_multiple_of(self.length.steps_an_epoch) {
                self.save_weights(LAST)?;
            }
            if evaluates {
                self.evaluate(&row, &mut progress)?;
                evaluated = Instant::now();
            }
            let ends_early = progress.is_out_of_patience(self.recipe) && self.checkpoint_every != Interval::Never;
            let checkpoints = ends_early || self.is_due(self.checkpoint_every, step, checkpointed);
            if let Some(folder) = self.folder.as_ref().filter(|_| checkpoints) {
                folder.save_checkpoint(&progress, self.placed.backend.as_mut())?;
                checkpointed = Instant::now();
            }
        }
        self.observer.on(Event::Fact("loader", &loader.report().to_string()));
        Ok(())
    }

    fn save_weights(&mut self, name: &str) -> Result<()> {
        self.folder.iter().try_for_each(|folder| folder.save_weights(name, self.placed.backend.as_mut()))
    }

    fn step(&mut self, step: u64, loader: &mut Loader, progress: &mut Progress) -> Result<StepRow> {
        let started = Instant::now();
        let batch = loader.next().expect("the loader has a batch for every step");
        let mut batch = batch.map_err(|error| Error::Failed(error.to_string()))?;
        let waited = started.elapsed();
        let samples = std::mem::take(&mut batch.samples);
        let rates = rates(self.recipe, self.length, step - 1);
        let images = Arc::new(Images::new(batch, self.ragged));
        let Gradient { terms, finite: updated } = self.differentiate(&images, progress)?;
        drop(images);
        if updated {
            self.placed.backend.update(rates)?;
        }

        progress.skipped_in_a_row = if updated { 0 } else { progress.skipped_in_a_row + 1 };
        let may_skip = if self.recipe.precision == Precision::Fp16 { MOST_SKIPPED_IN_A_ROW } else { 0 };
        if progress.skipped_in_a_row > may_skip {
            return Err(self.divergence(step, &terms, samples));
        } else if !updated {
            self.observer.on(Event::Warning(&format!("step {step} overflowed fp16 and was skipped")));
        }
        Ok(StepRow {
            step,
            epoch: step.div_ceil(self.length.steps_an_epoch),
            images: self.recipe.batch,
            loss: terms.iter().map(|(_, value)| value).sum(),
            terms: terms.into_iter().map(|(name, value)| (name, value.into())).collect(),
            lr: rates.lr,
            step_seconds: started.elapsed().saturating_sub(waited).as_secs_f64(),
            data_wait_seconds: waited.as_secs_f64(),
            peak_bytes: self.placed.backend.peak()?,
            strategy: self.placed.fitting.plan().strategy.to_string(),
            micro_batch: self.placed.fitting.plan().micro_batch,
            skipped: !updated,
        })
    }

    /// Under fp16, a gradient that overflows is computed again at a lower scale, so the batch is not lost.
    fn differentiate(&mut self, images: &Arc<Images>, progress: &mut Progress) -> Result<Gradient> {
        if self.recipe.precision != Precision::Fp16 {
            return self.placed.differentiate(images, 1.0, self.observer);
        }
        if progress.steps_at_this_scale == STEPS_TO_DOUBLE {
            (progress.loss_scale, progress.steps_at_this_scale) = (progress.loss_scale * 2.0, 0);
        }
        loop {
            let gradient = self.placed.differentiate(images, progress.loss_scale, self.observer)?;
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
        let samples = exchange(self.placed.backend.as_mut(), &samples).map_or(samples, |all| all.concat());
        let culprit = terms.iter().find(|(_, value)| !value.is_finite());
        let what = culprit.map_or("the gradient is not finite".into(), |(name, value)| format!("{name} is {value}"));
        let images: Vec<_> = samples.iter().map(|&index| self.split.sample(index).to_string()).collect();
        Error::Failed(format!(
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

    fn evaluate(&mut self, after: &StepRow, progress: &mut Progress) -> Result<()> {
        let eval = self.placed.evaluate(self.evaluation, self.observer)?;
        // Workers on different machines may round differently, and all must stop at the same step.
        let score = f64::from_bits(hear_leader(self.placed.backend.as_mut(), &eval.merit().unwrap_or(0.0).to_bits())?);
        let has_risen = progress.best_score.is_none_or(|best| score > best);
        progress.evaluations_without_gain = if has_risen { 0 } else { progress.evaluations_without_gain + 1 };
        // A tie goes to the weights that have trained longer.
        let is_best = progress.best_score.is_none_or(|best| score >= best);
        if is_best {
            self.save_weights(BEST)?;
            progress.best_score = Some(score);
        }
        let row = EvalRow { step: after.step, epoch: after.epoch, eval };
        self.folder.iter_mut().try_for_each(|folder| folder.record(&row))?;
        self.observer.on(Event::Evaluated { row: &row, is_best });
        Ok(())
    }
}

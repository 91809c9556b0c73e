//! The training loop.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anybatch_dataset::Split;
use anybatch_loader::Loader;

use crate::evaluate::Evaluation;
use crate::folder::{BEST, LAST, RunFolder};
use crate::placed::Placed;
use crate::recipe::{Precision, Recipe, Span};
use crate::schedule::{Length, rates};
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
    pub(crate) placed: Placed,
    pub(crate) folder: RunFolder,
    pub(crate) observer: &'a dyn Observer,
}

/// What changes from step to step, beside the model.
struct Progress {
    loss_scale: f64,
    steps_at_this_scale: u64,
    skipped_in_a_row: u32,
    best_ap: Option<f64>,
    last_evaluated: Instant,
}

impl Training<'_> {
    pub(crate) fn run(mut self, mut loader: Loader) -> Result<()> {
        let mut progress = Progress {
            loss_scale: if self.recipe.precision == Precision::Fp16 { FIRST_LOSS_SCALE } else { 1.0 },
            steps_at_this_scale: 0,
            skipped_in_a_row: 0,
            best_ap: None,
            last_evaluated: Instant::now(),
        };
        if self.length.steps == 0 {
            return self.folder.save_weights(LAST, self.placed.backend.as_mut());
        }
        let mut has_warned = false;
        for step in 1..=self.length.steps {
            let row = self.step(step, &mut loader, &mut progress)?;
            self.folder.record(&row)?;
            self.observer.on(Event::Stepped(&row));
            let report = loader.report();
            if !has_warned && report.waited >= PATIENCE_WITH_DATA && report.culprit().is_some() {
                self.observer.on(Event::Warning(&report.to_string()));
                has_warned = true;
            }
            let evaluates = self.evaluation_is_due(step, progress.last_evaluated);
            if evaluates || step == self.length.steps || step.is_multiple_of(self.length.steps_an_epoch) {
                self.folder.save_weights(LAST, self.placed.backend.as_mut())?;
            }
            if evaluates {
                self.evaluate(&row, &mut progress)?;
            }
        }
        self.observer.on(Event::Fact("loader", &loader.report().to_string()));
        Ok(())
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
            return Err(self.divergence(step, &terms, &samples));
        } else if !updated {
            self.observer.on(Event::Warning(&format!("step {step} overflowed fp16 and was skipped")));
        }
        Ok(StepRow {
            step,
            epoch: step.div_ceil(self.length.steps_an_epoch),
            images: samples.len(),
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

    fn divergence(&self, step: u64, terms: &[(String, f64)], samples: &[usize]) -> Error {
        let culprit = terms.iter().find(|(_, value)| !value.is_finite());
        let what = culprit.map_or("the gradient is not finite".into(), |(name, value)| format!("{name} is {value}"));
        let images: Vec<_> = samples.iter().map(|&index| self.split.sample(index).to_string()).collect();
        Error::Failed(format!(
            "at step {step}, {what}; lower --lr, lengthen --warmup or raise --precision. The step's images:\n  {}",
            images.join("\n  ")
        ))
    }

    fn evaluation_is_due(&self, step: u64, last_evaluated: Instant) -> bool {
        !self.evaluation.split.is_empty()
            && match self.eval_every {
                Interval::Never => false,
                _ if step == self.length.steps => true,
                Interval::Every(span) => step.is_multiple_of(self.length.steps_in(span).max(1)),
                Interval::After(time) => last_evaluated.elapsed() >= time,
            }
    }

    fn evaluate(&mut self, after: &StepRow, progress: &mut Progress) -> Result<()> {
        let eval = self.placed.evaluate(self.evaluation, self.observer)?;
        let ap = eval.ap().unwrap_or(0.0);
        // A tie goes to the weights that have trained longer.
        let is_best = progress.best_ap.is_none_or(|best| ap >= best);
        if is_best {
            self.folder.save_weights(BEST, self.placed.backend.as_mut())?;
            progress.best_ap = Some(ap);
        }
        let row = EvalRow { step: after.step, epoch: after.epoch, eval };
        self.folder.record(&row)?;
        self.observer.on(Event::Evaluated { row: &row, is_best });
        progress.last_evaluated = Instant::now();
        Ok(())
    }
}

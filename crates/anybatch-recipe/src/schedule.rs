//! A run's length, its intervals, and the learning rate at each of its steps.

use std::f64::consts::PI;
use std::str::FromStr;
use std::time::Duration;

use crate::recipe::Recipe;
use crate::values::{LrSchedule, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Length {
    pub steps: u64,
    pub steps_an_epoch: u64,
}

impl Length {
    pub fn of(recipe: &Recipe, train_images: usize) -> Self {
        let steps_an_epoch = train_images.div_ceil(recipe.batch).max(1) as u64;
        Self { steps: recipe.steps.unwrap_or(recipe.epochs.unwrap_or(0) * steps_an_epoch), steps_an_epoch }
    }

    pub fn epochs(self) -> u64 {
        self.steps.div_ceil(self.steps_an_epoch)
    }

    pub fn steps_in(self, span: Span) -> u64 {
        match span {
            Span::Epochs(epochs) => (epochs * self.steps_an_epoch as f64).round() as u64,
            Span::Steps(steps) => steps,
            Span::Percent(percent) => (percent / 100.0 * self.steps as f64).round() as u64,
        }
    }
}

/// How often something happens during a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interval {
    Every(Span),
    After(Duration),
    Never,
}

impl FromStr for Interval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let minutes = text.strip_suffix("min").and_then(|minutes| minutes.parse::<f64>().ok());
        let time = minutes.and_then(|minutes| Duration::try_from_secs_f64(minutes * 60.0).ok());
        (time.map(Self::After).or(text.parse().ok().filter(|_| text != "0").map(Self::Every)))
            .or((text == "never").then_some(Self::Never))
            .ok_or_else(|| format!("`{text}` is not an interval; write it like 5ep, 500step, 10min or never"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    pub lr: f64,
    /// Differs from `lr` only during warm-up.
    pub bias_lr: f64,
    pub momentum: f64,
    pub ema_decay: f64,
}

/// `step` counts from 0.
pub fn rates(recipe: &Recipe, length: Length, step: u64) -> Rates {
    // The source tools change the learning rate once per epoch. A run measured in steps may not last one.
    let position = if recipe.epochs.is_some() { step - step % length.steps_an_epoch } else { step };
    let progress = (position as f64 / length.steps_in(recipe.lr_period).max(1) as f64).min(1.0);
    let towards_final = |remaining: f64| recipe.lr_final + (1.0 - recipe.lr_final) * remaining;
    let lr = recipe.lr
        * match recipe.lr_schedule {
            LrSchedule::Constant => 1.0,
            LrSchedule::Linear => towards_final(1.0 - progress),
            LrSchedule::Cosine => towards_final(f64::midpoint(1.0, (PI * progress).cos())),
            LrSchedule::Step => {
                let passed =
                    recipe.lr_milestones.iter().filter(|&&milestone| step >= length.steps_in(milestone).max(1));
                recipe.lr_gamma.powi(passed.count() as i32)
            }
        };
    let warmup = length.steps_in(recipe.warmup);
    let warmed = |from: f64, to: f64| if step < warmup { from + (to - from) * step as f64 / warmup as f64 } else { to };
    let first_lr = lr * recipe.warmup_lr_factor;
    Rates {
        lr: warmed(first_lr, lr),
        bias_lr: warmed(recipe.warmup_bias_lr.max(first_lr), lr),
        momentum: warmed(recipe.warmup_momentum, recipe.momentum),
        ema_decay: recipe.ema_decay * (1.0 - (-((step + 1) as f64) / recipe.ema_ramp).exp()),
    }
}

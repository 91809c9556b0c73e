//! Everything that decides a run's result, and nothing about where it runs. `docs/recipe.md` explains each key.

mod check;
mod choices;
mod defaults;
#[cfg(test)]
mod tests;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anybatch_dataset::Size;
use serde::{Deserialize, Serialize};

pub use self::choices::{AugmentPreset, Choices};
pub use self::defaults::{Facts, Holds};
pub use self::values::{Degradation, Family, ImageSize, LrSchedule, Model, Optimizer, Precision, Span, word};
use crate::{Error, Result};

/// Raised whenever a later release needs to migrate what this one writes.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    pub format_version: u32,
    pub data: PathBuf,
    pub classes: Vec<String>,
    #[serde(default)]
    pub skip_bad: bool,
    pub model: Model,
    pub backbone: Option<String>,
    pub weights: String,
    /// Either this is set, or `min_size` and `max_size` are.
    pub imgsz: Option<ImageSize>,
    pub min_size: Option<Vec<u32>>,
    pub max_size: Option<u32>,
    pub aspect_grouping: Option<bool>,
    pub degradation: Option<Degradation>,
    pub batch: usize,
    pub group: usize,
    /// Exactly one of `epochs` and `steps` is set.
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
    /// Evaluations in a row without a better score that end the run. 0, as in files that lack it, is no limit.
    #[serde(default)]
    pub patience: u32,
    pub seed: u64,
    pub precision: Precision,
    pub freeze: Vec<String>,
    pub optimizer: Optimizer,
    pub lr: f64,
    pub backbone_lr_factor: f64,
    pub momentum: f64,
    pub nesterov: bool,
    pub weight_decay: f64,
    pub decay_norms_and_biases: bool,
    pub clip_norm: f64,
    pub lr_schedule: LrSchedule,
    pub lr_final: f64,
    pub lr_period: Span,
    pub lr_milestones: Vec<Span>,
    pub lr_gamma: f64,
    pub warmup: Span,
    pub warmup_lr_factor: f64,
    pub warmup_momentum: f64,
    pub warmup_bias_lr: f64,
    pub ema_decay: f64,
    pub ema_ramp: f64,
    pub augment: Augment,
    /// The keys are the model's own.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub loss: BTreeMap<String, f64>,
    pub rcnn: Option<Rcnn>,
    pub eval: Option<Eval>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Augment {
    pub mosaic: f64,
    pub close_mosaic: Span,
    pub degrees: f64,
    pub translate: f64,
    pub scale: f64,
    pub shear: f64,
    pub hue: f64,
    pub saturation: f64,
    pub value: f64,
    pub flip: f64,
    pub flip_vertical: f64,
    pub transpose: f64,
    pub photometric: f64,
    pub expand: f64,
    pub expand_max: f64,
    pub crop: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rcnn {
    pub anchor_scale: f64,
    pub freeze_at: u32,
    pub rpn_regions: u32,
    pub rpn_positive_share: f64,
    pub rpn_negative_iou: f64,
    pub rpn_positive_iou: f64,
    pub rpn_nms_iou: f64,
    pub rpn_candidates: u32,
    pub proposals: u32,
    pub roi_regions: u32,
    pub roi_positive_share: f64,
    pub roi_positive_iou: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Eval {
    pub conf: f64,
    pub iou: f64,
    pub max_det: usize,
}

impl Recipe {
    /// A finished run's recipe, as it was written.
    pub fn read(path: &Path) -> Result<Self> {
        let table = choices::read_table(path)?;
        let refuse = |why: String| Error::Refused(format!("{}: {why}", path.display()));
        let recipe: Self = table.try_into().map_err(|error| refuse(check::describe(&error)))?;
        check::ranges(&recipe).map_err(refuse)?;
        Ok(recipe)
    }

    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(|error| Error::Refused(format!("the recipe cannot be written down: {error}")))
    }

    /// With its backbone, if it has a choice of them.
    pub(crate) fn model_name(&self) -> String {
        let model = word(self.model);
        self.backbone.as_ref().map_or_else(|| model.clone(), |backbone| format!("{model} on {backbone}"))
    }

    /// What `imgsz` fits images inside, if it is one size.
    pub(crate) fn size_limit(&self) -> Option<Size> {
        self.imgsz?.limit()
    }

    /// The keys in which `other` differs, with both values. Where the data lies is not one of them.
    pub(crate) fn differences(&self, other: &Self) -> Vec<String> {
        let [own, other] =
            [self, other].map(|recipe| choices::flatten(toml::Table::try_from(recipe).unwrap_or_default()));
        let shown = |value: Option<&toml::Value>| value.map_or("unset".into(), ToString::to_string);
        let keys: BTreeSet<_> = own.keys().chain(other.keys()).filter(|key| *key != "data").collect();
        let mut differing: Vec<_> = keys.into_iter().filter(|key| own.get(*key) != other.get(*key)).collect();
        // Most defaults follow from the model.
        if own.get("model") != other.get("model") {
            differing.retain(|key| *key == "model");
        }
        differing
            .into_iter()
            .map(|key| format!("{key} is {}, not {}", shown(own.get(key)), shown(other.get(key))))
            .collect()
    }

    /// With `other`'s length and patience, as far as those let the run go on longer.
    pub(crate) fn lengthened_to(&self, other: &Self) -> Self {
        let longer = |own: Option<u64>, other: Option<u64>| own.map(|own| own.max(other.unwrap_or(0)));
        let patience = if self.patience == 0 || other.patience == 0 { 0 } else { self.patience.max(other.patience) };
        Self {
            patience,
            epochs: longer(self.epochs, other.epochs),
            steps: longer(self.steps, other.steps),
            ..self.clone()
        }
    }

    /// The most regions of an image that the mask head trains on. Few objects can attract that many proposals.
    pub(crate) fn most_masks(&self) -> usize {
        let rcnn = self.rcnn.as_ref().filter(|_| self.model.predicts_masks());
        rcnn.map_or(0, |rcnn| (f64::from(rcnn.roi_regions) * rcnn.roi_positive_share) as usize)
    }

    pub(crate) fn loader_augment(&self, mosaic_until_step: u64) -> anybatch_loader::Augment {
        let Augment { mosaic, degrees, translate, scale, shear, hue, saturation, value, .. } = self.augment;
        let Augment { flip, flip_vertical, transpose, photometric, expand, expand_max, crop, .. } = self.augment;
        anybatch_loader::Augment {
            mosaic,
            mosaic_until_step,
            degrees,
            translate,
            scale,
            shear,
            hue,
            saturation,
            value,
            flip,
            flip_vertical,
            transpose,
            photometric,
            expand,
            expand_max,
            crop,
        }
    }
}

//! A run's model, as `eval`, `predict` and a predictor choose it.

use std::path::PathBuf;

use anybatch_core::{Error, Result};
use anybatch_metrics::DEFAULT_CONF;
use anybatch_recipe::{Eval, ImageSize, ModelCode, Recipe, Resize};

use crate::data::PixelChoices;
use crate::events::{Event, Observer};
use crate::store::trained::{self, WhichWeights};

#[derive(Clone, Debug, Default)]
pub struct TrainedModel {
    pub run: PathBuf,
    pub weights: WhichWeights,
    /// In place of the run's own.
    pub imgsz: Option<ImageSize>,
    pub pixels: PixelChoices,
    pub trusts_code: bool,
}

impl TrainedModel {
    pub fn recipe(&self, code: &dyn ModelCode, observer: &dyn Observer) -> Result<Recipe> {
        let mut recipe = trained::recipe_of(&self.run, self.weights, self.trusts_code, code, observer)?;
        self.pixels.apply(&mut recipe)?;
        let Some(imgsz) = self.imgsz else { return Ok(recipe) };
        if recipe.spec.task.has_clips() {
            return Err(Error::Refused(format!(
                "{} takes frames at their own size; leave out --imgsz",
                recipe.model_name()
            )));
        }
        let stretched = recipe.size_limit().filter(|_| recipe.spec.input.resize == Resize::Stretch);
        if let Some(size) = stretched.filter(|&size| Some(size) != imgsz.limit()) {
            observer
                .on(Event::Warning(&format!("the model has only seen images of {size}, and may do badly at {imgsz}")));
        }
        recipe.at_size(imgsz)
    }
}

/// Which detections a user wants to see. `None` is the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Thresholds {
    pub conf: Option<f64>,
    pub iou: Option<f64>,
    pub max_det: Option<usize>,
}

impl Thresholds {
    pub(crate) fn apply(self, recipe: &mut Recipe) -> Result<()> {
        let (Self { conf, iou, max_det }, model) = (self, recipe.model_name());
        if iou.is_some() && !recipe.spec.nms.enabled {
            return Err(Error::Refused(format!("--iou is the IoU threshold of NMS, and {model} has no NMS")));
        } else if let Some(eval) = &mut recipe.eval {
            let (iou, max_det) = (iou.unwrap_or(eval.iou), max_det.unwrap_or(eval.max_det));
            *eval = Eval { conf: conf.unwrap_or(DEFAULT_CONF), iou, max_det, ..*eval };
        } else if conf.or(iou).is_some() || max_det.is_some() {
            return Err(Error::Refused(format!("{model} detects no objects; leave out --conf, --iou and --max-det")));
        }
        recipe.check()
    }
}

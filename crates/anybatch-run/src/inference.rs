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
    pub tiles: TileChoices,
    pub pixels: PixelChoices,
    pub trusts_code: bool,
}

/// In place of a run's own.
#[derive(Clone, Debug, Default)]
pub struct TileChoices {
    /// A size, or `none`.
    pub size: Option<String>,
    pub overlap: Option<f64>,
    pub whole: bool,
}

impl TrainedModel {
    pub fn recipe(&self, code: &dyn ModelCode, observer: &dyn Observer) -> Result<Recipe> {
        let mut recipe = trained::recipe_of(&self.run, self.weights, self.trusts_code, code, observer)?;
        self.pixels.apply(&mut recipe)?;
        let TileChoices { size, overlap, whole } = &self.tiles;
        (recipe.tile_overlap, recipe.tile_whole) =
            (overlap.unwrap_or(recipe.tile_overlap), *whole || recipe.tile_whole);
        let tile = size.as_deref().map(|size| if size == "none" { Ok(ImageSize::Native) } else { size.parse() });
        let tile = tile.transpose().map_err(|why| Error::Refused(format!("--tile: {why}")))?;
        if self.imgsz.is_some() && recipe.spec.task.has_clips() {
            return Err(Error::Refused(format!(
                "{} takes frames at their own size; leave out --imgsz",
                recipe.model_name()
            )));
        }
        let recipe = recipe.resized(self.imgsz, tile)?;
        if recipe.tile.is_none() && (overlap.is_some() || *whole) {
            return Err(Error::Refused(
                "--tile-overlap and --tile-whole are for windows; add --tile, such as --tile 640".into(),
            ));
        }
        let stretched = recipe.trained_size.filter(|_| recipe.spec.input.resize == Resize::Stretch);
        if let Some(size) = stretched.filter(|&size| Some(size) != recipe.size_limit()) {
            observer.on(Event::Warning(&format!(
                "the model has only seen images of {size}, and may do badly at another size"
            )));
        }
        Ok(recipe)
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
        if let Some((name, value)) = [("conf", conf), ("iou", iou)]
            .into_iter()
            .find_map(|(name, value)| Some((name, value.filter(|value| !(0.0..=1.0).contains(value))?)))
        {
            return Err(Error::Refused(format!("{name} is {value}; it must be from 0 to 1")));
        }
        recipe.is_max_det_per_window = max_det.is_none();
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

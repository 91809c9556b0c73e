//! What surrounds a detector that a program calls on images in memory. It plans nothing, and writes nothing.

use std::path::Path;

use anybatch_core::{Error, Result};
use anybatch_dataset::Size;
use anybatch_loader::{Decoded, Fitted, ImageReader};
use anybatch_media::Picture;
use anybatch_recipe::{ModelCode, Recipe};

use crate::events::Observer;
use crate::inference::{Thresholds, TrainedModel};
use crate::tasks::{Prepared, input_for};

pub enum PredictorInput<'a> {
    File(&'a Path),
    Rgb(&'a [u8], Size),
}

pub struct Predictor {
    pub recipe: Recipe,
}

impl Predictor {
    pub fn open(
        model: &TrainedModel,
        thresholds: Thresholds,
        code: &dyn ModelCode,
        observer: &dyn Observer,
    ) -> Result<Self> {
        let mut recipe = model.recipe(code, observer)?;
        if recipe.eval.is_none() {
            return Err(Error::Refused(format!("{} detects no objects; use `predict`", recipe.model_name())));
        }
        thresholds.apply(&mut recipe).map(|()| Self { recipe })
    }

    fn fit(&self, input: &PredictorInput<'_>) -> Result<Fitted> {
        let fit = |image: Decoded<'_>| input_for(&self.recipe, image.size()).fit(image);
        match *input {
            PredictorInput::Rgb(rgb, size) => Ok(fit(Decoded::of_rgb(rgb, size))),
            PredictorInput::File(path) => {
                let mut picture = Picture::open(path)?;
                picture.channels = self.recipe.channels();
                let unreadable =
                    |reason| Error::Refused(format!("cannot read {}: {reason}; replace it", path.display()));
                ImageReader::default().read(picture.sample()).map(fit).map_err(|error| unreadable(error.reason))
            }
        }
    }

    /// One batch for each stretch of images of one size.
    pub fn prepare(&self, inputs: &[PredictorInput<'_>]) -> Result<Vec<Prepared>> {
        let fitted = inputs.iter().map(|input| self.fit(input)).collect::<Result<Vec<_>>>()?;
        let alike = fitted.chunk_by(|one, next| one.frame.source() == next.frame.source());
        Ok(alike.map(|fitted| Prepared::new(&self.recipe, fitted)).collect())
    }
}

//! What surrounds a detector that a program calls on images in memory. It plans nothing, and writes nothing.

use std::path::Path;

use anybatch_core::{Error, Result};
use anybatch_dataset::Size;
use anybatch_loader::{Decoded, ImageReader};
use anybatch_media::Picture;
use anybatch_recipe::{ModelCode, Recipe};

use crate::events::Observer;
use crate::inference::{Thresholds, TrainedModel};
use crate::tasks::{Finder, Found, Predict};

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

    fn decode<'a>(&self, input: &PredictorInput<'a>, reader: &'a mut ImageReader) -> Result<Decoded<'a>> {
        let path = match *input {
            PredictorInput::Rgb(rgb, size) => return Ok(Decoded::of_rgb(rgb, size)),
            PredictorInput::File(path) => path,
        };
        let refused = |why: &str| Error::Refused(format!("cannot read {}: {why}", path.display()));
        if !path.is_file() {
            return Err(refused(if path.is_dir() {
                "it is a folder; give a list of its images"
            } else {
                "there is no such file"
            }));
        }
        let mut picture = Picture::open(path)?;
        picture.channels = self.recipe.channels();
        reader.read(picture.sample()).map_err(|error| refused(&format!("{}; replace it", error.reason)))
    }

    /// `batch` is the most images or windows at once.
    pub fn find(&self, inputs: &[PredictorInput<'_>], batch: usize, predict: &mut Predict<'_>) -> Result<Vec<Found>> {
        let (mut finder, mut found) = (Finder { recipe: &self.recipe, batch, predict }, Vec::new());
        let mut readers: Vec<_> = (0..batch).map(|_| ImageReader::default()).collect();
        // Images that are cut into windows may be huge.
        for few in inputs.chunks(if self.recipe.tile.is_some() { 1 } else { batch }) {
            let images = few.iter().zip(&mut readers).map(|(input, reader)| self.decode(input, reader));
            found.append(&mut finder.find(&images.collect::<Result<Vec<_>>>()?)?);
        }
        Ok(found)
    }
}

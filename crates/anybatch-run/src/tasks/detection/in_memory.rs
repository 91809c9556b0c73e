//! A detector on images that are decoded already: each as a whole, or as overlapping windows.

use std::path::Path;
use std::sync::Arc;
use std::thread;

use anybatch_core::Result;
use anybatch_dataset::mask::Runs;
use anybatch_dataset::{Sample, Size, Split};
use anybatch_loader::{Config, Decoded, Fitted, Frame, Tiles, Window};
use anybatch_metrics::Detection;
use anybatch_recipe::Recipe;

use super::evaluator::settings;
use super::merge::{Seen, merge};
use crate::backend::{Images, LossTerm, Prediction};
use crate::data::Preprocessing;
use crate::tasks::task_of;

/// One image's objects in its own pixels, best first. There is a mask for each, or for none.
pub struct Found {
    pub size: Size,
    pub detections: Vec<Detection>,
    pub masks: Vec<Runs>,
}

impl Found {
    pub(super) fn new(prediction: &Prediction, frame: Frame) -> Self {
        let (size, detections) = (frame.source(), prediction.detections_on_source(frame));
        Self { size, detections, masks: prediction.masks_on_source(frame).collect() }
    }
}

/// A split that stands for any images of this size.
pub(super) fn of_size(size: Size) -> Split {
    [Sample::new(Path::new(""), size, &[])].into_iter().collect()
}

/// As for a dataset of only this size, so that what is found in an image does not depend on the others.
pub(super) fn input_for(recipe: &Recipe, size: Size) -> Preprocessing {
    task_of(recipe).evaluation_input(recipe, &of_size(size))
}

pub type Predict<'a> = dyn FnMut(Arc<Images>) -> Result<Vec<Prediction>> + 'a;

/// For the loss of an image's windows.
pub(crate) struct Labelled<'a> {
    pub(crate) sample: Sample<'a>,
    /// The image's place among all workers'.
    pub(crate) number: usize,
    /// As in [`Images`].
    pub(crate) epoch: (u64, u64),
    pub(crate) add_loss: &'a mut dyn FnMut(&[LossTerm]),
}

pub(crate) struct Finder<'a, 'b> {
    pub(crate) recipe: &'a Recipe,
    /// The most images or windows at once.
    pub(crate) batch: usize,
    pub(crate) predict: &'a mut Predict<'b>,
}

impl Finder<'_, '_> {
    /// `fitted` are of one size.
    fn predict(
        &mut self,
        input: &Preprocessing,
        fitted: &[Fitted],
        change: impl FnOnce(Images) -> Images,
    ) -> Result<Vec<Prediction>> {
        let images = Images { best_class_only: self.recipe.spec.nms.best_class_only, ..input.images_of(fitted) };
        (self.predict)(Arc::new(change(images)))
    }

    pub(crate) fn find(&mut self, images: &[Decoded<'_>]) -> Result<Vec<Found>> {
        let (mut found, batch) = (Vec::new(), self.batch);
        if self.recipe.tile.is_some() {
            return images.iter().map(|&image| self.find_in_windows(image, None)).collect();
        }
        for few in images.chunk_by(|one, next| one.size() == next.size()).flat_map(|alike| alike.chunks(batch)) {
            let input = input_for(self.recipe, few[0].size());
            let config = &input.loader(1, 1, 0);
            let fitted: Vec<_> = thread::scope(|scope| {
                let others: Vec<_> = few[1..].iter().map(|image| scope.spawn(|| image.fitted(config))).collect();
                let others = others.into_iter().map(|own| own.join().expect("resizing does not panic"));
                [few[0].fitted(config)].into_iter().chain(others).collect()
            });
            let predictions = self.predict(&input, &fitted, |images| images)?;
            found.extend(predictions.iter().zip(&fitted).map(|(prediction, own)| Found::new(prediction, own.frame)));
        }
        Ok(found)
    }

    /// The recipe has a tile.
    pub(crate) fn find_in_windows(&mut self, image: Decoded<'_>, mut labelled: Option<Labelled<'_>>) -> Result<Found> {
        let (size, input) = (image.size(), input_for(self.recipe, image.size()));
        let config = input.loader(1, 1, 0);
        let tiles: Tiles = config.tiles.expect("the recipe has a tile");
        let (windows, mut seen) = (tiles.grid(size).windows().collect::<Vec<_>>(), Vec::new());
        for few in windows.chunks(self.batch) {
            let sample = labelled.as_ref().map(|own| own.sample);
            let fitted: Vec<_> = few.iter().map(|&window| image.window(window, &config, sample)).collect();
            let predictions = self.predict(&input, &fitted, |images| match &labelled {
                Some(Labelled { number, epoch, .. }) => {
                    let seeds = (seen.len()..).take(few.len()).map(|window| (number << 32 | window) as u64).collect();
                    Images { seeds, epoch: *epoch, wants_loss: true, ..images }
                }
                None => images,
            })?;
            for ((prediction, own), window) in predictions.iter().zip(&fitted).zip(few) {
                if let Some(labelled) = &mut labelled {
                    (labelled.add_loss)(&prediction.loss);
                }
                seen.push(Seen { window: window.xyxy(), is_overview: false, found: Found::new(prediction, own.frame) });
            }
        }
        if self.recipe.tile_whole && windows.len() > 1 {
            let fitted = [image.fitted(&Config { tiles: None, ..config.clone() })];
            let found = Found::new(&self.predict(&input, &fitted, |images| images)?[0], fitted[0].frame);
            seen.push(Seen { window: Window::whole(size).xyxy(), is_overview: true, found });
        }
        let mut found = merge(seen, size, config.scale(size) as f32);
        let conf = self.recipe.eval.map_or(0.0, |eval| eval.conf as f32);
        let most = if self.recipe.is_max_det_per_window { usize::MAX } else { settings(self.recipe).max_det };
        // The merge may have lowered a score.
        let most = most.min(found.detections.partition_point(|own| own.score > conf));
        found.detections.truncate(most);
        found.masks.truncate(most);
        Ok(found)
    }
}

//! Video super-resolution: from a window of low-resolution frames to the middle frame, upscaled.

mod predict;

use std::sync::Arc;

use anybatch_core::{Error, Result};
use anybatch_dataset::{Clip, Sample, Size, Split};
use anybatch_loader::{Clips, Frame, enlarge, enlarged};
use anybatch_media::Inputs;
use anybatch_metrics::Quality;
use anybatch_recipe::{Degradation, Recipe};
use anybatch_report::{Figure, Thumbnail};

use super::{Evaluator, Found, Needs, Output, Session, Shown, Task};
use crate::backend::{Images, Prediction};
use crate::data::{Data, Preprocessing};
use crate::events::{Event, FrameScores, Observer, Scores};

pub(super) struct SuperResolution;

/// Refuses clips that are too small for this crop, or without one, too small to be scored.
fn check_sizes(split: &Split, crop: Option<Size>) -> Result<()> {
    let least = Quality::LEAST_SIDE.div_ceil(Clip::SCALE);
    let needed = crop.unwrap_or(Size::new(least, least));
    let is_short = |low: Size| low.width < needed.width || low.height < needed.height;
    let Some(clip) = split.samples().find(|sample| is_short(Clip::low_size(sample.size))) else { return Ok(()) };
    let (low, remedy) =
        (Clip::low_size(clip.size), if crop.is_some() { "lower --imgsz" } else { "move it out of the dataset" });
    Err(Error::Refused(format!("the clip of {clip} is {low} at low resolution, and must be {needed}; {remedy}")))
}

/// The true frame, and the low-resolution one after bicubic upscaling.
fn truth_and_bicubic(images: &Images, index: usize) -> (&[u8], Vec<u8>) {
    let (low, truth) = Clips::centre_frames(images.pixels_of(index), images.sizes[index]);
    (truth, enlarge(low, images.sizes[index]))
}

fn figure(shown: Shown<'_>, rgb: &[u8], caption: &str) -> Figure {
    let Size { width, height } = enlarged(shown.images.sizes[shown.index]);
    Thumbnail::of(rgb, [width, height]).into_figure(caption.to_owned(), Vec::new())
}

impl Task for SuperResolution {
    fn check_labels(&self, _: &Data) -> Result<()> {
        Ok(())
    }

    fn check_training(&self, recipe: &Recipe, data: &Data, _: &dyn Observer) -> Result<()> {
        let square = |Size { width, height }| Size::new(width.max(height), width.max(height));
        let crop = recipe.size_limit().map(|crop| if recipe.augment.transpose == 0.0 { crop } else { square(crop) });
        check_sizes(&data.train, crop).and_then(|()| check_sizes(&data.val, None))
    }

    fn check_evaluation(&self, recipe: &mut Recipe, split: &Split, observer: &dyn Observer) -> Result<()> {
        check_sizes(split, None)?;
        let has_files = split.samples().any(|sample| sample.clip.is_some_and(|clip| !clip.low.is_empty()));
        if recipe.degradation == Some(Degradation::Files) && !has_files {
            let warning = "these clips have no LR_bicubic, so the bicubic filter makes their low-resolution frames";
            observer.on(Event::Warning(warning));
            recipe.degradation = Some(Degradation::Bicubic);
        }
        Ok(())
    }

    fn training_input(&self, recipe: &Recipe, _: &Split) -> Preprocessing {
        let crop = recipe.size_limit().expect("the recipe's check requires a crop");
        Preprocessing::of_clips(recipe, crop, Some(crop))
    }

    fn evaluation_input(&self, recipe: &Recipe, split: &Split) -> Preprocessing {
        let largest = split.samples().map(|sample| Clip::low_size(sample.size)).max_by_key(|size| size.pixels());
        Preprocessing::of_clips(recipe, largest.unwrap_or(Size::new(1, 1)), None)
    }

    fn evaluation_samples(&self, split: Arc<Split>) -> Arc<Split> {
        let mut frames = Split::default();
        for sample in split.samples() {
            let Some(clip) = sample.clip else { continue };
            for frame in clip.scored.clone() {
                frames.push(Sample { clip: Some(&Clip { scored: frame..frame + 1, ..clip.clone() }), ..sample });
            }
        }
        Arc::new(frames)
    }

    fn predicts_batches(&self) -> bool {
        false
    }

    fn evaluator(&self, _: &Recipe) -> Box<dyn Evaluator> {
        Box::new(FrameEvaluator(Vec::new()))
    }

    fn evaluator_bytes(&self, _: &Recipe, _: &Split, canvas: Size, _: u64) -> u64 {
        Quality::memory_bytes(enlarged(canvas))
    }

    fn preview(&self, shown @ Shown { images, index, .. }: Shown<'_>) -> Figure {
        figure(shown, Clips::centre_frames(images.pixels_of(index), images.sizes[index]).1, &shown.name())
    }

    fn compare(&self, shown: Shown<'_>, prediction: &Prediction) -> Vec<Figure> {
        let (truth, bicubic) = truth_and_bicubic(shown.images, shown.index);
        let name = shown.name();
        let frames = [(truth, &*name), (&prediction.image, "the model"), (&bicubic, "bicubic")];
        frames.map(|(rgb, caption)| figure(shown, rgb, caption)).into()
    }

    fn prediction_needs(&self, _: &Recipe, inputs: &Inputs, pictures: &Split, _: bool) -> Result<Needs> {
        predict::needs(inputs, pictures)
    }

    fn write_predictions(&self, session: &mut Session<'_>, inputs: &Inputs, _: Output) -> Result<String> {
        predict::run(session, inputs).map(|()| "upscaled".to_owned())
    }
}

/// The model's quality and bicubic's, for each frame.
struct FrameEvaluator(Vec<[Quality; 2]>);

impl Evaluator for FrameEvaluator {
    fn add(&mut self, _: Sample<'_>, _: Frame, images: &Images, index: usize, prediction: &Prediction) {
        let (truth, bicubic) = truth_and_bicubic(images, index);
        self.0.push([&prediction.image, &bicubic].map(|rgb| Quality::of(rgb, truth, enlarged(images.sizes[index]))));
    }

    fn add_merged(&mut self, _: Sample<'_>, _: Found, _: f64) {
        unreachable!("a recipe for clips has no tile");
    }

    fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.0).expect("an evaluator is numbers")
    }

    fn append(&mut self, message: &[u8]) -> postcard::Result<()> {
        postcard::from_bytes(message).map(|mut frames| self.0.append(&mut frames))
    }

    fn finish(self: Box<Self>, _: &Split, _: Option<f64>) -> Scores {
        let mean = |of: fn(&[Quality; 2]) -> f64| self.0.iter().map(of).sum::<f64>() / self.0.len() as f64;
        let (psnr, ssim) = (mean(|[own, _]| own.psnr), mean(|[own, _]| own.ssim));
        let (bicubic_psnr, bicubic_ssim) = (mean(|[_, plain]| plain.psnr), mean(|[_, plain]| plain.ssim));
        Scores::Frames(FrameScores { psnr, ssim, bicubic_psnr, bicubic_ssim })
    }
}

//! Scores a model on a split. Each worker takes consecutive images, so the scores are those of one.

use std::cell::OnceCell;
use std::sync::Arc;

use anybatch_dataset::{Clip, Sample, Split};
use anybatch_loader::{Appetite, Augment, Batch, Clips, Loader, Reuse, Share, enlarge, enlarged};
use anybatch_metrics::{Evaluator, Quality};
use anybatch_report::Figure;
use serde::{Deserialize, Serialize};

use crate::framing::Framing;
use crate::glimpses::{SHOWN, short_name};
use crate::recipe::Recipe;
use crate::{Backend, Error, Event, FrameScores, Images, ObjectScores, Observer, Result, Scores, Worker};

/// A predicted mask as runs: a few spans in each of a thousand columns.
const MASK_BYTES: u64 = 64 << 10;
/// Between workers a tally is also there as a message: in Python, on its way, and read again.
const COPIES_IN_TRANSIT: u64 = 5;

pub(crate) struct Evaluation<'a> {
    recipe: &'a Recipe,
    /// This worker's part. A clip is there once for each frame that is scored.
    split: Arc<Split>,
    /// Over all workers.
    pub(crate) images: usize,
    is_alone: bool,
    pub(crate) framing: Framing,
    appetite: OnceCell<Appetite>,
}

/// What a worker has seen.
#[derive(Serialize, Deserialize)]
pub(crate) struct Tally {
    boxes: Evaluator,
    masks: Evaluator,
    /// The model's and bicubic's, for each frame.
    frames: Vec<[Quality; 2]>,
    /// For the report.
    #[serde(skip)]
    pub(crate) comparisons: Vec<Vec<Figure>>,
}

fn by_frame(split: &Split) -> Split {
    let mut frames = Split::default();
    for sample in split.samples() {
        let Some(clip) = sample.clip else { continue };
        for frame in clip.scored.clone() {
            frames.push(Sample { clip: Some(&Clip { scored: frame..frame + 1, ..clip.clone() }), ..sample });
        }
    }
    frames
}

impl<'a> Evaluation<'a> {
    pub(crate) fn new(recipe: &'a Recipe, split: Arc<Split>, worker: &Worker) -> Self {
        let framing = Framing::for_evaluation(recipe, &split);
        let mut split = if recipe.degradation.is_some() { Arc::new(by_frame(&split)) } else { split };
        let (images, is_alone) = (split.len(), worker.ranks == 1);
        if !is_alone {
            let Share { start, end } = Share::even(worker.rank, worker.ranks, images);
            split = Arc::new((start..end).map(|index| split.sample(index)).collect());
        }
        Self { recipe, split, images, is_alone, framing, appetite: OnceCell::new() }
    }

    /// Host memory beside the model's. A larger batch's pixels are a small part of what the planner allows an image.
    pub(crate) fn memory_bytes(&self, threads: usize) -> u64 {
        let config = self.framing.loader(threads.min(self.recipe.batch), threads, 0);
        let appetite = self.appetite.get_or_init(|| Appetite::of(&self.split, &config, &Augment::default()));
        let Recipe { eval, classes, model, .. } = self.recipe;
        let scoring = eval.as_ref().map_or(Quality::memory_bytes(enlarged(self.framing.canvas)), |eval| {
            let copies = if self.is_alone { 1 } else { COPIES_IN_TRANSIT };
            let tally = copies * Evaluator::memory_bytes(self.images, eval.max_det, classes.len());
            tally + if model.predicts_masks() { tally + eval.max_det as u64 * MASK_BYTES } else { 0 }
        });
        appetite.bytes(&config, Reuse::default()) + scoring
    }

    /// Returns early, with part of the tally, once `is_interrupted`.
    pub(crate) fn run(
        &self,
        backend: &mut dyn Backend,
        batch: usize,
        threads: usize,
        observer: &dyn Observer,
        is_interrupted: &dyn Fn() -> Result<bool>,
    ) -> Result<Tally> {
        let [boxes, masks] = [(); 2].map(|()| Evaluator::new(self.recipe.classes.len()));
        let mut tally = Tally { boxes, masks, frames: Vec::new(), comparisons: Vec::new() };
        let (mut done, total) = (0, self.split.len());
        // Clips are enlarged one at a time, so more of them only keep the loader's threads busy.
        let batch = if self.recipe.degradation.is_some() { threads.min(self.recipe.batch) } else { batch };
        for batch in Loader::evaluation(Arc::clone(&self.split), self.framing.loader(batch, threads, 0)) {
            let batch = batch.map_err(|error| Error::Failed(error.to_string()))?;
            done += batch.samples.len();
            match self.recipe.degradation {
                Some(_) => self.add_frames(batch, backend, &mut tally)?,
                None => self.add_objects(batch, backend, &mut tally)?,
            }
            observer.on(Event::Progress { task: "evaluating", done, total });
            if is_interrupted()? {
                break;
            }
        }
        Ok(tally)
    }

    fn add_objects(&self, mut batch: Batch, backend: &mut dyn Backend, tally: &mut Tally) -> Result<()> {
        let (samples, frames) = (std::mem::take(&mut batch.samples), std::mem::take(&mut batch.frames));
        let (images, classes) = (Arc::new(Images::new(batch, self.framing.is_ragged())), &self.recipe.classes);
        let predictions = backend.predict(Arc::clone(&images))?;
        for (image, ((prediction, sample), frame)) in predictions.iter().zip(samples).zip(frames).enumerate() {
            let sample = self.split.sample(sample);
            if tally.comparisons.len() < SHOWN {
                let truth = images.labelled(image, classes, &short_name(sample));
                tally.comparisons.push(vec![truth, images.predicted(image, classes, prediction)]);
            }
            let found = prediction.on_source(frame);
            tally.boxes.add(sample.objects, &found);
            if self.recipe.model.predicts_masks() {
                let pasted = found.iter().zip(prediction.masks());
                tally
                    .masks
                    .add_masks(sample, pasted.map(|(&found, mask)| (found, mask.paste(found.xyxy, sample.size))));
            }
        }
        Ok(())
    }

    fn add_frames(&self, mut batch: Batch, backend: &mut dyn Backend, tally: &mut Tally) -> Result<()> {
        let samples = std::mem::take(&mut batch.samples);
        let clips = Arc::new(Images::new(batch, false));
        for (clip, found) in backend.enlarge(Arc::clone(&clips))?.into_iter().enumerate() {
            if tally.comparisons.len() < SHOWN {
                tally.comparisons.push(clips.enlargements(clip, &found, &short_name(self.split.sample(samples[clip]))));
            }
            let size = clips.sizes[clip];
            let (small, truth) = Clips::centre_frames(clips.share_of(clip), size);
            tally.frames.push([found, enlarge(small, size)].map(|frame| Quality::of(&frame, truth, enlarged(size))));
        }
        Ok(())
    }

    /// Every worker must call it.
    pub(crate) fn finish(&self, own: Tally, backend: &mut dyn Backend) -> Result<Scores> {
        let Tally { boxes, masks, frames, .. } = if self.is_alone { own } else { own.gather(backend)? };
        if self.recipe.degradation.is_some() {
            let mean = |of: fn(&[Quality; 2]) -> f64| frames.iter().map(of).sum::<f64>() / frames.len() as f64;
            let (psnr, ssim) = (mean(|[own, _]| own.psnr), mean(|[own, _]| own.ssim));
            let (bicubic_psnr, bicubic_ssim) = (mean(|[_, plain]| plain.psnr), mean(|[_, plain]| plain.ssim));
            return Ok(Scores::Frames(FrameScores { psnr, ssim, bicubic_psnr, bicubic_ssim }));
        }
        let (classes, masks) =
            (self.recipe.classes.clone(), self.recipe.model.predicts_masks().then(|| masks.finish()));
        Ok(Scores::Objects(Box::new(ObjectScores { classes, boxes: boxes.finish(), masks })))
    }
}

impl Tally {
    fn gather(self, backend: &mut dyn Backend) -> Result<Self> {
        let message = postcard::to_stdvec(&self).expect("a tally is numbers");
        drop(self);
        let mut tallies = backend.exchange(message)?.into_iter().map(|bytes| {
            postcard::from_bytes::<Self>(&bytes)
                .map_err(|error| Error::Failed(format!("a worker's scores are garbled ({error})")))
        });
        let mut whole = tallies.next().expect("there is a leader")?;
        for tally in tallies {
            let Self { boxes, masks, frames, .. } = tally?;
            whole.boxes.append(boxes);
            whole.masks.append(masks);
            whole.frames.extend(frames);
        }
        Ok(whole)
    }
}

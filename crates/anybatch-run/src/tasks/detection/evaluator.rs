//! COCO's statistics for boxes and for masks, and the diagnosis of the boxes.

use anybatch_dataset::mask::Runs;
use anybatch_dataset::{Sample, Split};
use anybatch_loader::Frame;
use anybatch_metrics::{Detection, Diagnoser, Resizing};
use anybatch_recipe::{Eval, Recipe};
use serde::{Deserialize, Serialize};

use crate::backend::{Images, Prediction, on_source};
use crate::events::{ObjectScores, Scores};
use crate::tasks::{Evaluator, Found};

/// A predicted mask as runs: a few spans in each of a thousand columns.
const MASK_BYTES: u64 = 64 << 10;

/// Each has an evaluator for each of [`limits`].
#[derive(Serialize, Deserialize)]
struct Tallies {
    boxes: Vec<anybatch_metrics::Evaluator>,
    masks: Vec<anybatch_metrics::Evaluator>,
    diagnoser: Diagnoser,
}

pub(super) struct CocoEvaluator {
    classes: Vec<String>,
    floor: f64,
    is_tiled: bool,
    tallies: Tallies,
}

pub(super) fn settings(recipe: &Recipe) -> Eval {
    recipe.eval.expect("a detector's recipe has `eval`")
}

/// On the detections that are scored: the recipe's, and then none if the best weights are chosen without.
fn limits(Eval { max_scored, best_uncapped, .. }: Eval) -> impl Iterator<Item = usize> {
    [max_scored].into_iter().chain(best_uncapped.then_some(usize::MAX))
}

impl CocoEvaluator {
    pub(super) fn new(recipe: &Recipe, has_masks: bool) -> Self {
        let (classes, eval) = (recipe.classes.len(), settings(recipe));
        let empty = || limits(eval).map(|limit| anybatch_metrics::Evaluator::new(classes, limit)).collect();
        let masks = if has_masks { empty() } else { Vec::new() };
        let tallies = Tallies { boxes: empty(), masks, diagnoser: Diagnoser::new(classes) };
        Self { classes: recipe.classes.clone(), floor: eval.conf, is_tiled: recipe.tile.is_some(), tallies }
    }

    fn diagnose(&mut self, sample: Sample<'_>, found: &[Detection], scale: f64) {
        let resizing = Resizing { long_side: sample.size.width.max(sample.size.height), scale: scale as f32 };
        self.tallies.diagnoser.add(sample.objects, found, resizing);
    }

    fn score<Masks: Iterator<Item = Runs>>(
        &mut self,
        sample: Sample<'_>,
        found: &[Detection],
        masks: impl Fn() -> Masks,
    ) {
        for boxes in &mut self.tallies.boxes {
            boxes.add(sample.objects, found);
        }
        for evaluator in &mut self.tallies.masks {
            evaluator.add_masks(sample, found.iter().copied().zip(masks()));
        }
    }

    pub(super) fn memory_bytes(recipe: &Recipe, split: &Split, has_masks: bool, copies: u64) -> u64 {
        let (images, classes, eval @ Eval { max_det, .. }) = (split.len(), recipe.classes.len(), settings(recipe));
        let boxes: u64 =
            limits(eval).map(|limit| anybatch_metrics::Evaluator::memory_bytes(images, max_det, classes, limit)).sum();
        let masks = if has_masks { copies * boxes + max_det as u64 * MASK_BYTES } else { 0 };
        copies * (boxes + Diagnoser::memory_bytes(images, split.objects().len(), max_det, classes)) + masks
    }
}

impl Evaluator for CocoEvaluator {
    fn add(&mut self, sample: Sample<'_>, frame: Frame, _: &Images, _: usize, prediction: &Prediction) {
        let (found, ([across, down], _)) = (prediction.detections_on_source(frame), frame.scale_and_offset());
        let deployed = prediction.deployed.as_ref().map(|deployed| on_source(deployed, frame));
        self.diagnose(sample, deployed.as_ref().unwrap_or(&found), (across * down).sqrt());
        self.score(sample, &found, || prediction.masks_on_source(frame));
    }

    fn add_merged(&mut self, sample: Sample<'_>, Found { detections, masks, .. }: Found, scale: f64) {
        self.diagnose(sample, &detections, scale);
        self.score(sample, &detections, || masks.iter().cloned());
    }

    fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.tallies).expect("an evaluator is numbers")
    }

    fn append(&mut self, message: &[u8]) -> postcard::Result<()> {
        let (own, Tallies { boxes, masks, diagnoser }) = (&mut self.tallies, postcard::from_bytes(message)?);
        let later = boxes.into_iter().chain(masks);
        own.boxes.iter_mut().chain(&mut own.masks).zip(later).for_each(|(own, later)| own.append(later));
        own.diagnoser.append(diagnoser);
        Ok(())
    }

    fn finish(self: Box<Self>, split: &Split, conf: Option<f64>) -> Scores {
        let Tallies { boxes, masks, diagnoser } = self.tallies;
        let [mut boxes, mut masks] = [boxes, masks].map(|all| all.into_iter().map(anybatch_metrics::Evaluator::finish));
        let scored = (boxes.next().expect("there is a limit"), masks.next());
        let uncapped_ap = masks.chain(boxes).find_map(|uncapped| uncapped.stats[0]);
        let name_of = |image| split.sample(image).to_string();
        let scores = ObjectScores::new(self.classes, scored, diagnoser.finish(conf, self.floor), name_of);
        Scores::Objects(Box::new(ObjectScores { uncapped_ap, is_tiled: self.is_tiled, ..scores }))
    }
}

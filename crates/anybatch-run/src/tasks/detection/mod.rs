//! Detection, and with masks, instance segmentation.

mod evaluator;
mod gallery;
mod in_memory;
mod merge;
mod nms;
mod predict;
mod previews;

use std::sync::Arc;

use anybatch_core::{Error, Result};
use anybatch_dataset::{Role, Size, Split, counted};
use anybatch_media::{Ids, Inputs, Results};
use anybatch_recipe::{ImageSize, Recipe, TaskName, default_model};
use anybatch_report::Figure;

use self::evaluator::CocoEvaluator;
pub(crate) use self::gallery::gallery;
pub(crate) use self::in_memory::{Finder, Labelled};
pub use self::in_memory::{Found, Predict};
pub use self::nms::nms;
pub(super) use self::predict::sliced_bytes;
use super::{Evaluator, Needs, Output, Session, Shown, Task};
use crate::backend::Prediction;
use crate::check::sizes;
use crate::data::{Data, Preprocessing};
use crate::events::{Event, Observer};

pub(super) struct Detection {
    pub(super) has_masks: bool,
}

/// A hint when the size asked for is tall and most images are wide, or the reverse.
fn orientation_hint(recipe: &Recipe, split: &Split) -> Option<String> {
    let Some(ImageSize::Inside(size)) = recipe.imgsz else { return None };
    let shape = |size: Size| size.width.cmp(&size.height);
    let turned = split.samples().filter(|sample| shape(sample.size) == shape(size).reverse()).count();
    (shape(size).is_ne() && turned * 2 > split.len()).then(|| {
        format!(
            "--imgsz is width x height, and {turned} of {} images have the other orientation than {size}; did you mean {}?",
            split.len(),
            Size::new(size.height, size.width)
        )
    })
}

impl Task for Detection {
    fn check_labels(&self, data: &Data) -> Result<()> {
        if data.classes.is_empty() {
            return Err(Error::Refused(format!("{} has no classes; label some objects", data.path.display())));
        }
        let has = |role| data.train.objects().iter().any(|object| object.role == role);
        if !has(Role::Ordinary) && (has(Role::Crowd) || has(Role::Difficult)) {
            let mark = if has(Role::Crowd) { "crowds" } else { "difficult" };
            return Err(Error::Refused(format!(
                "{} has no object to train on, since all are marked as {mark}; if they are ordinary objects, pass --train-on {mark}",
                data.path.display()
            )));
        }
        let instead = format!("train --model {}", default_model(TaskName::Detection).name);
        if self.has_masks { data.require_masks(&data.train, &instead) } else { Ok(()) }
    }

    fn check_training(&self, recipe: &Recipe, data: &Data, observer: &dyn Observer) -> Result<()> {
        if self.has_masks && data.val.masks() == 0 && !data.val.is_empty() {
            observer.on(Event::Warning("no validation object has a mask, so box AP chooses the best weights"));
        }
        orientation_hint(recipe, &data.train).inspect(|hint| observer.on(Event::Warning(hint)));
        let config = self.evaluation_input(recipe, &data.train).loader(1, 1, 0);
        let sizes = sizes::by_class(data.train.samples(), data.classes.len(), |size| config.scale(size));
        sizes::advice(&data.classes, &sizes, recipe.tile.is_some())
            .inspect(|advice| observer.on(Event::Fact("note", advice)));
        Ok(())
    }

    fn check_evaluation(&self, _: &mut Recipe, _: &Split, _: &dyn Observer) -> Result<()> {
        Ok(())
    }

    fn training_input(&self, recipe: &Recipe, split: &Split) -> Preprocessing {
        let short_sides = recipe.min_size.clone().unwrap_or_default();
        Preprocessing::of_images(recipe, split, short_sides, recipe.aspect_grouping.unwrap_or(false))
    }

    /// At the largest of the short sides. Images of different shapes are never padded together.
    fn evaluation_input(&self, recipe: &Recipe, split: &Split) -> Preprocessing {
        let largest = recipe.min_size.iter().flatten().copied().max();
        Preprocessing::of_images(recipe, split, largest.into_iter().collect(), true)
    }

    fn evaluation_samples(&self, split: Arc<Split>) -> Arc<Split> {
        split
    }

    fn predicts_batches(&self) -> bool {
        true
    }

    fn evaluator(&self, recipe: &Recipe) -> Box<dyn Evaluator> {
        Box::new(CocoEvaluator::new(recipe, self.has_masks))
    }

    fn evaluator_bytes(&self, recipe: &Recipe, samples: &Split, _: Size, copies: u64) -> u64 {
        CocoEvaluator::memory_bytes(recipe, samples, self.has_masks, copies)
    }

    fn preview(&self, shown: Shown<'_>) -> Figure {
        previews::labelled(shown)
    }

    fn compare(&self, shown: Shown<'_>, prediction: &Prediction) -> Vec<Figure> {
        vec![previews::labelled(shown), previews::predicted(shown, prediction)]
    }

    fn prediction_needs(&self, recipe: &Recipe, inputs: &Inputs, pictures: &Split, draws: bool) -> Result<Needs> {
        Ok(predict::needs(recipe, inputs, pictures, draws))
    }

    fn write_predictions(&self, session: &mut Session<'_>, inputs: &Inputs, output: Output) -> Result<String> {
        let classes = &session.recipe.classes;
        let results = Results::create(session.out, output.ids.unwrap_or_else(|| Ids::numbered(classes)), classes)?;
        let count = predict::run(session, inputs, results, output.draws)?;
        Ok(format!("with {}", counted(count, "detection")))
    }
}

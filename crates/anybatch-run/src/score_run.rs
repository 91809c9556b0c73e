//! `anybatch eval RUN`.

use std::path::Path;
use std::sync::Arc;

use anybatch_dataset::counted;
use anybatch_loader::Reuse;

use crate::data::Data;
use crate::device_setup::{DeviceSetup, Work};
use crate::evaluate::Evaluation;
use crate::framing::check_clips;
use crate::placement::{Feeding, default_threads};
use crate::probe::WorstCase;
use crate::recipe::Degradation;
use crate::{Event, Observer, Placement, Result, Runtime, Scores, trained};

/// Scores a run's best weights, or its last if it has no best, on its own data or on other data with its classes.
pub fn evaluate_run(
    run: &Path,
    data: Option<&Path>,
    split: &str,
    placement: &Placement,
    runtime: &dyn Runtime,
    observer: &dyn Observer,
) -> Result<Scores> {
    let mut recipe = trained::recipe_of(run, observer)?;
    let mut data = Data::open(
        data.unwrap_or(&recipe.data),
        recipe.model.predicts_masks(),
        Some(recipe.degradation.is_some()),
        recipe.skip_bad,
        runtime,
        observer,
    )?;
    if recipe.skip_bad {
        data.decode(default_threads(), runtime, observer)?;
    }
    if data.path == recipe.data {
        data.hold_out(recipe.seed);
    }
    let (name, images) = data.split(split, true)?;
    observer.on(Event::Fact("data", &format!("{} of {name}", counted(images.len(), "image"))));
    check_clips(&recipe, images, false)?;
    let has_files = images.samples().any(|sample| sample.clip.is_some_and(|clip| !clip.low.is_empty()));
    if recipe.degradation == Some(Degradation::Files) && !has_files {
        observer
            .on(Event::Warning("these clips have no LR_bicubic, so their small frames are made by the bicubic filter"));
        recipe.degradation = Some(Degradation::Bicubic);
    }
    let evaluation = Evaluation::new(&recipe, Arc::new(data.renumbered(images, &recipe.classes)?), &placement.worker);

    let worst_case = WorstCase::without_training(evaluation.framing.canvas, evaluation.framing.layers());
    let work = Work { data: images.digest(recipe.model.predicts_masks()).to_string(), ..Work::default() };
    let setup = DeviceSetup::open(placement, work, runtime, observer)?;
    let host_bytes = |feeding: Feeding, _, _| evaluation.memory_bytes(feeding.threads);
    let mut planned = setup.place(&recipe, worst_case, host_bytes, |_, _, _| Reuse::default())?;
    let tally = planned.tally(&evaluation, observer, &|| Ok(false))?;
    evaluation.finish(tally, planned.backend.as_mut())
}

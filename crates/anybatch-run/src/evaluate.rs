//! `anybatch eval RUN`.

use std::path::PathBuf;
use std::sync::Arc;

use anybatch_core::Result;
use anybatch_dataset::counted;
use anybatch_loader::Reuse;

use crate::backend::Runtime;
use crate::data::{Data, PixelChoices};
use crate::events::{Event, Observer, Scores};
use crate::moved;
use crate::placement::{DeviceSetup, Feeding, Placement, Work, WorstCase, default_threads};
use crate::store::trained;
use crate::tasks::{Evaluation, task_of};

#[derive(Clone, Debug)]
pub struct EvalJob {
    pub run: PathBuf,
    /// Other data with the run's classes, in place of its own.
    pub data: Option<PathBuf>,
    pub split: String,
    pub pixels: PixelChoices,
    pub trusts_code: bool,
    pub placement: Placement,
}

/// Scores a run's best weights, or its last if it has no best.
pub fn evaluate_run(job: &EvalJob, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Scores> {
    let mut recipe = trained::recipe_of(&job.run, job.trusts_code, runtime, observer)?;
    job.pixels.apply(&mut recipe)?;
    let (path, task) = (job.data.as_ref().unwrap_or(&recipe.data), recipe.spec.task);
    let mut data = Data::open(path, Some(task), recipe.skip_bad, runtime, observer)
        .map_err(|error| moved::explain_for_eval(error, &job.run, path))?;
    data.follow(&mut recipe, observer);
    if recipe.skip_bad {
        data.decode(default_threads(), runtime, observer)?;
    }
    moved::hold_out_if_own(&mut data, &job.run, &recipe);
    let (name, images) = data.split(&job.split, true)?;
    observer.on(Event::Fact("data", &format!("{} of {name}", counted(images.len(), "image"))));
    task_of(&recipe).check_evaluation(&mut recipe, images, observer)?;
    let split = Arc::new(data.renumbered(images, &recipe.classes)?);
    let evaluation = Evaluation::new(&recipe, split, &job.placement.worker);

    let worst_case = WorstCase::without_training(&recipe, evaluation.input.canvas, evaluation.input.layers());
    let work = Work { data: images.digest(task.has_masks()).to_string(), ..Work::default() };
    let setup = DeviceSetup::open(&job.placement, work, runtime, observer)?;
    let host_bytes = |feeding: Feeding, _, _| evaluation.memory_bytes(feeding.threads);
    let mut planned = setup.place(&recipe, worst_case, host_bytes, |_, _, _| Reuse::default())?;
    let own = evaluation.run(&mut planned, observer, &|| Ok(false))?;
    evaluation.finish(own, planned.backend.as_mut())
}

//! Loads a job's model and plans its step, for `train` and for `plan`.

use std::sync::Arc;

use anybatch_dataset::counted;
use anybatch_loader::{Appetite, Augment, Config, Loader, Stream};
use anybatch_memory::Method;

use crate::data::Data;
use crate::device_setup::{DeviceSetup, Work};
use crate::evaluate::Evaluation;
use crate::framing::{Framing, orientation_hint};
use crate::placement::Feeding;
use crate::planned_model::PlannedModel;
use crate::probe::{WorstCase, most_coverage};
use crate::recipe::{Precision, Recipe, word};
use crate::schedule::Length;
use crate::worker::hear_leader;
use crate::worker_plans::WorkerPlans;
use crate::{Event, Forecast, Job, Observer, Result, Runtime, gpu_precision, pretrained};

fn describe_recipe(recipe: &Recipe, framing: &Framing, length: Length) -> String {
    let Recipe { batch, group, lr, .. } = *recipe;
    let grouping = if group < batch { format!(" in groups of {group}") } else { String::new() };
    let (model, precision, optimizer) = (recipe.model_name(), word(recipe.precision), word(recipe.optimizer));
    let steps = counted(length.steps as usize, "step");
    format!("{model} at {framing}, batch {batch}{grouping}, {precision}, {optimizer} at {lr}, {steps}")
}

/// A job with its model loaded and its step planned.
pub(crate) struct Prepared {
    pub(crate) framing: Framing,
    pub(crate) length: Length,
    augment: Augment,
    pub(crate) planned: PlannedModel,
    pub(crate) forecast: Forecast,
}

impl Prepared {
    /// This worker's batches, from the one after `done` steps.
    pub(crate) fn loader(&self, data: &Data, recipe: &Recipe, done: u64) -> Loader {
        let PlannedModel { share, feeding, ref cache, .. } = self.planned;
        let config = Config { share, ..self.framing.loader(recipe.batch, feeding.threads, feeding.prefetch) };
        let stream = Stream { seed: recipe.seed, shuffled: true, steps: done..self.length.steps };
        Loader::new(Arc::clone(&data.train), config, self.augment.clone(), &stream, cache.clone())
    }
}

/// `stored` are the plans of the leader's checkpoint.
pub(crate) fn prepare(
    job: &Job,
    data: &Data,
    recipe: &Recipe,
    stored: &[Method],
    runtime: &dyn Runtime,
    observer: &dyn Observer,
) -> Result<Prepared> {
    let work = Work { data: data.digest(recipe), eval_every: format!("{:?}", job.eval_every) };
    let setup = DeviceSetup::open(&job.placement, work, runtime, observer)?;
    let (framing, length) = (Framing::for_training(recipe, &data.train), Length::of(recipe, data.train.len()));
    observer.on(Event::Fact("recipe", &describe_recipe(recipe, &framing, length)));
    orientation_hint(recipe, &data.train).inspect(|hint| observer.on(Event::Warning(hint)));
    if recipe.precision == Precision::Tf32 && !job.placement.is_on_gpu() {
        observer.on(Event::Warning("a CPU has no tf32, and computes it as fp32"));
    }
    gpu_precision::warning(recipe.precision, &setup.device.kind, &job.placement.gpus)
        .inspect(|warning| observer.on(Event::Trouble(warning)));

    let augment = recipe.loader_augment(length.steps.saturating_sub(length.steps_in(recipe.augment.close_mosaic)));
    let evaluation = Evaluation::new(recipe, Arc::clone(&data.val), &job.placement.worker);
    let worst_case = WorstCase {
        train_canvas: Some(framing.canvas),
        eval_canvas: evaluation.framing.canvas,
        layers: framing.layers(),
        objects: anybatch_loader::most_objects(&data.train, &augment).max(recipe.most_masks()),
        coverage: most_coverage(&data.train),
    };
    let config =
        |Feeding { threads, prefetch }, share| Config { share, ..framing.loader(recipe.batch, threads, prefetch) };
    let appetite = Appetite::of(&data.train, &framing.loader(recipe.batch, 1, 0), &augment);
    let between_epochs = !job.placement.no_cache && length.steps > length.steps_an_epoch;
    let mut planned = setup.place(
        recipe,
        worst_case,
        |feeding, share, reuse| {
            appetite.bytes(&config(feeding, share), reuse) + evaluation.memory_bytes(feeding.threads)
        },
        |feeding, share, room| appetite.reuse_within(room, &config(feeding, share), between_epochs),
    )?;
    let worker = &job.placement.worker;
    let stored = hear_leader(planned.backend.as_mut(), &stored.to_vec())?;
    if stored.len() == worker.ranks {
        planned.active.keep(&stored[worker.rank]);
        planned.backend.adopt(planned.active.plan())?;
    }
    let workers = (worker.ranks > 1).then(|| WorkerPlans::assemble(&setup.device.name, recipe, &mut planned));
    let half = gpu_precision::half_precision(&job.placement.gpus);
    let forecast = Forecast::new(recipe, &planned.active, length.steps, workers.transpose()?, half);
    Ok(Prepared { framing, length, augment, planned, forecast })
}

/// How [`crate::train`] would run the job.
pub fn plan(job: &Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Forecast> {
    let (data, recipe) = job.open(runtime, observer)?;
    let recipe = pretrained::without_download(&recipe)?;
    let Prepared { length, planned, forecast, .. } = prepare(job, &data, &recipe, &[], runtime, observer)?;
    if let Err(refusal) = job.placement.check_paging(planned.active.plan(), length.steps) {
        observer.on(Event::Trouble(&format!("train would refuse this: {refusal}")));
    }
    Ok(forecast)
}

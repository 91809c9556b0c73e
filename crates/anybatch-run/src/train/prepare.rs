//! Loads a job's model and plans its step, for `train` and for `plan`.

use std::sync::Arc;

use anybatch_core::Result;
use anybatch_dataset::counted;
use anybatch_loader::{Augment, Config, Loader, LoaderMemory, Stream};
use anybatch_memory::Method;
use anybatch_recipe::{Length, Precision, Recipe, word};

use super::Job;
use crate::backend::{Images, Runtime};
use crate::data::{Data, Preprocessing, augmentation};
use crate::distributed::hear_leader;
use crate::events::{Event, Observer};
use crate::placement::{
    DeviceSetup, Feeding, Forecast, PlannedModel, Work, WorkerPlans, WorstCase, gpu_precision, most_coverage,
};
use crate::tasks::{Evaluation, task_of};
use crate::weights;

fn describe_recipe(recipe: &Recipe, input: &Preprocessing, length: Length) -> String {
    let Recipe { batch, group, lr, .. } = *recipe;
    let grouping = if group < batch { format!(" in groups of {group}") } else { String::new() };
    let (model, precision, optimizer) = (recipe.model_name(), word(recipe.precision), word(recipe.optimizer));
    let steps = counted(length.steps as usize, "step");
    format!("{model}, input {input}, batch {batch}{grouping}, {precision}, {optimizer}, learning rate {lr}, {steps}")
}

/// A job with its model loaded and its step planned.
pub(crate) struct Prepared {
    pub(crate) input: Preprocessing,
    pub(crate) length: Length,
    augment: Augment,
    pub(crate) planned: PlannedModel,
    pub(crate) forecast: Forecast,
}

impl Prepared {
    /// This worker's batches, from the one after `done` steps.
    pub(crate) fn loader(&self, data: &Data, recipe: &Recipe, done: u64) -> Loader {
        let PlannedModel { share, feeding, ref cache, .. } = self.planned;
        let config = Config { share, ..self.input.loader(recipe.batch, feeding.threads, feeding.prefetch) };
        let stream = Stream { seed: recipe.seed, shuffled: true, steps: done..self.length.steps };
        Loader::new(Arc::clone(&data.sampled), config, self.augment.clone(), &stream, cache.clone())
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
    let (input, length) =
        (task_of(recipe).training_input(recipe, &data.sampled), Length::of(recipe, data.an_epoch(recipe)));
    observer.on(Event::Fact("recipe", &describe_recipe(recipe, &input, length)));
    if recipe.batch > data.an_epoch(recipe) {
        let (batch, images) = (recipe.batch, counted(data.sampled.len(), "image"));
        observer.on(Event::Fact(
            "note",
            &format!("the batch is {batch} and the data has {images}, so images repeat in a batch"),
        ));
    }
    if recipe.precision == Precision::Tf32 && !job.placement.is_on_gpu() {
        observer.on(Event::Warning("a CPU has no tf32, so the run computes in fp32"));
    }
    gpu_precision::warning(recipe.precision, &setup.device.kind, &job.placement.gpus)
        .inspect(|warning| observer.on(Event::Trouble(warning)));

    let augment = augmentation(recipe, length.steps.saturating_sub(length.steps_in(recipe.augment.close_mosaic)));
    let evaluation = Evaluation::new(recipe, Arc::clone(&data.val), &job.placement.worker);
    let worst_case = WorstCase {
        train_canvas: Some(input.canvas),
        eval_canvas: evaluation.input.canvas,
        layers: input.layers(),
        stride: recipe.probe_stride(),
        objects: anybatch_loader::most_objects(&data.sampled, &input.loader(1, 1, 0), &augment)
            .max(recipe.worst_case_objects()),
        // An object may fill a window, however small a part of its image it is.
        coverage: most_coverage(&data.sampled).max(if recipe.tile.is_some() { 1.0 } else { 0.0 }),
    };
    let config =
        |Feeding { threads, prefetch }, share| Config { share, ..input.loader(recipe.batch, threads, prefetch) };
    let loader_memory = LoaderMemory::of(&data.sampled, &input.loader(recipe.batch, 1, 0), &augment);
    let between_epochs = !job.placement.no_cache && length.steps > length.steps_an_epoch;
    let mut planned = setup.place(
        recipe,
        worst_case,
        |feeding, share, reuse| {
            loader_memory.bytes(&config(feeding, share), reuse) + evaluation.memory_bytes(feeding.threads)
        },
        |feeding, share, room| loader_memory.reuse_within(room, &config(feeding, share), between_epochs),
    )?;
    if !recipe.transform.is_empty() {
        // A faulty transform is refused before the run begins.
        let blank = vec![0; input.canvas.pixels() as usize * 3];
        planned.backend.transform(Arc::new(Images::unlabelled(blank, input.canvas, 1, 1)))?;
    }
    let worker = &job.placement.worker;
    let stored = hear_leader(planned.backend.as_mut(), &stored.to_vec())?;
    if stored.len() == worker.ranks {
        planned.active.keep(&stored[worker.rank]);
        planned.backend.adopt(planned.active.plan())?;
    }
    let workers = (worker.ranks > 1).then(|| WorkerPlans::assemble(&setup.device.name, recipe, &mut planned));
    let half = gpu_precision::half_precision(&job.placement.gpus);
    let forecast = Forecast::new(recipe, &planned.active, length.steps, workers.transpose()?, half);
    Ok(Prepared { input, length, augment, planned, forecast })
}

/// How [`crate::train`] would run the job.
pub fn plan(job: &Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Forecast> {
    let (data, recipe) = job.open(runtime, observer)?;
    let recipe = weights::without_download(&recipe)?;
    let Prepared { length, planned, forecast, .. } = prepare(job, &data, &recipe, &[], runtime, observer)?;
    if let Err(refusal) = job.placement.check_paging(planned.active.plan(), length.steps) {
        observer.on(Event::Trouble(&format!("train would refuse this: {refusal}")));
    }
    Ok(forecast)
}

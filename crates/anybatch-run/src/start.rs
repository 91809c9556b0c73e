//! From a request to a run: everything that can be refused is, in order of how soon that can be known.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anybatch_loader::{Appetite, Augment, Config, Loader, Reuse, Stream};
use anybatch_memory::Method;

use crate::checkpoint::{Checkpoints, Progress};
use crate::crew::Crew;
use crate::data::Data;
use crate::evaluate::Evaluation;
use crate::folder::{self, Destination, RunFolder};
use crate::framing::{Framing, check_clips, orientation_hint};
use crate::journal::Journal;
use crate::placed::Placed;
use crate::placement::{Feeding, default_threads};
use crate::probe::{Hardest, most_coverage};
use crate::recipe::{Choices, Degradation, Facts, Precision, Recipe, word};
use crate::schedule::Length;
use crate::site::Site;
use crate::stopping::{Deferral, Ending};
use crate::training::Training;
use crate::worker::{exchange, hear_leader};
use crate::{
    Backend, Error, Event, Forecast, Interval, Observer, Placement, Result, Runtime, Scores, pretrained, stall, trained,
};

#[derive(Clone, Debug)]
pub struct Job {
    pub data: PathBuf,
    pub choices: Choices,
    pub placement: Placement,
    pub out: Option<PathBuf>,
    pub eval_every: Interval,
    pub checkpoint_every: Interval,
    pub resume: bool,
}

/// A run has stalled once it has been silent for this many predicted steps, and at least this long.
const STALL_STEPS: f64 = 20.0;
const STALL_TIME: Duration = Duration::from_mins(5);

fn resolve(job: &Job, data: &Data) -> Result<Recipe> {
    let facts = Facts {
        data: &data.path,
        classes: &data.classes,
        train_images: data.train.len(),
        holds: data.holds(),
        on_gpu: job.placement.is_on_gpu(),
    };
    let mut recipe = job.choices.resolve(&facts)?;
    pretrained::check(&mut recipe, job.resume || job.placement.worker.restarts)?;
    Ok(recipe)
}

fn describe_recipe(recipe: &Recipe, framing: &Framing, length: Length) -> String {
    let Recipe { batch, group, lr, .. } = *recipe;
    let grouping = if group < batch { format!(" in groups of {group}") } else { String::new() };
    let (model, precision, optimizer) = (word(recipe.model), word(recipe.precision), word(recipe.optimizer));
    let backbone = recipe.backbone.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    let steps = length.steps;
    format!("{model}{backbone} at {framing}, batch {batch}{grouping}, {precision}, {optimizer} at {lr}, {steps} steps")
}

/// A job with its data read, and with nothing that can be refused before PyTorch loads.
fn open(job: &Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<(Data, Recipe)> {
    let Job { choices, placement, .. } = job;
    let mut data =
        Data::open(&job.data, choices.may_want_masks(), choices.wants_clips(), choices.skips_bad(), runtime, observer)?;
    if data.train.is_empty() {
        return Err(Error::Refused(format!("{} has no training images; name a train split", job.data.display())));
    }
    let draft = resolve(job, &data)?;
    if data.classes.is_empty() && draft.degradation.is_none() {
        return Err(Error::Refused(format!("{} has no classes; label some objects", job.data.display())));
    } else if draft.model.predicts_masks() {
        data.require_masks(&data.train, "train --model faster-rcnn")?;
    }
    folder::keep_out_of_dataset(&job.placement.page_folder(), "--page-dir", &data.folders)?;
    data.decode(placement.workers.unwrap_or_else(default_threads), runtime, observer)?;
    match data.hold_out(draft.seed) {
        0 if data.val.is_empty() => observer.on(Event::Warning("with one image, there is none to evaluate on")),
        0 => {}
        held => observer.on(Event::Warning(&format!("there is no val split, so {held} training images are held out"))),
    }
    // A schedule's defaults depend on the images that are left.
    let recipe = resolve(job, &data)?;
    check_clips(&recipe, &data.train, true).and(check_clips(&recipe, &data.val, false))?;
    if recipe.model.predicts_masks() && data.val.masks() == 0 && !data.val.is_empty() {
        observer.on(Event::Warning("no validation object has a mask, so box AP chooses the best weights"));
    }
    observer.on(Event::Fact("data", &data.describe()));
    Ok((data, recipe))
}

/// A job with its model loaded and its step planned.
struct Prepared {
    framing: Framing,
    length: Length,
    augment: Augment,
    placed: Placed,
    forecast: Forecast,
}

/// `stored` are the plans of the leader's checkpoint.
fn prepare(
    job: &Job,
    data: &Data,
    recipe: &Recipe,
    stored: &Vec<Method>,
    runtime: &dyn Runtime,
    observer: &dyn Observer,
) -> Result<Prepared> {
    let site = Site::open(&job.placement, format!("{} {:?}", data.digest(), job.eval_every), runtime, observer)?;
    let (framing, length) = (Framing::for_training(recipe, &data.train), Length::of(recipe, data.train.len()));
    observer.on(Event::Fact("recipe", &describe_recipe(recipe, &framing, length)));
    orientation_hint(recipe, &data.train).inspect(|hint| observer.on(Event::Warning(hint)));
    if recipe.precision == Precision::Tf32 && !job.placement.is_on_gpu() {
        observer.on(Event::Warning("a CPU has no tf32, and computes it as fp32"));
    }

    let augment = recipe.loader_augment(length.steps.saturating_sub(length.steps_in(recipe.augment.close_mosaic)));
    let evaluation = Evaluation::new(recipe, Arc::clone(&data.val), &job.placement.worker);
    let hardest = Hardest {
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
    let mut placed = site.place(
        recipe,
        hardest,
        |feeding, share, reuse| {
            appetite.bytes(&config(feeding, share), reuse) + evaluation.memory_bytes(feeding.threads)
        },
        |feeding, share, room| appetite.reuse_within(room, &config(feeding, share), between_epochs),
    )?;
    let (stored, worker) = (hear_leader(placed.backend.as_mut(), stored)?, &job.placement.worker);
    if stored.len() == worker.ranks {
        placed.fitting.keep(&stored[worker.rank]);
        placed.backend.adopt(placed.fitting.plan())?;
    }
    let crew = (job.placement.worker.ranks > 1).then(|| Crew::assemble(&site.device.name, recipe, &mut placed));
    let forecast = Forecast::new(recipe, &placed.fitting, length.steps, crew.transpose()?);
    Ok(Prepared { framing, length, augment, placed, forecast })
}

/// How [`train`] would run the job.
pub fn plan(job: &Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Forecast> {
    let (data, recipe) = open(job, runtime, observer)?;
    let recipe = pretrained::without_download(&recipe)?;
    let Prepared { length, placed, forecast, .. } = prepare(job, &data, &recipe, &Vec::new(), runtime, observer)?;
    if let Err(refusal) = job.placement.check_paging(placed.fitting.plan(), length.steps) {
        observer.on(Event::Trouble(&format!("train would refuse this: {refusal}")));
    }
    Ok(forecast)
}

/// Trains, and returns the run folder.
pub fn train(job: &Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<PathBuf> {
    let journal = &Journal::new(observer);
    let observer: &dyn Observer = journal;
    let ((data, recipe), worker) = (open(job, runtime, observer)?, &job.placement.worker);
    let (steps, digest) = (Length::of(&recipe, data.train.len()).steps, data.digest());
    let destination =
        worker.leads().then(|| folder::choose(job, &recipe, steps, &digest, &data.folders)).transpose()?;
    let newest = || destination.as_ref().and_then(Destination::newest_checkpoint);
    let run = destination.as_ref().map(|own| &own.path).or(job.out.as_ref());
    let stand_in = run.filter(|run| Checkpoints::of(run).newest().is_some()).map(|run| run.join(folder::LAST));
    let loaded = pretrained::for_training(&recipe, stand_in.filter(|file| file.exists()), runtime, observer)?;
    let plans = newest().map(|own| own.plans);
    let Prepared { framing, length, augment, mut placed, forecast } =
        prepare(job, &data, &loaded, &plans.unwrap_or_default(), runtime, observer)?;
    for (heading, text) in forecast.lines() {
        observer.on(Event::Fact(heading, &text));
    }
    job.placement.check_paging(placed.fitting.plan(), steps.saturating_sub(newest().map_or(0, |own| own.step)))?;
    // Once all have come this far, none will refuse.
    let out =
        hear_leader(placed.backend.as_mut(), &destination.as_ref().map(|own| own.path.to_string_lossy().into_owned()))?;
    let out = destination.as_ref().map_or_else(|| out.unwrap_or_default().into(), |own| own.path.clone());

    let keeps_checkpoints = job.checkpoint_every != Interval::Never;
    if let Some(shorter) = destination.as_ref().and_then(|own| own.outgrown_length(&recipe)) {
        observer.on(Event::Warning(&format!("the run had {shorter}; from here on, its schedule is the longer run's")));
    }
    let folder = destination.as_ref().map(|own| RunFolder::open(own, &recipe, keeps_checkpoints)).transpose()?;
    let progress = take_up(folder.as_ref(), Progress::at_start(&recipe, digest), placed.backend.as_mut(), observer)?;
    let resumed = if progress.step > 0 { format!(", resumed after step {}", progress.step) } else { String::new() };
    observer.on(Event::Fact("run", &format!("{}{resumed}", out.display())));
    if let Some(folder) = &folder {
        journal.open(&folder.path, recipe.to_toml()?, progress.step);
    }
    observer.on(Event::Started {
        done: progress.step,
        steps,
        epochs: length.epochs(),
        budget: placed.fitting.budget(),
    });
    let config =
        Config { share: placed.share, ..framing.loader(recipe.batch, placed.feeding.threads, placed.feeding.prefetch) };
    let stream = Stream { seed: recipe.seed, shuffled: true, steps: progress.step..steps };
    let loader = Loader::new(Arc::clone(&data.train), config, augment, &stream, placed.cache.clone());
    let patience = Duration::try_from_secs_f64(forecast.step_seconds() * STALL_STEPS).unwrap_or_default();
    let (budget, evaluation) = (placed.fitting.budget(), &Evaluation::new(&recipe, Arc::clone(&data.val), worker));
    let deferral = &Deferral::begin(runtime, worker.leads() && worker.meeting_place.is_none())?;
    let outcome = stall::watch(patience.max(STALL_TIME), observer, |observer| {
        let Job { eval_every, checkpoint_every, .. } = *job;
        let (recipe, split, ragged, placed) = (&recipe, &*data.train, framing.is_ragged(), &mut placed);
        Training {
            recipe,
            length,
            split,
            ragged,
            evaluation,
            eval_every,
            checkpoint_every,
            placed,
            folder,
            observer,
            journal,
            deferral,
        }
        .run(loader, progress)
    });
    let are_in_step = outcome.is_ok();
    let ending = Ending { run: &out, checkpoint: newest().map(|own| own.step), budget };
    let outcome = ending.announce(outcome, journal);
    if are_in_step {
        // The first worker to end takes the others with it, so none may before the leader has saved.
        exchange(placed.backend.as_mut(), &())?;
    }
    outcome.map(|()| out)
}

/// Brings every worker to the leader's newest checkpoint, or to its first weights.
fn take_up(
    folder: Option<&RunFolder>,
    start: Progress,
    backend: &mut dyn Backend,
    observer: &dyn Observer,
) -> Result<Progress> {
    let stored = folder.map(|folder| folder.checkpoints.load(backend, observer)).transpose()?.flatten();
    if stored.is_none() && folder.is_some_and(RunFolder::has_rows) {
        observer.on(Event::Warning("the run stopped before its first checkpoint, so it starts again"));
    }
    let progress = hear_leader(backend, &stored.unwrap_or(start))?;
    folder.into_iter().try_for_each(|folder| folder.rewind(&progress))?;
    backend.follow_leader().map(|()| progress)
}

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
    observer.on(Event::Fact("data", &format!("{} images of {name}", images.len())));
    check_clips(&recipe, images, false)?;
    let has_files = images.samples().any(|sample| sample.clip.is_some_and(|clip| !clip.low.is_empty()));
    if recipe.degradation == Some(Degradation::Files) && !has_files {
        observer
            .on(Event::Warning("these clips have no LR_bicubic, so their small frames are made by the bicubic filter"));
        recipe.degradation = Some(Degradation::Bicubic);
    }
    let evaluation = Evaluation::new(&recipe, Arc::new(data.renumbered(images, &recipe.classes)?), &placement.worker);

    let (eval_canvas, layers) = (evaluation.framing.canvas, evaluation.framing.layers());
    let hardest = Hardest { train_canvas: None, eval_canvas, layers, objects: 0, coverage: 0.0 };
    let site = Site::open(placement, images.digest().to_string(), runtime, observer)?;
    let host_bytes = |feeding: Feeding, _, _| evaluation.memory_bytes(feeding.threads);
    let mut placed = site.place(&recipe, hardest, host_bytes, |_, _, _| Reuse::default())?;
    let tally = placed.tally(&evaluation, observer, &|| Ok(false))?;
    evaluation.finish(tally, placed.backend.as_mut())
}

//! From a request to a run: everything that can be refused is, in order of how soon that can be known.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anybatch_loader::{Appetite, Augment, Loader, Reuse, Stream};

use crate::data::{Data, verify};
use crate::evaluate::Evaluation;
use crate::folder::{self, RunFolder};
use crate::framing::{Framing, orientation_hint};
use crate::placed::Placed;
use crate::placement::Feeding;
use crate::probe::{Hardest, most_coverage};
use crate::recipe::{Choices, Facts, Family, Precision, Recipe, word};
use crate::schedule::Length;
use crate::site::Site;
use crate::training::Training;
use crate::{Error, Event, Forecast, Interval, Observer, Placement, Result, Runtime, Scores, stall};

#[derive(Clone, Debug)]
pub struct Job {
    pub data: PathBuf,
    pub choices: Choices,
    pub placement: Placement,
    pub out: Option<PathBuf>,
    pub eval_every: Interval,
}

/// A run has stalled once it has been silent for this many predicted steps, and at least this long.
const STALL_STEPS: f64 = 20.0;
const STALL_TIME: Duration = Duration::from_mins(5);

fn check_weights(recipe: &mut Recipe) -> Result<()> {
    let remedy = "pass --weights none to start from scratch, or a .safetensors file";
    let weights = &recipe.weights;
    let is_rcnn = recipe.model.family() == Family::Rcnn;
    if weights == "imagenet" && is_rcnn && recipe.backbone.as_deref() != Some("resnet50") {
        return Ok(());
    } else if ["coco", "imagenet"].contains(&weights.as_str()) || weights.contains("://") {
        let timm = if is_rcnn { ", or take ImageNet weights with --backbone resnet50.a1_in1k" } else { "" };
        return Err(Error::Refused(format!("--weights {weights}: this release cannot download these; {remedy}{timm}")));
    } else if weights != "none" {
        let file = Path::new(weights).canonicalize();
        let file = file.map_err(|error| Error::Refused(format!("--weights {weights}: {error}; {remedy}")))?;
        recipe.weights = file.to_string_lossy().into_owned();
    }
    Ok(())
}

fn resolve(job: &Job, data: &Data, on_gpu: bool) -> Result<Recipe> {
    let facts = Facts {
        data: &data.path,
        classes: &data.classes,
        train_images: data.train.len(),
        masks: data.train.masks() > 0,
        on_gpu,
    };
    let mut recipe = job.choices.resolve(&facts)?;
    check_weights(&mut recipe)?;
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
    let mut data = Data::open(&job.data, job.choices.may_want_masks(), runtime, observer)?;
    if data.train.is_empty() || data.classes.is_empty() {
        let lack =
            if data.train.is_empty() { "training images; name a train split" } else { "classes; label some objects" };
        return Err(Error::Refused(format!("{} has no {lack}", job.data.display())));
    }
    let draft = resolve(job, &data, false)?;
    if draft.model.predicts_masks() {
        data.require_masks(&data.train, "train --model faster-rcnn")?;
    }
    folder::keep_out_of_dataset(&job.placement.page_folder(), "--page-dir", &data.folders)?;
    match data.hold_out(draft.seed) {
        0 if data.val.is_empty() => observer.on(Event::Warning("with one image, there is none to evaluate on")),
        0 => {}
        held => observer.on(Event::Warning(&format!("there is no val split, so {held} training images are held out"))),
    }
    observer.on(Event::Fact("data", &data.describe()));
    Ok((data, draft))
}

/// A job with its model loaded and its step planned.
struct Prepared {
    recipe: Recipe,
    framing: Framing,
    length: Length,
    augment: Augment,
    placed: Placed,
}

fn prepare(job: &Job, data: &Data, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Prepared> {
    let site = Site::open(&job.placement, runtime, observer)?;
    let recipe = resolve(job, data, site.device.capacity.is_some())?;
    let (framing, length) = (Framing::for_training(&recipe, &data.train), Length::of(&recipe, data.train.len()));
    observer.on(Event::Fact("recipe", &describe_recipe(&recipe, &framing, length)));
    orientation_hint(&recipe, &data.train).inspect(|hint| observer.on(Event::Warning(hint)));
    if recipe.precision == Precision::Tf32 && site.device.capacity.is_none() {
        observer.on(Event::Warning("a CPU has no tf32, and computes it as fp32"));
    }

    let augment = recipe.loader_augment(length.steps.saturating_sub(length.steps_in(recipe.augment.close_mosaic)));
    let evaluation = Evaluation::new(&recipe, Arc::clone(&data.val));
    let hardest = Hardest {
        train_canvas: Some(framing.canvas),
        eval_canvas: evaluation.framing.canvas,
        objects: anybatch_loader::most_objects(&data.train, &augment).max(recipe.most_masks()),
        coverage: most_coverage(&data.train),
    };
    let config = |Feeding { threads, prefetch }| framing.loader(recipe.batch, threads, prefetch);
    let appetite = Appetite::of(&data.train, &framing.loader(recipe.batch, 1, 0), &augment);
    let between_epochs = !job.placement.no_cache && length.steps > length.steps_an_epoch;
    let placed = site.place(
        &recipe,
        hardest,
        |feeding, reuse| appetite.bytes(&config(feeding), reuse) + evaluation.memory_bytes(feeding.threads),
        |feeding, room| appetite.reuse_within(room, &config(feeding), between_epochs),
    )?;
    Ok(Prepared { recipe, framing, length, augment, placed })
}

/// How [`train`] would run the job.
pub fn plan(job: &Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Forecast> {
    let Prepared { recipe, length, placed, .. } = prepare(job, &open(job, runtime, observer)?.0, runtime, observer)?;
    if let Err(refusal) = job.placement.check_paging(placed.fitting.plan(), length.steps) {
        observer.on(Event::Warning(&format!("train would refuse this: {refusal}")));
    }
    Ok(Forecast::new(&recipe, &placed.fitting, length.steps))
}

/// Trains, and returns the run folder.
pub fn train(job: &Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<PathBuf> {
    let (data, draft) = open(job, runtime, observer)?;
    let out = folder::choose(job.out.as_deref(), &draft, &data.folders)?;
    verify(&[&data.train, &data.val], job.placement.feedings(draft.batch)[0].threads, runtime, observer)?;
    let Prepared { recipe, framing, length, augment, placed } = prepare(job, &data, runtime, observer)?;
    for (heading, text) in Forecast::new(&recipe, &placed.fitting, length.steps).lines() {
        observer.on(Event::Fact(heading, &text));
    }
    job.placement.check_paging(placed.fitting.plan(), length.steps)?;

    let folder = RunFolder::create(&out, &recipe)?;
    observer.on(Event::Fact("run", &out.display().to_string()));
    observer.on(Event::Started { steps: length.steps, epochs: length.epochs(), budget: placed.fitting.budget() });
    let config = framing.loader(recipe.batch, placed.feeding.threads, placed.feeding.prefetch);
    let stream = Stream { seed: recipe.seed, shuffled: true, steps: 0..length.steps };
    let loader = Loader::new(Arc::clone(&data.train), config, augment, &stream, placed.cache.clone());
    let patience = Duration::try_from_secs_f64(placed.fitting.plan().step_seconds * STALL_STEPS).unwrap_or_default();
    stall::watch(patience.max(STALL_TIME), observer, |observer| {
        let training = Training {
            recipe: &recipe,
            length,
            split: &data.train,
            ragged: framing.is_ragged(),
            evaluation: &Evaluation::new(&recipe, Arc::clone(&data.val)),
            eval_every: job.eval_every,
            placed,
            folder,
            observer,
        };
        training.run(loader).map(|()| out)
    })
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
    let stored = Recipe::read(&run.join(folder::RECIPE))?;
    let weights = [folder::BEST, folder::LAST].into_iter().map(|name| run.join(name)).find(|path| path.exists());
    let weights = weights.ok_or_else(|| Error::Refused(format!("{} has no weights yet", run.display())))?;
    observer.on(Event::Fact("weights", &weights.display().to_string()));
    let recipe = Recipe { weights: weights.to_string_lossy().into_owned(), ema_decay: 0.0, ..stored };

    let mut data = Data::open(data.unwrap_or(&recipe.data), recipe.model.predicts_masks(), runtime, observer)?;
    if data.path == recipe.data {
        data.hold_out(recipe.seed);
    }
    let (name, images) = data.split(split, true)?;
    observer.on(Event::Fact("data", &format!("{} images of {name}", images.len())));
    let evaluation = Evaluation::new(&recipe, Arc::new(data.renumbered(images, &recipe.classes)?));

    let hardest = Hardest { train_canvas: None, eval_canvas: evaluation.framing.canvas, objects: 0, coverage: 0.0 };
    let site = Site::open(placement, runtime, observer)?;
    let host_bytes = |feeding: Feeding, _| evaluation.memory_bytes(feeding.threads);
    let mut placed = site.place(&recipe, hardest, host_bytes, |_, _| Reuse::default())?;
    placed.evaluate(&evaluation, observer)
}

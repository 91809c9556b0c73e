//! From a request to a run: everything that can be refused is, in order of how soon that can be known.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anybatch_loader::Loader;
use anybatch_memory::allocator::Lease;
use anybatch_memory::{Bytes, Plan, Request, measure};

use crate::data::{Data, verify};
use crate::evaluate::Evaluation;
use crate::folder::{self, RunFolder};
use crate::framing::{Framing, orientation_hint};
use crate::placement::Feeding;
use crate::probe::{Hardest, Probed, most_coverage};
use crate::recipe::{Choices, Facts, Precision, Recipe, word};
use crate::schedule::Length;
use crate::training::Training;
use crate::{Backend, Budget, DeviceInfo, Error, Event, Interval, Observer, Placement, Result, Runtime, Scores};

#[derive(Clone, Debug)]
pub struct Job {
    pub data: PathBuf,
    pub choices: Choices,
    pub placement: Placement,
    pub out: Option<PathBuf>,
    pub eval_every: Interval,
}

/// A model on its device, and how it will run there.
struct Placed {
    backend: Box<dyn Backend>,
    plan: Plan,
    feeding: Feeding,
    budget: u64,
    _lease: Option<Lease>,
}

struct Site<'a> {
    placement: &'a Placement,
    device: DeviceInfo,
    runtime: &'a dyn Runtime,
    observer: &'a dyn Observer,
}

impl<'a> Site<'a> {
    fn open(placement: &'a Placement, runtime: &'a dyn Runtime, observer: &'a dyn Observer) -> Result<Self> {
        Ok(Self { placement, device: runtime.open_device(placement.device.as_deref())?, runtime, observer })
    }

    /// `host_bytes` is what the data takes beside the model.
    fn place(&self, recipe: &Recipe, hardest: Hardest, host_bytes: impl Fn(Feeding) -> u64) -> Result<Placed> {
        let Self { placement, device, observer, .. } = self;
        let (budget, warning) = placement.budget(device)?;
        warning.inspect(|warning| observer.on(Event::Warning(warning)));
        observer.on(Event::Fact("device", &device.name));
        let mut backend = self.runtime.load(recipe, budget, placement.backing(device))?;
        if let fresh @ [_, ..] = &backend.fresh_tensors()?[..] {
            let message =
                format!("{} has nothing that fits these, which start afresh: {}", recipe.weights, fresh.join(", "));
            observer.on(Event::Warning(&message));
        }
        let set_aside = |feeding| if device.capacity.is_some() { 0 } else { host_bytes(feeding) };
        let [.., leanest] = placement.feedings();
        let Placement { strategy, micro_batch, .. } = **placement;
        let Recipe { batch, group, .. } = *recipe;
        let mut request = Request { batch, group, budget, set_aside: set_aside(leanest), strategy, micro_batch };
        request.check()?;
        let lease = device.capacity.is_none().then(|| Lease::new(request.ceiling()));
        let measured = measure(&mut Probed { backend: backend.as_mut(), hardest }, &request)?;
        if placement.memory == Budget::Squeezed {
            let whole = anybatch_memory::plan(&request, &measured)?.whole_peak_bytes;
            request.budget = budget.min(whole.midpoint(request.smallest_budget(&measured)));
        }
        let (plan, feeding) = placement.share_out(&request, &measured, set_aside)?;
        backend.adopt(plan.limits)?;
        lease.as_ref().inspect(|lease| lease.set_ceiling(request.ceiling(), false));
        Ok(Placed { backend, plan, feeding, budget: request.budget, _lease: lease })
    }
}

fn check_weights(recipe: &mut Recipe) -> Result<()> {
    let remedy = "pass --weights none to start from scratch, or a .safetensors file";
    let weights = &recipe.weights;
    if ["coco", "imagenet"].contains(&weights.as_str()) || weights.contains("://") {
        return Err(Error::Refused(format!("--weights {weights}: this release downloads no weights; {remedy}")));
    } else if weights != "none" {
        let file = Path::new(weights).canonicalize();
        let file = file.map_err(|error| Error::Refused(format!("--weights {weights}: {error}; {remedy}")))?;
        recipe.weights = file.to_string_lossy().into_owned();
    }
    Ok(())
}

fn resolve(job: &Job, data: &Data, on_gpu: bool) -> Result<Recipe> {
    let facts = Facts { data: &data.path, classes: &data.classes, train_images: data.train.len(), on_gpu };
    let mut recipe = job.choices.resolve(&facts)?;
    check_weights(&mut recipe)?;
    Ok(recipe)
}

fn describe_recipe(recipe: &Recipe, framing: Framing, length: Length) -> String {
    let Recipe { batch, group, lr, .. } = *recipe;
    let grouping = if group < batch { format!(" in groups of {group}") } else { String::new() };
    let (model, precision, optimizer) = (word(recipe.model), word(recipe.precision), word(recipe.optimizer));
    let (canvas, steps) = (framing.canvas, length.steps);
    format!("{model} at {canvas}, batch {batch}{grouping}, {precision}, {optimizer} at {lr}, {steps} steps")
}

/// Trains, and returns the run folder.
pub fn train(job: &Job, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<PathBuf> {
    let mut data = Data::open(&job.data, observer)?;
    if data.train.is_empty() || data.classes.is_empty() {
        let lack =
            if data.train.is_empty() { "training images; name a train split" } else { "classes; label some objects" };
        return Err(Error::Refused(format!("{} has no {lack}", job.data.display())));
    }
    let draft = resolve(job, &data, false)?;
    let out = folder::choose(job.out.as_deref(), &draft, &data.folders)?;
    folder::keep_out_of_dataset(&job.placement.page_folder(), "--page-dir", &data.folders)?;
    match data.hold_out(draft.seed) {
        0 if data.val.is_empty() => observer.on(Event::Warning("with one image, there is none to evaluate on")),
        0 => {}
        held => observer.on(Event::Warning(&format!("there is no val split, so {held} training images are held out"))),
    }
    observer.on(Event::Fact("data", &data.describe()));
    verify(&[&data.train, &data.val], job.placement.feedings()[0].threads, runtime, observer)?;

    let site = Site::open(&job.placement, runtime, observer)?;
    let recipe = resolve(job, &data, site.device.capacity.is_some())?;
    let (framing, length) = (Framing::of(&recipe, &data.train), Length::of(&recipe, data.train.len()));
    observer.on(Event::Fact("recipe", &describe_recipe(&recipe, framing, length)));
    orientation_hint(&recipe, &data.train).inspect(|hint| observer.on(Event::Warning(hint)));
    if recipe.precision == Precision::Tf32 && site.device.capacity.is_none() {
        observer.on(Event::Warning("a CPU has no tf32, and computes it as fp32"));
    }

    let augment = recipe.loader_augment(length.steps.saturating_sub(length.steps_in(recipe.augment.close_mosaic)));
    let config = |Feeding { threads, prefetch }| framing.loader(recipe.batch, threads, prefetch);
    let evaluation = Evaluation::new(&recipe, Arc::clone(&data.val));
    let hardest = Hardest {
        train_canvas: Some(framing.canvas),
        eval_canvas: evaluation.framing.canvas,
        objects: anybatch_loader::most_objects(&data.train, &augment),
        coverage: most_coverage(&data.train),
    };
    let Placed { mut backend, plan, feeding, budget, _lease } = site.place(&recipe, hardest, |feeding| {
        Loader::memory_bytes(&data.train, &config(feeding), &augment) + evaluation.memory_bytes(feeding.threads)
    })?;
    let backing = job.placement.backing(&site.device);
    let written = job.placement.check_paging(&plan, &backing, length.steps)?;
    observer.on(Event::Fact("plan", &format!("{plan}; the budget is {}", Bytes(budget))));
    if written > 0 {
        observer.on(Event::Fact("pages", &format!("{} a step, in {}", Bytes(written), backing.folder.display())));
    }

    let folder = RunFolder::create(&out, &recipe)?;
    observer.on(Event::Fact("run", &out.display().to_string()));
    observer.on(Event::Started { steps: length.steps, epochs: length.epochs(), budget });
    let loader = Loader::training(Arc::clone(&data.train), config(feeding), augment, recipe.seed, 0..length.steps);
    let training = Training {
        recipe: &recipe,
        length,
        plan,
        split: &data.train,
        evaluation: &evaluation,
        eval_every: job.eval_every,
        threads: feeding.threads,
        backend: backend.as_mut(),
        folder,
        observer,
    };
    training.run(loader).map(|()| out)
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

    let mut data = Data::open(data.unwrap_or(&recipe.data), observer)?;
    if data.path == recipe.data {
        data.hold_out(recipe.seed);
    }
    let mut splits = [("train", &data.train), ("val", &data.val), ("test", &data.test)].to_vec();
    splits.retain(|(_, images)| !images.is_empty());
    // Other data that comes in one piece is meant whole.
    let chosen = splits.iter().find(|(name, _)| *name == split || (split == "val" && splits.len() == 1));
    let (name, images) = chosen.ok_or_else(|| {
        let names: Vec<_> = splits.iter().map(|(name, _)| *name).collect();
        Error::Refused(format!("{} has no {split} split; pass --split {}", data.path.display(), names.join(" or ")))
    })?;
    observer.on(Event::Fact("data", &format!("{} images of {name}", images.len())));
    let evaluation = Evaluation::new(&recipe, Arc::new(data.renumbered(images, &recipe.classes)?));

    let hardest = Hardest { train_canvas: None, eval_canvas: evaluation.framing.canvas, objects: 0, coverage: 0.0 };
    let site = Site::open(placement, runtime, observer)?;
    let mut placed = site.place(&recipe, hardest, |feeding| evaluation.memory_bytes(feeding.threads))?;
    evaluation.run(placed.backend.as_mut(), placed.plan.eval_batch, placed.feeding.threads, observer)
}

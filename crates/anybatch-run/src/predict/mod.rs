//! `anybatch predict`: a run's model on pictures and videos. As in training, all that can be refused is refused first.

mod detect;
mod enlarge;

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anybatch_dataset::{Size, Split, counted};
use anybatch_loader::{Appetite, Augment, Config, Fit, Loader, Pixels, Reuse};
use anybatch_media::{FrameReader, Ids, Input, Inputs, Picture, Results, rgb_bytes};

use crate::device_setup::{DeviceSetup, Work};
use crate::folder::{self, resolved};
use crate::planned_model::PlannedModel;
use crate::probe::WorstCase;
use crate::recipe::{Eval, Recipe};
use crate::watch::Watch;
use crate::{Error, Event, Observer, Placement, Result, Runtime, destination, trained};

/// Ultralytics' threshold for showing a box. A recipe's own is for scoring, and lets through what nobody wants to see.
const DEFAULT_CONF: f64 = 0.25;
/// The planner predicts half of a batch at once, and more than eight images gain a GPU little.
const LARGEST_BATCH: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct PredictJob {
    pub run: PathBuf,
    pub inputs: Vec<PathBuf>,
    pub out: Option<PathBuf>,
    pub conf: Option<f64>,
    pub iou: Option<f64>,
    pub max_det: Option<usize>,
    /// A COCO file whose ids the results take.
    pub ids: Option<PathBuf>,
    pub results_only: bool,
    pub placement: Placement,
}

impl PredictJob {
    fn recipe(&self, observer: &dyn Observer) -> Result<Recipe> {
        let mut recipe = trained::recipe_of(&self.run, observer)?;
        let Self { conf, iou, max_det, results_only, .. } = *self;
        if let Some(eval) = &mut recipe.eval {
            let (iou, max_det) = (iou.unwrap_or(eval.iou), max_det.unwrap_or(eval.max_det));
            *eval = Eval { conf: conf.unwrap_or(DEFAULT_CONF), iou, max_det };
        } else if conf.or(iou).is_some() || max_det.is_some() || self.ids.is_some() || results_only {
            let flags = "--conf, --iou, --max-det, --ids and --results-only";
            return Err(Error::Refused(format!("tdan enlarges frames and detects nothing; leave out {flags}")));
        }
        Ok(recipe)
    }

    /// Decides on the folder without making it. It may have files, but none that would be written.
    fn folder(&self, recipe: &Recipe, inputs: &Inputs) -> Result<PathBuf> {
        let out = self.out.clone().unwrap_or_else(|| destination::next_vacant_in(&self.run, "predict"));
        if let Some(input) = inputs.folders.iter().find(|input| resolved(&out).starts_with(input)) {
            let (out, input) = (out.display(), input.display());
            return Err(Error::Refused(format!("{out} is inside the input {input}; choose another --out")));
        }
        let copies = inputs.pictures.iter().map(|input| &*input.output);
        let copies = copies.chain(inputs.videos.iter().map(|input| &*input.output)).filter(|_| !self.results_only);
        let mut written: Vec<_> = copies.chain(Results::FILES.map(Path::new)).map(|name| out.join(name)).collect();
        if let Some(taken) = written.iter().find(|path| path.symlink_metadata().is_ok()) {
            let taken = taken.display();
            return Err(Error::Refused(format!("{taken} exists, and nothing is overwritten; choose another --out")));
        }
        // A folder's copies have its subfolders, which may lead from `out` back among the originals.
        written.dedup_by(|next, kept| next.parent() == kept.parent());
        written.iter().try_for_each(|path| folder::keep_out_of_dataset(path, "--out", &inputs.folders))?;
        trained::keep_out_of_its_data(&written, &self.run, recipe).map(|()| out)
    }
}

/// Decodes every picture, so that a damaged one is found before anything is written.
fn verify(pictures: &Split, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<()> {
    let watch = Watch::new(runtime, observer);
    let progress = |done| watch.progress("checking", done, pictures.len());
    // One thread, since no plan yet says how many decoded pictures there is room for.
    let errors = anybatch_loader::verify(pictures, &(0..pictures.len()).collect::<Vec<_>>(), 1, &progress);
    watch.finish()?;
    let lines: Vec<_> = errors.iter().map(|(_, error)| format!("{}: {}", error.path.display(), error.reason)).collect();
    match lines.len() {
        0 => Ok(()),
        count => Err(Error::Refused(format!(
            "{count} of the images cannot be decoded; replace or remove them:\n  {}",
            lines.join("\n  ")
        ))),
    }
}

fn split_of(pictures: &[Input<Picture>]) -> Split {
    pictures.iter().map(|input| input.source.sample()).collect()
}

/// For pictures of one size as they are, upright.
fn unscaled(size: Size, batch: usize, threads: usize) -> Config {
    Config { fit: Fit::Native, threads, ..Config::new(size, batch) }
}

/// The pixels of pictures of one size, `batch` at a time. The first are decoded meanwhile.
fn originals(pictures: Arc<Split>, batch: usize) -> impl Iterator<Item = Result<Pixels>> {
    let config = unscaled(pictures.sample(0).size, batch, batch);
    let batches = Loader::evaluation(pictures, config);
    batches.map(|batch| batch.map(|batch| batch.pixels).map_err(|error| Error::Failed(error.to_string())))
}

/// Each size that a picture or a frame has, once.
fn sizes_among(inputs: &Inputs) -> Vec<Size> {
    let pictures = inputs.pictures.iter().map(|input| input.source.size);
    let mut sizes: Vec<_> = pictures.chain(inputs.videos.iter().map(|input| input.source.size)).collect();
    sizes.sort_unstable_by_key(|size| (size.pixels(), size.width));
    sizes.dedup();
    sizes
}

/// What the work takes, for the planner.
struct Needs {
    /// The largest tensor that the model sees.
    canvas: Size,
    layers: usize,
    /// Host bytes beside the model's: for each image in hand, and once.
    bytes_an_image: u64,
    bytes: u64,
}

impl Needs {
    /// What decoding one of `pictures` takes, with its pixels.
    fn decoding(pictures: &Split, config: &Config) -> u64 {
        Appetite::of(pictures, config, &Augment::default()).bytes(config, Reuse::default())
    }

    /// The most that encoding holds: PNG's whole compressed stream, in a vector that may have doubled.
    fn encoding(size: Size) -> u64 {
        2 * rgb_bytes(size) as u64
    }
}

/// A planned model at work on the inputs.
struct Session<'a> {
    recipe: &'a Recipe,
    planned: PlannedModel,
    out: &'a Path,
    runtime: &'a dyn Runtime,
    observer: &'a dyn Observer,
    /// Images done, and as far as containers tell, all.
    done: Cell<usize>,
    total: usize,
}

impl Session<'_> {
    fn advance(&self, images: usize) -> Result<()> {
        let done = self.done.get() + images;
        self.done.set(done);
        self.observer.on(Event::Progress { task: "predicting", done, total: self.total.max(done + 1) });
        self.runtime.check_interrupt()
    }

    /// Where an input's copy goes, in a folder that exists.
    fn path_for<T>(&self, input: &Input<T>) -> Result<PathBuf> {
        let path = self.out.join(&input.output);
        folder::make(path.parent().unwrap_or(self.out)).map(|()| path)
    }

    fn close(&self, reader: FrameReader) -> Result<()> {
        reader.finish()?.inspect(|damage| self.observer.on(Event::Warning(damage)));
        Ok(())
    }
}

/// Writes annotated copies and COCO results, or enlarged frames, and returns their folder.
pub fn predict(job: &PredictJob, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<PathBuf> {
    let recipe = job.recipe(observer)?;
    let enlarges = recipe.degradation.is_some();
    let inputs = Inputs::find(&job.inputs, enlarges)?;
    if let [first, ..] = &inputs.unread[..] {
        let (count, first) = (inputs.unread.len(), first.display());
        observer
            .on(Event::Warning(&format!("images in formats that are not read are left out: {count}, such as {first}")));
    }
    let ids = job.ids.as_ref().map(|file| Ids::of_file(file, &inputs, &recipe.classes)).transpose()?;
    let (out, pictures) = (job.folder(&recipe, &inputs)?, split_of(&inputs.pictures));
    let needs = if enlarges {
        enlarge::needs(&inputs, &pictures)?
    } else {
        detect::needs(&recipe, &inputs, &pictures, !job.results_only)
    };
    verify(&pictures, runtime, observer)?;

    let total = pictures.len() + inputs.videos.iter().map(|input| input.source.frames.unwrap_or(0)).sum::<usize>();
    // A video's container may not say how many frames it has.
    let most_at_once = if inputs.videos.is_empty() { total.min(LARGEST_BATCH) } else { LARGEST_BATCH };
    let batch = if enlarges { 1 } else { most_at_once };
    let recipe = Recipe { batch, group: batch, ..recipe };
    let Needs { canvas, layers, bytes_an_image, bytes } = needs;
    let planned = DeviceSetup::open(&job.placement, Work::default(), runtime, observer)?.place(
        &recipe,
        WorstCase::without_training(canvas, layers),
        |feeding, _, _| bytes + bytes_an_image * feeding.threads.min(batch.div_ceil(2)) as u64,
        |_, _, _| Reuse::default(),
    )?;

    folder::make(&out)?;
    let mut session = Session { recipe: &recipe, planned, out: &out, runtime, observer, done: Cell::new(0), total };
    let outcome = if enlarges {
        enlarge::run(&mut session, &inputs).map(|()| "enlarged".to_owned())
    } else {
        let results = Results::create(&out, ids.unwrap_or_else(|| Ids::numbered(&recipe.classes)), &recipe.classes)?;
        let found = detect::run(&mut session, &inputs, results, !job.results_only);
        found.map(|count| format!("with {}", counted(count, "detection")))
    };
    let (outcome, done) = (outcome?, session.done.get());
    observer.on(Event::Progress { task: "predicting", done, total: done });
    observer.on(Event::Fact("images", &format!("{done}, {outcome}")));
    Ok(out)
}

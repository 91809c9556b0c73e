//! `anybatch predict`: a run's model on pictures and videos. As in training, all that can be refused is refused first.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};
use anybatch_dataset::{Levels, Split};
use anybatch_loader::Reuse;
use anybatch_media::{Ids, Inputs, Results};
use anybatch_recipe::Recipe;

use crate::backend::{Runtime, Watch};
use crate::check;
use crate::events::{Event, Observer};
use crate::inference::{Thresholds, TrainedModel};
use crate::placement::{DeviceSetup, Placement, Work, WorstCase};
use crate::store::{self, next_vacant_in, resolved, trained};
use crate::tasks::{Needs, Output, Session, split_of, task_of};

/// The planner predicts half of a batch at once, and more than eight images gain a GPU little.
const LARGEST_BATCH: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct PredictJob {
    pub model: TrainedModel,
    pub inputs: Vec<PathBuf>,
    pub out: Option<PathBuf>,
    pub thresholds: Thresholds,
    /// A COCO file whose ids the results take.
    pub ids: Option<PathBuf>,
    pub results_only: bool,
    pub placement: Placement,
}

impl PredictJob {
    fn recipe(&self, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Recipe> {
        let mut recipe = self.model.recipe(runtime, observer)?;
        self.thresholds.apply(&mut recipe)?;
        if recipe.eval.is_none() && (self.ids.is_some() || self.results_only) {
            return Err(Error::Refused(format!(
                "{} detects no objects; leave out --ids and --results-only",
                recipe.model_name()
            )));
        }
        Ok(recipe)
    }

    /// Decides on the folder without making it. It may have files, but none that would be written.
    fn folder(&self, recipe: &Recipe, inputs: &Inputs) -> Result<PathBuf> {
        let out = self.out.clone().unwrap_or_else(|| next_vacant_in(&self.model.run, "predict"));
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
        written.iter().try_for_each(|path| store::keep_out_of_dataset(path, "--out", &inputs.folders))?;
        trained::keep_out_of_its_data(&written, "--out", &self.model.run, recipe).map(|()| out)
    }
}

/// Pictures are read with the recipe's levels and bands.
fn apply_channels(recipe: &Recipe, inputs: &mut Inputs, observer: &dyn Observer) {
    let (splits, are_automatic) = (&mut [&mut split_of(&inputs.pictures)], recipe.levels == Levels::AUTO);
    let (channels, mut findings) = check::choose_channels(splits, recipe.channels(), are_automatic, observer);
    inputs.pictures.iter_mut().for_each(|input| input.source.channels = channels);
    findings.retain(|finding| finding.code != "levels-unused");
    check::tell(&findings, observer);
    if !recipe.bands.is_empty() && !inputs.videos.is_empty() {
        observer.on(Event::Warning("the run was trained on chosen bands, but a video is read as red, green and blue"));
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

/// Writes annotated copies and COCO results, or upscaled frames, and returns their folder.
pub fn predict(job: &PredictJob, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<PathBuf> {
    let recipe = job.recipe(runtime, observer)?;
    let (task, draws) = (task_of(&recipe), !job.results_only);
    let mut inputs = Inputs::find(&job.inputs, recipe.spec.task.has_clips())?;
    apply_channels(&recipe, &mut inputs, observer);
    if let [first, ..] = &inputs.unread[..] {
        let (count, first) = (inputs.unread.len(), first.display());
        observer.on(Event::Warning(&format!("skipping images in unsupported formats: {count}, such as {first}")));
    }
    let ids = job.ids.as_ref().map(|file| Ids::of_file(file, &inputs, &recipe.classes)).transpose()?;
    let (out, pictures) = (job.folder(&recipe, &inputs)?, split_of(&inputs.pictures));
    let needs = task.prediction_needs(&recipe, &inputs, &pictures, draws)?;
    verify(&pictures, runtime, observer)?;

    let total = pictures.len() + inputs.videos.iter().map(|input| input.source.frames.unwrap_or(0)).sum::<usize>();
    // A video's container may not say how many frames it has.
    let most_at_once =
        if inputs.videos.is_empty() && recipe.tile.is_none() { total.min(LARGEST_BATCH) } else { LARGEST_BATCH };
    let batch = if task.predicts_batches() { most_at_once } else { 1 };
    let recipe = Recipe { batch, group: batch, ..recipe };
    let Needs { canvas, layers, bytes_an_image, bytes } = needs;
    let planned = DeviceSetup::open(&job.placement, Work::default(), runtime, observer)?.place(
        &recipe,
        WorstCase::without_training(&recipe, canvas, layers),
        |feeding, _, _| bytes + bytes_an_image * feeding.threads.min(batch.div_ceil(2)) as u64,
        |_, _, _| Reuse::default(),
    )?;

    store::make(&out)?;
    let mut session = Session { recipe: &recipe, planned, out: &out, runtime, observer, done: Cell::new(0), total };
    let outcome = task.write_predictions(&mut session, &inputs, Output { ids, draws })?;
    let done = session.done.get();
    observer.on(Event::Progress { task: "predicting", done, total: done });
    observer.on(Event::Fact("images", &format!("{done}, {outcome}")));
    Ok(out)
}

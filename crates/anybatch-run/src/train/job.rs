//! What a user asks to have trained, and all that can be refused of it before PyTorch loads.

use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};
use anybatch_recipe::{Choices, Facts, ImageSize, Interval, Precision, Recipe};

use super::destination;
use crate::backend::Runtime;
use crate::check::density;
use crate::data::{Data, absolute};
use crate::events::{Event, Observer};
use crate::placement::{Placement, default_threads, gpu_precision};
use crate::store::{self, Checkpoints, trained};
use crate::tasks::task_of;
use crate::weights;

#[derive(Clone, Debug)]
pub struct Job {
    pub data: PathBuf,
    pub choices: Choices,
    pub placement: Placement,
    pub out: Option<PathBuf>,
    pub eval_every: Interval,
    pub checkpoint_every: Interval,
    pub resume: bool,
    /// Whether the code may be imported that a run folder or a recipe file names.
    pub trusts_code: bool,
}

impl Job {
    /// Fills in what is left unsaid from a run folder that stands for the data, or for the weights.
    pub fn completed_from_runs(mut self) -> Result<Self> {
        if trained::is_run(&self.data) {
            let (run, file) = (self.data.clone(), self.data.join(store::RECIPE));
            if !self.resume || self.out.is_some_and(|out| store::resolved(&out) != store::resolved(&run)) {
                return Err(Error::Refused(format!(
                    "{0} is a run folder; to resume it, pass --resume and no --out; to fine-tune it, give a dataset and --weights {0}",
                    run.display()
                )));
            }
            let (mut stored, recipe) = (Choices::from_file(&file)?, Recipe::read(&file)?);
            stored.inherit(
                "more_data",
                recipe.selection.more_data.iter().map(|path| path.display().to_string()).collect::<Vec<_>>(),
            );
            (self.data, self.out, self.choices) = (recipe.data, Some(run), self.choices.over(stored));
        }
        let earlier = self.choices.text("weights").map(Path::new).filter(|run| trained::is_run(run));
        if let Some(run) = earlier {
            let Recipe { model, backbone, sections, architecture, spec, .. } = Recipe::read(&run.join(store::RECIPE))?;
            // These decide which layers the weights are for.
            let mut layout = Choices::default();
            if !self.choices.has("model") {
                layout.inherit_model(&model, architecture);
                if let Some(name) = backbone {
                    layout.inherit("backbone", name);
                }
            } else if !self.choices.has_model(&model) {
                return Ok(self);
            }
            for (section, keys) in &sections {
                for (name, value) in keys.as_table().into_iter().flatten() {
                    let key = format!("{section}.{name}");
                    if section == "options" || spec.keys_of_weights.contains(&key) {
                        layout.inherit(&key, value.clone());
                    }
                }
            }
            self.choices = self.choices.over(layout);
        }
        Ok(self)
    }

    /// torchrun does not tell a machine that joins again that the run is an old one, so there every run may be.
    pub(crate) fn may_resume(&self) -> bool {
        self.resume || self.placement.worker.launcher == crate::Launcher::Torchrun
    }

    fn resolve(&self, choices: &Choices, data: &Data, train_images: usize) -> Result<Recipe> {
        let facts = Facts {
            data: &data.path,
            classes: &data.classes,
            train_images,
            holds: data.holds(),
            on_gpu: self.placement.is_on_gpu(),
        };
        let mut recipe = choices.resolve(&facts)?;
        recipe.selection.paths_mut().for_each(|path| *path = absolute(path));
        // A folder's latest checkpoint may have changed since the run began, or be gone.
        let folder = store::resolved(recipe.weights.as_ref());
        let begun = destination::resumed_recipe(self, &recipe, data).map(|stored| stored.weights);
        if let Some(file) = begun.filter(|file| Path::new(file).parent() == Some(&folder)) {
            recipe.weights = file;
        }
        weights::check(&mut recipe, self.may_resume())?;
        Ok(recipe)
    }

    /// The default depends on the GPUs, which may have changed since a run began, so a resumed run's own comes first.
    fn instead_of_default_fp16(&self, recipe: &Recipe, data: &Data, observer: &dyn Observer) -> Precision {
        let stored = destination::resumed_recipe(self, recipe, data).map(|stored| stored.precision);
        if let Some(precision @ (Precision::Fp16 | Precision::Fp32)) = stored {
            return precision;
        }
        let Placement { gpus, worker, .. } = &self.placement;
        let Some(gpu) = gpu_precision::unreliable_in_fp16(gpus) else { return Precision::Fp16 };
        let why = format!("the default precision is fp32, since fp16 can give NaN losses on the {}", gpu.name);
        if worker.ranks == worker.local_ranks {
            observer.on(Event::Fact("note", &format!("{why}; --precision fp16 overrides that")));
        } else if worker.local_rank == 0 {
            // Other machines cannot see this GPU. If their default differs, the workers refuse to start.
            observer.on(Event::Trouble(&format!("{why}; give every machine --precision fp32")));
        }
        Precision::Fp32
    }

    /// Reads and checks the data, and completes the recipe. What is quick to find out is refused first.
    pub(crate) fn open(&self, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<(Data, Recipe)> {
        let Self { data: path, placement, .. } = self;
        let choices = &self.choices.clone().with_model_code(self.trusts_code, runtime)?;
        let selection = &choices.selection()?;
        let mut data = Data::open(path, (selection, true), choices.task()?, choices.skips_bad(), runtime, observer)?;
        if data.train.is_empty() {
            return Err(Error::Refused(format!("{} has no training images; name a train split", path.display())));
        }
        let mut draft = self.resolve(choices, &data, data.train.len())?;
        data.follow(&mut draft, observer);
        task_of(&draft).check_labels(&data)?;
        store::keep_out_of_dataset(&placement.page_folder(), "--page-dir", &data.folders)?;
        data.decode(placement.workers.unwrap_or_else(default_threads), runtime, observer)?;
        match data.hold_out(draft.seed) {
            0 if data.val.is_empty() => {
                observer.on(Event::Warning("the data has one image, so the run has no evaluation"));
            }
            0 => {}
            _ => {
                let begun =
                    destination::resumed_run(self, &draft, &data).and_then(|run| Checkpoints::of(&run).newest());
                data.keep_held_out_apart(&draft, begun.as_ref().map(|progress| &*progress.data));
                let held = data.val.len();
                observer.on(Event::Warning(&format!(
                    "there is no val split, so {held} training images are held out for validation"
                )));
            }
        }
        data.sample(selection, draft.seed);
        let is_narrowed = !selection.keep_classes.is_empty() || selection.fraction < 1.0;
        if is_narrowed && !draft.spec.task.has_clips() && data.sampled.objects().is_empty() {
            let why = "no training object is left; give other --keep-classes, or a larger --fraction";
            return Err(Error::Refused(why.into()));
        }
        // A schedule's defaults depend on the images that are left.
        let an_epoch = data.an_epoch(&draft);
        let mut recipe = Recipe { levels: draft.levels, ..self.resolve(choices, &data, an_epoch)? };
        if recipe.precision == Precision::Fp16 && !choices.has("precision") {
            recipe.precision = self.instead_of_default_fp16(&recipe, &data, observer);
        }
        observer.on(Event::Fact("data", &data.describe()));
        if data.sampled.len() != data.train.len() {
            let (flags, before) =
                ([(selection.fraction < 1.0, "--fraction"), (selection.balance, "--balance")], data.train.len());
            let flags: Vec<_> = flags.into_iter().filter_map(|(is_on, flag)| is_on.then_some(flag)).collect();
            observer.on(Event::Fact(
                "note",
                &format!("without {}, an epoch would have {before} images", flags.join(" and ")),
            ));
        }
        if recipe.tile.is_some() && an_epoch == data.sampled.len() {
            let imgsz = recipe.imgsz.unwrap_or(ImageSize::Native);
            observer.on(Event::Warning(&format!(
                "at --imgsz {imgsz}, each image fits in one window; for tiles to help, give a larger --imgsz, \
                 --imgsz native, or a smaller --tile"
            )));
        } else if recipe.tile.is_some() {
            observer.on(Event::Fact("note", &format!("an epoch has {an_epoch} windows, which is the images' area")));
        }
        let resumed = destination::resumed_recipe(self, &recipe, &data).and_then(|stored| stored.eval);
        recipe.eval.iter_mut().for_each(|eval| density::adapt(eval, &data.val, choices, resumed, observer));
        task_of(&recipe).check_training(&recipe, &data, observer)?;
        Ok((data, recipe))
    }
}

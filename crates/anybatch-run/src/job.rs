//! What a user asks to have trained, and all that can be refused of it before PyTorch loads.

use std::path::{Path, PathBuf};

use crate::data::Data;
use crate::framing::check_clips;
use crate::placement::default_threads;
use crate::recipe::{Choices, Facts, Precision, Recipe, word};
use crate::{
    Error, Event, Interval, Observer, Placement, Result, Runtime, destination, folder, gpu_precision, pretrained,
    trained,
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

impl Job {
    /// Fills in what is left unsaid from a run folder that stands for the data, or for the weights.
    pub fn completed_from_runs(mut self) -> Result<Self> {
        if trained::is_run(&self.data) {
            let (run, file) = (self.data.clone(), self.data.join(folder::RECIPE));
            if !self.resume || self.out.is_some_and(|out| folder::resolved(&out) != folder::resolved(&run)) {
                return Err(Error::Refused(format!(
                    "{0} is a run folder; go on with it by --resume and no --out, or give a dataset and --weights {0}",
                    run.display()
                )));
            }
            self.choices = self.choices.over(Choices::from_file(&file)?);
            (self.data, self.out) = (Recipe::read(&file)?.data, Some(run));
        }
        let earlier = self.choices.weights().map(Path::new).filter(|run| trained::is_run(run));
        if let Some(run) = earlier.filter(|_| !self.choices.has("model")) {
            let Recipe { model, backbone, .. } = Recipe::read(&run.join(folder::RECIPE))?;
            self.choices.set("model", word(model));
            backbone
                .filter(|_| !self.choices.has("backbone"))
                .into_iter()
                .for_each(|name| self.choices.set("backbone", name));
        }
        Ok(self)
    }

    /// torchrun does not tell a machine that joins again that the run is an old one, so there every run may be.
    pub(crate) fn may_resume(&self) -> bool {
        self.resume || self.placement.worker.restarts
    }

    fn resolve(&self, data: &Data) -> Result<Recipe> {
        let facts = Facts {
            data: &data.path,
            classes: &data.classes,
            train_images: data.train.len(),
            holds: data.holds(),
            on_gpu: self.placement.is_on_gpu(),
        };
        let mut recipe = self.choices.resolve(&facts)?;
        pretrained::check(&mut recipe, self.may_resume())?;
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
        let Self { data: path, choices, placement, .. } = self;
        let mut data =
            Data::open(path, choices.may_want_masks(), choices.wants_clips(), choices.skips_bad(), runtime, observer)?;
        if data.train.is_empty() {
            return Err(Error::Refused(format!("{} has no training images; name a train split", path.display())));
        }
        let draft = self.resolve(&data)?;
        if data.classes.is_empty() && draft.degradation.is_none() {
            return Err(Error::Refused(format!("{} has no classes; label some objects", path.display())));
        } else if draft.model.predicts_masks() {
            data.require_masks(&data.train, "train --model faster-rcnn")?;
        }
        folder::keep_out_of_dataset(&placement.page_folder(), "--page-dir", &data.folders)?;
        data.decode(placement.workers.unwrap_or_else(default_threads), runtime, observer)?;
        match data.hold_out(draft.seed) {
            0 if data.val.is_empty() => observer.on(Event::Warning("with one image, there is none to evaluate on")),
            0 => {}
            held => {
                observer.on(Event::Warning(&format!("there is no val split, so {held} training images are held out")));
            }
        }
        // A schedule's defaults depend on the images that are left.
        let mut recipe = self.resolve(&data)?;
        if recipe.precision == Precision::Fp16 && !choices.has("precision") {
            recipe.precision = self.instead_of_default_fp16(&recipe, &data, observer);
        }
        check_clips(&recipe, &data.train, true)?;
        check_clips(&recipe, &data.val, false)?;
        if recipe.model.predicts_masks() && data.val.masks() == 0 && !data.val.is_empty() {
            observer.on(Event::Warning("no validation object has a mask, so box AP chooses the best weights"));
        }
        observer.on(Event::Fact("data", &data.describe()));
        Ok((data, recipe))
    }
}

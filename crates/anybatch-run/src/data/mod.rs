//! A dataset, made ready for a run.

mod feed;
mod preprocessing;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anybatch_core::{Error, Result};
use anybatch_dataset::{Channels, Dataset, Levels, Object, Role, Sample, Split, counted, printable};
use anybatch_loader::Augment;
use anybatch_recipe::{Holds, Mark, Recipe, Selection, TaskName};

pub use self::feed::{Feed, FeedRequest};
pub(crate) use self::preprocessing::{Preprocessing, tiles_of};
use crate::backend::Runtime;
use crate::check::merging::{self, Merged};
use crate::check::{self, Decoding, sampling};
use crate::events::{Event, Observer};

/// The recipe's augmentation, as the loader takes it.
pub(crate) fn augmentation(recipe: &Recipe, mosaic_until_step: u64) -> Augment {
    let anybatch_recipe::Augment { mosaic, degrees, translate, scale, shear, hue, saturation, value, .. } =
        recipe.augment;
    let anybatch_recipe::Augment { flip, flip_vertical, transpose, photometric, expand, expand_max, crop, .. } =
        recipe.augment;
    let anybatch_recipe::Augment { mixup, copy_paste, perspective, .. } = recipe.augment;
    Augment {
        mosaic,
        mixup,
        copy_paste,
        perspective,
        mosaic_until_step,
        degrees,
        translate,
        scale,
        shear,
        hue,
        saturation,
        value,
        flip,
        flip_vertical,
        transpose,
        photometric,
        expand,
        expand_max,
        crop,
    }
}

/// Levels and bands in place of a run's own, for the images of another camera.
#[derive(Clone, Debug, Default)]
pub struct PixelChoices {
    pub levels: Option<String>,
    pub bands: Option<Vec<u16>>,
}

impl PixelChoices {
    pub(crate) fn apply(&self, recipe: &mut Recipe) -> Result<()> {
        self.levels.iter().for_each(|levels| recipe.levels.clone_from(levels));
        self.bands.iter().for_each(|bands| recipe.bands.clone_from(bands));
        Channels::parse(&recipe.levels, &recipe.bands).map(drop).map_err(Error::Refused)
    }
}

/// As a recipe stores it.
pub(crate) fn absolute(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.to_owned())
}

pub(crate) struct Data {
    pub(crate) path: PathBuf,
    pub(crate) classes: Vec<String>,
    pub(crate) train: Arc<Split>,
    /// What an epoch goes through, once [`Data::sample`] has chosen it from `train`.
    pub(crate) sampled: Arc<Split>,
    pub(crate) val: Arc<Split>,
    pub(crate) test: Arc<Split>,
    pub(crate) folders: Vec<PathBuf>,
    format: String,
    skips_bad: bool,
}

impl Data {
    /// Without a `task`, all that could decide on one is read. `is_strict` is as for [`merging::merge`].
    pub(crate) fn open(
        path: &Path,
        (selection, is_strict): (&Selection, bool),
        task: Option<TaskName>,
        skips_bad: bool,
        runtime: &dyn Runtime,
        observer: &dyn Observer,
    ) -> Result<Self> {
        let (masks, clips) = (task.is_none_or(TaskName::has_masks), task.map(TaskName::has_clips));
        let read = |path| check::accept(check::inspect(path, masks, clips, runtime, observer)?, skips_bad, observer);
        let datasets = selection.paths(path).into_iter().map(read).collect::<Result<_>>()?;
        let Merged { dataset, formats: format, .. } = merging::merge(datasets, path, selection, is_strict)?;
        let Dataset { classes, train, val, test, folders, warnings, .. } = dataset;
        check::tell(&warnings, observer);
        let (train, val, test) = (train.into(), val.into(), test.into());
        Ok(Self {
            path: absolute(path),
            classes,
            train,
            sampled: Arc::default(),
            val,
            test,
            folders,
            format,
            skips_bad,
        })
    }

    /// Call it once the splits are final.
    pub(crate) fn sample(&mut self, &Selection { fraction, balance, .. }: &Selection, seed: u64) {
        self.sampled = Arc::clone(&self.train);
        if fraction < 1.0 {
            self.sampled = Arc::new(sampling::fraction_of(&self.sampled, fraction, seed));
        }
        if balance {
            self.sampled = Arc::new(sampling::balanced(&self.sampled, self.classes.len(), seed));
        }
    }

    /// The images or windows of an epoch.
    pub(crate) fn an_epoch(&self, recipe: &Recipe) -> usize {
        tiles_of(recipe).map_or(self.sampled.len(), |tiles| tiles.windows_of(&self.sampled))
    }

    /// Reads the objects and the pixels as the recipe says. Levels that it leaves to the data are written into it.
    pub(crate) fn follow(&mut self, recipe: &mut Recipe, observer: &dyn Observer) {
        let mut splits = [&mut self.train, &mut self.val, &mut self.test].map(Arc::make_mut);
        for mark in &recipe.train_on {
            let role = if *mark == Mark::Crowds { Role::Crowd } else { Role::Difficult };
            for split in &mut splits {
                split.make_ordinary(role);
            }
        }
        let (channels, mut findings) =
            check::choose_channels(&mut splits, recipe.channels(), recipe.levels == Levels::AUTO, observer);
        if recipe.levels == Levels::AUTO {
            recipe.levels = channels.levels.map_or(Levels::FULL.into(), |levels| levels.to_string());
        }
        for (name, split) in [("train", &self.train), ("val", &self.val)] {
            findings.extend(check::marked_objects(&self.path, name, split, &self.classes));
        }
        for finding in findings {
            observer.on(Event::Warning(&printable(&format!("{}: {finding}", finding.code))));
        }
    }

    /// Decodes each image that is not known to be good. Call it before [`Data::hold_out`], which depends on what is left.
    pub(crate) fn decode(&mut self, threads: usize, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<()> {
        let splits = [&mut self.train, &mut self.val, &mut self.test].map(Arc::make_mut);
        let decoding = Decoding { folders: &self.folders, threads, trusts_memory: true };
        let errors = check::leave_out_undecodable(splits, &decoding, runtime, observer)?;
        if !errors.is_empty() && (!self.skips_bad || self.train.is_empty()) {
            return Err(check::refuse(&errors));
        }
        check::tell(&errors, observer);
        Ok(())
    }

    /// The split with this name. If data that comes in one piece is `meant_whole`, that piece stands for `val`.
    pub(crate) fn split(&self, name: &str, meant_whole: bool) -> Result<(&'static str, &Arc<Split>)> {
        let mut splits = [("train", &self.train), ("val", &self.val), ("test", &self.test)].to_vec();
        splits.retain(|(_, images)| !images.is_empty());
        let chosen = splits.iter().find(|(own, _)| *own == name || (meant_whole && name == "val" && splits.len() == 1));
        chosen.copied().ok_or_else(|| {
            let names: Vec<_> = splits.iter().map(|(name, _)| *name).collect();
            Error::Refused(format!("{} has no {name} split; choose {}", self.path.display(), names.join(" or ")))
        })
    }

    pub(crate) fn holds(&self) -> Holds {
        match self.train.samples().next().and_then(|sample| sample.clip) {
            Some(clip) if clip.low.is_empty() => Holds::Clips,
            Some(_) => Holds::ClipsWithSmallFrames,
            None if 2 * self.train.masks() > self.train.objects().len() => Holds::Masks,
            None => Holds::Boxes,
        }
    }

    /// Equal wherever the same training and validation data lies. Masks count only for a model that uses them, since
    /// for another they may or may not have been read.
    pub(crate) fn digest(&self, recipe: &Recipe) -> String {
        let with_masks = recipe.spec.task.has_masks();
        format!("{:016x}{:016x}", self.train.digest(with_masks), self.val.digest(with_masks))
    }

    /// Which half of two digests differs, the first if both do.
    pub(crate) fn changed_split(before: &str, now: &str) -> &'static str {
        if before.get(..before.len() / 2) == now.get(..now.len() / 2) { "validation" } else { "training" }
    }

    /// `instead` is what to do without masks.
    pub(crate) fn require_masks(&self, split: &Split, instead: &str) -> Result<()> {
        if split.masks() == 0 && !split.objects().is_empty() {
            let (path, count) = (self.path.display(), split.objects().len());
            return Err(Error::Refused(format!(
                "none of the {count} objects in {path} has a mask; add masks, or {instead}"
            )));
        }
        Ok(())
    }

    /// Without a validation split, moves a tenth of the training images into one. Returns how many.
    pub(crate) fn hold_out(&mut self, seed: u64) -> usize {
        let Some(splits) = sampling::hold_out(&self.train, &self.val, seed) else { return 0 };
        [self.train, self.val] = splits.map(Arc::new);
        self.val.len()
    }

    /// After [`Data::hold_out`]: see [`sampling::kept_apart`]. A run whose digest is `begun` stays as it began.
    pub(crate) fn keep_held_out_apart(&mut self, recipe: &Recipe, begun: Option<&str>) {
        if let Some(splits) = sampling::kept_apart(&self.train, &self.val)
            && begun != Some(&self.digest(recipe))
        {
            [self.train, self.val] = splits.map(Arc::new);
        }
    }

    pub(crate) fn describe(&self) -> String {
        let Self { format, classes, sampled: train, val, .. } = self;
        if self.holds().task().has_clips() {
            return format!("{format}; train {}, val {}", counted(train.len(), "clip"), val.len());
        }
        let with_role = |role| train.objects().iter().filter(|object| object.role == role).count();
        let set_aside = with_role(Role::Crowd) + with_role(Role::Difficult);
        let objects = match (counted(with_role(Role::Ordinary), "object"), set_aside) {
            (objects, 0) => objects,
            (objects, 1) => format!("{objects}; 1 more is a crowd or difficult, and not trained on"),
            (objects, _) => format!("{objects}; {set_aside} more are crowds or difficult, and not trained on"),
        };
        let plural = if classes.len() == 1 { "" } else { "es" };
        let masks = if train.masks() > 0 { " with masks" } else { "" };
        format!(
            "{format}{masks}, {} class{plural}; train {} ({objects}), val {}",
            classes.len(),
            counted(train.len(), "image"),
            val.len()
        )
    }

    /// `split` with its classes numbered as in `classes`.
    pub(crate) fn renumbered(&self, split: &Split, classes: &[String]) -> Result<Split> {
        let numbers: Vec<_> = self.classes.iter().map(|name| classes.iter().position(|known| known == name)).collect();
        let mut renumbered = Split::default();
        for sample in split.samples() {
            let objects = sample.objects.iter().map(|object| match numbers[object.class as usize] {
                _ if self.classes == classes || object.role == Role::Ignored => Ok(*object),
                Some(class) => Ok(Object { class: class as u32, ..*object }),
                None => Err(Error::Refused(format!(
                    "{sample} has an object of class `{}`, and the run knows only {}; evaluate on data with the run's classes",
                    self.classes[object.class as usize],
                    classes.join(", ")
                ))),
            });
            renumbered.push(Sample { objects: &objects.collect::<Result<Vec<_>>>()?, ..sample });
        }
        Ok(renumbered)
    }
}

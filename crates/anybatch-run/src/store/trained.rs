//! A run that has weights, as it is evaluated, predicted with and exported.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anybatch_core::{Error, Result};
use anybatch_dataset::Options;
use anybatch_memory::pager::cache_folder;
use anybatch_recipe::{ModelCode, Optimizer, Recipe};

use super::{BEST, Checkpoints, LAST, METRICS, RECIPE, damage, keep_out_of_dataset, resolved};
use crate::events::{Event, Observer};

/// A dataset may have a recipe in it too, but no metrics and no checkpoints.
pub(crate) fn is_run(path: &Path) -> bool {
    path.join(RECIPE).is_file() && (path.join(METRICS).is_file() || Checkpoints::of(path).newest().is_some())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhichWeights {
    /// Or the last, if the run has no best.
    #[default]
    Best,
    Last,
}

impl FromStr for WhichWeights {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        match text {
            "best" => Ok(Self::Best),
            "last" => Ok(Self::Last),
            _ => Err(format!("`{text}` names none of a run's weights; write best or last")),
        }
    }
}

pub(crate) fn require_run(run: &Path) -> Result<()> {
    if run.join(RECIPE).is_file() {
        return Ok(());
    }
    let remedy = match run.parent().filter(|parent| run.is_file() && is_run(parent)) {
        Some(parent) => format!("give its folder, {}", Path::new(".").join(parent).display()),
        None if anybatch_tensorflow::is_checkpoint(run) => {
            "to make a run of a TensorFlow checkpoint, use `anybatch compat tf CONFIG -- --weights CHECKPOINT --steps 0`".into()
        }
        None => "give the folder that `anybatch train` printed".into(),
    };
    Err(Error::Refused(format!("{} is not a run folder, since it has no {RECIPE}; {remedy}", run.display())))
}

pub(crate) fn weights_of(run: &Path, which: WhichWeights) -> Result<PathBuf> {
    require_run(run)?;
    let names: &[_] = if which == WhichWeights::Best { &[BEST, LAST] } else { &[LAST] };
    let name = names.iter().find(|name| run.join(name).exists());
    let name = name.ok_or_else(|| Error::Refused(format!("{} has no weights yet", run.display())))?;
    damage::check(run, name).map(|()| run.join(name))
}

/// The run's recipe, with its own weights.
pub(crate) fn recipe_of(
    run: &Path,
    which: WhichWeights,
    trusts_code: bool,
    code: &dyn ModelCode,
    observer: &dyn Observer,
) -> Result<Recipe> {
    let (weights, stored) = (weights_of(run, which)?, Recipe::read(&run.join(RECIPE))?);
    let stored = stored.with_model_code(trusts_code, code)?;
    observer.on(Event::Fact("weights", &weights.display().to_string()));
    // Nothing is trained, so no memory should go to an EMA or to an optimizer's state.
    let weights = weights.to_string_lossy().into_owned();
    Ok(Recipe { weights, transform: String::new(), ema_decay: 0.0, optimizer: Optimizer::Sgd, momentum: 0.0, ..stored })
}

/// Refuses to write files inside the data that the run was trained on. Only reading that data tells where all of it lies.
pub(crate) fn keep_out_of_its_data(files: &[PathBuf], flag: &str, run: &Path, recipe: &Recipe) -> Result<()> {
    if files.iter().all(|file| resolved(file).starts_with(resolved(run))) {
        return Ok(());
    }
    let (cache, clips) = (cache_folder(), Some(recipe.spec.task.has_clips()));
    let folders_of =
        |data: &Path| match anybatch_dataset::open(data, &Options { clips, cache: Some(&cache), ..Options::default() })
        {
            Ok(dataset) => dataset.folders,
            Err(_) => data.canonicalize().into_iter().collect(),
        };
    let folders: Vec<_> = recipe.selection.paths(&recipe.data).into_iter().flat_map(folders_of).collect();
    files.iter().try_for_each(|file| keep_out_of_dataset(file, flag, &folders))
}

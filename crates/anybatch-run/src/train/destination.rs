//! Which folder a run goes into, and whether it can resume in one that is taken.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anybatch_core::{Error, Result};
use anybatch_dataset::counted;
use anybatch_recipe::Recipe;

use super::Job;
use crate::data::Data;
use crate::store::{
    Checkpoints, METRICS, Progress, RECIPE, highest_numbered, is_vacant, keep_out_of_dataset, locked_metrics,
    next_vacant, resolved,
};

/// Where runs go unless `--out` says.
pub(crate) const RUNS: &str = "runs";

/// `runs`, or from inside a dataset the `runs` beside it. Not beside one that is a volume of its own: in a container,
/// what lies outside the volumes is thrown away.
fn default_parent(dataset_folders: &[PathBuf]) -> PathBuf {
    let here = resolved(RUNS.as_ref());
    let volume = |folder: &Path| fs::metadata(folder).ok().map(|own| own.dev());
    let dataset = dataset_folders.iter().find(|folder| here.starts_with(folder));
    let beside = dataset.and_then(|folder| folder.parent().filter(|parent| volume(parent) == volume(folder)));
    beside.unwrap_or(Path::new("")).join(RUNS)
}

/// Why this recipe cannot resume in that folder on this data, if it cannot. Workers would take the lock from each
/// other, so only the one that `leads` tries it.
fn obstacle(path: &Path, recipe: &Recipe, steps: u64, digest: &str, leads: bool) -> Option<String> {
    let stored = match Recipe::read(&path.join(RECIPE)) {
        Ok(stored) => stored,
        Err(error) => return Some(error.to_string()),
    };
    let checkpoints = Checkpoints::of(path);
    let newest = checkpoints.newest();
    let has_ended =
        || fs::read_to_string(path.join(METRICS)).is_ok_and(|rows| rows.contains(&format!("{{\"step\":{steps},")));
    let has_rows = fs::metadata(path.join(METRICS)).is_ok_and(|file| file.len() > 0);
    let has_lost_its_checkpoints = newest.is_none() && !checkpoints.are_to_come() && has_ended();
    let differences = stored.lengthened_to(recipe).differences(recipe);
    if !differences.is_empty() {
        let (differences, run) = (differences.join(", its "), path.display());
        Some(format!("its {differences}; pass its own values, as `anybatch train {run} --resume` does"))
    } else if (has_rows && !checkpoints.are_kept()) || has_lost_its_checkpoints {
        Some("it keeps no checkpoints; start another run from its last.safetensors, with --weights".into())
    } else if let Some(progress) = newest.filter(|progress| progress.data != digest) {
        let split = Data::changed_split(&progress.data, digest);
        Some(format!("the {split} images or labels have changed; restore them, or start another run with --weights"))
    } else if leads && locked_metrics(path).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
        Some("another process is training in it; stop that one first".into())
    } else {
        None
    }
}

/// Where a run goes, and whether it is there already.
pub(crate) struct Destination {
    pub(crate) path: PathBuf,
    pub(crate) resumes: bool,
    /// As of its newest checkpoint.
    pub(crate) newest: Option<Progress>,
}

impl Destination {
    /// The length that the run had, if it is now longer.
    pub(crate) fn outgrown_length(&self, recipe: &Recipe) -> Option<String> {
        let stored = Recipe::read(&self.path.join(RECIPE)).ok().filter(|_| self.resumes)?;
        let length = stored.epochs.map(|epochs| counted(epochs as usize, "epoch"));
        ((stored.epochs, stored.steps) != (recipe.epochs, recipe.steps))
            .then(|| length.unwrap_or_else(|| counted(stored.steps.unwrap_or(0) as usize, "step")))
    }
}

fn default_name(recipe: &Recipe) -> String {
    let named_by = if recipe.data.is_dir() { Some(recipe.data.as_path()) } else { recipe.data.parent() };
    format!(
        "{}-{}",
        named_by.and_then(Path::file_name).unwrap_or_default().to_string_lossy(),
        recipe.short_model_name()
    )
}

/// The run that the job is told to resume. Unlike [`choose`], this takes no lock, so any worker may ask.
pub(crate) fn resumed_run(job: &Job, recipe: &Recipe, data: &Data) -> Option<PathBuf> {
    let latest = || highest_numbered(&default_parent(&data.folders), &default_name(recipe)).filter(|_| job.resume);
    job.out.clone().or_else(latest).filter(|_| job.may_resume())
}

pub(crate) fn resumed_recipe(job: &Job, recipe: &Recipe, data: &Data) -> Option<Recipe> {
    Recipe::read(&resumed_run(job, recipe, data)?.join(RECIPE)).ok()
}

/// Decides on the folder without making it, so that a refused run leaves nothing behind.
pub(crate) fn choose(job: &Job, recipe: &Recipe, steps: u64, data: &Data) -> Result<Destination> {
    let (digest, leads) = (&data.digest(recipe), job.placement.worker.leads());
    let name = default_name(recipe);
    let is_this_run = |path: &PathBuf| {
        let is_finished =
            Checkpoints::of(path).newest().is_some_and(|own| own.step == steps || own.is_out_of_patience(recipe));
        job.resume || !is_finished && obstacle(path, recipe, steps, digest, leads).is_none()
    };
    let runs = default_parent(&data.folders);
    let latest = || highest_numbered(&runs, &name).filter(|path| job.may_resume() && is_this_run(path));
    let path = job.out.clone().or_else(latest).unwrap_or_else(|| next_vacant(&runs, &name));
    keep_out_of_dataset(&path, "--out", &data.folders)?;
    let (resumes, shown) = (!is_vacant(&path), path.display());
    if resumes && !job.may_resume() {
        return Err(Error::Refused(format!(
            "{shown} is taken, and a run is never overwritten; choose another --out, or add --resume to resume it"
        )));
    } else if let Some(why) = resumes.then(|| obstacle(&path, recipe, steps, digest, leads)).flatten() {
        return Err(Error::Refused(format!("the run in {shown} cannot be resumed: {why}")));
    }
    Ok(Destination { newest: Checkpoints::of(&path).newest(), path, resumes })
}

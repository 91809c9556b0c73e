//! All that a run needs to resume. The data's order and every random draw follow from the step, so neither is stored.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};
use anybatch_memory::Method;
use anybatch_recipe::{FORMAT_VERSION, Precision, Recipe};
use serde::{Deserialize, Serialize};

use super::{BEST, CHECKPOINTS, cannot_write, damage};
use crate::backend::Model;
use crate::events::{Event, Observer};

const PROGRESS: &str = "progress.json";
const PREFIX: &str = "step-";
const PARTIAL: &str = "partial";
/// Is there until the first checkpoint, and so tells a run that never had one from one whose were deleted.
const NONE_YET: &str = "none-yet";
/// The newest, and one to fall back on.
const KEPT: usize = 2;
/// That of PyTorch's `GradScaler`.
const FIRST_LOSS_SCALE: f64 = 65_536.0;

/// What changes from step to step, beside the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) format_version: u32,
    /// Tells whether the data is still the same.
    pub(crate) data: String,
    /// Steps done.
    pub(crate) step: u64,
    pub(crate) loss_scale: f64,
    pub(crate) steps_at_this_scale: u64,
    pub(crate) skipped_in_a_row: u32,
    pub(crate) best_score: Option<f64>,
    /// Evaluations since the score last rose. Checkpoints that lack it are of runs without a `patience`.
    #[serde(default)]
    pub(crate) evaluations_without_gain: u32,
    /// The length of `metrics.jsonl`.
    pub(crate) metrics_bytes: u64,
    /// The run stopped between this step and the end of its evaluation.
    #[serde(default)]
    pub(crate) owes_evaluation: bool,
    /// Each worker's, by rank.
    #[serde(default)]
    pub(crate) plans: Vec<Method>,
}

/// A checkpoint's `progress.json`.
#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(flatten)]
    progress: Progress,
    /// The CRC-32C of each of the checkpoint's other files.
    #[serde(default)]
    checksums: BTreeMap<String, u32>,
}

impl Progress {
    pub(crate) fn at_start(recipe: &Recipe, data: String) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            data,
            step: 0,
            loss_scale: if recipe.precision == Precision::Fp16 { FIRST_LOSS_SCALE } else { 1.0 },
            steps_at_this_scale: 0,
            skipped_in_a_row: 0,
            best_score: None,
            evaluations_without_gain: 0,
            metrics_bytes: 0,
            owes_evaluation: false,
            plans: Vec::new(),
        }
    }

    pub(crate) fn is_out_of_patience(&self, recipe: &Recipe) -> bool {
        recipe.patience > 0 && self.evaluations_without_gain >= recipe.patience
    }
}

/// A run's `checkpoints` folder. Each checkpoint is a folder in it, which appears whole.
pub(crate) struct Checkpoints(PathBuf);

fn read_manifest(checkpoint: &Path) -> std::result::Result<Manifest, String> {
    let file = checkpoint.join(PROGRESS);
    let manifest = fs::read(&file).and_then(|bytes| Ok(serde_json::from_slice::<Manifest>(&bytes)?));
    match manifest.map_err(|error| format!("cannot read {} ({error})", file.display()))? {
        manifest if manifest.progress.format_version <= FORMAT_VERSION => Ok(manifest),
        _ => Err(format!("{} is from a later release of anybatch", file.display())),
    }
}

fn checksum(file: &Path) -> io::Result<u32> {
    let mut sink = crc32c::Crc32cWriter::new(io::sink());
    io::copy(&mut File::open(file)?, &mut sink).map(|_| sink.crc32c())
}

/// A tensor's file has no check of its own, so a damaged number would load.
fn read_verified(checkpoint: &Path) -> std::result::Result<Manifest, String> {
    let manifest = read_manifest(checkpoint)?;
    for (name, &written) in &manifest.checksums {
        let file = checkpoint.join(name);
        match checksum(&file) {
            Ok(found) if found == written => {}
            Ok(_) => return Err(format!("{} is damaged (its checksum has changed)", file.display())),
            Err(error) => return Err(format!("cannot read {} ({error})", file.display())),
        }
    }
    Ok(manifest)
}

/// Files of weights are replaced and never rewritten, so two names can share one.
fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::remove_file(to).ok();
    fs::hard_link(from, to).or_else(|_| fs::copy(from, to).and_then(|_| File::open(to)?.sync_all()))
}

impl Checkpoints {
    pub(crate) fn of(run: &Path) -> Self {
        Self(run.join(CHECKPOINTS))
    }

    /// For a run that has done nothing yet.
    pub(crate) fn create(&self) -> io::Result<()> {
        fs::create_dir_all(&self.0).and_then(|()| fs::write(self.0.join(NONE_YET), ""))
    }

    pub(crate) fn are_kept(&self) -> bool {
        self.0.is_dir()
    }

    pub(crate) fn are_to_come(&self) -> bool {
        self.0.join(NONE_YET).exists()
    }

    /// With their steps.
    pub(super) fn newest_first(&self) -> Vec<(u64, PathBuf)> {
        let numbered =
            |entry: fs::DirEntry| Some((entry.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok()?, entry.path()));
        let mut found: Vec<_> = fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(numbered).collect();
        found.sort_by(|a, b| b.cmp(a));
        found
    }

    pub(crate) fn newest(&self) -> Option<Progress> {
        self.newest_first().iter().find_map(|(_, checkpoint)| read_manifest(checkpoint).ok()).map(|own| own.progress)
    }

    pub(crate) fn save(&self, progress: &Progress, model: &mut dyn Model) -> Result<()> {
        let partial = self.0.join(PARTIAL);
        let failed = |error| Error::Failed(cannot_write(&self.0, &error));
        // A process that was killed may have left one.
        fs::remove_dir_all(&partial).ok();
        let saved = fs::create_dir_all(&partial).map_err(failed).and_then(|()| model.save_state(&partial));
        let published = saved.and_then(|()| self.publish(&partial, progress).map_err(failed));
        published.inspect_err(|_| drop(fs::remove_dir_all(&partial)))
    }

    /// Makes a checkpoint of `partial`, which has the model's files, and drops the oldest.
    fn publish(&self, partial: &Path, progress: &Progress) -> io::Result<()> {
        let summed = |file: fs::DirEntry| Ok((file.file_name().display().to_string(), checksum(&file.path())?));
        let checksums = fs::read_dir(partial)?.map(|file| summed(file?)).collect::<io::Result<_>>()?;
        let manifest = Manifest { progress: progress.clone(), checksums };
        fs::write(partial.join(PROGRESS), serde_json::to_vec_pretty(&manifest)?)?;
        fs::read_dir(partial)?.try_for_each(|file| File::open(file?.path())?.sync_all())?;
        let best = self.0.with_file_name(BEST);
        let has_best = progress.best_score.is_some() && best.exists();
        if has_best {
            link_or_copy(&best, &partial.join(BEST))?;
        }

        let whole = self.0.join(format!("{PREFIX}{}", progress.step));
        // The same step, after the evaluation that it owed. It may be the only checkpoint, so it stays in place.
        if read_verified(&whole).is_ok_and(|own| own.checksums == manifest.checksums) {
            let mut changed = has_best.then_some(BEST).into_iter().chain([PROGRESS]);
            changed.try_for_each(|name| fs::rename(partial.join(name), whole.join(name)))?;
            return fs::remove_dir_all(partial);
        }
        // Any from this step on are the damaged ones that a resumed run fell back from.
        let mut later = self.newest_first().into_iter().filter(|(step, _)| *step >= progress.step);
        later.try_for_each(|(_, old)| fs::remove_dir_all(old))?;
        fs::rename(partial, &whole)?;
        File::open(&self.0)?.sync_all()?;
        fs::remove_file(self.0.join(NONE_YET)).ok();
        self.newest_first().iter().skip(KEPT).try_for_each(|(_, old)| fs::remove_dir_all(old))
    }

    /// Better weights from after the checkpoint belong to rows that are dropped, and may not come again.
    fn restore_best(&self, checkpoint: &Path) -> Result<()> {
        let (kept, best) = (checkpoint.join(BEST), self.0.with_file_name(BEST));
        let draft = best.with_added_extension("partial");
        let restore = || link_or_copy(&kept, &draft).and_then(|()| fs::rename(&draft, &best));
        let restored = if damage::is_whole(&kept) { restore() } else { Ok(()) };
        // Renaming one name of a file to another leaves both.
        fs::remove_file(&draft).ok();
        restored.map_err(|error| Error::Failed(cannot_write(&best, &error)))
    }

    /// Loads the newest that can be read. `None` if the run stopped before its first.
    pub(crate) fn load(&self, model: &mut dyn Model, observer: &dyn Observer) -> Result<Option<Progress>> {
        let found = self.newest_first();
        for (_, checkpoint) in &found {
            let loaded = read_verified(checkpoint).map(|manifest| manifest.progress).map_err(Error::Refused);
            match loaded.and_then(|progress| model.load_state(checkpoint).map(|()| progress)) {
                Err(Error::Refused(why)) => {
                    observer.on(Event::Warning(&format!("{why}, so this checkpoint is skipped")));
                }
                outcome => return outcome.and_then(|progress| self.restore_best(checkpoint).map(|()| Some(progress))),
            }
        }
        if found.is_empty() {
            return Ok(None);
        }
        Err(Error::Refused(format!(
            "no checkpoint in {} can be read; start another run from this one's last.safetensors, with --weights",
            self.0.display()
        )))
    }
}

//! All that a run needs to go on. The data's order and every random draw follow from the step, so neither is stored.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anybatch_memory::Method;
use serde::{Deserialize, Serialize};

use crate::recipe::FORMAT_VERSION;
use crate::{Backend, Error, Event, Observer, Result};

const PROGRESS: &str = "progress.json";
const PREFIX: &str = "step-";
const PARTIAL: &str = "partial";
/// The newest, and one to fall back on.
const KEPT: usize = 2;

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
    /// The CRC-32C of each of the checkpoint's other files.
    #[serde(default)]
    pub(crate) checksums: BTreeMap<String, u32>,
}

/// A run's `checkpoints` folder. Each checkpoint is a folder in it, which appears whole.
pub(crate) struct Checkpoints(pub(crate) PathBuf);

fn read_progress(checkpoint: &Path) -> std::result::Result<Progress, String> {
    let file = checkpoint.join(PROGRESS);
    let progress = fs::read(&file).and_then(|bytes| Ok(serde_json::from_slice::<Progress>(&bytes)?));
    match progress.map_err(|error| format!("cannot read {} ({error})", file.display()))? {
        progress if progress.format_version <= FORMAT_VERSION => Ok(progress),
        _ => Err(format!("{} is from a later release of anybatch", file.display())),
    }
}

fn checksum(file: &Path) -> io::Result<u32> {
    let mut sink = crc32c::Crc32cWriter::new(io::sink());
    io::copy(&mut File::open(file)?, &mut sink).map(|_| sink.crc32c())
}

/// A tensor's file has no check of its own, so a damaged number would load.
fn read_verified(checkpoint: &Path) -> std::result::Result<Progress, String> {
    let progress = read_progress(checkpoint)?;
    for (name, &written) in &progress.checksums {
        let file = checkpoint.join(name);
        match checksum(&file) {
            Ok(found) if found == written => {}
            Ok(_) => return Err(format!("{} is damaged (its checksum has changed)", file.display())),
            Err(error) => return Err(format!("cannot read {} ({error})", file.display())),
        }
    }
    Ok(progress)
}

impl Checkpoints {
    /// With their steps.
    fn newest_first(&self) -> Vec<(u64, PathBuf)> {
        let numbered =
            |entry: fs::DirEntry| Some((entry.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok()?, entry.path()));
        let mut found: Vec<_> = fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(numbered).collect();
        found.sort_by(|a, b| b.cmp(a));
        found
    }

    pub(crate) fn newest(&self) -> Option<Progress> {
        self.newest_first().iter().find_map(|(_, checkpoint)| read_progress(checkpoint).ok())
    }

    pub(crate) fn save(&self, progress: &Progress, backend: &mut dyn Backend) -> Result<()> {
        let (partial, whole) = (self.0.join(PARTIAL), self.0.join(format!("{PREFIX}{}", progress.step)));
        let failed = |error: io::Error| {
            Error::Failed(format!("cannot write to {}: {error}; free space there", self.0.display()))
        };
        let publish = || {
            let summed = |file: fs::DirEntry| Ok((file.file_name().display().to_string(), checksum(&file.path())?));
            let checksums = fs::read_dir(&partial)?.map(|file| summed(file?)).collect::<io::Result<_>>()?;
            fs::write(partial.join(PROGRESS), serde_json::to_vec_pretty(&Progress { checksums, ..progress.clone() })?)?;
            fs::read_dir(&partial)?.try_for_each(|file| File::open(file?.path())?.sync_all())?;
            // Any from this step on are damaged ones that a resumed run fell back from, or owed an evaluation.
            self.newest_first()
                .iter()
                .filter(|(step, _)| *step >= progress.step)
                .try_for_each(|(_, old)| fs::remove_dir_all(old))?;
            fs::rename(&partial, &whole)?;
            File::open(&self.0)?.sync_all()?;
            self.newest_first().iter().skip(KEPT).try_for_each(|(_, old)| fs::remove_dir_all(old))
        };
        // A process that was killed may have left one.
        fs::remove_dir_all(&partial).ok();
        let saved = fs::create_dir_all(&partial).map_err(failed).and_then(|()| backend.save_state(&partial));
        saved.and_then(|()| publish().map_err(failed)).inspect_err(|_| drop(fs::remove_dir_all(&partial)))
    }

    /// Loads the newest that can be read. `None` if the run stopped before its first.
    pub(crate) fn load(&self, backend: &mut dyn Backend, observer: &dyn Observer) -> Result<Option<Progress>> {
        let found = self.newest_first();
        for (_, checkpoint) in &found {
            let loaded = read_verified(checkpoint).map_err(Error::Refused);
            match loaded.and_then(|progress| backend.load_state(checkpoint).map(|()| progress)) {
                Err(Error::Refused(why)) => observer.on(Event::Warning(&format!("{why}, so it is passed over"))),
                outcome => return outcome.map(Some),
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

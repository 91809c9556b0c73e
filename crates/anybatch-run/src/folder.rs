//! The run folder.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anybatch_dataset::counted;
use serde::Serialize;

use crate::checkpoint::{Checkpoints, Progress};
use crate::data::Data;
use crate::recipe::{Recipe, word};
use crate::{Backend, Error, Job, Result};

pub(crate) const RECIPE: &str = "recipe.toml";
pub(crate) const LAST: &str = "last.safetensors";
pub(crate) const BEST: &str = "best.safetensors";
pub(crate) const REPORT: &str = "report.html";
pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
pub(crate) const CONTENTS: [&str; 6] = [RECIPE, LAST, BEST, METRICS, CHECKPOINTS, REPORT];
/// Begins the name of a recipe that is being written.
const DRAFT: &str = "recipe.toml.partial-";
/// Where runs go unless `--out` says.
const RUNS: &str = "runs";

/// Where `path` is or would be, with links followed as far as it exists.
pub(crate) fn resolved(path: &Path) -> PathBuf {
    let mut real = PathBuf::new();
    for component in std::path::absolute(path).unwrap_or_else(|_| path.to_owned()).components() {
        if component == Component::ParentDir {
            real.pop();
        } else {
            real.push(component);
            real = real.canonicalize().unwrap_or(real);
        }
    }
    real
}

pub(crate) fn keep_out_of_dataset(path: &Path, flag: &str, dataset_folders: &[PathBuf]) -> Result<()> {
    let real = resolved(path);
    match dataset_folders.iter().find(|folder| real.starts_with(folder)) {
        Some(folder) => Err(Error::Refused(format!(
            "{} is inside the dataset {}, which anybatch never writes to; choose another {flag}",
            path.display(),
            folder.display()
        ))),
        None => Ok(()),
    }
}

fn is_vacant(path: &Path) -> bool {
    let is_draft = |entry: fs::DirEntry| entry.file_name().to_string_lossy().starts_with(DRAFT);
    !path.exists() || fs::read_dir(path).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_draft)))
}

fn numbered(parent: &Path, name: &str) -> impl Iterator<Item = PathBuf> {
    let later = (2..u32::MAX).map(move |number| format!("{name}-{number}"));
    [name.to_owned()].into_iter().chain(later).map(|name| parent.join(name))
}

/// Among `runs/NAME`, `runs/NAME-2` and so on, some of which may have been deleted.
fn highest_numbered(name: &str) -> Option<PathBuf> {
    let numbered = |entry: fs::DirEntry| {
        let number: u32 = match entry.file_name().to_str()?.strip_prefix(name)? {
            "" => 1,
            // Not a date or the like, which a user chose.
            rest => {
                rest.strip_prefix('-')?.parse().ok().filter(|n| (2..10_000).contains(n) && rest == format!("-{n}"))?
            }
        };
        Some((number, entry.path())).filter(|(_, path)| !is_vacant(path))
    };
    fs::read_dir(RUNS).ok()?.flatten().filter_map(numbered).max().map(|(_, path)| path)
}

/// `runs/NAME`, or `runs/NAME-2` and so on if that is taken.
pub(crate) fn next_vacant(name: &str) -> PathBuf {
    // A gap is left, so that the highest number stays the latest run.
    let highest = highest_numbered(name);
    let mut later = numbered(RUNS.as_ref(), name).skip_while(|path| highest.as_ref().is_some_and(|own| own != path));
    later.find(|path| is_vacant(path)).expect("some number is free")
}

pub(crate) fn next_vacant_in(parent: &Path, name: &str) -> PathBuf {
    numbered(parent, name).find(|path| is_vacant(path)).expect("some number is free")
}

/// Makes a folder for what the user asked to have written.
pub(crate) fn make(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(|error| Error::Refused(cannot_write(folder, &error)))
}

/// The lock ends with the process, however that ends. A file system without locks goes without.
fn locked_metrics(path: &Path) -> io::Result<File> {
    let metrics = File::options().append(true).create(true).open(path.join(METRICS))?;
    match metrics.try_lock() {
        Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(metrics),
    }
}

/// Why this recipe cannot go on in that folder on this data, if it cannot.
fn obstacle(path: &Path, recipe: &Recipe, steps: u64, digest: &str) -> Option<String> {
    let stored = match Recipe::read(&path.join(RECIPE)) {
        Ok(stored) => stored,
        Err(error) => return Some(error.to_string()),
    };
    let checkpoints = Checkpoints::of(path);
    let newest = checkpoints.newest();
    let has_last_row =
        || fs::read_to_string(path.join(METRICS)).is_ok_and(|rows| rows.contains(&format!("{{\"step\":{steps},")));
    let has_rows = fs::metadata(path.join(METRICS)).is_ok_and(|file| file.len() > 0);
    let differences = stored.lengthened_to(recipe).differences(recipe);
    if !differences.is_empty() {
        Some(format!("its {}; pass its own values", differences.join(", its ")))
    } else if has_rows && !checkpoints.are_kept() || newest.is_none() && !checkpoints.are_to_come() && has_last_row() {
        Some("it keeps no checkpoints; start another run from its last.safetensors, with --weights".into())
    } else if let Some(progress) = newest.filter(|progress| progress.data != digest) {
        let split = Data::changed_split(&progress.data, digest);
        Some(format!("the {split} images or boxes have changed; restore them, or start another run with --weights"))
    } else if locked_metrics(path).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
        Some("another process is training in it; stop that one first".into())
    } else {
        None
    }
}

/// Where a run goes, and whether it is there already.
pub(crate) struct Destination {
    pub(crate) path: PathBuf,
    pub(crate) resumes: bool,
}

impl Destination {
    pub(crate) fn newest_checkpoint(&self) -> Option<Progress> {
        Checkpoints::of(&self.path).newest()
    }

    /// The length that the run had, if it is now longer.
    pub(crate) fn outgrown_length(&self, recipe: &Recipe) -> Option<String> {
        let stored = Recipe::read(&self.path.join(RECIPE)).ok().filter(|_| self.resumes)?;
        let length = stored.epochs.map(|epochs| counted(epochs as usize, "epoch"));
        ((stored.epochs, stored.steps) != (recipe.epochs, recipe.steps))
            .then(|| length.unwrap_or_else(|| counted(stored.steps.unwrap_or(0) as usize, "step")))
    }
}

/// Decides on the folder without making it, so that a refused run leaves nothing behind.
pub(crate) fn choose(
    job: &Job,
    recipe: &Recipe,
    steps: u64,
    digest: &str,
    dataset_folders: &[PathBuf],
) -> Result<Destination> {
    let named_by = if recipe.data.is_dir() { Some(recipe.data.as_path()) } else { recipe.data.parent() };
    let name =
        format!("{}-{}", named_by.and_then(Path::file_name).unwrap_or_default().to_string_lossy(), word(recipe.model));
    // torchrun does not tell a machine that joins again that the run is an old one, so the folder has to.
    let may_resume = job.resume || job.placement.worker.restarts;
    let is_this_run = |path: &PathBuf| {
        let is_finished =
            Checkpoints::of(path).newest().is_some_and(|own| own.step == steps || own.is_out_of_patience(recipe));
        job.resume || !is_finished && obstacle(path, recipe, steps, digest).is_none()
    };
    let latest = || highest_numbered(&name).filter(|path| may_resume && is_this_run(path));
    let path = job.out.clone().or_else(latest).unwrap_or_else(|| next_vacant(&name));
    keep_out_of_dataset(&path, "--out", dataset_folders)?;
    let (resumes, shown) = (!is_vacant(&path), path.display());
    if resumes && !may_resume {
        return Err(Error::Refused(format!(
            "{shown} is taken, and a run is never overwritten; choose another --out, or go on with it by --resume"
        )));
    } else if let Some(why) = resumes.then(|| obstacle(&path, recipe, steps, digest)).flatten() {
        return Err(Error::Refused(format!("the run in {shown} cannot be resumed: {why}")));
    }
    Ok(Destination { path, resumes })
}

pub(crate) struct RunFolder {
    pub(crate) path: PathBuf,
    metrics: File,
    pub(crate) checkpoints: Checkpoints,
}

pub(crate) fn cannot_write(path: &Path, error: &io::Error) -> String {
    let path = path.display();
    match error.kind() {
        io::ErrorKind::AlreadyExists | io::ErrorKind::WouldBlock => {
            format!("{path} has been taken meanwhile, as by a run that began at the same time; give each its own --out")
        }
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
            format!("cannot write to {path}: {error}; free space there")
        }
        _ => format!("cannot write to {path}: {error}; choose another --out"),
    }
}

impl RunFolder {
    pub(crate) fn open(
        Destination { path, resumes }: &Destination,
        recipe: &Recipe,
        keeps_checkpoints: bool,
    ) -> Result<Self> {
        let (text, checkpoints) = (recipe.to_toml()?, Checkpoints::of(path));
        let draft = || {
            let readable = fs::Permissions::from_mode(0o666);
            let mut draft = tempfile::Builder::new().prefix(DRAFT).permissions(readable).tempfile_in(path)?;
            draft.write_all(text.as_bytes()).and_then(|()| draft.as_file().sync_all()).map(|()| draft)
        };
        let open = || {
            fs::create_dir_all(path)?;
            if !resumes {
                // Of two runs that chose this folder at once, one fails here.
                draft()?.persist_noclobber(path.join(RECIPE))?;
            }
            let metrics = locked_metrics(path)?;
            // A resumed run may be longer, or have its data elsewhere.
            if Recipe::read(&path.join(RECIPE)).is_ok_and(|stored| stored != *recipe) {
                draft()?.persist(path.join(RECIPE))?;
            }
            if keeps_checkpoints && metrics.metadata()?.len() == 0 {
                checkpoints.create()?;
            }
            io::Result::Ok(metrics)
        };
        let metrics = open().map_err(|error| Error::Refused(cannot_write(path, &error)))?;
        Ok(Self { path: path.clone(), metrics, checkpoints })
    }

    fn failure(&self, error: &io::Error) -> Error {
        Error::Failed(cannot_write(&self.path, error))
    }

    pub(crate) fn has_rows(&self) -> bool {
        self.metrics.metadata().is_ok_and(|file| file.len() > 0)
    }

    /// Drops the rows of steps that will be done again.
    pub(crate) fn rewind(&self, progress: &Progress) -> Result<()> {
        let cut = |file: fs::Metadata| self.metrics.set_len(progress.metrics_bytes.min(file.len()));
        self.metrics.metadata().and_then(cut).map_err(|error| self.failure(&error))
    }

    pub(crate) fn record(&mut self, row: &impl Serialize) -> Result<()> {
        let line = format!("{}\n", serde_json::to_string(row).expect("rows have string keys"));
        self.metrics.write_all(line.as_bytes()).map_err(|error| self.failure(&error))
    }

    pub(crate) fn save_checkpoint(&self, progress: &Progress, backend: &mut dyn Backend) -> Result<()> {
        let metrics =
            self.metrics.sync_data().and_then(|()| self.metrics.metadata()).map_err(|error| self.failure(&error))?;
        self.checkpoints.save(&Progress { metrics_bytes: metrics.len(), ..progress.clone() }, backend)
    }

    /// The earlier file stays whole until the new one is on the disk.
    pub(crate) fn save_weights(&self, name: &str, backend: &mut dyn Backend) -> Result<()> {
        let partial = self.path.join(format!("{name}.partial"));
        let saved = backend.save(&partial).and_then(|()| {
            let replace = || File::open(&partial)?.sync_all().and_then(|()| fs::rename(&partial, self.path.join(name)));
            replace().map_err(|error| self.failure(&error))
        });
        saved.inspect_err(|_| drop(fs::remove_file(&partial)))
    }
}

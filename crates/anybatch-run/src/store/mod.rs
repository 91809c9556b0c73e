//! The run folder.

mod checkpoint;
pub(crate) mod damage;
mod naming;
mod rows;
pub(crate) mod trained;

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anybatch_core::{Error, Result};
use anybatch_recipe::Recipe;
use serde::Serialize;
use tempfile::NamedTempFile;

pub(crate) use self::checkpoint::{Checkpoints, Progress};
pub(crate) use self::naming::{highest_numbered, is_vacant, next_vacant, next_vacant_in};
use crate::backend::Model;
use crate::events::{Event, Observer};

pub(crate) const RECIPE: &str = "recipe.toml";
pub(crate) const LAST: &str = "last.safetensors";
pub(crate) const BEST: &str = "best.safetensors";
pub(crate) const REPORT: &str = "report.html";
pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
pub(crate) const CONTENTS: [&str; 6] = [RECIPE, LAST, BEST, METRICS, CHECKPOINTS, REPORT];
/// Begins the name of a recipe that is being written.
pub(crate) const DRAFT: &str = "recipe.toml.partial-";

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

/// As a word of a command that a message gives.
pub(crate) fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    shlex::try_quote(&text).as_deref().unwrap_or(&text).to_owned()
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

/// Makes a folder for what the user asked to have written.
pub(crate) fn make(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(|error| Error::Refused(cannot_write(folder, &error)))
}

/// A file that is removed unless it is given a name. It has an ordinary file's permissions, not a temporary one's.
fn draft_in(folder: &Path, prefix: &str) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().prefix(prefix).permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)
}

/// A bare file name is in the working directory.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Nothing is replaced until all is written, so a full disk spoils no earlier file.
pub(crate) fn write_files(files: &[(&Path, &[u8])]) -> io::Result<()> {
    let mut drafts = Vec::new();
    for (path, content) in files {
        fs::create_dir_all(folder_of(path))?;
        let mut draft = draft_in(folder_of(path), ".draft-")?;
        draft.write_all(content)?;
        drafts.push((draft, path));
    }
    drafts.into_iter().try_for_each(|(draft, path)| Ok(draft.persist(path).map(drop)?))
}

/// The lock ends with the process, however that ends. A file system without locks goes without.
pub(crate) fn locked_metrics(path: &Path) -> io::Result<File> {
    let metrics = File::options().append(true).create(true).open(path.join(METRICS))?;
    match metrics.try_lock() {
        Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(metrics),
    }
}

pub(crate) struct RunFolder {
    path: PathBuf,
    metrics: File,
    pub(crate) checkpoints: Checkpoints,
}

pub(crate) fn cannot_write(path: &Path, error: &io::Error) -> String {
    let path = path.display();
    match error.kind() {
        io::ErrorKind::AlreadyExists | io::ErrorKind::WouldBlock => {
            format!("another run has just taken {path}; give each run its own --out")
        }
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
            format!("cannot write to {path}: {error}; free space there")
        }
        _ => format!("cannot write to {path}: {error}; choose another --out"),
    }
}

impl RunFolder {
    pub(crate) fn open(path: &Path, resumes: bool, recipe: &Recipe, keeps_checkpoints: bool) -> Result<Self> {
        let (text, checkpoints) = (recipe.to_toml()?, Checkpoints::of(path));
        let draft = || {
            let mut draft = draft_in(path, DRAFT)?;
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
        Ok(Self { path: path.to_owned(), metrics, checkpoints })
    }

    fn failure(&self, error: &io::Error) -> Error {
        Error::Failed(cannot_write(&self.path, error))
    }

    pub(crate) fn has_rows(&self) -> bool {
        self.metrics.metadata().is_ok_and(|file| file.len() > 0)
    }

    /// Drops the rows of steps that will be done again, and any that are damaged.
    pub(crate) fn rewind(&self, progress: &Progress, observer: &dyn Observer) -> Result<()> {
        let file = self.path.join(METRICS);
        let kept = rows::rewind(&file, &self.metrics, progress).map_err(|error| self.failure(&error))?;
        if kept < progress.metrics_bytes {
            observer.on(Event::Warning(&format!(
                "{} was cut short or damaged, so some rows up to step {} are missing; the weights are not affected",
                file.display(),
                progress.step
            )));
        }
        Ok(())
    }

    pub(crate) fn record(&mut self, row: &impl Serialize) -> Result<()> {
        let line = format!("{}\n", serde_json::to_string(row).expect("rows have string keys"));
        self.metrics.write_all(line.as_bytes()).map_err(|error| self.failure(&error))
    }

    pub(crate) fn save_checkpoint(&self, progress: &Progress, model: &mut dyn Model) -> Result<()> {
        let metrics =
            self.metrics.sync_data().and_then(|()| self.metrics.metadata()).map_err(|error| self.failure(&error))?;
        self.checkpoints.save(&Progress { metrics_bytes: metrics.len(), ..progress.clone() }, model)
    }

    /// The earlier file stays whole until the new one is on the disk.
    pub(crate) fn save_weights(&self, name: &str, model: &mut dyn Model) -> Result<()> {
        let partial = self.path.join(format!("{name}.partial"));
        let saved = model.save(&partial).and_then(|()| {
            let replace = || File::open(&partial)?.sync_all().and_then(|()| fs::rename(&partial, self.path.join(name)));
            replace().map_err(|error| self.failure(&error))
        });
        saved.inspect_err(|_| drop(fs::remove_file(&partial)))
    }
}

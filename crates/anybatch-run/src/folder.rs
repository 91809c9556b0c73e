//! The run folder.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use serde::Serialize;

use crate::recipe::{Recipe, word};
use crate::{Backend, Error, Result};

pub(crate) const RECIPE: &str = "recipe.toml";
pub(crate) const LAST: &str = "last.safetensors";
pub(crate) const BEST: &str = "best.safetensors";
const METRICS: &str = "metrics.jsonl";

/// Where `path` is or would be, with links followed as far as it exists.
fn resolved(path: &Path) -> PathBuf {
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
    !path.exists() || fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
}

/// `runs/NAME`, or `runs/NAME-2` and so on if that is taken.
pub(crate) fn next_vacant(name: &str) -> PathBuf {
    let numbered = (2..u32::MAX).map(|number| format!("{name}-{number}"));
    let mut paths = [name.to_owned()].into_iter().chain(numbered).map(|name| Path::new("runs").join(name));
    paths.find(|path| is_vacant(path)).expect("some number is free")
}

/// Decides on the folder without making it, so that a refused run leaves nothing behind.
pub(crate) fn choose(out: Option<&Path>, recipe: &Recipe, dataset_folders: &[PathBuf]) -> Result<PathBuf> {
    let named_by = if recipe.data.is_dir() { Some(recipe.data.as_path()) } else { recipe.data.parent() };
    let data_name = named_by.and_then(Path::file_name).unwrap_or_default().to_string_lossy();
    let path = out.map_or_else(|| next_vacant(&format!("{data_name}-{}", word(recipe.model))), Path::to_owned);
    keep_out_of_dataset(&path, "--out", dataset_folders)?;
    if is_vacant(&path) {
        Ok(path)
    } else {
        Err(Error::Refused(format!(
            "{} is taken, and a run is never overwritten; choose another --out",
            path.display()
        )))
    }
}

pub(crate) struct RunFolder {
    path: PathBuf,
    metrics: File,
}

fn cannot_write(path: &Path, error: &io::Error) -> String {
    format!("cannot write to {}: {error}; free space there, or choose another --out", path.display())
}

impl RunFolder {
    pub(crate) fn create(path: &Path, recipe: &Recipe) -> Result<Self> {
        let text = recipe.to_toml()?;
        let create = || {
            fs::create_dir_all(path)?;
            // Of two runs that chose this folder at once, one fails here.
            File::create_new(path.join(RECIPE))?.write_all(text.as_bytes())?;
            File::create_new(path.join(METRICS))
        };
        let metrics = create().map_err(|error| Error::Refused(cannot_write(path, &error)))?;
        Ok(Self { path: path.to_owned(), metrics })
    }

    pub(crate) fn record(&mut self, row: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(row).expect("rows have string keys") + "\n";
        self.metrics.write_all(line.as_bytes()).map_err(|error| Error::Failed(cannot_write(&self.path, &error)))
    }

    /// The earlier file stays whole until the new one is on the disk.
    pub(crate) fn save_weights(&self, name: &str, backend: &mut dyn Backend) -> Result<()> {
        let partial = self.path.join(format!("{name}.partial"));
        let saved = backend.save(&partial).and_then(|()| {
            let replace = || File::open(&partial)?.sync_all().and_then(|()| fs::rename(&partial, self.path.join(name)));
            replace().map_err(|error| Error::Failed(cannot_write(&self.path, &error)))
        });
        saved.inspect_err(|_| drop(fs::remove_file(&partial)))
    }
}

//! From a recipe's `weights` to what the tensor side loads. The recipe keeps the word or the URL, which mean the same
//! on every machine.

mod pairing;

use std::path::{Path, PathBuf};
use std::{env, io};

use anybatch_core::{Error, Result};
use anybatch_download::{Address, Download, MIRROR};
use anybatch_memory::pager::cache_folder;
use anybatch_recipe::{Recipe, built_in};
use anybatch_tensorflow::{Checkpoint, locate, prefix_of};

pub use self::pairing::{Guess, Pairing, StoredClasses, some_of};
use crate::backend::Runtime;
use crate::events::{Event, Observer};
use crate::store::{RECIPE, resolved, trained};

const NONE: &str = "none";

/// Whether `weights` is a word for published weights, of any model, and so not a file's name.
fn is_word(weights: &str) -> bool {
    built_in().iter().flat_map(|spec| &spec.weights).any(|published| published.name == weights)
}

fn other_choices(recipe: &Recipe) -> String {
    let mut others: Vec<_> = recipe.published_weights().iter().map(|weights| &weights.name).collect();
    others.retain(|name| **name != recipe.weights);
    others.dedup();
    let others: Vec<_> = others.iter().map(|name| format!(", or --weights {name}")).collect();
    let hint = recipe.spec.weights_hint.as_ref().map(|hint| format!(". {hint}")).unwrap_or_default();
    format!("pass --weights none to start from scratch, or --weights FILE{}{hint}", others.concat())
}

/// `None` unless the weights are ours to download. A model's own code may fetch some.
fn address(recipe: &Recipe) -> Result<Option<Address>> {
    let (weights, published) = (recipe.weights.as_str(), recipe.published_weights());
    let url = match published.iter().find(|published| published.name == weights) {
        Some(published) => published.url.as_deref(),
        None if is_word(weights) => {
            let (model, others) = (recipe.model_name(), other_choices(recipe));
            return Err(Error::Refused(format!("--weights {weights}: none are published for {model}; {others}")));
        }
        None => Some(weights).filter(|weights| weights.contains("://")),
    };
    url.map(Address::parse).transpose().map_err(|refusal| Error::Refused(format!("--weights {refusal}")))
}

fn unreadable(recipe: &Recipe, error: &io::Error) -> Error {
    Error::Refused(format!("--weights {}: {error}; {}", recipe.weights, other_choices(recipe)))
}

fn is_file(recipe: &Recipe) -> Result<bool> {
    Ok(address(recipe)?.is_none() && recipe.weights != NONE && !is_word(&recipe.weights))
}

/// The absolute path of one file, or of one TensorFlow checkpoint.
fn fixed_path(given: &Path) -> Result<io::Result<PathBuf>> {
    if given.join(RECIPE).is_file() {
        return Ok(trained::weights_of(given, trained::WhichWeights::Best)?.canonicalize());
    }
    match locate(given)? {
        Some(location) => Ok(location.absolute()),
        None if given.is_dir() => Err(Error::Refused(format!(
            "{} is not a run folder, since it has no {RECIPE}, and it has no TensorFlow checkpoint's .index file; \
             give the folder that `anybatch train` printed, or a weights file",
            given.display()
        ))),
        None => Ok(given.canonicalize()),
    }
}

/// Refuses weights that cannot exist, and replaces a file or a folder with its `fixed_path`. A run that `may_resume` may
/// not need the file.
pub(crate) fn check(recipe: &mut Recipe, may_resume: bool) -> Result<()> {
    if is_file(recipe)? {
        let given = Path::new(&recipe.weights);
        // A checkpoint that is gone must still give the path that the run recorded.
        let found =
            fixed_path(given)?.or_else(|error| if may_resume { Ok(resolved(&prefix_of(given))) } else { Err(error) });
        recipe.weights = found.map_err(|error| unreadable(recipe, &error))?.to_string_lossy().into_owned();
    }
    Ok(())
}

/// Refuses a file that is missing, or a TensorFlow checkpoint that lacks a part.
fn require_files(recipe: &Recipe) -> Result<()> {
    let path = Path::new(&recipe.weights);
    match locate(path)? {
        Some(location) => Checkpoint::open(location)?.check_data_files(),
        None => path.metadata().map(drop).map_err(|error| unreadable(recipe, &error)),
    }
}

/// The recipe as it is loaded for measuring, which no download is worth: weights hardly change what a step takes.
pub(crate) fn without_download(recipe: &Recipe) -> Result<Recipe> {
    let weights = if address(recipe)?.is_some() || is_word(&recipe.weights) { NONE } else { &recipe.weights };
    Ok(Recipe { weights: weights.to_owned(), ..recipe.clone() })
}

/// The recipe as it is loaded for training: weights that have an address are a file in the cache. Where a checkpoint will
/// replace them, they only give the layers their shapes, so if they are not at hand the run's own `stand_in` serves.
pub(crate) fn for_training(
    recipe: &Recipe,
    stand_in: Option<PathBuf>,
    runtime: &dyn Runtime,
    observer: &dyn Observer,
) -> Result<Recipe> {
    let stand_in = stand_in.map(|file| Recipe { weights: file.to_string_lossy().into_owned(), ..recipe.clone() });
    let Some(address) = address(recipe)? else {
        if is_file(recipe)? {
            if let Err(error) = require_files(recipe) {
                return stand_in.ok_or(error);
            }
            observer.on(Event::Fact("weights", &recipe.weights));
        } else if is_word(&recipe.weights) {
            if let Some(own) = stand_in {
                return Ok(own);
            }
            observer.on(Event::Fact("weights", &format!("{}, for {}", recipe.weights, recipe.model_name())));
        }
        return Ok(recipe.clone());
    };
    let download = Download::new(address, &cache_folder().join("weights"), env::var(MIRROR).ok().as_deref());
    if !download.is_cached() {
        if let Some(own) = stand_in {
            return Ok(own);
        }
        observer.on(Event::Fact("download", &download.origin()));
        let show = |done, total| observer.on(Event::Progress { task: "downloading MiB", done, total });
        let watch = |done: u64, total: Option<u64>| {
            let done = (done >> 20) as usize;
            show(done, (total.unwrap_or(0).div_ceil(1 << 20) as usize).max(done + 1));
            runtime.check_interrupt()
        };
        download.fetch(&watch, &format!("Otherwise {}", other_choices(recipe)))?;
        show(0, 0);
    }
    let weights = download.path.to_string_lossy().into_owned();
    observer.on(Event::Fact("weights", &weights));
    Ok(Recipe { weights, ..recipe.clone() })
}

#[cfg(test)]
mod tests {
    use super::is_word;

    #[test]
    fn a_placeholder_in_the_list_of_models_is_a_name_that_a_file_may_have() {
        assert!(is_word("pretrained"));
        assert!(!is_word("CHECKPOINT.pt"));
    }
}

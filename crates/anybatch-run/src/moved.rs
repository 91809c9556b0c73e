//! A run whose dataset is no longer where its recipe says.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anybatch_core::{Error, Result};
use anybatch_recipe::{Recipe, Selection};

use crate::backend::Runtime;
use crate::data::{Data, absolute};
use crate::events::{Event, Observer};
use crate::placement::default_threads;
use crate::store::{Checkpoints, RECIPE, quoted, resolved};

/// Where the dataset is if it moved together with the run: the one place where an end of its old path exists below a
/// folder that holds the run. Of several ends below one folder, the longest counts.
fn new_place(run: &Path, old: &Path) -> Option<PathBuf> {
    let parts: Vec<_> = old.iter().skip(1).collect();
    let below = |folder: &Path| {
        let mut ends = (0..parts.len()).map(|first| folder.join(parts[first..].iter().collect::<PathBuf>()));
        ends.find_map(|path| path.canonicalize().ok())
    };
    let run = resolved(run);
    // The root's own folders, such as `/data`, belong to the machine.
    let mut places: BTreeSet<_> = run.ancestors().filter(|own| own.parent().is_some()).filter_map(below).collect();
    places.retain(|place| !run.starts_with(place));
    places.pop_first().filter(|_| places.is_empty())
}

/// With the other datasets where they are now.
fn relocated(run: &Path, mut selection: Selection) -> Selection {
    for path in selection.paths_mut().filter(|path| !path.exists()) {
        if let Some(place) = new_place(run, path) {
            *path = place;
        }
    }
    selection
}

/// Adds a command to the refusal of `data`, if that is the run's own and is gone. `command` gets the new path.
fn explain(error: Error, run: &Path, data: &Path, command: impl Fn(&str) -> String) -> Error {
    let file = run.join(RECIPE);
    match error {
        Error::Refused(why) if !data.exists() && Recipe::read(&file).is_ok_and(|own| own.data == resolved(data)) => {
            let (how, place) = match new_place(run, &resolved(data)) {
                Some(place) => ("give its new path, which seems to be the one below", quoted(&place)),
                None => ("give its new path in place of DATA", "DATA".into()),
            };
            let (why, file, command) = (why.trim_end(), file.display(), command(&place));
            Error::Refused(format!(
                "{why}\n{file} stores this path as `data`. If the dataset has moved, {how}. Add your other flags to:\n  {command}"
            ))
        }
        _ => error,
    }
}

pub(crate) fn explain_for_resume(error: Error, run: &Path, data: &Path) -> Error {
    let (recipe, out) = (quoted(&run.join(RECIPE)), quoted(run));
    let mut others = String::new();
    if let Ok(stored) = Recipe::read(&run.join(RECIPE)) {
        let Selection { more_data, val, .. } = relocated(run, stored.selection.clone());
        others.extend(more_data.iter().map(|path| format!(" {}", quoted(path))));
        others.extend((val != stored.selection.val).then(|| format!(" --val {}", quoted(&val))));
    }
    explain(error, run, data, |place| format!("anybatch train {place}{others} --recipe {recipe} --out {out} --resume"))
}

/// The data at `path`, read as the run read its own. The run's other datasets are merged in only if this is its own.
pub(crate) fn open_for_eval(
    run: &Path,
    path: &Path,
    recipe: &mut Recipe,
    runtime: &dyn Runtime,
    observer: &dyn Observer,
) -> Result<Data> {
    let mut selection = recipe.selection.clone();
    let is_merged = selection.paths(path).len() > 1;
    let (is_elsewhere, has_moved) = (absolute(path) != recipe.data, !recipe.data.exists());
    let mut open = |selection: &Selection| -> Result<(Data, bool)> {
        let mut data = Data::open(path, (selection, false), Some(recipe.spec.task), recipe.skip_bad, runtime, observer)
            .map_err(|error| explain(error, run, path, |place| format!("anybatch eval {} {place}", quoted(run))))?;
        data.follow(recipe, observer);
        if recipe.skip_bad {
            data.decode(default_threads(), runtime, observer)?;
        }
        let is_own = hold_out_if_own(&mut data, run, recipe);
        Ok((data, is_own))
    };
    if is_elsewhere && is_merged {
        if has_moved {
            // Only the digest of the merged data tells whether it is the run's own.
            if let Ok((data, true)) = open(&relocated(run, selection.clone())) {
                return Ok(data);
            }
            observer.on(Event::Warning(
                "the run's other datasets are not used; if it was trained on these images, the scores are too high",
            ));
        }
        (selection.more_data, selection.val) = Default::default();
    }
    open(&selection).map(|(data, _)| data)
}

/// Holds out what the run held out, if this is its own data, wherever that lies now. Otherwise the images that it was
/// trained on would be scored. Returns whether it is its own.
fn hold_out_if_own(data: &mut Data, run: &Path, recipe: &Recipe) -> bool {
    let (whole, newest) = ((Arc::clone(&data.train), Arc::clone(&data.val)), Checkpoints::of(run).newest());
    if data.hold_out(recipe.seed) > 0 {
        data.keep_held_out_apart(recipe, newest.as_ref().map(|progress| &*progress.data));
    }
    let is_own = match newest {
        _ if data.path == recipe.data => true,
        Some(progress) => progress.data == data.digest(recipe),
        None => !recipe.data.exists() && new_place(run, &recipe.data).is_some_and(|place| place == data.path),
    };
    if !is_own {
        (data.train, data.val) = whole;
    }
    is_own
}

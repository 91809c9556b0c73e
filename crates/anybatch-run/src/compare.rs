//! `anybatch compare`: runs side by side, from their recipes and their rows. No model is loaded.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};
use anybatch_recipe::Recipe;
use anybatch_report::{Compared, Comparison, MOST_COMPARED};
use serde_json::json;

use crate::events::{Event, Observer};
use crate::report::files;
use crate::store::{Checkpoints, METRICS, RECIPE, resolved, trained};

const DEFAULT_PAGE: &str = "compare.html";

/// The folders' names, with as many of their parents as it takes to tell them apart.
fn names_of(runs: &[PathBuf]) -> Vec<String> {
    let paths: Vec<_> = runs.iter().map(|run| resolved(run)).collect();
    let tail = |path: &PathBuf, parts: usize| -> PathBuf {
        path.iter().skip(path.iter().count().saturating_sub(parts)).collect()
    };
    let distinct = |parts| paths.iter().map(|path| tail(path, parts)).collect::<BTreeSet<_>>().len();
    let parts = (1..usize::MAX).find(|&parts| distinct(parts) == distinct(usize::MAX)).unwrap_or(1);
    paths.iter().map(|path| tail(path, parts).display().to_string()).collect()
}

/// Whether the runs were scored on the same images and labels, as far as their checkpoints tell.
fn share_validation(runs: &[PathBuf], recipes: &[Recipe]) -> bool {
    let digest = |run: &PathBuf| Checkpoints::of(run).newest().map(|own| own.data[own.data.len() / 2..].to_owned());
    let are_alike = |one: &Recipe| one.spec.task == recipes[0].spec.task;
    match runs.iter().map(digest).collect::<Option<BTreeSet<_>>>() {
        // A digest covers masks only for a model that uses them.
        Some(digests) if recipes.iter().all(are_alike) => digests.len() == 1,
        _ => recipes.iter().all(|recipe| recipe.data == recipes[0].data),
    }
}

/// Also writes the page: to `out`, or else beside the first run.
pub fn compare(runs: &[PathBuf], out: Option<&Path>, observer: &dyn Observer) -> Result<Comparison> {
    if runs.len() > MOST_COMPARED {
        return Err(Error::Refused(format!(
            "a chart has colours for {MOST_COMPARED} runs, and there are {}; name fewer",
            runs.len()
        )));
    }
    let read = |run: &PathBuf| trained::require_run(run).and_then(|()| Recipe::read(&run.join(RECIPE)));
    let recipes = runs.iter().map(read).collect::<Result<Vec<_>>>()?;
    let compared = |(run, name): (&PathBuf, String)| match files::history_of(run) {
        Ok(history) => Ok(Compared { name, history }),
        Err(error) => Err(Error::Refused(format!("cannot read {}: {error}; restore it", run.join(METRICS).display()))),
    };
    let differing = Recipe::differing_keys(&recipes).into_iter();
    let warning = "the runs were not scored on the same validation images, so their scores may not be comparable";
    let comparison = Comparison {
        runs: runs.iter().zip(names_of(runs)).map(compared).collect::<Result<_>>()?,
        differences: differing
            .map(|(key, all)| (key, all.iter().map(|own| own.as_ref().map(|own| json!(own))).collect()))
            .collect(),
        warnings: (!share_validation(runs, &recipes)).then(|| warning.to_owned()).into_iter().collect(),
    };
    comparison.warnings.iter().for_each(|warning| observer.on(Event::Warning(warning)));

    let page = out.map_or_else(|| resolved(&runs[0]).with_file_name(DEFAULT_PAGE), Path::to_owned);
    if out.is_some() {
        let mut seen = BTreeSet::new();
        for (run, recipe) in runs.iter().zip(&recipes).filter(|(_, recipe)| seen.insert(&recipe.data)) {
            trained::keep_out_of_its_data(std::slice::from_ref(&page), "--out", run, recipe)?;
        }
    }
    match files::check_vacant(&page, "--out").and_then(|()| files::write_page(&page, "--out", &comparison.html())) {
        Ok(()) => observer.on(Event::Fact("page", &page.display().to_string())),
        Err(error) if out.is_none() => observer.on(Event::Warning(&error.to_string())),
        Err(error) => return Err(error),
    }
    Ok(comparison)
}

//! Class names that were read with a guess at their file's encoding. A guess from a few letters can be wrong.

use std::path::{Path, PathBuf};

use crate::io::files::{self, has_extension};
use crate::io::text::{self, quoted};
use crate::types::Finding;
use crate::types::draft::Reading;

/// Lists and configurations lie near the top.
const MOST_FILES_TRIED: usize = 20;

pub(super) fn report(data: &Path, reading: &Reading, folders: &[PathBuf], findings: &mut Vec<Finding>) {
    let Some((class, name)) = (0..).zip(&reading.classes).find(|(_, name)| !is_western(name)) else { return };
    let mut lists: Vec<_> = folders.iter().flat_map(|folder| files::walk(folder, &mut Vec::new())).collect();
    lists.retain(|file| has_extension(file, &["txt", "names", "yaml", "yml", "pbtxt"]));
    lists.sort_by_key(|file| file.components().count());
    let user = reading.drafts.iter().find(|draft| draft.labels.iter().any(|label| label.class == class));
    let candidates =
        [data].into_iter().chain(user.map(|draft| &*draft.source)).chain(lists.iter().map(PathBuf::as_path));
    if let Some(file) = candidates.take(MOST_FILES_TRIED).find(|file| text::is_legacy(file)) {
        let message =
            format!("the file is not UTF-8, so its encoding was guessed; one class is read as {}", quoted(name));
        let code = if name.chars().all(|letter| letter <= 'ÿ') { "class-garbled" } else { "encoding-guessed" };
        findings.push(Finding::warning(code, file, message, "if that name is wrong, save the file as UTF-8"));
    }
}

/// Letters of two bytes that are taken for one come out as runs of accented letters and signs, as in no Western word.
fn is_western(name: &str) -> bool {
    let is_run_plausible =
        |run: &str| run.chars().count() <= if run.chars().all(|letter| letter >= 'À') { 3 } else { 1 };
    name.chars().all(|letter| letter <= 'ÿ') && name.split(|letter: char| letter.is_ascii()).all(is_run_plausible)
}

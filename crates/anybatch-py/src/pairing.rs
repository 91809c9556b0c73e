//! Matching a weights file's classes with the data's, for `anybatch.models.loading`.

#![expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]

use std::path::PathBuf;

use anybatch_run::{Guess, Pairing, StoredClasses};
use pyo3::prelude::*;

/// Pairs of an index into `wanted` and one into the file's classes, and a note for the user.
#[pyfunction]
pub(crate) fn pair_classes(
    file: PathBuf,
    is_safetensors: bool,
    count: usize,
    names: Option<Vec<String>>,
    guesses: Vec<(Vec<String>, String, bool)>,
    wanted: Vec<String>,
) -> (Vec<(usize, usize)>, Option<String>) {
    let guesses = guesses.into_iter().map(|(names, whose, is_weak)| Guess { names, whose, is_weak }).collect();
    let Pairing { sources, note } =
        StoredClasses { file: &file, is_safetensors, count, names, guesses }.pair_with(&wanted);
    (sources, note)
}

#[pyfunction]
pub(crate) fn some_of(names: Vec<String>) -> String {
    anybatch_run::some_of(&names)
}

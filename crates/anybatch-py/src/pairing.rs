//! Matching a weights file's classes with the data's, for `anybatch.weights`.

#![expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]

use std::path::PathBuf;

use anybatch_run::{Origin, Pairing, StoredClasses};
use pyo3::prelude::*;

/// Pairs of an index into `wanted` and one into the file's classes, and a note for the user.
#[pyfunction]
pub(crate) fn pair_classes(
    file: PathBuf,
    kind: &str,
    count: usize,
    names: Option<Vec<String>>,
    wanted: Vec<String>,
) -> (Vec<(usize, usize)>, Option<String>) {
    let origin = match kind {
        "safetensors" => Origin::Safetensors,
        "detectron2-zoo" => Origin::Detectron2Zoo,
        "pytorch-ssd" => Origin::PytorchSsd,
        _ => Origin::Other,
    };
    let Pairing { sources, note } = StoredClasses { file: &file, origin, count, names }.pair_with(&wanted);
    (sources, note)
}

#[pyfunction]
pub(crate) fn some_of(names: Vec<String>) -> String {
    anybatch_run::some_of(&names)
}

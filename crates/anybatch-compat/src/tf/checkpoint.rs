//! The checkpoint that Inception v2 starts from.

use std::path::Path;

use anybatch_dataset::class_names_by_id;
use anybatch_tensorflow::{Checkpoint, is_checkpoint, locate};

use super::fields::{CHECKPOINT, CLASSES, RESTORING};
use super::inputs::{PLACEHOLDER, TRAIN_MAP, located};
use crate::NoteKind::{Differs, Translated, Unneeded};
use crate::translator::Translator;

const CLASS_BIASES: &str = "SecondStageBoxPredictor/ClassPredictor/biases";
const ZOO_CLASSES: u32 = 90;

pub(super) fn translate(t: &mut Translator<'_>, config: &Path) {
    let weights = match t.text(CHECKPOINT) {
        _ if t.own.replaces("weights") => String::new(),
        None => {
            let text = "there is none, so training starts from scratch; `-- --weights pretrained` starts from COCO";
            t.note(Translated, CHECKPOINT, text);
            "none".into()
        }
        Some(path) if path.contains(PLACEHOLDER) => {
            t.note(Differs, CHECKPOINT, format!("it still says {PLACEHOLDER}, so the model zoo's checkpoint is used"));
            "pretrained".into()
        }
        Some(path) => {
            located(t, CHECKPOINT, &path, config, |path| Path::new(path).exists() || is_checkpoint(path.as_ref()))
        }
    };
    if !["", "none"].contains(&weights.as_str()) && !t.switch("train_config.load_all_detection_checkpoint_vars", false)
    {
        let text = "TensorFlow would restore only Inception v2's layers; anybatch also loads the heads, where they fit";
        t.note(Differs, CHECKPOINT, text);
    }
    classes(t, t.own.get("weights").unwrap_or(&weights), config);
    t.set("weights", weights, CHECKPOINT);
    t.note_any(Unneeded, "train_config.", RESTORING, "the names in the checkpoint show what it holds");
    for name in ["--train_dir", "--model_dir"] {
        let trained = t.text(name).filter(|folder| is_checkpoint(folder.as_ref()));
        if let Some(folder) = trained.filter(|_| !t.own.replaces("weights")) {
            let text = format!(
                "TensorFlow would continue from its checkpoint there; to start from it, add `-- --weights {folder}`"
            );
            t.note(Differs, name, text);
        }
    }
}

/// Whether the checkpoint has this many classes, and is not the model zoo's, which has no optimizer's slots.
fn is_users_own(weights: &str, classes: u32) -> bool {
    let Ok(Some(Ok(checkpoint))) = locate(weights.as_ref()).map(|found| found.map(Checkpoint::open)) else {
        return false;
    };
    let entries = checkpoint.entries();
    let has_slots = entries.iter().any(|entry| entry.name.starts_with(&format!("{CLASS_BIASES}/")));
    let fits = entries.iter().any(|entry| entry.name == CLASS_BIASES && entry.shape == [u64::from(classes) + 1]);
    fits && (has_slots || classes != ZOO_CLASSES)
}

/// A class's row in a checkpoint is its id. The data's classes have no gaps, so where the ids have, names must match them.
fn classes(t: &mut Translator<'_>, weights: &str, config: &Path) {
    let count = t.count(CLASSES, 0);
    let Some(map) = t.text(TRAIN_MAP).filter(|_| is_users_own(weights, count)) else { return };
    let map = located(t, TRAIN_MAP, &map, config, |path| Path::new(path).is_file());
    // Without the map, the run says which classes it could not match.
    let Ok(names) = class_names_by_id(map.as_ref()) else { return };
    let last = names.keys().next_back().copied().filter(|&last| last <= count.into());
    if let Some(last) = last.filter(|_| names.len() < count as usize) {
        let by_id: Vec<_> = (1..=last).map(|id| names.get(&id).cloned().unwrap_or_default()).collect();
        t.set("rcnn.checkpoint_classes", by_id, TRAIN_MAP);
    }
}

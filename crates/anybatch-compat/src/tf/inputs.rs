//! The input readers and `eval_config`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::NoteKind::{Differs, Translated, Unneeded};
use crate::translator::Translator;
use crate::value;

const TRAIN_PATH: &str = "train_input_reader.tf_record_input_reader.input_path";
const EVAL_PATH: &str = "eval_input_reader.tf_record_input_reader.input_path";
pub(super) const TRAIN_MAP: &str = "train_input_reader.label_map_path";
const EVAL_MAP: &str = "eval_input_reader.label_map_path";
pub(super) const PLACEHOLDER: &str = "PATH_TO_BE_CONFIGURED";

/// People put these in `train_config` and in the readers alike, whichever TensorFlow wants.
pub(super) const QUEUES: &str = "batch_queue_capacity num_batch_queue_threads prefetch_queue_capacity queue_capacity \
    min_after_dequeue num_readers read_block_length prefetch_size num_parallel_map_calls num_parallel_batches \
    num_prefetch_batches shuffle_buffer_size filenames_shuffle_buffer_size";
pub(super) const NO_QUEUE: &str = "there is no queue to tune, and the run reports how long it waits for data";
pub(super) const SCORES_ALL: &str = "each evaluation gives COCO's scores for the whole val split";

pub(super) fn translate(t: &mut Translator<'_>, config: &Path) {
    let [train, eval] = [TRAIN_PATH, EVAL_PATH].map(|name| paths(t, name, config));
    if t.own.data.is_empty() {
        records(t, &train, &eval);
        label_maps(t, config, train.first());
    } else {
        let named = format!("{TRAIN_PATH} {EVAL_PATH} {TRAIN_MAP} {EVAL_MAP}");
        t.note_any(Translated, "", &named, "replaced by the dataset after `--`");
    }
    for reader in ["train_input_reader.", "eval_input_reader."] {
        t.note_any(Unneeded, reader, QUEUES, NO_QUEUE);
        t.note_any(
            Unneeded,
            reader,
            "load_instance_masks mask_type",
            "masks of either type are read if the model has any",
        );
        t.note_any(Unneeded, reader, "max_number_of_boxes", "an image keeps all its objects");
        let idle = "name use_display_name include_source_id drop_remainder";
        t.note_any(Unneeded, reader, idle, "it does not affect the result");
    }
    t.only("train_input_reader.shuffle", "true", "anybatch always shuffles");
    t.only("train_input_reader.num_epochs", "0", "the run's length is num_steps, or `-- --epochs N`");
    t.only("train_input_reader.sample_1_of_n_examples", "1", "anybatch trains on every image");
    t.note_any(Unneeded, "eval_input_reader.", "shuffle num_epochs sample_1_of_n_examples", SCORES_ALL);
    t.unneeded("eval_config", SCORES_ALL);
}

/// The shards of a path, a glob, or `NAME@COUNT`.
fn matches(pattern: &str) -> BTreeSet<PathBuf> {
    if Path::new(pattern).is_file() {
        return BTreeSet::from([pattern.into()]);
    }
    // It could walk a whole disk.
    if pattern.contains("**") {
        return BTreeSet::new();
    }
    let counted =
        pattern.rsplit_once('@').and_then(|(name, count)| Some(format!("{name}-*-of-{:05}", value::count(count)?)));
    let Ok(shards) = glob::glob(counted.as_deref().unwrap_or(pattern)) else { return BTreeSet::new() };
    shards.flatten().collect()
}

/// TensorFlow starts a relative path from the working directory. One that is only found beside the config is meant so.
pub(super) fn located(
    t: &mut Translator<'_>,
    name: &str,
    path: &str,
    config: &Path,
    exists: fn(&str) -> bool,
) -> String {
    let beside = config.with_file_name(path).display().to_string();
    if exists(path) || !exists(&beside) {
        return path.to_owned();
    }
    t.note(Translated, name, "found beside the config, and not in the working directory");
    beside
}

fn paths(t: &mut Translator<'_>, name: &str, config: &Path) -> Vec<String> {
    let Some(text) = t.text(name) else { return Vec::new() };
    let written = if value::is_list(&text) { value::items(&text) } else { vec![&text[..]] };
    let exists: fn(&str) -> bool = if t.own.data.is_empty() { |path| !matches(path).is_empty() } else { |_| true };
    written.into_iter().map(|path| located(t, name, path, config, exists)).collect()
}

fn records(t: &mut Translator<'_>, train: &[String], eval: &[String]) {
    let [only] = train else {
        let how_many = if train.is_empty() { "no path is given" } else { "a run has one dataset" };
        return t
            .refuse(TRAIN_PATH, format!("{how_many}; write one pattern, or give the records' folder with `-- DATA`"));
    };
    if only.contains(PLACEHOLDER) {
        t.note(Differs, TRAIN_PATH, format!("it still says {PLACEHOLDER}; fill it in, or add `-- DATA`"));
    }
    if let Some(both) = pattern_for_both(only, eval) {
        t.note(Translated, EVAL_PATH, format!("{both} contains both splits"));
        return t.set_data(both, TRAIN_PATH);
    }
    t.set_data(only.clone(), TRAIN_PATH);
    let text = "not read, and 10% of the training images are held out instead; to use these shards, put them beside \
                the training shards, with `val` in their names and `train` in the training shards' names";
    t.note_any(Differs, "", EVAL_PATH, text);
}

/// A dataset is one pattern, whose shards' names give their splits. `FOLDER/*` serves if that tells these two apart,
/// and brings in no others.
fn pattern_for_both(train: &str, eval: &[String]) -> Option<String> {
    let train = matches(train);
    let eval: BTreeSet<_> = eval.iter().flat_map(|pattern| matches(pattern)).collect();
    let folder = train.first()?.parent()?;
    let called = |words: &[&str]| -> Option<BTreeSet<_>> {
        let files = folder.join(".").read_dir().ok()?.flatten().map(|entry| folder.join(entry.file_name()));
        let is_called = |file: &PathBuf| {
            let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            let is_shard =
                name.contains("record") || name.contains("-of-") || train.contains(file) || eval.contains(file);
            is_shard && name.split(|c: char| !c.is_alphabetic()).any(|word| words.contains(&word))
        };
        Some(files.filter(is_called).collect())
    };
    let are_apart = called(&["train", "training", "trainval"])? == train
        && called(&["val", "valid", "validation", "minival", "eval", "dev"])? == eval;
    let pattern = Path::new(&glob::Pattern::escape(folder.to_str()?)).join("*").display().to_string();
    (are_apart && !eval.is_empty() && train.is_disjoint(&eval)).then_some(pattern)
}

fn label_maps(t: &mut Translator<'_>, config: &Path, shards: Option<&String>) {
    let folder = |file: &str| Some(std::path::absolute(file).ok()?.parent()?.to_owned());
    for name in [TRAIN_MAP, EVAL_MAP] {
        let Some(map) = paths(t, name, config).pop() else { continue };
        let is_map = |file: &Path| file.extension().is_some_and(|end| end == "pbtxt");
        let beside = folder(&map).and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
        let is_found = is_map(map.as_ref())
            && beside.filter(|entry| is_map(&entry.path())).count() <= 1
            && folder(&map) == shards.and_then(|path| folder(path));
        if is_found {
            t.note(Unneeded, name, "the label map beside the shards is read");
        } else {
            t.note(
                Differs,
                name,
                "a .pbtxt is read only if it is the only one beside the shards; otherwise the class names come from \
                 the records",
            );
        }
    }
}

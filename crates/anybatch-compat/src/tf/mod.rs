//! The TensorFlow Object Detection API: a pipeline config, and the flags of `train.py` and `model_main*.py`.

mod checkpoint;
mod fields;
mod inception;
mod inputs;
mod learning_rate;
mod misplaced;
mod model;
mod pipeline;
mod stand_in;
mod training;

use std::path::Path;

use anybatch_core::{Error, Result};

use crate::NoteKind::{Differs, Translated};
use crate::flags::Takes::{One, Switch};
use crate::flags::{self, Flag};
use crate::own::Own;
use crate::translator::Translator;

const FLAGS: &[Flag] = &[
    (&["--pipeline_config_path"], One),
    (&["--model_dir"], One),
    (&["--train_dir"], One),
    (&["--num_train_steps"], One),
    (&["--num_clones"], One),
    (&["--clone_on_cpu"], Switch),
    (&["--num_workers"], One),
    (&["--worker_replicas"], One),
    (&["--ps_tasks"], One),
    (&["--master"], One),
    (&["--task"], One),
    (&["--checkpoint_every_n"], One),
    (&["--checkpoint_dir"], One),
    (&["--use_tpu"], Switch),
    (&["--sample_1_of_n_eval_examples"], One),
    (&["--sample_1_of_n_eval_on_train_examples"], One),
    (&["--eval_timeout"], One),
    (&["--record_summaries"], Switch),
    (&["--logtostderr"], Switch),
    (&["--alsologtostderr"], Switch),
];

const REPLICAS: &str = "train_config.replicas_to_aggregate";
/// Only `legacy/train.py` has these.
const LEGACY_FLAGS: [&str; 7] =
    ["--train_dir", "--num_clones", "--clone_on_cpu", "--worker_replicas", "--ps_tasks", "--master", "--task"];

pub(crate) fn translate<'a>(words: &[String], own: &'a Own) -> Result<Translator<'a>> {
    let (mut settings, mut others) = flags::read(words, FLAGS)?;
    let file = match settings.remove("--pipeline_config_path") {
        Some(flag) => flag.text,
        None if others.is_empty() => return Err(Error::Refused("no config is given; give a pipeline.config".into())),
        None => others.remove(0),
    };
    flags::refuse_strays(&others)?;
    settings.extend(pipeline::read(Path::new(&file))?);
    let mut t = Translator::new(settings, own);
    let is_legacy = is_legacy(&mut t);
    misplaced::refuse(&mut t)?;
    model::translate(&mut t, Path::new(&file))?;
    inputs::translate(&mut t, Path::new(&file));
    batch_and_devices(&mut t, is_legacy);
    running(&mut t);
    training::translate(&mut t, is_legacy);
    Ok(t)
}

/// Whether the command is for `legacy/train.py`, which cannot run a config for TensorFlow 2.
fn is_legacy(t: &mut Translator<'_>) -> bool {
    let is_for_2 = t.text(fields::EXTRACTOR).is_some_and(|name| name.ends_with("_keras"))
        || t.text("train_config.fine_tune_checkpoint_version").is_some_and(|version| version == "V2");
    !is_for_2 && LEGACY_FLAGS.iter().any(|flag| t.has(flag))
}

fn batch_and_devices(t: &mut Translator<'_>, is_legacy: bool) {
    let clones = t.device_count("--num_clones");
    let workers = if clones > 1 { 1 } else { t.device_count("--num_workers") };
    if clones > 1 {
        t.unneeded("--num_workers", "TensorFlow ignores it together with --num_clones");
    }
    let batch = t.positive("train_config.batch_size", 32);
    let is_in_step = t.switch("train_config.sync_replicas", false);
    // Replicas that update together cut the batch between them, before each cuts its part between its clones.
    let replicas = if is_in_step && is_legacy { t.device_count(REPLICAS) } else { 1 };
    // Each takes its share rounded down, and the rest of the batch is never drawn.
    let shares = clones * replicas;
    let drawn = if batch > shares { batch - batch % shares } else { batch };
    if drawn < batch {
        t.note(Translated, "train_config.batch_size", format!("as in legacy/train.py, it is rounded down to {drawn}"));
    }
    let source = match (clones, replicas > workers) {
        (2.., _) => "--num_clones",
        (_, true) => REPLICAS,
        (_, false) => "--num_workers",
    };
    t.set_batch(drawn, "train_config.batch_size", shares.max(workers), source);
    if is_in_step && !is_legacy {
        t.unneeded(REPLICAS, "only legacy/train.py divides the batch by it, and this is not a command for that script");
    } else if replicas <= workers {
        t.unneeded(REPLICAS, training::IN_STEP);
    }
    if t.switch("--clone_on_cpu", false) {
        t.flag("devices", ["cpu"], "--clone_on_cpu");
    } else if clones > 1 {
        t.flag("devices", 0..clones, "--num_clones");
    }
    if workers > 1 && !t.own.replaces("devices") {
        t.note(
            Differs,
            "--num_workers",
            "it does not say which devices to use; to use every GPU of this machine, add `-- --devices all`",
        );
    }
}

/// The run's folder and checkpoints, and the scripts' remaining flags.
fn running(t: &mut Translator<'_>) {
    for name in ["--train_dir", "--model_dir"] {
        if let Some(folder) = t.text(name) {
            t.out(folder.as_ref(), name);
        }
    }
    if let steps @ 1.. = t.count("--checkpoint_every_n", 0) {
        t.flag("checkpoint_every", [format!("{steps}step")], "--checkpoint_every_n");
    }
    t.only("--checkpoint_dir", "None", "only training is translated, and `anybatch eval` scores a run");
    t.only("--use_tpu", "False", "anybatch trains on CUDA GPUs and on the CPU");
    t.unneeded("--worker_replicas --ps_tasks --master --task", training::IN_STEP);
    t.unneeded("--record_summaries --logtostderr --alsologtostderr", "metrics.jsonl has every step");
    t.unneeded(
        "--sample_1_of_n_eval_examples --sample_1_of_n_eval_on_train_examples --eval_timeout",
        inputs::SCORES_ALL,
    );
}

//! The TensorFlow Object Detection API: a pipeline config, and the flags of `train.py` and `model_main*.py`.

mod inputs;
mod learning_rate;
mod model;
mod pipeline;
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
    (&["--model_dir", "--train_dir"], One),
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
    model::translate(&mut t)?;
    inputs::translate(&mut t, Path::new(&file));
    batch_and_devices(&mut t);
    running(&mut t);
    training::translate(&mut t);
    Ok(t)
}

fn batch_and_devices(t: &mut Translator<'_>) {
    let clones = t.device_count("--num_clones");
    let workers = if clones > 1 { 1 } else { t.device_count("--num_workers") };
    if clones > 1 {
        t.unneeded("--num_workers", "TensorFlow ignores it together with --num_clones");
    }
    let batch = t.positive("train_config.batch_size", 32);
    // Replicas that update together cut the batch between them, before each cuts its part between its clones.
    let (replicas, source) = match (t.switch("train_config.sync_replicas", false), t.device_count(REPLICAS)) {
        (true, replicas) if replicas > workers => (replicas, REPLICAS),
        _ => (workers, "--num_workers"),
    };
    // Each takes its share rounded down, and the rest of the batch is never drawn.
    let devices = clones * replicas;
    let drawn = if batch > devices { batch - batch % devices } else { batch };
    if drawn < batch {
        t.note(Translated, "train_config.batch_size", format!("as in TensorFlow, it is rounded down to {drawn}"));
    }
    t.set_batch(drawn, "train_config.batch_size", devices, if clones > 1 { "--num_clones" } else { source });
    if source != REPLICAS {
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
    if let Some(folder) = t.text("--model_dir") {
        t.out(folder.as_ref(), "--model_dir");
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

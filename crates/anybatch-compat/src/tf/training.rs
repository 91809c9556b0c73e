//! `train_config`.

use super::inputs::{NO_QUEUE, QUEUES};
use super::learning_rate;
use crate::NoteKind::{Differs, Unneeded};
use crate::translator::Translator;

const TRAIN: &str = "train_config.";
pub(super) const IN_STEP: &str = "devices always share one batch, and make one update from it";

pub(super) fn translate(t: &mut Translator<'_>, is_legacy: bool) {
    let steps = length(t);
    optimizer(t, steps);
    ema(t);
    augmentation(t);
    clipping(t, is_legacy);
    if t.switch("train_config.use_bfloat16", false) {
        t.note(
            Differs,
            "train_config.use_bfloat16",
            "it acts only on TPUs; for bf16 on a GPU, add `-- --precision bf16`",
        );
    }
    t.only("train_config.bias_grad_multiplier", "0", "biases use the same learning rate as weights");
    for name in ["merge_multiple_label_boxes", "use_multiclass_scores"] {
        t.only(&format!("{TRAIN}{name}"), "false", "an object has one class");
    }
    for name in ["train_config.freeze_variables", "train_config.update_trainable_variables"] {
        if t.own.replaces("freeze") {
            t.note_any(Differs, "", name, "replaced by the --freeze after `--`");
        } else if t.has(name) {
            t.refuse(
                name,
                "anybatch freezes layers by name, and not by pattern; choose the layers with `-- --freeze backbone`",
            );
        }
    }
    if t.has("graph_rewriter") {
        t.refuse("graph_rewriter", "anybatch does not train for int8; remove it, and quantize the exported model");
    }
    t.note_any(Unneeded, TRAIN, QUEUES, NO_QUEUE);
    t.note_any(Unneeded, TRAIN, "sync_replicas startup_delay_steps", IN_STEP);
    t.note_any(Unneeded, TRAIN, "max_number_of_boxes unpad_groundtruth_tensors", "an image keeps all its objects");
    let kept = "keep_checkpoint_every_n_hours summarize_gradients retain_original_images";
    t.note_any(Unneeded, TRAIN, kept, "a run keeps its best weights, two checkpoints and every step's metrics");
}

/// `u32::MAX` if the user's own flags decide.
fn length(t: &mut Translator<'_>) -> u32 {
    let name = if t.has("--num_train_steps") { "--num_train_steps" } else { "train_config.num_steps" };
    if name == "--num_train_steps" {
        t.unneeded("train_config.num_steps", "--num_train_steps replaces it");
    }
    let steps = t.count(name, 0);
    t.set("steps", steps, name);
    if steps == 0 && !t.own.replaces("steps") {
        t.refuse(name, "without it TensorFlow never stops; set it, or add `-- --epochs N`");
    }
    if t.own.replaces("steps") { u32::MAX } else { steps }
}

fn optimizer(t: &mut Translator<'_>, steps: u32) {
    let [momentum, adam] = ["momentum", "adam"].map(|kind| format!("train_config.optimizer.{kind}_optimizer"));
    let kind = match (t.has(&momentum), t.has(&adam)) {
        (true, false) => {
            t.set("optimizer", "sgd", &momentum);
            t.copy(&format!("{momentum}.momentum_optimizer_value"), 0.9, "momentum");
            momentum
        }
        (false, true) => {
            t.set("optimizer", "adam", &adam);
            t.only(&format!("{adam}.epsilon"), "1e-8", "Adam's epsilon is fixed");
            adam
        }
        _ => return t.refuse("train_config.optimizer", "it must contain one momentum_optimizer or adam_optimizer"),
    };
    t.accept(&kind);
    learning_rate::translate(t, &format!("{kind}.learning_rate"), steps);
}

/// `legacy/train.py` clips each tensor's gradient alone, and `model_main.py` clips the whole gradient.
fn clipping(t: &mut Translator<'_>, is_legacy: bool) {
    const LIMIT: &str = "train_config.gradient_clipping_by_norm";
    t.set("clip_norm", 0, LIMIT);
    t.copy(LIMIT, 0.0, if is_legacy { "clip_tensor_norm" } else { "clip_norm" });
}

/// TensorFlow keeps an EMA by default, and scores it only on request.
fn ema(t: &mut Translator<'_>) {
    const KEEPS: &str = "train_config.optimizer.use_moving_average";
    const DECAY: &str = "train_config.optimizer.moving_average_decay";
    let (is_kept, is_scored) = (t.switch(KEEPS, true), t.switch("eval_config.use_moving_averages", false));
    if is_kept && is_scored {
        t.copy(DECAY, 0.9999, "ema_decay");
        t.set("ema_ramp", 0, DECAY);
    } else {
        let idle = if is_kept { format!("{KEEPS} {DECAY}") } else { DECAY.into() };
        t.unneeded(&idle, "no EMA of the weights is kept unless eval_config.use_moving_averages is true");
    }
}

fn augmentation(t: &mut Translator<'_>) {
    const OPTIONS: &str = "train_config.data_augmentation_options";
    t.set("aspect_grouping", false, OPTIONS);
    t.accept(OPTIONS);
    for (option, key) in [("random_horizontal_flip", "augment.flip"), ("random_vertical_flip", "augment.flip_vertical")]
    {
        let name = format!("{OPTIONS}.{option}");
        let chance = if t.has(&name) { t.number(&format!("{name}.probability"), 0.5) } else { 0.0 };
        t.accept(&name);
        t.set(key, chance, &name);
    }
    let is_flip = |option: &str| option.ends_with("al_flip");
    for name in t.within(OPTIONS) {
        let Some(option) = name.split('.').nth(2).filter(|option| !is_flip(option)) else { continue };
        let option = format!("{OPTIONS}.{option}");
        if t.own.replaces("augment") {
            t.note(Differs, &option, "replaced by the --augment after `--`");
        } else {
            t.refuse(
                &option,
                "only horizontal and vertical flips are translated; remove it, or add `-- --augment flip`",
            );
        }
    }
}

//! `SOLVER`, and the other keys that count iterations.

use crate::NoteKind::{Differs, Translated, Unneeded};
use crate::translator::{Translator, amount};
use crate::value;

const BATCH: &str = "SOLVER.IMS_PER_BATCH";
const LR: &str = "SOLVER.BASE_LR";
const LENGTH: &str = "SOLVER.MAX_ITER";
const MILESTONES: &str = "SOLVER.STEPS";
const SCHEDULER: &str = "SOLVER.LR_SCHEDULER_NAME";
const MOST_DECAYS: u32 = 1000;

/// The GPUs that there were, over those that the config was written for.
#[derive(Clone, Copy)]
struct Scale(f64);

impl Scale {
    fn batch(self, written: u32) -> u32 {
        (f64::from(written) * self.0).round_ties_even() as u32
    }

    fn steps(self, written: u32) -> u32 {
        (f64::from(written) / self.0).round_ties_even() as u32
    }
}

pub(super) fn translate(t: &mut Translator<'_>, gpus: u32) {
    let scale = match t.count("SOLVER.REFERENCE_WORLD_SIZE", 0) {
        reference if reference == 0 || reference == gpus => Scale(1.0),
        reference => {
            let text = format!(
                "the batch, learning rate and schedule are scaled from {reference} GPUs to {gpus}, as in Detectron2; \
                 to run them as written, add `--num-gpus {reference} -- --devices 0`"
            );
            t.note(Translated, "SOLVER.REFERENCE_WORLD_SIZE", text);
            Scale(f64::from(gpus) / f64::from(reference))
        }
    };
    let batch = scale.batch(t.positive(BATCH, 16));
    t.set_batch(batch, BATCH, gpus, "--num-gpus");
    let lr = t.number(LR, 0.001) * scale.0;
    t.set("lr", amount(lr), LR);
    optimizer(t);
    clipping(t);
    let steps = scale.steps(t.count(LENGTH, 40_000));
    t.set("steps", steps, LENGTH);
    let steps = t.length("steps", steps);
    warm_up(t, scale, steps);
    schedule(t, scale, steps, lr);
    periods(t, scale);
    seed(t);
    precision(t);
}

fn periods(t: &mut Translator<'_>, scale: Scale) {
    let period = scale.steps(t.count("TEST.EVAL_PERIOD", 0));
    t.flag("eval_every", [if period == 0 { "100%".into() } else { format!("{period}step") }], "TEST.EVAL_PERIOD");
    if let period @ 1.. = scale.steps(t.count("SOLVER.CHECKPOINT_PERIOD", 0)) {
        t.flag("checkpoint_every", [format!("{period}step")], "SOLVER.CHECKPOINT_PERIOD");
    }
}

fn seed(t: &mut Translator<'_>) {
    let seed = t.number("SEED", -1.0);
    if seed >= 0.0 {
        t.set("seed", amount(seed), "SEED");
    } else {
        t.note_any(Differs, "", "SEED", "anybatch always uses a seed, and the default is 0");
    }
}

fn optimizer(t: &mut Translator<'_>) {
    const BIAS_DECAY: &str = "SOLVER.WEIGHT_DECAY_BIAS";
    t.copy("SOLVER.MOMENTUM", 0.9, "momentum");
    let nesterov = t.switch("SOLVER.NESTEROV", false);
    t.set("nesterov", nesterov, "SOLVER.NESTEROV");
    let decay = t.copy("SOLVER.WEIGHT_DECAY", 1e-4, "weight_decay");
    match t.text(BIAS_DECAY).map_or(Some(decay), |text| value::number(&text)) {
        Some(own) if value::are_close(own, decay) => {}
        Some(0.0) => t.set("decay_norms_and_biases", false, BIAS_DECAY),
        _ => t.refuse(BIAS_DECAY, "biases have either the same weight decay as weights, or none; set it to None or 0"),
    }
    t.unneeded("SOLVER.WEIGHT_DECAY_NORM", "frozen BatchNorm has nothing to decay");
    t.only("SOLVER.BIAS_LR_FACTOR", "1", "biases use the same learning rate as weights");
}

fn clipping(t: &mut Translator<'_>) {
    const CLIP: &str = "SOLVER.CLIP_GRADIENTS";
    if !t.switch(&format!("{CLIP}.ENABLED"), false) {
        t.note_any(Unneeded, &format!("{CLIP}."), "CLIP_TYPE CLIP_VALUE NORM_TYPE", "it is not enabled");
    } else if t.own.replaces("clip_norm") {
        t.note(Differs, CLIP, "replaced by the clip_norm after `--`");
    } else {
        let by_norm = t.word(&format!("{CLIP}.CLIP_TYPE"), &["value", "norm"]) == "norm";
        let limit = format!("{CLIP}.CLIP_VALUE");
        if t.copy(&limit, 1.0, if by_norm { "clip_tensor_norm" } else { "clip_value" }) == 0.0 {
            t.refuse(&limit, "it would make every gradient 0; raise it, or disable clipping");
        }
        if by_norm {
            t.only(&format!("{CLIP}.NORM_TYPE"), "2", "anybatch clips by the L2 norm");
        } else {
            t.unneeded(&format!("{CLIP}.NORM_TYPE"), "gradients are clipped by value");
        }
    }
}

fn warm_up(t: &mut Translator<'_>, scale: Scale, steps: u32) {
    let warmup = scale.steps(t.count("SOLVER.WARMUP_ITERS", 1000)).min(steps);
    t.set("warmup", format!("{warmup}step"), "SOLVER.WARMUP_ITERS");
    if warmup == 0 {
        t.unneeded("SOLVER.WARMUP_METHOD SOLVER.WARMUP_FACTOR SOLVER.RESCALE_INTERVAL", "there is no warm-up");
    } else {
        t.copy("SOLVER.WARMUP_FACTOR", 0.001, "warmup_lr_factor");
        t.only("SOLVER.WARMUP_METHOD", "linear", "anybatch's warm-up is linear");
        t.only("SOLVER.RESCALE_INTERVAL", "False", "the schedule counts from the first step");
    }
    if warmup == steps && steps > 0 && !t.own.replaces("steps") && !t.own.replaces("warmup") {
        t.note(
            Translated,
            "SOLVER.WARMUP_ITERS",
            "as in Detectron2, the whole run is warm-up; lower it to train at the full learning rate",
        );
    }
}

fn schedule(t: &mut Translator<'_>, scale: Scale, steps: u32, lr: f64) {
    let unused = match t.word(SCHEDULER, &["WarmupMultiStepLR", "WarmupCosineLR", "WarmupStepWithFixedGammaLR"]) {
        "WarmupCosineLR" => {
            let end = t.number("SOLVER.BASE_LR_END", 0.0);
            t.set("lr_schedule", "cosine", SCHEDULER);
            t.set("lr_final", amount(if end == 0.0 { 0.0 } else { end / lr }), "SOLVER.BASE_LR_END");
            "STEPS GAMMA NUM_DECAYS"
        }
        "WarmupMultiStepLR" => {
            let written = t.counts(MILESTONES).unwrap_or(vec![30_000]);
            let mut milestones: Vec<_> = written.iter().map(|&at| scale.steps(at)).collect();
            milestones.retain(|&at| at < steps || t.own.replaces("steps"));
            if milestones.len() < written.len() {
                t.note(Translated, MILESTONES, "milestones after the last step are dropped, as in Detectron2");
            }
            let gamma = t.number("SOLVER.GAMMA", 0.1);
            t.set_milestones(&milestones, "step", gamma, MILESTONES);
            "BASE_LR_END NUM_DECAYS"
        }
        _ => {
            let plausible = |text: &str| value::count(text).filter(|&count| count <= MOST_DECAYS);
            let decays =
                t.parsed("SOLVER.NUM_DECAYS", &format!("a whole number up to {MOST_DECAYS}"), plausible).unwrap_or(3);
            let at = |decay| (u64::from(steps) * u64::from(decay)).div_ceil(u64::from(decays) + 1) as u32;
            let gamma = t.number("SOLVER.GAMMA", 0.1);
            t.set_milestones(&(1..=decays).map(at).collect::<Vec<_>>(), "step", gamma, SCHEDULER);
            "BASE_LR_END STEPS"
        }
    };
    t.note_any(Unneeded, "SOLVER.", unused, "it is for another scheduler");
}

fn precision(t: &mut Translator<'_>) {
    let is_mixed = t.switch("SOLVER.AMP.ENABLED", false);
    if is_mixed {
        t.set("precision", "fp16", "SOLVER.AMP.ENABLED");
    }
    match t.text("FLOAT32_PRECISION").as_deref() {
        Some("highest") if !is_mixed => t.set("precision", "fp32", "FLOAT32_PRECISION"),
        Some(_) => t.unneeded("FLOAT32_PRECISION", "--precision sets this, and its default on a GPU is tf32"),
        None => {}
    }
}

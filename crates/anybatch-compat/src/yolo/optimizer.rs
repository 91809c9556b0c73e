//! The batch, the optimizer and its schedule, which Ultralytics ties together through `nbs`.

use super::data::Data;
use super::version;
use crate::NoteKind::{Differs, Translated};
use crate::translator::{Translator, amount};
use crate::value;

const BATCH: u32 = 16;
const NOMINAL_BATCH: u32 = 64;
const MOMENTUM: f64 = 0.937;
/// Above this many updates, `optimizer=auto` is MuSGD, or SGD before Ultralytics 8.4.
const LONG_RUN: u64 = 10_000;

/// The images that each tool counts to an update, when it judges whether a run is long.
#[derive(Clone, Copy)]
struct Updates {
    theirs: u32,
    ours: u32,
}

pub(super) fn translate(t: &mut Translator<'_>, data: &Data, devices: u32) {
    let updates = batch_and_decay(t, devices);
    let epochs = schedule(t);
    optimizer(t, data, updates, epochs);
}

fn batch_and_decay(t: &mut Translator<'_>, devices: u32) -> Updates {
    let is_automatic =
        t.text("batch").and_then(|text| value::number(&text)).is_some_and(|batch| batch < 1.0 && batch != 0.0);
    let batch = if is_automatic { BATCH } else { t.positive("batch", BATCH) };
    if is_automatic {
        t.note(
            Differs,
            "batch",
            format!("any batch size fits in memory, so there is no automatic search; batch={BATCH} is used"),
        );
    }
    let nominal = t.positive("nbs", NOMINAL_BATCH);
    let accumulated = (f64::from(nominal) / f64::from(batch)).round_ties_even().max(1.0);
    let whole = f64::from(batch) * accumulated;
    let group = (batch / devices).max(1);
    t.set("batch", amount(whole), "batch");
    t.set("group", group, "batch");
    if accumulated > 1.0 {
        let text = format!(
            "Ultralytics accumulates {accumulated} batches of {batch} per update, with {group} images at a time per \
             device; that is --batch {whole} --group {group}. To update after every batch, set nbs={batch}"
        );
        t.note(Translated, "nbs", text);
    } else if devices > 1 {
        t.set_batch(group * devices, "batch", devices, "device");
    }
    let decay = t.number("weight_decay", 0.0005) * whole / f64::from(nominal);
    t.set("weight_decay", amount(decay), "weight_decay");
    Updates { theirs: batch.max(nominal), ours: (whole as u32).max(NOMINAL_BATCH) }
}

/// Returns the run's epochs.
fn schedule(t: &mut Translator<'_>) -> u32 {
    let epochs = t.positive("epochs", 100);
    t.set("epochs", epochs, "epochs");
    let epochs = t.length("epochs", epochs).max(1);
    // The last epoch is never part of the warm-up.
    let warmup = t.number("warmup_epochs", 3.0).min((epochs - 1).into());
    t.set("warmup", format!("{warmup}ep"), "warmup_epochs");
    t.copy("warmup_momentum", 0.8, "warmup_momentum");
    let schedule = if t.switch("cos_lr", false) { "cosine" } else { "linear" };
    t.set("lr_schedule", schedule, "cos_lr");
    epochs
}

fn optimizer(t: &mut Translator<'_>, data: &Data, updates: Updates, epochs: u32) {
    match t.word("optimizer", &["auto", "SGD", "Adam", "AdamW", "MuSGD"]) {
        "auto" if t.own.replaces("optimizer") => {
            for (name, key) in [("lr0", "lr"), ("momentum", "momentum"), ("warmup_bias_lr", "warmup_bias_lr")] {
                if let Some(given) = t.parsed(name, "a number", value::number) {
                    t.set(key, amount(given), name);
                }
            }
        }
        "auto" => choose(t, data, updates, epochs),
        name => {
            t.set("optimizer", name.to_lowercase(), "optimizer");
            t.copy("lr0", 0.01, "lr");
            t.copy("momentum", MOMENTUM, "momentum");
            t.copy("warmup_bias_lr", 0.1, "warmup_bias_lr");
        }
    }
}

/// `optimizer=auto`. The recipe makes 8.4's choice by itself, unless it counts otherwise or the momentum hangs on it.
fn choose(t: &mut Translator<'_>, data: &Data, updates: Updates, epochs: u32) {
    const IGNORED: &str = "Ultralytics ignores it under optimizer=auto; choose an optimizer to make it take effect";
    t.note_any(Differs, "", "lr0 warmup_bias_lr", IGNORED);
    let momentum = t.number("momentum", MOMENTUM);
    let is_older = version::is_before_8_4(t, "optimizer");
    if !is_older && updates.theirs == updates.ours && value::are_close(momentum, MOMENTUM) {
        return;
    }
    let Some(images) = data.get().map(|data| data.train.len() as u64) else {
        let text =
            "the dataset cannot be read yet, so the optimizer is chosen as for nbs=64, with the default momentum";
        let older = "; a long run gets MuSGD, so add optimizer=SGD for what this file's Ultralytics chose";
        return t.note(Differs, "optimizer", [text, if is_older { older } else { "" }].concat());
    };
    if images.div_ceil(updates.theirs.into()) * u64::from(epochs) > LONG_RUN {
        t.set("optimizer", if is_older { "sgd" } else { "musgd" }, "optimizer");
        t.set("warmup_bias_lr", 0, "optimizer");
        t.set("momentum", amount(momentum), "momentum");
    } else {
        t.set("optimizer", "adamw", "optimizer");
        t.note_any(Differs, "", "momentum", IGNORED);
    }
}

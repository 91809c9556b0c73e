//! The config's own network, where its extractor is Inception v2.

use std::path::Path;

use anybatch_recipe::{Recipe, built_in};
use toml::Value;

use super::checkpoint;
use super::fields::{
    CHECKPOINT, CLASSES, EXTRACTOR, INCEPTION, LOSS_WEIGHTS, NMS, PREDICTOR, STAGES, STAND_IN_FILES, field,
};
use crate::NoteKind::{Differs, Unneeded};
use crate::translator::{Translator, amount};
use crate::value;

const BOXES: &str = "faster-rcnn-inception-v2";
const MASKS: &str = "mask-rcnn-inception-v2";
const STAND_IN: &str = "or train the R50-FPN stand-in with `-- --model mask-rcnn` or `-- --model faster-rcnn`";
const ANCHORS: &str = "model.faster_rcnn.first_stage_anchor_generator.grid_anchor_generator";

/// A field, its default, and the key that means the same. TensorFlow cannot run without the last three.
const SAME: [(&str, f64, &str); 4] = [
    ("first_stage_box_predictor_depth", 512.0, "rcnn.rpn_channels"),
    ("initial_crop_size", 14.0, "rcnn.crop_size"),
    ("maxpool_kernel_size", 2.0, "rcnn.pool_size"),
    ("maxpool_stride", 2.0, "rcnn.pool_stride"),
];
/// The sample config's initializers, which are anybatch's.
const TRUNCATED_NORMAL: &[(&str, &str)] =
    &[("truncated_normal_initializer.stddev", "0.01"), ("truncated_normal_initializer.mean", "0")];
const GLOROT: &[(&str, &str)] = &[
    ("variance_scaling_initializer.factor", "1"),
    ("variance_scaling_initializer.uniform", "true"),
    ("variance_scaling_initializer.mode", "FAN_AVG"),
];

/// A run's recipe says which model its weights are for. Other files are told by their names.
fn are_the_stand_ins(weights: &str) -> bool {
    let mut runs = Path::new(weights).ancestors().take(if weights.ends_with(".safetensors") { 2 } else { 1 });
    match runs.find_map(|run| Recipe::read(&run.join("recipe.toml")).ok()).filter(|_| !weights.is_empty()) {
        Some(recipe) => ![BOXES, MASKS].contains(&recipe.model.as_str()),
        None => weights == "imagenet" || STAND_IN_FILES.iter().any(|end| weights.ends_with(end)),
    }
}

/// Not if the user names another model, or gives what only the stand-in can take.
pub(super) fn is_wanted(t: &mut Translator<'_>) -> bool {
    let (own, is_inception) = (t.own, t.text(EXTRACTOR).is_some_and(|name| name == INCEPTION));
    if let Some(model) = own.get("model") {
        let is_named = [BOXES, MASKS].contains(&model);
        if is_named && !is_inception {
            t.refuse(EXTRACTOR, format!("--model {model} needs a config for it; set it to {INCEPTION}"));
        }
        return is_named && is_inception;
    }
    let weights = own.get("weights").map(str::to_owned).or_else(|| t.text(CHECKPOINT)).unwrap_or_default();
    let has_key = |model: &str, key: &str| built_in().iter().any(|spec| spec.name == model && spec.has_key(key));
    let has_its_key = own.assigned.iter().any(|key| has_key("mask-rcnn", key) && !has_key(MASKS, key));
    is_inception && own.get("backbone").is_none() && !are_the_stand_ins(&weights) && !has_its_key
}

pub(super) fn translate(t: &mut Translator<'_>, has_masks: bool, config: &Path) {
    t.set("model", if has_masks { MASKS } else { BOXES }, &format!("{PREDICTOR}.predict_instance_masks"));
    let has_masks = t.own.get("model").map_or(has_masks, |model| model == MASKS);
    checkpoint::translate(t, config);
    t.unneeded(&field("feature_extractor.pad_to_multiple"), "only feature pyramids use it");
    t.unneeded(&field("feature_extractor.first_stage_features_stride"), "Inception v2 always has a stride of 16");
    switch(t, &field("feature_extractor.batch_norm_trainable"), "rcnn.train_batch_norm");
    anchors(t);
    for (name, default, key) in SAME {
        t.copy(&field(name), default, key);
    }
    t.copy(&field(&format!("{NMS}.max_detections_per_class")), 100.0, "rcnn.max_per_class");
    only(t, &field("first_stage_atrous_rate"), "1");
    only(t, &field("first_stage_box_predictor_kernel_size"), "3");
    hyperparameters(t, &field("first_stage_box_predictor_conv_hyperparams"), TRUNCATED_NORMAL);
    box_head(t);
    mask_head(t, has_masks);
    for (name, key) in LOSS_WEIGHTS.into_iter().filter(|(_, key)| has_masks || *key != "loss.mask") {
        t.copy(&field(name), 1.0, key);
    }
}

fn switch(t: &mut Translator<'_>, name: &str, key: &'static str) {
    let is_on = t.switch(name, false);
    t.set(key, is_on, name);
}

fn only(t: &mut Translator<'_>, name: &str, wanted: &str) {
    if t.written(name).is_some_and(|text| !value::means(&text, wanted)) {
        t.refuse(name, format!("anybatch's Inception v2 has only {wanted}; leave it at {wanted}, {STAND_IN}"));
    }
}

/// Two fields for a height and a width, of which the recipe has one.
fn square(t: &mut Translator<'_>, [height, width]: [String; 2], default: f64, key: &'static str) {
    if t.copy(&height, default, key).total_cmp(&t.number(&width, default)).is_ne() {
        let named = if t.has(&width) { &width } else { &height };
        t.refuse(named, format!("the height and the width must be equal; make them equal, {STAND_IN}"));
    }
}

fn anchors(t: &mut Translator<'_>) {
    t.accept(ANCHORS);
    for (name, key) in [("scales", "rcnn.anchor_scales"), ("aspect_ratios", "rcnn.anchor_ratios")] {
        let name = format!("{ANCHORS}.{name}");
        if let Some(numbers) = t.numbers(&name) {
            t.set(key, numbers.into_iter().map(amount).collect::<Vec<Value>>(), &name);
        }
    }
    for (end, default, key) in [
        ("", 256.0, "rcnn.anchor_size"),
        ("_stride", 16.0, "rcnn.anchor_stride"),
        ("_offset", 0.0, "rcnn.anchor_offset"),
    ] {
        square(t, ["height", "width"].map(|side| format!("{ANCHORS}.{side}{end}")), default, key);
    }
    switch(t, &field("clip_anchors_to_image"), "rcnn.clip_anchors");
}

/// All of a block but its regularizer, which is the weight decay.
fn hyperparameters(t: &mut Translator<'_>, block: &str, ours: &[(&str, &str)]) {
    let initializer = format!("{block}.initializer");
    for end in ["", ".op", ".regularizer", ".regularize_depthwise", ".force_use_bias"] {
        t.accept(&format!("{block}{end}"));
    }
    only(t, &format!("{block}.activation"), "RELU");
    if t.has(&format!("{block}.batch_norm")) {
        t.refuse(&format!("{block}.batch_norm"), format!("anybatch's heads have no BatchNorm; remove it, {STAND_IN}"));
    }
    for name in t.within(&initializer) {
        let text = t.written(&name).unwrap_or_default();
        if !ours.iter().any(|(end, wanted)| name.ends_with(end) && value::means(&text, wanted)) {
            t.note(Differs, &initializer, "layers that the checkpoint lacks are initialised as in the sample config");
        }
    }
}

fn box_head(t: &mut Translator<'_>) {
    let name = |name: &str| format!("{PREDICTOR}.{name}");
    t.accept(PREDICTOR);
    hyperparameters(t, &name("fc_hyperparams"), GLOROT);
    let kept = t.number(&name("dropout_keep_probability"), 0.5);
    if t.switch(&name("use_dropout"), false) {
        t.set("rcnn.dropout", amount(1.0 - kept), &name("dropout_keep_probability"));
    }
    switch(t, &name("share_box_across_classes"), "rcnn.class_agnostic_boxes");
    only(t, &name("box_code_size"), "4");
    only(t, &name("predict_keypoints"), "false");
}

fn mask_head(t: &mut Translator<'_>, has_masks: bool) {
    let name = |name: &str| format!("{PREDICTOR}.{name}");
    if !has_masks {
        let idle = "conv_hyperparams mask_height mask_width mask_prediction_conv_depth masks_are_class_agnostic \
                    mask_prediction_num_conv_layers convolve_then_upsample_masks";
        t.note_any(Unneeded, &name(""), idle, "the model has no masks");
        return t.unneeded(&field("second_stage_mask_prediction_loss_weight"), "the model has no masks");
    }
    hyperparameters(t, &name("conv_hyperparams"), TRUNCATED_NORMAL);
    square(t, ["mask_height", "mask_width"].map(name), 15.0, "mask.size");
    t.copy(&name("mask_prediction_num_conv_layers"), 2.0, "mask.layers");
    let depth = name("mask_prediction_conv_depth");
    // The width follows from the config's number of classes, which may be larger than the data's.
    if let (0.0, classes @ 1..) = (t.copy(&depth, 256.0, "mask.channels"), t.count(CLASSES, 0)) {
        t.set("mask.channels", amount(((20.0 + 3.0 * f64::from(classes).log2()) / 5.0).round().exp2()), &depth);
    }
    if t.count(STAGES, 2) < 3 {
        t.note(Differs, STAGES, "TensorFlow trains masks only with 3 stages; anybatch trains them here too");
    }
    switch(t, &name("masks_are_class_agnostic"), "mask.class_agnostic");
    only(t, &name("convolve_then_upsample_masks"), "false");
}

//! `model`: what holds for both networks that a config can become.

use std::path::Path;

use anybatch_core::Result;

use super::fields::{NMS, PREDICTOR, RCNN, STAGES, field};
use super::{inception, stand_in};
use crate::NoteKind::{Differs, Translated, Unneeded};
use crate::translator::{Translator, amount};
use crate::value;

/// A field, its default, and the key that means the same.
const SAME: [(&str, f64, &str); 6] = [
    ("first_stage_minibatch_size", 256.0, "rcnn.rpn_regions"),
    ("first_stage_positive_balance_fraction", 0.5, "rcnn.rpn_positive_fraction"),
    ("first_stage_nms_iou_threshold", 0.7, "rcnn.rpn_nms_iou"),
    ("first_stage_max_proposals", 300.0, "rcnn.proposals"),
    ("second_stage_batch_size", 64.0, "rcnn.roi_regions"),
    ("second_stage_balance_fraction", 0.25, "rcnn.roi_positive_fraction"),
];

const FOR_SPEED: &str = "inplace_batchnorm_update use_matmul_crop_and_resize use_matmul_gather_in_matcher \
    use_static_balanced_label_sampler use_static_shapes use_static_shapes_for_eval use_partitioned_nms_in_first_stage \
    use_combined_nms_in_first_stage resize_masks";

pub(super) fn translate(t: &mut Translator<'_>, config: &Path) -> Result<()> {
    require_rcnn(t)?;
    let (has_masks, is_inception) = (has_masks(t), inception::is_wanted(t));
    if is_inception {
        inception::translate(t, has_masks, config);
    } else {
        stand_in::translate(t, has_masks);
    }
    weight_decay(t);
    for (name, default, key) in SAME {
        t.copy(&field(name), default, key);
    }
    nms(t);
    resizer(t, is_inception);

    t.note_any(Unneeded, RCNN, "num_classes", "the classes come from the dataset");
    t.note_any(Unneeded, RCNN, FOR_SPEED, "anybatch chooses how a step runs");
    t.note_any(Unneeded, RCNN, "second_stage_classification_loss.weighted_softmax", "the class loss is a softmax");
    t.only(
        &field("first_stage_nms_score_threshold"),
        "0",
        "the top-scoring proposals are kept, with no score threshold",
    );
    for name in [
        "hard_example_miner",
        "second_stage_classification_loss.weighted_sigmoid",
        "second_stage_classification_loss.weighted_sigmoid_focal",
    ] {
        if t.has(&field(name)) {
            t.refuse(&field(name), "anybatch samples regions at random, and its class loss is a softmax; remove it");
        }
    }
    Ok(())
}

/// Another kind of model differs in dozens of fields, and one line says more than a list of them.
fn require_rcnn(t: &mut Translator<'_>) -> Result<()> {
    let other = t.within("model").into_iter().find(|name| !name.starts_with("model.faster_rcnn"));
    if let Some(kind) = other.as_ref().and_then(|name| name.split('.').nth(1)) {
        let why = "only Faster and Mask R-CNN configs are translated; to train another model on the records, run \
                   `anybatch train RECORDS --model ssd-mobilenet`";
        t.refuse(&format!("model.{kind}"), why);
    } else if !t.has("model.faster_rcnn") {
        t.refuse("model.faster_rcnn", "the file has no such block; give a Faster or Mask R-CNN pipeline config");
    }
    if !(2..=3).contains(&t.count(STAGES, 2)) {
        t.refuse(STAGES, "anybatch trains a whole detector; set it to 2, or to 3 with masks");
    }
    t.only(&field("first_stage_only"), "false", "anybatch trains a whole detector");
    let rfcn = field("second_stage_box_predictor.rfcn_box_predictor");
    if t.has(&rfcn) {
        t.refuse(&rfcn, "anybatch has no R-FCN; start from a Faster R-CNN config");
    }
    t.verdict()
}

fn has_masks(t: &mut Translator<'_>) -> bool {
    let predicts_masks = format!("{PREDICTOR}.predict_instance_masks");
    // The stand-in takes the rest of the predictor's block unread, so a slip in this name would lose the masks unseen.
    let is_alike = |name: &String| *name != predicts_masks && strsim::osa_distance(name, &predicts_masks) <= 3;
    if let Some(misspelt) = t.within(PREDICTOR).into_iter().find(is_alike) {
        t.refuse(&misspelt, "anybatch knows no such setting; did you mean predict_instance_masks?");
    }
    t.switch(&predicts_masks, false)
}

/// TensorFlow gives each head a regularizer. `l2_regularizer`'s weight is a weight decay.
fn weight_decay(t: &mut Translator<'_>) {
    let mut decays = Vec::new();
    let mut source = field("first_stage_box_predictor_conv_hyperparams");
    for name in t.within("model") {
        if name.ends_with(".l2_regularizer.weight") || name.ends_with(".l2_regularizer") {
            t.accept(&name);
            decays.push(if name.ends_with("weight") { t.number(&name, 1.0) } else { 1.0 });
            source = name;
        } else if name.contains(".l1_regularizer") {
            t.refuse(&name, "anybatch has only weight decay; make it an l2_regularizer");
        }
    }
    let applies = t.switch("train_config.add_regularization_loss", true);
    let decay = if applies { decays.into_iter().fold(0.0, f64::max) } else { 0.0 };
    t.set("weight_decay", amount(decay), &source);
    if decay > 0.0 {
        t.set("decay_norms_and_biases", false, &source);
        t.note(
            Differs,
            &source,
            format!("the largest regularizer weight, {decay}, is used as the weight decay of the whole network"),
        );
    }
}

fn nms(t: &mut Translator<'_>) {
    let section = field(&format!("{NMS}."));
    t.copy(&format!("{section}score_threshold"), 0.0, "eval.conf");
    t.copy(&format!("{section}iou_threshold"), 0.6, "eval.iou");
    t.copy(&format!("{section}max_total_detections"), 100.0, "eval.max_det");
    t.note_any(Unneeded, &section, "use_static_shapes use_combined_nms", "anybatch chooses how a step runs");
    let converter = field("second_stage_post_processing.score_converter");
    if t.text(&converter).is_some_and(|name| !value::means(&name, "SOFTMAX")) {
        t.note(Differs, &converter, "scores are a softmax");
    }
}

fn resizer(t: &mut Translator<'_>, is_inception: bool) {
    let [keeping, fixed, identity, padding] = ["keep_aspect_ratio", "fixed_shape", "identity", "pad_to_multiple"]
        .map(|kind| field(&format!("image_resizer.{kind}_resizer")));
    let given: Vec<_> = [&keeping, &fixed, &identity, &padding].into_iter().filter(|kind| t.has(kind)).collect();
    let [kind] = given[..] else {
        let why = "it must contain one keep_aspect_ratio_resizer, fixed_shape_resizer, identity_resizer or \
                   pad_to_multiple_resizer";
        return t.refuse(&field("image_resizer"), why);
    };
    t.accept(kind);
    if *kind == keeping {
        let least = t.count(&format!("{kind}.min_dimension"), 600);
        t.set("min_size", vec![least], &format!("{kind}.min_dimension"));
        t.copy(&format!("{kind}.max_dimension"), 1024.0, "max_size");
    } else if *kind == fixed {
        let [width, height] = ["width", "height"].map(|side| t.count(&format!("{kind}.{side}"), 300));
        t.set("imgsz", format!("{width}x{height}"), kind);
        t.note(Differs, &format!("{kind}.width"), format!("images are letterboxed to {width}x{height}, not stretched"));
    } else {
        t.set("imgsz", "native", kind);
        t.note(Translated, kind, "images keep their own size");
    }
    let section = format!("{kind}.");
    t.only(&format!("{section}convert_to_grayscale"), "false", "the network takes colour images");
    for name in ["pad_to_max_dimension", "per_channel_pad_value", "multiple"].map(|name| format!("{section}{name}")) {
        if is_inception && t.text(&name).is_some_and(|text| !value::means(&text, "false")) {
            t.note(
                Differs,
                &name,
                "images are padded with black, and only to their group's size, so fewer anchors fit",
            );
        } else {
            t.unneeded(&name, "each group is padded only as much as needed");
        }
    }
    if t.text(&format!("{section}resize_method")).is_some_and(|method| method != "BILINEAR") {
        t.note(Differs, &format!("{section}resize_method"), "images are always resized with bilinear interpolation");
    }
}

//! Detectron2's R50-FPN, which stands in for a network that anybatch does not have.

use super::fields::{
    CHECKPOINT, EXTRACTOR, INCEPTION, LOSS_WEIGHTS, NMS, PREDICTOR, RCNN, RESTORING, STAND_IN_FILES, field,
};
use crate::NoteKind::{Differs, Unneeded};
use crate::translator::Translator;

const REPLACED: &str = "it describes the network that is replaced";
const OF_THE_NETWORK: &str = "first_stage_atrous_rate first_stage_box_predictor_conv_hyperparams \
    first_stage_box_predictor_kernel_size first_stage_box_predictor_depth initial_crop_size maxpool_kernel_size \
    maxpool_stride second_stage_box_predictor clip_anchors_to_image";

pub(super) fn translate(t: &mut Translator<'_>, has_masks: bool) {
    t.set("model", if has_masks { "mask-rcnn" } else { "faster-rcnn" }, &format!("{PREDICTOR}.predict_instance_masks"));
    replace_network(t);
    t.note_any(Unneeded, RCNN, OF_THE_NETWORK, REPLACED);
    for (name, _) in LOSS_WEIGHTS {
        let why = "the losses are Detectron2's, which are scaled differently, and each has a weight of 1";
        t.note_any(Differs, RCNN, name, why);
    }
    let anchors =
        "anchors are 32 to 512 pixels, with three aspect ratios; `-- --set rcnn.anchor_scale=X` multiplies their sizes";
    t.note_any(Differs, RCNN, "first_stage_anchor_generator", anchors);
    t.unneeded(&field(&format!("{NMS}.max_detections_per_class")), "COCO's scores count the best 100 of each class");
}

fn replace_network(t: &mut Translator<'_>) {
    let extractor = t.text(EXTRACTOR).unwrap_or("the feature extractor".into());
    let extractor = if extractor == INCEPTION { "Inception v2".into() } else { extractor };
    let network =
        t.own.get("backbone").map_or("ResNet-50 with an FPN (R50-FPN)".into(), |name| format!("{name} with an FPN"));
    let checkpoint = t.text(CHECKPOINT);
    let readable = checkpoint.clone().filter(|file| STAND_IN_FILES.iter().any(|end| file.ends_with(end)));
    let start = match (&readable, &checkpoint) {
        _ if t.own.replaces("weights") => "",
        (Some(_), _) => ", from fine_tune_checkpoint",
        (None, Some(_)) => ", COCO-pretrained by Detectron2, and does not read the TensorFlow checkpoint",
        (None, None) => ", COCO-pretrained by Detectron2; `-- --weights none` starts from scratch, as the config does",
    };
    let text = format!("{extractor} is replaced: anybatch trains {network}{start}");
    t.note(Differs, &field("feature_extractor"), text);
    t.set("weights", readable.unwrap_or("pretrained".into()), CHECKPOINT);
    t.note_any(Unneeded, "train_config.", RESTORING, REPLACED);
}

//! The names of a config's fields that several modules read.

pub(super) const RCNN: &str = "model.faster_rcnn.";
pub(super) const CLASSES: &str = "model.faster_rcnn.num_classes";
pub(super) const STAGES: &str = "model.faster_rcnn.number_of_stages";
pub(super) const EXTRACTOR: &str = "model.faster_rcnn.feature_extractor.type";
pub(super) const INCEPTION: &str = "faster_rcnn_inception_v2";
pub(super) const PREDICTOR: &str = "model.faster_rcnn.second_stage_box_predictor.mask_rcnn_box_predictor";
/// Inside [`RCNN`].
pub(super) const NMS: &str = "second_stage_post_processing.batch_non_max_suppression";
pub(super) const CHECKPOINT: &str = "train_config.fine_tune_checkpoint";
/// The kinds of file that may hold the stand-in's weights.
pub(super) const STAND_IN_FILES: [&str; 3] = [".safetensors", ".pth", ".pkl"];
/// The fields of `train_config` that say what to take from the checkpoint.
pub(super) const RESTORING: &str = "fine_tune_checkpoint_type fine_tune_checkpoint_version from_detection_checkpoint \
    load_all_detection_checkpoint_vars run_fine_tune_checkpoint_dummy_computation";

/// Each loss's weight, inside [`RCNN`], and the key that means the same for Inception v2.
pub(super) const LOSS_WEIGHTS: [(&str, &str); 5] = [
    ("first_stage_localization_loss_weight", "loss.rpn_box"),
    ("first_stage_objectness_loss_weight", "loss.rpn_cls"),
    ("second_stage_localization_loss_weight", "loss.box"),
    ("second_stage_classification_loss_weight", "loss.cls"),
    ("second_stage_mask_prediction_loss_weight", "loss.mask"),
];

pub(super) fn field(name: &str) -> String {
    format!("{RCNN}{name}")
}

//! Blocks and fields that exist, but not where the config has them. A brace too many or too few puts them there.

use anybatch_core::Result;

use super::fields::PREDICTOR;
use crate::translator::Translator;

/// The kinds of model whose fields are not known.
const OTHER_MODELS: [&str; 3] = ["model.ssd.", "model.center_net.", "model.experimental_model."];

/// The blocks that a name may be in, where the first is the likeliest. The empty name is the top level.
fn homes(name: &str) -> &'static [&'static str] {
    match name {
        "model" | "train_config" | "train_input_reader" | "eval_config" | "eval_input_reader" => &[""],
        "faster_rcnn" => &["model"],
        "image_resizer"
        | "feature_extractor"
        | "num_classes"
        | "number_of_stages"
        | "initial_crop_size"
        | "maxpool_kernel_size"
        | "maxpool_stride" => &["model.faster_rcnn"],
        "first_stage_features_stride" | "batch_norm_trainable" => &["model.faster_rcnn.feature_extractor"],
        _ if name.starts_with("first_stage_") || name.starts_with("second_stage_") => &["model.faster_rcnn"],
        _ if name.ends_with("_resizer") => &["model.faster_rcnn.image_resizer"],
        "grid_anchor_generator" => &["model.faster_rcnn.first_stage_anchor_generator"],
        "mask_rcnn_box_predictor" => &["model.faster_rcnn.second_stage_box_predictor"],
        "predict_instance_masks" | "mask_height" | "mask_width" => &[PREDICTOR],
        "batch_non_max_suppression" | "score_converter" => &["model.faster_rcnn.second_stage_post_processing"],
        "optimizer"
        | "num_steps"
        | "data_augmentation_options"
        | "fine_tune_checkpoint"
        | "from_detection_checkpoint"
        | "gradient_clipping_by_norm" => &["train_config"],
        "batch_size" => &["train_config", "eval_config", "eval_input_reader"],
        "momentum_optimizer" | "adam_optimizer" | "use_moving_average" => &["train_config.optimizer"],
        "random_horizontal_flip" | "random_vertical_flip" => &["train_config.data_augmentation_options"],
        "tf_record_input_reader" | "label_map_path" | "load_instance_masks" | "mask_type" => {
            &["train_input_reader", "eval_input_reader"]
        }
        _ => &[],
    }
}

fn place(block: &str) -> String {
    if block.is_empty() { "at the top level".into() } else { format!("inside {block}") }
}

/// All else would be refused as unknown or as missing, which hides the cause.
pub(super) fn refuse(t: &mut Translator<'_>) -> Result<()> {
    let names = t.names();
    for name in names.iter().filter(|name| !OTHER_MODELS.iter().any(|model| name.starts_with(model))) {
        let parts: Vec<_> = name.split('.').collect();
        let mut places = (0..parts.len()).map(|at| (at, parts[..at].join("."), homes(parts[at])));
        if let Some((at, block, homes)) =
            places.find(|(_, block, homes)| !homes.is_empty() && !homes.contains(&&**block))
        {
            let why = format!(
                "`{}` is misplaced {}; move it, or a brace, so that it is {}",
                parts[at],
                place(&block),
                place(homes[0])
            );
            t.refuse(&parts[..=at].join("."), why);
        }
    }
    t.verdict()
}

//! Why a recipe cannot be followed.

use std::ops::RangeInclusive;

use super::{Eval, ImageSize, Model, Rcnn, Recipe};

/// toml ends its message with the key, on a line of its own.
pub(super) fn describe(error: &toml::de::Error) -> String {
    let text = error.to_string().replace("unknown variant", "there is no").replace("expected one of", "choose from");
    match text.trim().rsplit_once("\nin ") {
        Some((why, key)) => format!("{key}: {}", why.trim()),
        None => text.trim().to_owned(),
    }
}

pub(super) fn unknown_key<'a>(key: &str, known: impl Iterator<Item = &'a String>) -> String {
    let known: Vec<&str> = known.map(String::as_str).collect();
    let name = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
    let mut alike = known.clone();
    alike.retain(|other| strsim::jaro_winkler(&name(key), &name(other)) > 0.85);
    if alike.is_empty() {
        format!("this model has no key `{key}`; its keys are {}", known.join(", "))
    } else {
        format!("this model has no key `{key}`; did you mean `{}`?", alike.join("` or `"))
    }
}

const SHARE: RangeInclusive<f64> = 0.0..=1.0;
const BELOW_ONE: RangeInclusive<f64> = 0.0..=0.999_999_999;
const AMOUNT: RangeInclusive<f64> = 0.0..=1e9;
const COUNT: RangeInclusive<f64> = 1.0..=1e6;

/// A key, its value, and what that may be.
type Limit = (&'static str, f64, RangeInclusive<f64>);

fn augment_limits(Recipe { augment, model, .. }: &Recipe) -> [Limit; 15] {
    let unless = |is_off: bool, range| if is_off { 0.0..=0.0 } else { range };
    let for_images = |range| unless(*model == Model::Tdan, range);
    [
        ("augment.flip", augment.flip, SHARE),
        ("augment.flip_vertical", augment.flip_vertical, SHARE),
        ("augment.transpose", augment.transpose, unless(*model != Model::Tdan, SHARE)),
        ("augment.mosaic", augment.mosaic, for_images(SHARE)),
        ("augment.degrees", augment.degrees, for_images(0.0..=180.0)),
        ("augment.translate", augment.translate, for_images(SHARE)),
        ("augment.scale", augment.scale, for_images(0.0..=0.99)),
        ("augment.shear", augment.shear, for_images(0.0..=40.0)),
        ("augment.hue", augment.hue, for_images(SHARE)),
        ("augment.saturation", augment.saturation, for_images(SHARE)),
        ("augment.value", augment.value, for_images(SHARE)),
        ("augment.photometric", augment.photometric, for_images(SHARE)),
        ("augment.expand", augment.expand, for_images(SHARE)),
        ("augment.expand_max", augment.expand_max, 1.0..=16.0),
        ("augment.crop", augment.crop, for_images(SHARE)),
    ]
}

fn side_limits(recipe: &Recipe) -> impl Iterator<Item = Limit> {
    // A detector's coarsest feature map has a stride of 32, and BatchNorm needs more than one value from it.
    let least = if recipe.model == Model::Tdan { 4.0 } else { 64.0 };
    let shortest = recipe.size_limit().map(|size| size.width.min(size.height));
    let sides = recipe.min_size.iter().flatten().map(|&side| ("min_size", side));
    let sides = sides.chain(recipe.max_size.map(|side| ("max_size", side))).chain(shortest.map(|side| ("imgsz", side)));
    sides.map(move |(key, side)| (key, side.into(), least..=32_768.0))
}

fn eval_limits(eval: &Eval) -> [Limit; 3] {
    [
        ("eval.conf", eval.conf, SHARE),
        ("eval.iou", eval.iou, SHARE),
        ("eval.max_det", eval.max_det as f64, 1.0..=30_000.0),
    ]
}

fn rcnn_limits(rcnn: &Rcnn) -> [Limit; 12] {
    [
        ("rcnn.anchor_scale", rcnn.anchor_scale, 0.01..=100.0),
        ("rcnn.freeze_at", rcnn.freeze_at.into(), 0.0..=5.0),
        ("rcnn.rpn_regions", rcnn.rpn_regions.into(), COUNT),
        ("rcnn.rpn_positive_share", rcnn.rpn_positive_share, SHARE),
        ("rcnn.rpn_positive_iou", rcnn.rpn_positive_iou, SHARE),
        ("rcnn.rpn_negative_iou", rcnn.rpn_negative_iou, 0.0..=rcnn.rpn_positive_iou),
        ("rcnn.rpn_nms_iou", rcnn.rpn_nms_iou, SHARE),
        ("rcnn.rpn_candidates", rcnn.rpn_candidates.into(), COUNT),
        ("rcnn.proposals", rcnn.proposals.into(), COUNT),
        ("rcnn.roi_regions", rcnn.roi_regions.into(), COUNT),
        ("rcnn.roi_positive_share", rcnn.roi_positive_share, SHARE),
        ("rcnn.roi_positive_iou", rcnn.roi_positive_iou, SHARE),
    ]
}

pub(super) fn ranges(recipe: &Recipe) -> Result<(), String> {
    let limits = [
        ("batch", recipe.batch as f64, COUNT),
        ("group", recipe.group as f64, 1.0..=recipe.batch as f64),
        ("epochs", recipe.epochs.unwrap_or(0) as f64, AMOUNT),
        ("steps", recipe.steps.unwrap_or(0) as f64, 0.0..=1e12),
        ("lr", recipe.lr, AMOUNT),
        ("backbone_lr_factor", recipe.backbone_lr_factor, AMOUNT),
        ("momentum", recipe.momentum, BELOW_ONE),
        ("weight_decay", recipe.weight_decay, AMOUNT),
        ("clip_norm", recipe.clip_norm, AMOUNT),
        ("lr_final", recipe.lr_final, SHARE),
        ("lr_gamma", recipe.lr_gamma, SHARE),
        ("warmup_lr_factor", recipe.warmup_lr_factor, SHARE),
        ("warmup_momentum", recipe.warmup_momentum, BELOW_ONE),
        ("warmup_bias_lr", recipe.warmup_bias_lr, AMOUNT),
        ("ema_decay", recipe.ema_decay, BELOW_ONE),
        ("ema_ramp", recipe.ema_ramp, AMOUNT),
    ];
    let limits = limits.into_iter().chain(augment_limits(recipe)).chain(side_limits(recipe));
    let limits = limits
        .chain(recipe.rcnn.iter().flat_map(rcnn_limits))
        .chain(recipe.eval.iter().flat_map(eval_limits))
        .map(|(key, value, range)| (key.to_owned(), value, range));
    let losses = recipe
        .loss
        .iter()
        .map(|(key, &value)| (format!("loss.{key}"), value, if key.ends_with("iou") { SHARE } else { AMOUNT }));
    if let Some((key, value, range)) = limits.chain(losses).find(|(_, value, range)| !range.contains(value)) {
        return Err(match range.into_inner() {
            (_, 0.0) => format!("`{key}` is {value}; it must be 0 for this model"),
            (least, most) => format!("`{key}` is {value}; it must be from {least} to {most}"),
        });
    }
    if recipe.epochs.is_some() == recipe.steps.is_some() {
        return Err("give one of `epochs` and `steps`".into());
    }
    match (recipe.imgsz, recipe.min_size.as_deref(), recipe.max_size) {
        (Some(ImageSize::Native), ..) if recipe.model == Model::Tdan => {
            Err("`imgsz` is the size of tdan's crops, and cannot be native; give a side, such as 48".into())
        }
        (Some(_), None, None) | (None, Some([_, ..]), Some(_)) => Ok(()),
        _ => Err("give either `imgsz`, or `max_size` and at least one `min_size`".into()),
    }
}

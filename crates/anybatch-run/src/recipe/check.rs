//! Why a recipe cannot be followed.

use std::ops::RangeInclusive;

use super::{Rcnn, Recipe};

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

fn rcnn_limits(rcnn: &Rcnn) -> [(&'static str, f64, RangeInclusive<f64>); 12] {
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
    let Recipe { augment, eval, .. } = recipe;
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
        ("augment.mosaic", augment.mosaic, SHARE),
        ("augment.degrees", augment.degrees, 0.0..=180.0),
        ("augment.translate", augment.translate, SHARE),
        ("augment.scale", augment.scale, 0.0..=0.99),
        ("augment.shear", augment.shear, 0.0..=40.0),
        ("augment.hue", augment.hue, SHARE),
        ("augment.saturation", augment.saturation, SHARE),
        ("augment.value", augment.value, SHARE),
        ("augment.flip", augment.flip, SHARE),
        ("augment.flip_vertical", augment.flip_vertical, SHARE),
        ("augment.photometric", augment.photometric, SHARE),
        ("augment.expand", augment.expand, SHARE),
        ("augment.expand_max", augment.expand_max, 1.0..=16.0),
        ("augment.crop", augment.crop, SHARE),
        ("eval.conf", eval.conf, SHARE),
        ("eval.iou", eval.iou, SHARE),
        ("eval.max_det", eval.max_det as f64, 1.0..=30_000.0),
    ];
    let sides = recipe.min_size.iter().flatten().map(|&side| ("min_size", side));
    let sides = sides.chain(recipe.max_size.map(|side| ("max_size", side)));
    let limits = limits.into_iter().chain(sides.map(|(key, side)| (key, side.into(), 64.0..=32_768.0)));
    let limits = limits
        .chain(recipe.rcnn.iter().flat_map(rcnn_limits))
        .map(|(key, value, range)| (key.to_owned(), value, range));
    let losses = recipe
        .loss
        .iter()
        .map(|(key, &value)| (format!("loss.{key}"), value, if key.ends_with("iou") { SHARE } else { AMOUNT }));
    if let Some((key, value, range)) = limits.chain(losses).find(|(_, value, range)| !range.contains(value)) {
        return Err(format!("`{key}` is {value}; it must be from {} to {}", range.start(), range.end()));
    }
    if recipe.epochs.is_some() == recipe.steps.is_some() {
        return Err("give one of `epochs` and `steps`".into());
    }
    match (recipe.imgsz, recipe.min_size.as_deref(), recipe.max_size) {
        (Some(_), None, None) | (None, Some([_, ..]), Some(_)) => Ok(()),
        _ => Err("give either `imgsz`, or `max_size` and at least one `min_size`".into()),
    }
}

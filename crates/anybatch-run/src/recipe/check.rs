//! Why a recipe cannot be followed.

use std::ops::RangeInclusive;

use super::Recipe;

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

pub(super) fn ranges(recipe: &Recipe) -> Result<(), String> {
    const SHARE: RangeInclusive<f64> = 0.0..=1.0;
    const BELOW_ONE: RangeInclusive<f64> = 0.0..=0.999_999_999;
    const AMOUNT: RangeInclusive<f64> = 0.0..=1e9;
    let Recipe { augment, eval, .. } = recipe;
    let limits = [
        ("batch", recipe.batch as f64, 1.0..=1e6),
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
    let limits = limits.into_iter().map(|(key, value, range)| (key.to_owned(), value, range));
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
    Ok(())
}

//! Why a recipe cannot be followed.

use std::slice;

use anybatch_dataset::Channels;
use toml::Value;

use crate::keys::{Keys, dotted, flatten, number};
use crate::recipe::Recipe;
use crate::values::ImageSize;

const LARGEST_SIDE: f64 = 32_768.0;

/// toml ends its message with the key, on a line of its own.
pub(crate) fn describe(error: &toml::de::Error) -> String {
    let text = error.to_string().replace("unknown variant", "there is no").replace("expected one of", "choose from");
    match text.trim().rsplit_once("\nin ") {
        Some((why, key)) => format!("{key}: {}", why.trim()),
        None => text.trim().to_owned(),
    }
}

pub(crate) fn unknown_key<'a>(key: &str, known: impl Iterator<Item = &'a String>) -> String {
    let mut known: Vec<&str> = known.map(String::as_str).collect();
    let name = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
    let mut alike = known.clone();
    alike.retain(|other| strsim::jaro_winkler(&name(key), &name(other)) > 0.85);
    if !alike.is_empty() {
        return format!("this model has no key `{key}`; did you mean `{}`?", alike.join("` or `"));
    }
    let section = |key: &str| key.split_once('.').map(|(section, _)| section.to_owned());
    if known.iter().any(|other| section(key).is_some() && section(other) == section(key)) {
        known.retain(|other| section(other) == section(key));
    }
    format!("this model has no key `{key}`; its keys are {}", known.join(", "))
}

/// The model's own sections have no Rust type, so each value must have the type of its default.
fn sections(recipe: &Recipe, keys: &Keys) -> Result<(), String> {
    let defaults = flatten(recipe.spec.defaults.clone());
    for (key, value) in dotted(recipe.sections.clone()).filter(|(key, _)| !key.starts_with("options.")) {
        let default = defaults.get(&key).ok_or_else(|| unknown_key(&key, defaults.keys()))?;
        if !value.same_type(default) {
            let wanted = if default.is_integer() { "whole number" } else { default.type_str() };
            return Err(format!("`{key}` is {value}; it must be a {wanted}, such as {default}"));
        }
        if let (Value::Array(items), Some(first)) = (&value, default.get(0))
            && (items.is_empty() || !items.iter().all(|item| item.same_type(first)))
        {
            return Err(format!("`{key}` is {value}; it must be a list such as {default}"));
        }
    }
    let is_missing = |key: &&String| key.contains('.') && !key.starts_with("options.") && !keys.contains_key(*key);
    defaults.keys().find(is_missing).map_or(Ok(()), |key| Err(format!("`{key}` is missing")))
}

fn within(key: &str, value: f64, least: f64, most: f64) -> Result<(), String> {
    match most {
        _ if (least..=most).contains(&value) => Ok(()),
        0.0 => Err(format!("`{key}` is {value}; it must be 0 for this model")),
        _ => Err(format!("`{key}` is {value}; it must be from {least} to {most}")),
    }
}

fn ranges(recipe: &Recipe, keys: &Keys) -> Result<(), String> {
    let bound = |bound: &Value| number(bound.as_str().map_or(bound, |key| &keys[key])).expect("a bound is a number");
    for (key, range) in dotted(recipe.spec.ranges.clone()) {
        let values = keys.get(&key).map(|own| own.as_array().map_or(slice::from_ref(own), Vec::as_slice));
        for value in values.into_iter().flatten().filter_map(number) {
            within(&key, value, bound(&range[0]), bound(&range[1]))?;
        }
    }
    let shortest = recipe.size_limit().map(|size| size.width.min(size.height));
    let sides = recipe.min_size.iter().flatten().map(|&side| ("min_size", side));
    let mut sides = sides
        .chain(recipe.max_size.map(|side| ("max_size", side)))
        .chain(shortest.map(|side| (if recipe.tile.is_some() { "tile" } else { "imgsz" }, side)));
    sides.try_for_each(|(key, side)| within(key, side.into(), recipe.spec.input.min_side.into(), LARGEST_SIDE))
}

pub(crate) fn recipe(recipe: &Recipe) -> Result<(), String> {
    let keys = recipe.keys();
    sections(recipe, &keys)?;
    ranges(recipe, &keys)?;
    Channels::parse(&recipe.levels, &recipe.bands)?;
    let has_clips = recipe.spec.task.has_clips();
    match recipe.tile {
        Some(ImageSize::Native) => return Err("`tile` is native; give the size of a window, such as 640".into()),
        Some(_) if has_clips => return Err("`tile` is for detectors; clips are cropped to `imgsz`".into()),
        Some(_) if recipe.imgsz.is_none() => return Err("`tile` cannot be used with `min_size`; give `imgsz`".into()),
        _ if has_clips && !recipe.transform.is_empty() => {
            return Err("`transform` is for detectors, not for clips".into());
        }
        _ => {}
    }
    if recipe.epochs.is_some() == recipe.steps.is_some() {
        return Err("give one of `epochs` and `steps`".into());
    }
    match (recipe.imgsz, recipe.min_size.as_deref(), recipe.max_size) {
        (Some(ImageSize::Native), ..) if has_clips => {
            Err("`imgsz` is the size of the low-resolution crops, and cannot be native; give a side, such as 48".into())
        }
        (Some(_), None, None) | (None, Some([_, ..]), Some(_)) => Ok(()),
        _ => Err("give either `imgsz`, or `max_size` and at least one `min_size`".into()),
    }
}

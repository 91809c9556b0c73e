//! Completes the user's choices with the defaults of the model's spec.

use std::path::Path;
use std::sync::Arc;

use anybatch_core::Result;
use toml::Value;

use crate::check;
use crate::choices::{AugmentPreset, Choices};
use crate::keys::{Keys, dotted, flatten, number};
use crate::recipe::{Recipe, coco_max_scored};
use crate::registry::{default_model, no_augmentation};
use crate::schedule::Length;
use crate::spec::{Architecture, PRETRAINED, Resize, Rule, Spec, TaskName, holds, migrate_weights};
use crate::values::{Degradation, ImageSize, Span, word};

/// As the value of `tile`, it turns off the tiles of a recipe file.
const NO_TILE: &str = "none";

/// What defaults depend on, beside the model.
#[derive(Clone, Copy, Debug)]
pub struct Facts<'a> {
    pub data: &'a Path,
    pub classes: &'a [String],
    /// In an epoch. With tiles, they are windows.
    pub train_images: usize,
    pub holds: Holds,
    pub on_gpu: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    Boxes,
    /// For most of its objects.
    Masks,
    Clips,
    ClipsWithSmallFrames,
}

impl Holds {
    pub fn task(self) -> TaskName {
        match self {
            Self::Boxes => TaskName::Detection,
            Self::Masks => TaskName::InstanceSegmentation,
            Self::Clips | Self::ClipsWithSmallFrames => TaskName::SuperResolution,
        }
    }
}

/// Every key that the model takes, with its default before the spec's rules.
fn fixed_defaults(spec: &Spec, preset: Option<AugmentPreset>, facts: &Facts<'_>) -> Keys {
    let mut keys = flatten(spec.defaults.clone());
    let is_off = |key: &str| match preset {
        Some(AugmentPreset::Flip) => key != "augment.flip",
        Some(AugmentPreset::None) => true,
        Some(AugmentPreset::Default) | None => false,
    };
    keys.extend(no_augmentation().into_iter().filter(|(key, _)| is_off(key)));
    // Both ways to give a size are open to a model that keeps its images' aspect ratio.
    if spec.input.resize != Resize::Stretch && !spec.task.has_clips() {
        for (key, value) in [("imgsz", "1333".into()), ("min_size", vec![800].into()), ("max_size", 1333.into())] {
            keys.entry(key.into()).or_insert(value);
        }
    }
    if spec.task.has_clips() && facts.holds == Holds::ClipsWithSmallFrames {
        keys.insert("degradation".into(), word(Degradation::Files).into());
    }
    if keys.contains_key("eval.max_det") {
        keys.entry("eval.max_scored".into()).or_insert((coco_max_scored() as i64).into());
        keys.entry("eval.best_uncapped".into()).or_insert(false.into());
    }
    if facts.on_gpu {
        keys.insert("precision".into(), word(spec.gpu_precision).into());
    }
    keys.insert("tile".into(), NO_TILE.into());
    keys.insert("model".into(), spec.name.clone().into());
    for (key, like) in [("group", "batch"), ("steps", "epochs"), ("warmup_momentum", "momentum")] {
        keys.insert(key.into(), keys.get(key).unwrap_or(&keys[like]).clone());
    }
    keys
}

/// Lets people write `imgsz = 640` and `freeze = "backbone"`, and capitalise names as other tools do.
pub(crate) fn in_form_of(default: &Value, key: &str, value: Value) -> Value {
    let text = |value: Value| if value.is_integer() { value.to_string().into() } else { value };
    match (default, value) {
        (_, Value::String(name)) if ["optimizer", "lr_schedule", "precision"].contains(&key) => {
            name.to_lowercase().into()
        }
        (_, value @ Value::Integer(_)) if key == "min_size" || key == "bands" => Value::Array(vec![value]),
        (_, value) if key == "min_size" || key == "bands" || key.starts_with("options.") => value,
        (Value::String(_), value) => text(value),
        (Value::Array(defaults), value) if defaults.first().is_some_and(Value::is_float) => {
            let items = if let Value::Array(items) = value { items } else { vec![value] };
            Value::Array(items.into_iter().map(|item| number(&item).map_or(item, Value::Float)).collect())
        }
        (Value::Array(_), Value::Array(items)) => Value::Array(items.into_iter().map(text).collect()),
        (Value::Array(_), value) => Value::Array(vec![text(value)]),
        (_, value) => value,
    }
}

impl Rule {
    fn applies(&self, keys: &Keys, chosen: &Keys, updates_at: impl Fn(usize) -> u64) -> bool {
        holds(&self.when, keys)
            && (self.unless.is_empty() || !holds(&self.unless, keys))
            && self.given.as_ref().is_none_or(|key| chosen.contains_key(key))
            && self.not_given.as_ref().is_none_or(|key| !chosen.contains_key(key))
            && self.above_updates.is_none_or(|(updates, batch)| updates_at(batch) > updates)
    }

    fn values(&self, classes: usize) -> impl Iterator<Item = (String, Value)> {
        let lr = self.lr_by_classes.map(|(scale, offset)| (scale * 1e6 / (offset + classes as f64)).round() / 1e6);
        dotted(self.set.clone()).chain(lr.map(|lr| ("lr".to_owned(), lr.into())))
    }
}

/// Applies the spec's rules and bounds to the keys that are not `chosen`. `draft` is the recipe before them.
fn adapt(keys: &mut Keys, chosen: &Keys, draft: &Recipe, facts: &Facts<'_>) {
    let (spec, length) = (&draft.spec, Length::of(draft, facts.train_images));
    let updates_at = |batch: usize| facts.train_images.div_ceil(draft.batch.max(batch)) as u64 * length.epochs();
    for rule in &spec.rules {
        if rule.applies(keys, chosen, updates_at) {
            keys.extend(rule.values(facts.classes.len()).filter(|(key, _)| !chosen.contains_key(key)));
        }
    }
    for (bounds, passes) in [(&spec.at_most, u64::gt as fn(&u64, &u64) -> bool), (&spec.at_least, u64::lt)] {
        for (key, &bound) in bounds.iter().filter(|(key, _)| !chosen.contains_key(*key)) {
            let span: Span = keys[key].clone().try_into().expect("a spec bounds only spans");
            if passes(&length.steps_in(span), &length.steps_in(bound)) {
                keys.insert(key.clone(), bound.to_string().into());
            }
        }
    }
    if !chosen.contains_key("warmup_momentum") && !spec.defaults.contains_key("warmup_momentum") {
        keys.insert("warmup_momentum".into(), keys["momentum"].clone());
    }
}

impl Choices {
    pub fn resolve(&self, facts: &Facts<'_>) -> Result<Recipe> {
        self.complete(facts).map_err(|why| self.refusal(&why))
    }

    /// The user's keys in their usual form, without those that only ask for the default.
    fn chosen(&self, spec: &Spec, defaults: &Keys) -> std::result::Result<Keys, String> {
        let mut chosen = Keys::new();
        for (key, value) in self.keys.iter().filter(|(key, _)| *key != "model") {
            let value = match defaults.get(key) {
                // In Python, the text "no" is true.
                Some(default @ (Value::Boolean(_) | Value::Integer(_) | Value::Float(_)))
                    if key.starts_with("options.") && value.is_str() =>
                {
                    return Err(format!("`{key}` is the text {value}; it must be a value such as {default}"));
                }
                Some(default) => in_form_of(default, key, value.clone()),
                None if spec.is_open(key) => value.clone(),
                None => return Err(check::unknown_key(key, defaults.keys().chain(&spec.open_keys))),
            };
            let is_default = match (key.as_str(), value.as_str()) {
                ("optimizer", Some("auto")) => true,
                ("weights", Some(PRETRAINED)) => value == defaults[key],
                _ => false,
            };
            chosen.extend((!is_default).then(|| (key.clone(), value)));
        }
        migrate_weights(&mut chosen);
        if !spec.nms.enabled && chosen.get("eval.iou").is_some_and(|iou| *iou != defaults["eval.iou"]) {
            return Err("`eval.iou` is the IoU threshold of NMS, and this model has no NMS".into());
        }
        Ok(chosen)
    }

    fn complete(&self, facts: &Facts<'_>) -> std::result::Result<Recipe, String> {
        let spec = Arc::new(self.chosen_spec().unwrap_or_else(|| Ok(default_model(facts.holds.task()).clone()))?);
        let mut keys = fixed_defaults(&spec, self.augment, facts);
        let mut chosen = self.chosen(&spec, &keys)?;
        keys.remove("tile");
        chosen.retain(|key, value| key != "tile" || value.as_str() != Some(NO_TILE));
        if chosen.contains_key("tile") && !chosen.contains_key("min_size") && !chosen.contains_key("max_size") {
            chosen.entry("imgsz".into()).or_insert(ImageSize::Native.to_string().into());
        }
        keys.remove(if chosen.contains_key("steps") { "epochs" } else { "steps" });
        let by_sides = chosen.contains_key("min_size") || chosen.contains_key("max_size");
        let by_sides = by_sides || (spec.defaults.contains_key("min_size") && !chosen.contains_key("imgsz"));
        keys.retain(|key, _| if by_sides { key != "imgsz" } else { key != "min_size" && key != "max_size" });
        keys.extend(chosen.clone());
        keys.insert("group".into(), chosen.get("group").unwrap_or(&keys["batch"]).clone());
        keys.insert("data".into(), facts.data.to_string_lossy().as_ref().into());
        keys.insert("classes".into(), facts.classes.to_vec().into());
        keys.extend(self.architecture().into_iter().flat_map(Architecture::keys));

        let draft = Recipe::from_keys(keys.clone(), Arc::clone(&spec))?;
        if draft.degradation == Some(Degradation::Files) && facts.holds == Holds::Clips {
            return Err("`degradation` is files, but the data has no LR_bicubic; choose bicubic or blur".into());
        }
        adapt(&mut keys, &chosen, &draft, facts);
        Recipe::from_keys(keys, spec)
    }
}

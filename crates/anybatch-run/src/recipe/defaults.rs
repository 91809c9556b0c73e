//! Completes the user's choices with the defaults of the model's source tool.

use std::path::Path;

use toml::Value;

use super::choices::{Keys, flatten, nest};
use super::{AugmentPreset, Choices, Degradation, FORMAT_VERSION, Family, Model, Optimizer, Recipe, Span, check};
use crate::schedule::Length;
use crate::{Error, Result};

/// What defaults depend on, beside the model.
#[derive(Clone, Copy, Debug)]
pub struct Facts<'a> {
    pub data: &'a Path,
    pub classes: &'a [String],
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

/// Above this many of its updates, which are of at least 64 images, Ultralytics prefers MuSGD to AdamW.
const LONG_RUN: u64 = 10_000;

fn table(text: &str) -> Keys {
    flatten(text.parse().expect("the built-in recipes are valid TOML"))
}

fn fixed_defaults(family: Family, preset: Option<AugmentPreset>, facts: &Facts<'_>) -> Keys {
    let mut source = table(match family {
        Family::Ssd => include_str!("ssd.toml"),
        Family::Rcnn => include_str!("rcnn.toml"),
        Family::Yolo => include_str!("yolo.toml"),
        Family::Tdan => include_str!("tdan.toml"),
    });
    source.retain(|key, _| match preset {
        Some(AugmentPreset::Flip) => !key.starts_with("augment.") || key == "augment.flip",
        Some(AugmentPreset::None) => !key.starts_with("augment."),
        _ => true,
    });
    let mut keys = table(include_str!("common.toml"));
    keys.append(&mut source);
    // Both ways to give a size are open to a model that does not stretch its images.
    if matches!(family, Family::Rcnn | Family::Yolo) {
        for (key, value) in table("imgsz = '1333'\nmin_size = [800]\nmax_size = 1333") {
            keys.entry(key).or_insert(value);
        }
    }
    if family == Family::Tdan && facts.holds == Holds::ClipsWithSmallFrames {
        keys.insert("degradation".into(), "files".into());
    }
    if facts.on_gpu {
        keys.insert("precision".into(), if family == Family::Yolo { "fp16" } else { "tf32" }.into());
    }
    keys
}

/// Lets people write `imgsz = 640` and `freeze = "backbone"`, and capitalise names as other tools do.
fn in_form_of(default: &Value, key: &str, value: Value) -> Value {
    let text = |value: Value| if value.is_integer() { value.to_string().into() } else { value };
    match (default, value) {
        (_, Value::String(name)) if ["optimizer", "lr_schedule", "precision"].contains(&key) => {
            name.to_lowercase().into()
        }
        (_, value @ Value::Integer(_)) if key == "min_size" => Value::Array(vec![value]),
        (_, value) if key == "min_size" => value,
        (Value::String(_), value) => text(value),
        (Value::Array(_), Value::Array(items)) => Value::Array(items.into_iter().map(text).collect()),
        (Value::Array(_), value) => Value::Array(vec![text(value)]),
        (_, value) => value,
    }
}

impl Choices {
    pub fn resolve(&self, facts: &Facts<'_>) -> Result<Recipe> {
        let source = self.file.as_ref().map(|file| format!(" (from {} and the flags)", file.display()));
        self.complete(facts)
            .map_err(|why| Error::Refused(format!("in the recipe{}: {why}", source.unwrap_or_default())))
    }

    fn complete(&self, facts: &Facts<'_>) -> std::result::Result<Recipe, String> {
        let name = self.keys.get("model").cloned().unwrap_or_else(|| match facts.holds {
            Holds::Boxes => "faster-rcnn".into(),
            Holds::Masks => "mask-rcnn".into(),
            Holds::Clips | Holds::ClipsWithSmallFrames => "tdan".into(),
        });
        let model: Model = name.clone().try_into().map_err(|error| format!("`model`: {}", check::describe(&error)))?;
        let mut keys = fixed_defaults(model.family(), self.augment, facts);
        if model.family() == Family::Ssd && self.weights() == Some("none") {
            keys.extend(table(include_str!("ssd_from_scratch.toml")));
        }
        keys.insert("model".into(), name);
        for (key, default) in [("group", "batch"), ("steps", "epochs"), ("warmup_momentum", "momentum")] {
            keys.insert(key.into(), keys.get(key).unwrap_or(&keys[default]).clone());
        }
        let mut chosen = Keys::new();
        for (key, value) in &self.keys {
            let default = keys.get(key).ok_or_else(|| check::unknown_key(key, keys.keys()))?;
            chosen.insert(key.clone(), in_form_of(default, key, value.clone()));
        }
        if model.family() == Family::Yolo && chosen.get("optimizer").and_then(Value::as_str) == Some("auto") {
            chosen.remove("optimizer");
        }
        keys.remove(if chosen.contains_key("steps") { "epochs" } else { "steps" });
        let by_sides = chosen.contains_key("min_size") || chosen.contains_key("max_size");
        let by_sides = by_sides || (model.family() == Family::Rcnn && !chosen.contains_key("imgsz"));
        keys.retain(|key, _| if by_sides { key != "imgsz" } else { key != "min_size" && key != "max_size" });
        keys.extend(chosen.clone());
        keys.insert("group".into(), chosen.get("group").unwrap_or(&keys["batch"]).clone());
        keys.insert("format_version".into(), FORMAT_VERSION.into());
        keys.insert("data".into(), facts.data.to_string_lossy().as_ref().into());
        keys.insert("classes".into(), facts.classes.to_vec().into());

        let mut recipe: Recipe = nest(keys).try_into().map_err(|error| check::describe(&error))?;
        check::ranges(&recipe)?;
        let is_default = |key: &str| !chosen.contains_key(key);
        let length = Length::of(&recipe, facts.train_images);
        match model.family() {
            Family::Yolo => follow_ultralytics(&mut recipe, &is_default, length, facts),
            Family::Ssd => follow_pytorch_ssd(&mut recipe, &is_default, length),
            Family::Rcnn => follow_detectron2(&mut recipe, &is_default, length),
            Family::Tdan if recipe.degradation == Some(Degradation::Files) && facts.holds == Holds::Clips => {
                return Err("`degradation` is files, but the data has no LR_bicubic; choose bicubic or blur".into());
            }
            Family::Tdan => {}
        }
        if model.family() != Family::Yolo {
            if is_default("warmup_momentum") {
                recipe.warmup_momentum = recipe.momentum;
            }
            if recipe.optimizer.is_adam() && is_default("lr") {
                recipe.lr = if model.family() == Family::Ssd { 0.001 } else { 0.0001 };
            }
        }
        Ok(recipe)
    }
}

/// A source tool's span keeps its length, until that would take over a short run.
fn at_most(span: Span, percent: f64, length: Length) -> Span {
    if length.steps_in(span) > length.steps_in(Span::Percent(percent)) { Span::Percent(percent) } else { span }
}

fn follow_ultralytics(recipe: &mut Recipe, is_default: &dyn Fn(&str) -> bool, length: Length, facts: &Facts<'_>) {
    if is_default("warmup") {
        recipe.warmup = at_most(recipe.warmup, 10.0, length);
    }
    if is_default("augment.close_mosaic") {
        recipe.augment.close_mosaic = at_most(recipe.augment.close_mosaic, 35.0, length);
    }
    if is_default("optimizer") {
        let updates = facts.train_images.div_ceil(recipe.batch.max(64)) as u64 * length.epochs();
        recipe.optimizer = if updates > LONG_RUN { Optimizer::Musgd } else { Optimizer::Adamw };
    }
    let is_adam = recipe.optimizer.is_adam();
    if is_adam && is_default("lr") {
        recipe.lr = (1e4 / (4.0 + facts.classes.len() as f64)).round() / 1e6;
    }
    if (is_adam || is_default("optimizer")) && is_default("warmup_bias_lr") {
        recipe.warmup_bias_lr = 0.0;
    }
    if is_adam && is_default("momentum") {
        recipe.momentum = 0.9;
    }
}

fn follow_pytorch_ssd(recipe: &mut Recipe, is_default: &dyn Fn(&str) -> bool, length: Length) {
    // Its cosine would rise again after its period.
    let outlasts_period = length.steps > length.steps_in(recipe.lr_period);
    if is_default("lr_period") && (outlasts_period || !is_default("lr_schedule")) {
        recipe.lr_period = Span::Percent(100.0);
    }
}

fn follow_detectron2(recipe: &mut Recipe, is_default: &dyn Fn(&str) -> bool, length: Length) {
    if is_default("warmup") {
        recipe.warmup = at_most(recipe.warmup, 10.0, length);
    }
    if is_default("weights") && recipe.backbone.as_deref() != Some("resnet50") {
        recipe.weights = "imagenet".into();
    }
    // Frozen stages would keep their random weights for good.
    if let Some(rcnn) = recipe.rcnn.as_mut().filter(|_| recipe.weights == "none" && is_default("rcnn.freeze_at")) {
        rcnn.freeze_at = 0;
    }
}

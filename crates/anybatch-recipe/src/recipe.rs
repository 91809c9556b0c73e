//! A complete recipe, as a run folder stores it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anybatch_core::{Error, Result};
use anybatch_dataset::{Channels, Levels, Size};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use crate::check;
use crate::keys::{self, FORMAT_VERSION, Keys, flatten, nest, number};
use crate::registry::{self, ModelCode, current_name};
use crate::selection::Selection;
use crate::spec::{Architecture, ExportFormat, Resize, Spec, Weights, holds, migrate_weights};
use crate::values::{Degradation, ImageSize, LrSchedule, Optimizer, Precision, Span};

#[expect(clippy::struct_excessive_bools, reason = "they are keys of a file")]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub format_version: u32,
    pub data: PathBuf,
    pub classes: Vec<String>,
    #[serde(flatten)]
    pub selection: Selection,
    #[serde(default)]
    pub skip_bad: bool,
    /// `full` or `LOW:HIGH`. It is `auto` only until the data has been measured.
    #[serde(default = "full_levels")]
    pub levels: String,
    /// Counted from 1. Empty for the default.
    #[serde(default)]
    pub bands: Vec<u16>,
    #[serde(default)]
    pub train_on: Vec<Mark>,
    pub model: String,
    #[serde(skip)]
    pub spec: Arc<Spec>,
    pub backbone: Option<String>,
    pub weights: String,
    /// Either this is set, or `min_size` and `max_size` are.
    pub imgsz: Option<ImageSize>,
    /// The input that the weights were trained at, if `imgsz` or `tile` has been changed since.
    #[serde(skip)]
    pub trained_size: Option<Size>,
    pub min_size: Option<Vec<u32>>,
    pub max_size: Option<u32>,
    pub aspect_grouping: Option<bool>,
    /// The size of the windows that are cut from the resized images.
    pub tile: Option<ImageSize>,
    pub tile_overlap: f64,
    /// The share of training windows that are drawn around an object.
    pub tile_objects: f64,
    /// Whether predicting on windows also looks at the whole image.
    pub tile_whole: bool,
    /// Whether `eval.max_det` leaves a merged image unlimited.
    #[serde(skip)]
    pub is_max_det_per_window: bool,
    /// The user's own augmentation, as `file.py:name`. Empty for none.
    pub transform: String,
    pub degradation: Option<Degradation>,
    pub batch: usize,
    pub group: usize,
    /// Exactly one of `epochs` and `steps` is set.
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
    /// Evaluations in a row without a better score that end the run. 0, as in files that lack it, is no limit.
    #[serde(default)]
    pub patience: u32,
    pub seed: u64,
    pub precision: Precision,
    pub freeze: Vec<String>,
    pub optimizer: Optimizer,
    pub lr: f64,
    pub backbone_lr_factor: f64,
    pub momentum: f64,
    pub nesterov: bool,
    pub weight_decay: f64,
    pub decay_norms_and_biases: bool,
    pub clip_norm: f64,
    pub clip_tensor_norm: f64,
    pub clip_value: f64,
    pub lr_schedule: LrSchedule,
    pub lr_final: f64,
    pub lr_period: Span,
    pub lr_milestones: Vec<Span>,
    pub lr_gamma: f64,
    pub warmup: Span,
    pub warmup_lr_factor: f64,
    pub warmup_momentum: f64,
    pub warmup_bias_lr: f64,
    pub ema_decay: f64,
    pub ema_ramp: f64,
    pub augment: Augment,
    /// The model's own sections, such as `loss` and `options`.
    #[serde(flatten)]
    pub sections: Table,
    pub eval: Option<Eval>,
    /// If `model` names a source: a file or a repository.
    pub architecture: Option<Architecture>,
}

/// A run from before these keys has their defaults, which change nothing.
const ADDED_KEYS: [&str; 15] = [
    "more_data",
    "val",
    "keep_classes",
    "rename",
    "fraction",
    "balance",
    "transform",
    "tile_overlap",
    "tile_objects",
    "tile_whole",
    "clip_tensor_norm",
    "clip_value",
    "augment.mixup",
    "augment.copy_paste",
    "augment.perspective",
];

fn full_levels() -> String {
    Levels::FULL.into()
}

/// What keeps an object from being trained on and scored, unless the recipe lists it in `train_on`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mark {
    Crowds,
    Difficult,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Augment {
    pub mosaic: f64,
    pub close_mosaic: Span,
    pub mixup: f64,
    pub copy_paste: f64,
    pub perspective: f64,
    pub degrees: f64,
    pub translate: f64,
    pub scale: f64,
    pub shear: f64,
    pub hue: f64,
    pub saturation: f64,
    pub value: f64,
    pub flip: f64,
    pub flip_vertical: f64,
    pub transpose: f64,
    pub photometric: f64,
    pub expand: f64,
    pub expand_max: f64,
    pub crop: f64,
}

/// The greatest `eval.max_det`: as many boxes as go on to NMS.
pub const MOST_DETECTIONS: usize = 30_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Eval {
    pub conf: f64,
    pub iou: f64,
    pub max_det: usize,
    /// The detections of one class in an image that count for AP.
    #[serde(default = "coco_max_scored")]
    pub max_scored: usize,
    /// Whether the best weights are chosen by an AP for which all count.
    #[serde(default)]
    pub best_uncapped: bool,
}

pub(crate) fn coco_max_scored() -> usize {
    anybatch_metrics::COCO_MAX_SCORED
}

/// The spec follows from the model's name.
impl PartialEq for Recipe {
    fn eq(&self, other: &Self) -> bool {
        self.keys() == other.keys()
    }
}

impl Recipe {
    pub(crate) fn from_keys(mut keys: Keys, spec: Arc<Spec>) -> std::result::Result<Self, String> {
        keys.insert("format_version".into(), FORMAT_VERSION.into());
        for (key, default) in flatten(spec.defaults.clone()) {
            if let (Value::Float(_), Some(value @ &mut Value::Integer(whole))) = (default, keys.get_mut(&key)) {
                *value = Value::Float(whole as f64);
            }
        }
        let table = nest(keys);
        // On its own first, since serde names no key in the errors of a flattened struct.
        Selection::read(table.clone())?;
        let recipe = Self { spec, ..table.try_into().map_err(|error| check::describe(&error))? };
        check::recipe(&recipe).map(|()| recipe)
    }

    /// A run's recipe, migrated to today's format. No code is imported: see [`Recipe::with_model_code`].
    pub fn read(path: &Path) -> Result<Self> {
        let mut keys: Keys =
            keys::read(path)?.into_iter().map(|(key, value)| (current_name(&key).to_owned(), value)).collect();
        migrate_weights(&mut keys);
        for key in ADDED_KEYS {
            keys.entry(key.into()).or_insert_with(|| registry::base_defaults()[key].clone());
        }
        let recipe = Architecture::take_from(&mut keys.clone()).and_then(|architecture| {
            let name = keys.get("model").and_then(Value::as_str).unwrap_or_default();
            if registry::names_source(name) != architecture.is_some() {
                return Err("`architecture` does not suit `model`; restore the run's own recipe.toml".into());
            }
            let spec = registry::find(name, architecture.as_ref())?;
            Self::from_keys(keys, spec.into())
        });
        recipe.map_err(|why| Error::Refused(format!("{}: {why}", path.display())))
    }

    /// If the model is the user's own, imports it for its spec.
    pub fn with_model_code(self, trusts_code: bool, code: &dyn ModelCode) -> Result<Self> {
        if !registry::names_code(&self.model) {
            return Ok(self);
        }
        Ok(Self { spec: registry::describe(&self.model, trusts_code, code)?.0.into(), ..self })
    }

    /// For a recipe that has been changed since it was made.
    pub fn check(&self) -> Result<()> {
        check::recipe(self).map_err(Error::Refused)
    }

    /// For the same weights at another size, or on other windows. A `tile` of `Native` is the whole image.
    pub fn resized(self, imgsz: Option<ImageSize>, tile: Option<ImageSize>) -> Result<Self> {
        let (trained_size, was_tiled) = (self.size_limit(), self.tile.is_some());
        let tile = tile.or(self.tile).filter(|&tile| tile != ImageSize::Native);
        let imgsz = match (imgsz, was_tiled, tile) {
            (None, false, Some(_)) => Some(ImageSize::Native),
            (None, true, None) if self.spec.input.resize == Resize::Stretch => self.tile,
            _ => imgsz,
        };
        let mut resized = Self { trained_size, tile, ..self };
        if imgsz.is_some() {
            (resized.imgsz, resized.min_size, resized.max_size) = (imgsz, None, None);
        }
        resized.check().map(|()| resized)
    }

    /// Each key that is not the same in all of `recipes`, with each one's value.
    pub fn differing_keys(recipes: &[Self]) -> Vec<(String, Vec<Option<Value>>)> {
        let all: Vec<_> = recipes.iter().map(Self::keys).collect();
        let mut keys: BTreeSet<_> = all.iter().flat_map(Keys::keys).collect();
        keys.retain(|key| *key != "format_version" && all.iter().any(|own| own.get(*key) != all[0].get(*key)));
        keys.into_iter().map(|key| (key.clone(), all.iter().map(|own| own.get(key).cloned()).collect())).collect()
    }

    pub(crate) fn keys(&self) -> Keys {
        flatten(Table::try_from(self).unwrap_or_default())
    }

    /// For the tensor side: the recipe, with its spec under `spec`.
    pub fn to_json(&self) -> serde_json::Value {
        let mut json = serde_json::json!(self);
        json["spec"] = serde_json::json!(*self.spec);
        json["probe_stride"] = self.probe_stride().into();
        for (key, size) in [("size_limit", self.size_limit()), ("trained_size", self.trained_size)] {
            json[key] = size.map(|size| vec![size.width, size.height]).into();
        }
        json
    }

    /// The planner's probes are smaller than real images, in multiples of this. A fixed size is never made smaller.
    pub fn probe_stride(&self) -> u32 {
        let fixed = self.size_limit().filter(|_| self.spec.input.is_fixed);
        fixed.map_or(self.spec.input.stride, |size| size.width.max(size.height))
    }

    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(|error| Error::Refused(format!("the recipe cannot be written down: {error}")))
    }

    /// With its backbone, if it has a choice of them.
    pub fn model_name(&self) -> String {
        let model = registry::shown(&self.model);
        self.backbone.as_ref().map_or_else(|| model.to_owned(), |backbone| format!("{model} on {backbone}"))
    }

    /// The model's name in the names of folders and files.
    pub fn short_model_name(&self) -> String {
        registry::short_name(&self.model)
    }

    pub fn channels(&self) -> Channels {
        Channels::parse(&self.levels, &self.bands).expect("a recipe is checked when it is made")
    }

    /// The rectangle that an image or a window is resized to fit in for the model, if there is one.
    pub fn size_limit(&self) -> Option<Size> {
        let stretched_to = self.trained_size.filter(|_| self.spec.input.resize == Resize::Stretch);
        self.tile.map_or(self.imgsz?.limit(), |tile| stretched_to.or(tile.limit()))
    }

    /// The spec's weights that suit this recipe. The first with a name is the one that the name means.
    pub fn published_weights(&self) -> Vec<&Weights> {
        let keys = self.keys();
        self.spec.weights.iter().filter(|weights| holds(&weights.when, &keys)).collect()
    }

    /// The spec's formats that suit this recipe.
    pub fn export_formats(&self) -> Vec<&ExportFormat> {
        let keys = self.keys();
        self.spec.exports.iter().filter(|format| holds(&format.when, &keys)).collect()
    }

    /// How many objects an image must have so that the model takes the most memory. 0 if only the data decides.
    pub fn worst_case_objects(&self) -> usize {
        let keys = self.keys();
        let factors = self.spec.worst_case_objects.iter().filter_map(|key| number(keys.get(key)?));
        factors.reduce(|product, factor| product * factor).unwrap_or(0.0) as usize
    }

    /// The keys in which `other` differs, with both values. The folders of the data and of a model's file may differ.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let defaults = flatten(other.spec.defaults.clone());
        let [own, other] = [self, other].map(|recipe| {
            let mut keys = recipe.keys();
            keys.retain(|key, _| !["data", "more_data", "val"].contains(&key.as_str()));
            keys.insert("transform".into(), registry::portable(&recipe.transform).into());
            keys.insert("model".into(), registry::portable(&recipe.model).into());
            keys
        });
        let shown = |value: Option<&Value>| value.map_or("unset".into(), ToString::to_string);
        let keys: BTreeSet<_> = own.keys().chain(other.keys()).collect();
        let mut differing: Vec<_> = keys.into_iter().filter(|key| own.get(*key) != other.get(*key)).collect();
        // The model's class may have gained a keyword since the run began.
        let is_new = |key: &str| key.starts_with("options.") && !own.contains_key(key);
        differing.retain(|key| !is_new(key) || other.get(*key) != defaults.get(*key));
        // Most defaults follow from the model.
        if own.get("model") != other.get("model") {
            differing.retain(|key| *key == "model");
        } else if differing.iter().any(|key| key.starts_with("architecture.")) {
            return vec![format!("architecture is not the one that {} has now", registry::shown(&self.model))];
        }
        differing
            .into_iter()
            .map(|key| format!("{key} is {}, not {}", shown(own.get(key)), shown(other.get(key))))
            .collect()
    }

    /// With `other`'s length and patience, where those make the run longer.
    pub fn lengthened_to(&self, other: &Self) -> Self {
        let longer = |own: Option<u64>, other: Option<u64>| own.map(|own| own.max(other.unwrap_or(0)));
        let patience = if self.patience == 0 || other.patience == 0 { 0 } else { self.patience.max(other.patience) };
        Self {
            patience,
            epochs: longer(self.epochs, other.epochs),
            steps: longer(self.steps, other.steps),
            ..self.clone()
        }
    }
}

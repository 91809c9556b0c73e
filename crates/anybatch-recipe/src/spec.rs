//! A model spec: all that the engine knows about a model. `docs/architecture.md` shows how to write one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use crate::check::describe;
use crate::keys::{Keys, dotted, flatten, nest};
use crate::values::{Precision, Span};

/// The `weights` that a model's source tool publishes.
pub(crate) const PRETRAINED: &str = "pretrained";
/// Format 1's word for [`PRETRAINED`].
const COCO: &str = "coco";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    /// The value of `--model`.
    pub name: String,
    /// The names of all of its sizes in one, as a shell's braces write them.
    #[serde(skip)]
    pub series: String,
    /// The Python class, as `package.module:Name` or `file.py:Name`.
    pub entry: String,
    pub task: TaskName,
    /// Of the model's code and published weights.
    pub licence: String,
    /// Whether this model is chosen for its task when the user names none.
    #[serde(default)]
    pub is_default: bool,
    /// Whether the model needs the number of objects in each image of its group, also where other workers have them.
    #[serde(default, skip_serializing)]
    pub needs_group_objects: bool,
    pub input: Input,
    pub nms: Nms,
    #[serde(default)]
    pub weights: Vec<Weights>,
    /// Another way to get weights, for when a download fails.
    #[serde(skip_serializing)]
    pub weights_hint: Option<String>,
    #[serde(default)]
    pub exports: Vec<ExportFormat>,
    /// Recipe keys whose product is the number of objects that cost the most memory, if the data has fewer.
    #[serde(default, skip_serializing)]
    pub(crate) worst_case_objects: Vec<String>,
    /// Recipe keys that weights depend on. A run that starts from another run's weights takes them from that run.
    #[serde(default, skip_serializing)]
    pub keys_of_weights: Vec<String>,
    /// The default `precision` on a GPU.
    #[serde(skip_serializing)]
    pub(crate) gpu_precision: Precision,
    /// Every recipe key that the model has.
    #[serde(skip_serializing)]
    pub(crate) defaults: Table,
    /// Keys that have no default, and take any value. `options.*` stands for every option.
    #[serde(default, skip_serializing)]
    pub(crate) open_keys: Vec<String>,
    /// Applied in order, to the keys that the user has not given.
    #[serde(default, skip_serializing)]
    pub(crate) rules: Vec<Rule>,
    /// Bounds on default spans, so that a published schedule suits a much shorter or longer run.
    #[serde(default, skip_serializing)]
    pub(crate) at_most: BTreeMap<String, Span>,
    #[serde(default, skip_serializing)]
    pub(crate) at_least: BTreeMap<String, Span>,
    /// The least and the greatest value of a key. A bound may be another key's name.
    #[serde(skip_serializing)]
    pub(crate) ranges: Table,
    /// From a key's name in an earlier release to its name now.
    #[serde(default, skip_serializing)]
    pub(crate) aliases: BTreeMap<String, String>,
}

/// What a recipe keeps of a model's file or repository, so that the run opens without that source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Architecture {
    /// The tables of the family's `kinds` that make up its spec.
    pub kinds: Vec<String>,
    pub stride: u32,
    /// JSON that only the family's Python reads.
    pub config: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TaskName {
    #[default]
    Detection,
    InstanceSegmentation,
    SuperResolution,
}

impl TaskName {
    pub fn has_masks(self) -> bool {
        self == Self::InstanceSegmentation
    }

    /// Whether a sample is a clip of frames, and not an image with labels.
    pub fn has_clips(self) -> bool {
        self == Self::SuperResolution
    }
}

/// How images become the model's input tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Input {
    pub resize: Resize,
    /// A padded tensor's sides are multiples of this.
    pub stride: u32,
    /// The padding's pixel value, from 0 to 255.
    pub pad_value: u8,
    /// What the pixel value 255 becomes.
    pub pixel_max: f64,
    /// The least side that `imgsz` may have.
    pub min_side: u32,
    /// Whether the model may work at no other size than `imgsz`.
    #[serde(default)]
    pub is_fixed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Resize {
    /// Each image keeps its aspect ratio. It is padded at the right and bottom to the size of its group.
    #[default]
    Pad,
    /// Each image keeps its aspect ratio, and is centred on one canvas.
    Letterbox,
    /// Each image is stretched to `imgsz`.
    Stretch,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nms {
    pub enabled: bool,
    /// Whether `predict` gives a box only its most likely class. Evaluation scores every class of a box.
    pub best_class_only: bool,
}

/// A word that `--weights` takes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Weights {
    pub name: String,
    pub trained_on: String,
    /// `None` if the model's own code fetches them.
    pub url: Option<String>,
    /// The recipe keys that they suit.
    #[serde(default)]
    pub(crate) when: Table,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExportFormat {
    pub name: String,
    pub extension: String,
    /// Whether the tool opens no file with another extension.
    #[serde(default)]
    pub needs_extension: bool,
    /// The model's file without its extension, if the format is a folder whose files have fixed names.
    pub stem: Option<String>,
    /// Whether the file holds the class names, so that it needs no `labels.txt`.
    #[serde(default)]
    pub names_classes: bool,
    /// The first line of `labels.txt`, if the model's class 0 is the background.
    pub background: Option<String>,
    /// The recipe keys that it suits.
    #[serde(default)]
    pub(crate) when: Table,
}

/// Defaults that depend on other keys, on the data or on the run's length. All of its conditions must hold.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Rule {
    pub(crate) when: Table,
    pub(crate) unless: Table,
    /// A key that the user has given, and one that the user has not.
    pub(crate) given: Option<String>,
    pub(crate) not_given: Option<String>,
    /// The run has more than this many updates, if they are counted at a batch of at least this size.
    pub(crate) above_updates: Option<(u64, usize)>,
    pub(crate) set: Table,
    /// Sets `lr` to the first number, divided by the second plus the number of classes, to six decimals.
    pub(crate) lr_by_classes: Option<(f64, f64)>,
}

/// Whether each key of `condition` has its value, or one of its list of values.
pub(crate) fn holds(condition: &Table, keys: &Keys) -> bool {
    dotted(condition.clone()).all(|(key, wanted)| {
        keys.get(&key).is_some_and(|own| *own == wanted || wanted.as_array().is_some_and(|list| list.contains(own)))
    })
}

impl Spec {
    pub fn has_key(&self, key: &str) -> bool {
        flatten(self.defaults.clone()).contains_key(key)
    }

    pub(crate) fn is_open(&self, key: &str) -> bool {
        self.open_keys.iter().any(|open| open.strip_suffix('*').map_or(open == key, |start| key.starts_with(start)))
    }
}

impl Architecture {
    /// Removes its keys from a recipe file's.
    pub(crate) fn take_from(keys: &mut Keys) -> Result<Option<Self>, String> {
        let own = nest(keys.extract_if(.., |key, _| key.starts_with("architecture.")).collect()).remove("architecture");
        own.map(|own| own.try_into().map_err(|error| format!("`architecture`: {}", describe(&error)))).transpose()
    }

    pub(crate) fn keys(&self) -> Keys {
        flatten(Table::from_iter([("architecture".into(), Value::try_from(self).expect("it is a table"))]))
    }
}

/// Replaces format 1's word for the published weights.
pub(crate) fn migrate_weights(keys: &mut Keys) {
    if let Some(weights) = keys.get_mut("weights").filter(|weights| weights.as_str() == Some(COCO)) {
        *weights = PRETRAINED.into();
    }
}

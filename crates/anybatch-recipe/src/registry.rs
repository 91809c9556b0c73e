//! From the value of `--model` to its spec.

use std::path::Path;
use std::sync::LazyLock;

use anybatch_core::{Error, Result};
use serde::Deserialize;
use toml::{Table, Value};

use crate::keys::{Keys, flatten, merge};
use crate::spec::{Resize, Spec, TaskName};

macro_rules! specs {
    ($($family:literal),*) => {
        [$(include_str!(concat!("../../../python/anybatch/models/", $family, "/spec.toml"))),*]
    };
}

const FAMILIES: &[&str] = &specs!("rcnn", "ssd", "yolo", "tdan");
const CUSTOM: &str = specs!("custom")[0];
const LARGEST_STRIDE: u32 = 1024;

fn over_base(text: &str) -> Table {
    let [mut base, own] = [include_str!("base.toml"), text].map(|text| text.parse().expect("a spec is valid TOML"));
    merge(&mut base, own);
    base
}

fn named(name: &str, mut table: Table) -> Spec {
    table.insert("name".into(), name.into());
    let mut spec: Spec = table.try_into().unwrap_or_else(|error| panic!("the spec of {name} is wrong: {error}"));
    for url in spec.weights.iter_mut().filter_map(|weights| weights.url.as_mut()) {
        *url = url.replace("{model}", name);
    }
    spec
}

/// Each table under a family's `models` is one model, and is merged over the rest of the file. A model's
/// `weights` come before the family's.
fn models_of(text: &str) -> Vec<Spec> {
    let mut family = over_base(text);
    let models: Table = family.remove("models").and_then(|models| models.try_into().ok()).expect("it has models");
    let model = |(name, own): (String, Value)| {
        let (mut table, mut own): (Table, Table) = (family.clone(), own.try_into().expect("a model is a table"));
        if let (Some(Value::Array(first)), Some(Value::Array(shared))) = (own.get_mut("weights"), family.get("weights"))
        {
            first.extend(shared.iter().cloned());
        }
        merge(&mut table, own);
        named(&name, table)
    };
    models.into_iter().map(model).collect()
}

pub fn built_in() -> &'static [Spec] {
    static SPECS: LazyLock<Vec<Spec>> = LazyLock::new(|| FAMILIES.iter().flat_map(|text| models_of(text)).collect());
    &SPECS
}

pub fn default_model(task: TaskName) -> &'static Spec {
    built_in().iter().find(|spec| spec.task == task && spec.is_default).expect("each task has a default model")
}

/// A recipe key's name today, if an earlier release had another for it.
pub(crate) fn current_name(key: &str) -> &str {
    built_in().iter().find_map(|spec| spec.aliases.get(key)).map_or(key, String::as_str)
}

/// The `augment` keys, at the values that leave an image as it is.
pub(crate) fn no_augmentation() -> Keys {
    static KEYS: LazyLock<Keys> = LazyLock::new(|| {
        let defaults = flatten(over_base("")["defaults"].clone().try_into().expect("the defaults are a table"));
        defaults.into_iter().filter(|(key, _)| key.starts_with("augment.")).collect()
    });
    KEYS.clone()
}

pub(crate) fn for_loader() -> Spec {
    named("loader", over_base(include_str!("loader.toml")))
}

/// The file or module, and the class.
fn split_code(name: &str) -> Option<(&str, &str)> {
    let is_identifier = |word: &str| !word.is_empty() && word.chars().all(|each| each.is_alphanumeric() || each == '_');
    let (place, class) = name.rsplit_once(':')?;
    let is_place = Path::new(place).extension().is_some_and(|own| own == "py") || place.split('.').all(is_identifier);
    (is_place && class.split('.').all(is_identifier)).then_some((place, class))
}

/// Whether a value of `--model` is `file.py:Name` or `package.module:Name`.
pub fn names_code(name: &str) -> bool {
    split_code(name).is_some()
}

/// The model's name without the folder of its file, which differs between machines.
pub(crate) fn portable(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// A name for a folder or a file.
pub(crate) fn short_name(name: &str) -> String {
    split_code(name).map_or_else(|| name.to_owned(), |(_, class)| class.to_lowercase())
}

/// Imports nothing. For a user's own model, the spec lacks what only [`describe`] can add.
pub(crate) fn find(name: &str) -> std::result::Result<Spec, String> {
    if names_code(name) {
        return Ok(Spec { entry: name.to_owned(), ..named(name, over_base(CUSTOM)) });
    }
    built_in().iter().find(|spec| spec.name == name).cloned().ok_or_else(|| {
        if Path::new(name).extension().is_some_and(|own| own == "py") {
            return format!("`model`: {name} names a file but no class; write {name}:Name");
        }
        let names: Vec<_> = built_in().iter().map(|spec| spec.name.as_str()).collect();
        format!(
            "`model`: there is no `{name}`; choose from {}, or give your own anybatch.Detector as file.py:Name",
            names.join(", ")
        )
    })
}

/// Whatever can import a user's model.
pub trait ModelCode {
    /// Imports the class, and returns what it declares, as JSON.
    fn describe_model(&self, name: &str) -> Result<String>;
}

/// What a subclass of `anybatch.Detector` declares.
#[derive(Deserialize)]
struct Declared {
    /// With the file's absolute path.
    name: String,
    stride: u32,
    masks: bool,
    nms: bool,
    resize: Resize,
    defaults: Table,
    /// The keywords of `__init__` whose defaults a recipe can hold.
    options: Table,
    open_options: Vec<String>,
}

/// Imports a user's own model. Returns its spec, and the recipe keys of its `defaults`.
pub(crate) fn describe(name: &str, is_trusted: bool, code: &dyn ModelCode) -> Result<(Spec, Keys)> {
    if !is_trusted {
        return Err(Error::Refused(format!(
            "the recipe's model is {name}, and importing it runs that code; if you trust the code, add --trust-code \
             (in Python, trust_code=True)"
        )));
    }
    let refuse = |why: String| Error::Refused(format!("--model {name}: {why}"));
    let Declared { name, stride, masks, nms, resize, defaults, options, open_options } =
        serde_json::from_str(&code.describe_model(name)?).map_err(|error| refuse(error.to_string()))?;
    if !(1..=LARGEST_STRIDE).contains(&stride) {
        return Err(refuse(format!("`stride` is {stride}; it must be from 1 to {LARGEST_STRIDE}")));
    }
    let mut spec = find(&name).map_err(refuse)?;
    spec.task = if masks { TaskName::InstanceSegmentation } else { TaskName::Detection };
    (spec.input.stride, spec.input.resize, spec.nms.enabled) = (stride, resize, nms);
    (spec.input.min_side, spec.input.is_fixed) = (2 * stride, resize == Resize::Stretch);
    spec.defaults.insert("options".into(), options.into());
    spec.open_keys = open_options.iter().map(|option| format!("options.{option}")).collect();
    Ok((spec, flatten(defaults)))
}

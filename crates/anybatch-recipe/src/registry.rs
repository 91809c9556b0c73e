//! From the value of `--model` to its spec.

use std::path::Path;
use std::sync::LazyLock;

use anybatch_core::{Error, Result};
use serde::Deserialize;
use toml::Table;

use crate::family::{Family, named, over_base};
use crate::keys::{Keys, flatten};
use crate::spec::{Architecture, Resize, Spec, TaskName};

macro_rules! specs {
    ($($family:literal),*) => {
        [$(include_str!(concat!("../../../python/anybatch/models/", $family, "/spec.toml"))),*]
    };
}

const FAMILIES: &[&str] = &specs!("rcnn", "inception", "ssd", "yolo", "hf", "tdan");
const CUSTOM: &str = specs!("custom")[0];
const LARGEST_STRIDE: u32 = 1024;
/// A refusal suggests at most this many names, which are at least this similar.
const SUGGESTED: usize = 5;
const LEAST_SIMILARITY: f64 = 0.5;
const SAME_DIGITS_BONUS: f64 = 0.15;

fn families() -> &'static [Family] {
    static PARSED: LazyLock<Vec<Family>> = LazyLock::new(|| FAMILIES.iter().map(|text| Family::parse(text)).collect());
    &PARSED
}

pub fn built_in() -> &'static [Spec] {
    static SPECS: LazyLock<Vec<Spec>> = LazyLock::new(|| families().iter().flat_map(Family::models).collect());
    &SPECS
}

/// The built-in models, and then the kinds of source that a model may come from.
pub fn listed() -> &'static [Spec] {
    static SPECS: LazyLock<Vec<Spec>> = LazyLock::new(|| {
        built_in().iter().cloned().chain(families().iter().flat_map(Family::listed_sources)).collect()
    });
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
    base_defaults().clone().into_iter().filter(|(key, _)| key.starts_with("augment.")).collect()
}

/// The keys of every model.
pub(crate) fn base_defaults() -> &'static Keys {
    static KEYS: LazyLock<Keys> =
        LazyLock::new(|| flatten(over_base("")["defaults"].clone().try_into().expect("the defaults are a table")));
    &KEYS
}

pub(crate) fn for_loader() -> Spec {
    named("loader", over_base(include_str!("loader.toml")))
}

/// The family that reads the file or the repository that a value of `--model` names.
fn reader_of(name: &str) -> Option<&'static Family> {
    let by_prefix = families().iter().find(|family| family.sources.has_prefix_of(name));
    by_prefix.or_else(|| families().iter().find(|family| family.sources.weights_for(name).is_some()))
}

pub(crate) fn names_source(name: &str) -> bool {
    reader_of(name).is_some()
}

/// For a built-in model's name with an extension, where there is no such file: the model, and its `weights`.
pub(crate) fn meant_by_missing_file(name: &str) -> Option<(&str, &'static str)> {
    let (weights, (stem, _)) = (reader_of(name)?.sources.weights_for(name)?, name.rsplit_once('.')?);
    (built_in().iter().any(|spec| spec.name == stem) && !Path::new(name).exists()).then_some((stem, weights))
}

/// The file or module, and the class.
fn split_code(name: &str) -> Option<(&str, &str)> {
    let is_identifier = |word: &str| !word.is_empty() && word.chars().all(|each| each.is_alphanumeric() || each == '_');
    let (place, class) = name.rsplit_once(':').filter(|_| reader_of(name).is_none())?;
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

/// As messages call the model.
pub(crate) fn shown(name: &str) -> &str {
    if families().iter().any(|family| family.sources.has_prefix_of(name)) { name } else { portable(name) }
}

/// A name for a folder or a file.
pub(crate) fn short_name(name: &str) -> String {
    let last = portable(name);
    match (reader_of(name), split_code(name)) {
        (Some(family), _) if family.sources.has_prefix_of(name) => last.rsplit(':').next().unwrap_or(last).to_owned(),
        (Some(_), _) => last.rsplit_once('.').map_or(last, |(stem, _)| stem).to_owned(),
        (None, Some((_, class))) => class.to_lowercase(),
        (None, None) => name.to_owned(),
    }
}

/// Why a model of this name is not trained, if a family says.
pub fn unsupported(name: &str) -> Option<&'static str> {
    let lowercase = portable(name).to_lowercase();
    let mut parts = families().iter().flat_map(|family| &family.unsupported);
    // `-sem` is not in `-semi`.
    let has = |part: &str| lowercase.split(part).skip(1).any(|rest| !rest.starts_with(char::is_alphabetic));
    parts.find(|(part, _)| has(part)).map(|(_, why)| why.as_str())
}

/// The built-in models whose names are nearest to this one, as the start of a remedy.
pub fn suggestion(name: &str) -> String {
    let lowercase = name.to_lowercase();
    // A letter too many is a likelier slip than another digit, which would be another generation.
    let digits = |name: &str| name.replace(|each: char| !each.is_ascii_digit(), "");
    let similarity = |spec: &Spec| {
        let bonus = if digits(&spec.name) == digits(name) { SAME_DIGITS_BONUS } else { 0.0 };
        strsim::normalized_damerau_levenshtein(&lowercase, &spec.name) + bonus
    };
    let is_near = |spec: &&Spec| similarity(spec) >= LEAST_SIMILARITY || spec.name.contains(&lowercase);
    let mut near: Vec<_> = built_in().iter().filter(is_near).collect();
    near.sort_by(|first, second| similarity(second).total_cmp(&similarity(first)));
    let names: Vec<_> = near.iter().take(SUGGESTED).map(|spec| spec.name.as_str()).collect();
    let nearest =
        if names.is_empty() { String::new() } else { format!("the nearest names are {}; ", names.join(", ")) };
    format!("{nearest}choose from `anybatch models`")
}

fn unknown(name: &str) -> String {
    let own = "or give your own anybatch.Detector as file.py:Name";
    let prefix = families().iter().find_map(|family| family.sources.prefix.as_deref()).unwrap_or_default();
    if Path::new(name).extension().is_some_and(|own| own == "py") {
        format!("`model`: {name} names a file but no class; write {name}:Name")
    } else if Path::new(name).join("recipe.toml").is_file() {
        format!("`model`: {name} is a run; to start from it, leave out --model and pass --weights {name}")
    } else if Path::new(name).is_dir() {
        format!("`model`: {name} is a folder; if transformers saved a model there, write {prefix}{name}")
    } else if name.contains('/') {
        format!("`model`: there is no `{name}`; write {prefix}{name} for a model on the hub, {own}")
    } else if let Some(why) = unsupported(name) {
        format!("`model`: there is no `{name}`, since {why}; choose from `anybatch models`, {own}")
    } else {
        format!("`model`: there is no `{name}`; {}, {own}", suggestion(name))
    }
}

/// Imports nothing. For a user's own model, the spec lacks what only [`describe`] can add. For a source without its
/// `architecture`, it has only what the whole family shares.
pub(crate) fn find(name: &str, architecture: Option<&Architecture>) -> std::result::Result<Spec, String> {
    if let Some(family) = reader_of(name) {
        let Some(Architecture { kinds, stride, .. }) = architecture else {
            return Ok(Spec { open_keys: vec!["options.*".into()], ..named(name, family.of_kinds(&[])?) });
        };
        let mut spec = named(name, family.of_kinds(kinds).map_err(|why| format!("`architecture.kinds`: {why}"))?);
        set_stride(&mut spec, *stride)?;
        spec.input.min_side = spec.input.min_side.max(2 * stride);
        return Ok(spec);
    }
    if names_code(name) {
        return Ok(Spec { entry: name.to_owned(), ..named(name, over_base(CUSTOM)) });
    }
    built_in().iter().find(|spec| spec.name == name).cloned().ok_or_else(|| unknown(name))
}

fn set_stride(spec: &mut Spec, stride: u32) -> std::result::Result<(), String> {
    if !(1..=LARGEST_STRIDE).contains(&stride) {
        return Err(format!("`stride` is {stride}; it must be from 1 to {LARGEST_STRIDE}"));
    }
    spec.input.stride = stride;
    Ok(())
}

/// Whatever can import a user's model, and read a source.
pub trait ModelCode {
    /// Imports the class, and returns what it declares, as JSON.
    fn describe_model(&self, name: &str) -> Result<String>;
    /// What the family's class `entry` finds in the source, as JSON. With a `config`, the source is not read.
    fn describe_source(&self, entry: &str, name: &str, config: Option<&str>) -> Result<String>;
}

/// What a family has found in a source.
#[derive(Deserialize)]
pub(crate) struct Source {
    /// With a file's absolute path.
    pub(crate) name: String,
    pub(crate) architecture: Architecture,
    /// Recipe keys that the source suggests, such as its image size.
    pub(crate) defaults: Table,
}

/// A source is data, so reading it needs no trust.
pub(crate) fn read_source(name: &str, stored: Option<&Architecture>, code: &dyn ModelCode) -> Result<Source> {
    let refuse = |why: String| Error::Refused(format!("--model {name}: {why}"));
    let is_missing = reader_of(name).is_some_and(|own| !own.sources.has_prefix_of(name)) && !Path::new(name).exists();
    if let Some(why) = unsupported(name).filter(|_| is_missing && stored.is_none()) {
        return Err(refuse(format!("{why}; choose from `anybatch models`")));
    }
    let (entry, config) = (find(name, None).map_err(refuse)?.entry, stored.map(|own| own.config.as_str()));
    serde_json::from_str(&code.describe_source(&entry, name, config)?).map_err(|error| refuse(error.to_string()))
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
        return Err(untrusted("model", name));
    }
    let refuse = |why: String| Error::Refused(format!("--model {name}: {why}"));
    let Declared { name, stride, masks, nms, resize, defaults, options, open_options } =
        serde_json::from_str(&code.describe_model(name)?).map_err(|error| refuse(error.to_string()))?;
    let mut spec = find(&name, None).map_err(refuse)?;
    set_stride(&mut spec, stride).map_err(refuse)?;
    spec.task = if masks { TaskName::InstanceSegmentation } else { TaskName::Detection };
    (spec.input.resize, spec.nms.enabled) = (resize, nms);
    (spec.input.min_side, spec.input.is_fixed) = (2 * stride, resize == Resize::Stretch);
    spec.defaults.insert("options".into(), options.into());
    spec.open_keys = open_options.iter().map(|option| format!("options.{option}")).collect();
    Ok((spec, flatten(defaults)))
}

pub(crate) fn untrusted(key: &str, name: &str) -> Error {
    Error::Refused(format!(
        "the recipe's {key} is {name}, and importing it runs that code; if you trust the code, add --trust-code (in \
         Python, trust_code=True)"
    ))
}

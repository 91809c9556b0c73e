//! What the user chose: a recipe file, then flags, then `--set`, each over the last.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anybatch_core::{Error, Result};
use toml::Value;

use crate::keys::{self, Keys, flatten};
use crate::registry::{self, ModelCode, current_name};
use crate::spec::{Architecture, Spec, TaskName};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AugmentPreset {
    Default,
    Flip,
    None,
}

impl FromStr for AugmentPreset {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        match text {
            "default" => Ok(Self::Default),
            "flip" => Ok(Self::Flip),
            "none" => Ok(Self::None),
            _ => Err(format!("`{text}` is not an augmentation; choose default, flip or none")),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Choices {
    pub(crate) keys: Keys,
    pub(crate) augment: Option<AugmentPreset>,
    pub(crate) file: Option<PathBuf>,
    /// A spec that the model's name alone does not give.
    pub(crate) spec: Option<Spec>,
    /// What is known of a source, and the value of `model` that named it.
    source: Option<(String, Architecture)>,
    /// Whether the user named the model on this command. A model that a file names is data, until it is trusted.
    names_model: bool,
    /// The same, for the transform.
    names_transform: bool,
    /// Whether the file's group was its whole batch.
    has_whole_group: bool,
}

impl Choices {
    pub fn from_file(path: &Path) -> Result<Self> {
        let mut keys = keys::read(path)?;
        // These describe the file's data. A run records its own.
        keys.retain(|key, _| !["data", "more_data", "classes"].contains(&key.as_str()));
        // A group that is the whole batch stays so when the batch changes.
        let has_whole_group = keys.get("group") == keys.get("batch") && keys.remove("group").is_some();
        let architecture = Architecture::take_from(&mut keys)
            .map_err(|why| Error::Refused(format!("cannot read the recipe {}: {why}", path.display())))?;
        let source = keys.get("model").and_then(Value::as_str).map(str::to_owned).zip(architecture);
        // Under today's names, so that a later choice replaces the key by either name.
        let mut choices = Self { file: Some(path.to_owned()), source, has_whole_group, ..Self::default() };
        choices.keys = keys.into_iter().map(|(key, value)| (current_name(&key).to_owned(), value)).collect();
        Ok(choices)
    }

    /// For `anybatch.Loader`, which has no model.
    pub fn for_loader() -> Self {
        Self { spec: Some(registry::for_loader()), ..Self::default() }
    }

    /// A choice that the user makes on this command.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.names_model |= key == "model";
        self.names_transform |= key == "transform";
        self.inherit(key, value);
    }

    /// A choice that comes from a file.
    pub fn inherit(&mut self, key: &str, value: impl Into<Value>) {
        let replaced: &[&str] = match key {
            "epochs" => &["steps"],
            "steps" => &["epochs"],
            "imgsz" => &["min_size", "max_size"],
            "min_size" | "max_size" => &["imgsz"],
            _ => &[],
        };
        self.keys.retain(|other, _| !replaced.contains(&other.as_str()));
        self.keys.insert(current_name(key).to_owned(), value.into());
    }

    /// The model of an earlier run, with its architecture.
    pub fn inherit_model(&mut self, name: &str, architecture: Option<Architecture>) {
        self.inherit("model", name);
        self.source = architecture.map(|own| (name.to_owned(), own));
    }

    /// These choices, and those of `base` that they do not replace.
    pub fn over(self, mut base: Self) -> Self {
        self.augment.into_iter().for_each(|preset| base.set_augment(preset));
        self.keys.into_iter().for_each(|(key, value)| base.inherit(&key, value));
        let has_whole_group = self.has_whole_group || base.has_whole_group;
        let (file, source) = (base.file.or(self.file), self.source.or(base.source));
        Self {
            file,
            source,
            names_model: self.names_model,
            names_transform: self.names_transform,
            has_whole_group,
            ..base
        }
    }

    /// `KEY=VALUE`, where the value is TOML or a bare word.
    pub fn assign(&mut self, assignment: &str) -> Result<()> {
        let Some((key, text)) = assignment.split_once('=') else {
            return Err(Error::Refused(format!("--set {assignment} has no value; write it like augment.mosaic=0.5")));
        };
        let value = match text.trim() {
            // As Python spells them.
            word @ ("True" | "False") => (word == "True").into(),
            other => other.parse::<Value>().unwrap_or_else(|_| other.into()),
        };
        self.set(key.trim(), value);
        Ok(())
    }

    /// Imports a user's own model, or reads a source. Puts the defaults that they give under these choices.
    pub fn with_model_code(mut self, trusts_code: bool, code: &dyn ModelCode) -> Result<Self> {
        self.trust_transform(trusts_code)?;
        let name = self.text("model").unwrap_or_default().to_owned();
        // A source that this command names is read again, since it may have been edited.
        let stored = self.architecture().filter(|_| !self.names_model);
        if let Some((model, weights)) = registry::meant_by_missing_file(&name).filter(|_| stored.is_none()) {
            self.inherit("model", model);
            self.keys.entry("weights".into()).or_insert(weights.into());
            Ok(self)
        } else if registry::names_source(&name) {
            let registry::Source { name, architecture, defaults } = registry::read_source(&name, stored, code)?;
            self.inherit_model(&name, Some(architecture));
            Ok(self.over_defaults(flatten(defaults)))
        } else if registry::names_code(&name) {
            let (spec, keys) = registry::describe(&name, trusts_code || self.names_model, code)?;
            Ok(Self { spec: Some(spec), ..self.over_defaults(keys) })
        } else {
            Ok(self)
        }
    }

    /// Also makes a file's name absolute, as a recipe stores it.
    fn trust_transform(&mut self, trusts_code: bool) -> Result<()> {
        let Some(name) = self.text("transform").filter(|name| !name.is_empty()) else { return Ok(()) };
        if !trusts_code && !self.names_transform {
            return Err(registry::untrusted("transform", name));
        }
        let (place, attribute) = name.rsplit_once(':').ok_or_else(|| {
            Error::Refused(format!("--transform {name} names no object; write file.py:name or package.module:name"))
        })?;
        if let Some(file) = Path::new(place).canonicalize().ok().filter(|file| file.extension() == Some("py".as_ref()))
        {
            self.inherit("transform", format!("{}:{attribute}", file.display()));
        }
        Ok(())
    }

    fn over_defaults(mut self, keys: Keys) -> Self {
        let (mut defaults, is_tiled) = (Self::default(), self.text("tile") != Some("none") && self.has("tile"));
        let applies = |key: &str| match key {
            "group" => !self.has_whole_group,
            "imgsz" | "min_size" | "max_size" => !is_tiled,
            _ => true,
        };
        for (key, value) in keys.into_iter().filter(|(key, _)| applies(key)) {
            defaults.inherit(&key, value);
        }
        // These ask for the default, which is the model's own.
        self.augment.take_if(|preset| *preset == AugmentPreset::Default);
        self.keys.retain(|key, value| key != "optimizer" || value.as_str() != Some("auto"));
        self.over(defaults)
    }

    /// Of the chosen model, if that is a source that has been read.
    pub(crate) fn architecture(&self) -> Option<&Architecture> {
        self.source.as_ref().filter(|(name, _)| self.text("model") == Some(name)).map(|(_, own)| own)
    }

    /// Whether this model is chosen, wherever its file lies.
    pub fn has_model(&self, name: &str) -> bool {
        self.text("model").is_some_and(|own| registry::portable(own) == registry::portable(name))
    }

    /// `None` if the data is to decide.
    pub(crate) fn chosen_spec(&self) -> Option<std::result::Result<Spec, String>> {
        let name = self.keys.get("model").map(|name| name.as_str().map_or_else(|| name.to_string(), str::to_owned));
        self.spec.clone().map(Ok).or_else(|| name.map(|name| registry::find(&name, self.architecture())))
    }

    /// The chosen model's task, if a model is chosen.
    pub fn task(&self) -> Result<Option<TaskName>> {
        self.chosen_spec().transpose().map(|spec| spec.map(|spec| spec.task)).map_err(|why| self.refusal(&why))
    }

    pub(crate) fn refusal(&self, why: &str) -> Error {
        let source = self.file.as_ref().map(|file| format!(" (from {} and the flags)", file.display()));
        Error::Refused(format!("in the recipe{}: {why}", source.unwrap_or_default()))
    }

    pub fn skips_bad(&self) -> bool {
        self.keys.get("skip_bad").and_then(Value::as_bool).unwrap_or(false)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.keys.get(key).and_then(Value::as_str)
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    /// Replaces every augmentation chosen so far.
    pub fn set_augment(&mut self, preset: AugmentPreset) {
        self.keys.retain(|key, _| !key.starts_with("augment."));
        self.augment = Some(preset);
    }
}

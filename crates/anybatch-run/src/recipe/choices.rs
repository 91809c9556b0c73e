//! What the user chose: a recipe file, then flags, then `--set`, each over the last.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use toml::{Table, Value};

use super::{FORMAT_VERSION, Model};
use crate::{Error, Result};

/// Values by dotted key.
pub(super) type Keys = BTreeMap<String, Value>;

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
    pub(super) keys: Keys,
    pub(super) augment: Option<AugmentPreset>,
    pub(super) file: Option<PathBuf>,
}

pub(super) fn flatten(table: Table) -> Keys {
    let entries = table.into_iter().flat_map(|(key, value)| match value {
        Value::Table(inner) => {
            flatten(inner).into_iter().map(|(name, value)| (format!("{key}.{name}"), value)).collect()
        }
        value => vec![(key, value)],
    });
    entries.collect()
}

pub(super) fn nest(keys: Keys) -> Table {
    let mut table = Table::new();
    for (key, value) in keys {
        match key.split_once('.') {
            Some((section, name)) => {
                let section = table.entry(section).or_insert_with(|| Table::new().into());
                section.as_table_mut().map(|section| section.insert(name.to_owned(), value));
            }
            None => drop(table.insert(key, value)),
        }
    }
    table
}

pub(super) fn read_table(path: &Path) -> Result<Table> {
    let refuse = |why: String| Error::Refused(format!("cannot read the recipe {}: {why}", path.display()));
    let bytes = fs::read(path).map_err(|error| refuse(error.to_string()))?;
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| refuse("its encoding is not UTF-8; save it as UTF-8".into()))?;
    let table: Table = text.trim_start_matches('\u{feff}').parse().map_err(|error| refuse(format!("{error}")))?;
    match table.get("format_version").and_then(Value::as_integer) {
        Some(version) if version > FORMAT_VERSION.into() => Err(refuse(format!(
            "it has format version {version}, and this release reads {FORMAT_VERSION}; upgrade anybatch"
        ))),
        _ => Ok(table),
    }
}

impl Choices {
    pub fn from_file(path: &Path) -> Result<Self> {
        let mut keys = flatten(read_table(path)?);
        // These describe the file and its data. A run records its own.
        for key in ["format_version", "data", "classes"] {
            keys.remove(key);
        }
        // A group that is the whole batch stays so when the batch changes.
        if keys.get("group") == keys.get("batch") {
            keys.remove("group");
        }
        Ok(Self { keys, augment: None, file: Some(path.to_owned()) })
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        let replaced: &[&str] = match key {
            "epochs" => &["steps"],
            "steps" => &["epochs"],
            "imgsz" => &["min_size", "max_size"],
            "min_size" | "max_size" => &["imgsz"],
            _ => &[],
        };
        self.keys.retain(|other, _| !replaced.contains(&other.as_str()));
        self.keys.insert(key.to_owned(), value.into());
    }

    /// These choices, and those of `base` that they do not replace.
    pub(crate) fn over(self, mut base: Self) -> Self {
        self.augment.into_iter().for_each(|preset| base.set_augment(preset));
        self.keys.into_iter().for_each(|(key, value)| base.set(&key, value));
        base
    }

    /// `KEY=VALUE`, where the value is TOML or a bare word.
    pub fn assign(&mut self, assignment: &str) -> Result<()> {
        let Some((key, text)) = assignment.split_once('=') else {
            return Err(Error::Refused(format!("--set {assignment} has no value; write it like augment.mosaic=0.5")));
        };
        self.set(key.trim(), text.trim().parse::<Value>().unwrap_or_else(|_| text.trim().into()));
        Ok(())
    }

    /// Whether masks must be read: for the model chosen, or for choosing one.
    pub(crate) fn may_want_masks(&self) -> bool {
        self.keys.get("model").is_none_or(|name| name.clone().try_into().is_ok_and(Model::predicts_masks))
    }

    pub(crate) fn skips_bad(&self) -> bool {
        self.keys.get("skip_bad").and_then(Value::as_bool).unwrap_or(false)
    }

    pub(crate) fn weights(&self) -> Option<&str> {
        self.keys.get("weights").and_then(Value::as_str)
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    /// Whether the model takes clips, if one is chosen.
    pub(crate) fn wants_clips(&self) -> Option<bool> {
        self.keys.get("model").map(|name| name.clone().try_into().is_ok_and(|model: Model| model == Model::Tdan))
    }

    /// Replaces every augmentation chosen so far.
    pub fn set_augment(&mut self, preset: AugmentPreset) {
        self.keys.retain(|key, _| !key.starts_with("augment."));
        self.augment = Some(preset);
    }
}

//! The keys that choose what a run trains on. They are needed to read the data, and so before a recipe is complete.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anybatch_core::Result;
use serde::{Deserialize, Serialize};
use toml::Table;

use crate::check;
use crate::choices::Choices;
use crate::defaults::in_form_of;
use crate::registry;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Selection {
    /// Datasets that are merged with the first.
    pub more_data: Vec<PathBuf>,
    /// Empty if the datasets have their own validation images.
    pub val: PathBuf,
    /// Empty for all.
    pub keep_classes: Vec<String>,
    /// Each is `OLD=NEW`.
    pub rename: Vec<String>,
    pub fraction: f64,
    pub balance: bool,
}

impl Selection {
    const KEYS: [&str; 6] = ["more_data", "val", "keep_classes", "rename", "fraction", "balance"];

    /// The table may have other keys too.
    pub(crate) fn read(table: Table) -> std::result::Result<Self, String> {
        let selection: Self = table.try_into().map_err(|error| check::describe(&error))?;
        selection.fault().map_or(Ok(selection), |(key, why)| Err(format!("`{key}` {why}")))
    }

    /// A key whose value cannot be followed, and the rest of a sentence that says why.
    pub fn fault(&self) -> Option<(&'static str, String)> {
        if !(self.fraction > 0.0 && self.fraction <= 1.0) {
            return Some(("fraction", format!("is {}; it must be above 0, and at most 1", self.fraction)));
        }
        let mut new_names = HashMap::new();
        if let Some((old, _)) = self.renamings().find(|&(old, new)| *new_names.entry(old).or_insert(new) != new) {
            return Some(("rename", format!("gives `{old}` two names; keep one")));
        }
        let is_wrong =
            |rule: &&String| rule.rsplit_once('=').is_none_or(|(old, new)| old.is_empty() || new.trim().is_empty());
        let rule = self.rename.iter().find(is_wrong)?;
        Some(("rename", format!("has \"{rule}\"; write each as OLD=NEW, such as goalkeeper=player")))
    }

    /// The datasets that a command reads, with any `val` last.
    pub fn paths<'a>(&'a self, first: &'a Path) -> Vec<&'a Path> {
        let val = Some(&self.val).filter(|val| !val.as_os_str().is_empty());
        [first].into_iter().chain(self.more_data.iter().chain(val).map(PathBuf::as_path)).collect()
    }

    /// Those beside the first.
    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.more_data.iter_mut().chain([&mut self.val]).filter(|path| !path.as_os_str().is_empty())
    }

    pub fn renamings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.rename.iter().filter_map(|rule| rule.rsplit_once('='))
    }
}

impl Choices {
    pub fn selection(&self) -> Result<Selection> {
        let defaults = registry::base_defaults();
        let value = |key: &str| in_form_of(&defaults[key], key, self.keys.get(key).unwrap_or(&defaults[key]).clone());
        let table = Selection::KEYS.into_iter().map(|key| (key.to_owned(), value(key))).collect();
        Selection::read(table).map_err(|why| self.refusal(&why))
    }
}

//! The keys that choose what a run trains on. They are needed to read the data, and so before a recipe is complete.

use std::collections::HashMap;
use std::path::PathBuf;

use anybatch_core::Result;
use serde::Deserialize;

use crate::check;
use crate::choices::Choices;
use crate::defaults::in_form_of;
use crate::keys::{Keys, nest};
use crate::recipe::Recipe;
use crate::registry;

#[derive(Clone, Debug, Deserialize)]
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
    pub seed: u64,
}

impl Selection {
    const KEYS: [&str; 7] = ["more_data", "val", "keep_classes", "rename", "fraction", "balance", "seed"];

    pub(crate) fn of(chosen: &Keys) -> std::result::Result<Self, String> {
        let defaults = registry::base_defaults();
        let value = |key: &str| in_form_of(&defaults[key], key, chosen.get(key).unwrap_or(&defaults[key]).clone());
        let keys = Self::KEYS.map(|key| (key.to_owned(), value(key)));
        let selection: Self = nest(keys.into()).try_into().map_err(|error| check::describe(&error))?;
        if !(selection.fraction > 0.0 && selection.fraction <= 1.0) {
            return Err(format!("`fraction` is {}; it must be above 0, and at most 1", selection.fraction));
        }
        let mut new_names = HashMap::new();
        let mut rules = selection.renamings();
        if let Some((old, _)) = rules.find(|&(old, new)| *new_names.entry(old).or_insert(new) != new) {
            return Err(format!("`rename` gives `{old}` two names; keep one"));
        }
        drop(rules);
        let is_wrong =
            |rule: &&String| rule.rsplit_once('=').is_none_or(|(old, new)| old.is_empty() || new.trim().is_empty());
        match selection.rename.iter().find(is_wrong) {
            Some(rule) => Err(format!("`rename` has \"{rule}\"; write each as OLD=NEW, such as goalkeeper=player")),
            None => Ok(selection),
        }
    }

    pub fn renamings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.rename.iter().filter_map(|rule| rule.rsplit_once('='))
    }
}

impl Choices {
    pub fn selection(&self) -> Result<Selection> {
        Selection::of(&self.keys).map_err(|why| self.refusal(&why))
    }
}

impl Recipe {
    pub fn selection(&self) -> Selection {
        Selection::of(&self.keys()).expect("a recipe is checked when it is made")
    }
}

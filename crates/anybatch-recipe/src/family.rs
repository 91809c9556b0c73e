//! A family's spec.toml, which describes many models.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use toml::{Table, Value};

use crate::keys::merge;
use crate::spec::Spec;

/// In a model's name and in the address of its weights, this stands for its size.
const SIZE: &str = "{size}";

/// Values of `--model` that bring their own architecture, which the family's Python reads.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Sources {
    pub(crate) prefix: Option<String>,
    /// Extensions. Each has the `weights` that a built-in model's name means with it, if there is no such file.
    pub(crate) files: BTreeMap<String, String>,
    /// How `anybatch models` lists them: a name, and the keys of a model.
    listed: Table,
}

#[derive(Deserialize)]
pub(crate) struct Family {
    #[serde(default)]
    models: Table,
    /// Tables that a model or an architecture names in its `kinds`.
    #[serde(default)]
    kinds: Table,
    #[serde(default)]
    pub(crate) sources: Sources,
    /// From a part of a name to why no such model is trained.
    #[serde(default)]
    pub(crate) unsupported: BTreeMap<String, String>,
    #[serde(flatten)]
    shared: Table,
}

/// As [`merge`], but the `weights` of `own` come before those of `table`.
fn overlay(table: &mut Table, mut own: Table) {
    if let (Some(Value::Array(first)), Some(Value::Array(shared))) = (own.get_mut("weights"), table.get("weights")) {
        first.extend(shared.iter().cloned());
    }
    merge(table, own);
}

pub(crate) fn over_base(text: &str) -> Table {
    let [mut base, own] = [include_str!("base.toml"), text].map(|text| text.parse().expect("a spec is valid TOML"));
    merge(&mut base, own);
    base
}

pub(crate) fn named(name: &str, mut table: Table) -> Spec {
    table.insert("name".into(), name.into());
    table.try_into().unwrap_or_else(|error| panic!("the spec of {name} is wrong: {error}"))
}

impl Family {
    pub(crate) fn parse(text: &str) -> Self {
        over_base(text).try_into().unwrap_or_else(|error| panic!("a family's spec is wrong: {error}"))
    }

    /// The family's own keys, under those of each kind in turn.
    pub(crate) fn of_kinds(&self, kinds: &[String]) -> Result<Table, String> {
        let mut table = self.shared.clone();
        for kind in kinds {
            let own = self.kinds.get(kind).and_then(Value::as_table);
            overlay(&mut table, own.ok_or_else(|| format!("`{kind}` is no kind of this model"))?.clone());
        }
        Ok(table)
    }

    /// One for each letter of the entry's `sizes`, if it has any.
    fn specs_of(&self, pattern: &str, entry: &Value) -> Vec<Spec> {
        let mut own = entry.as_table().expect("a model is a table").clone();
        let kinds: Vec<String> = own.remove("kinds").and_then(|kinds| kinds.try_into().ok()).unwrap_or_default();
        let letters: Option<String> = own.remove("sizes").and_then(|sizes| sizes.try_into().ok());
        let sizes: Vec<_> = letters.map_or(vec![String::new()], |all| all.chars().map(String::from).collect());
        let mut table = self.of_kinds(&kinds).expect("a built-in model's kinds exist");
        overlay(&mut table, own);
        let series = pattern.replace(SIZE, &format!("{{{}}}", sizes.join(",")));
        let shared = Spec { series, ..named(pattern, table) };
        let sized = |size: &String| {
            let mut spec = Spec { name: pattern.replace(SIZE, size), ..shared.clone() };
            for url in spec.weights.iter_mut().filter_map(|weights| weights.url.as_mut()) {
                *url = url.replace("{model}", &spec.name).replace(SIZE, size);
            }
            spec
        };
        sizes.iter().map(sized).collect()
    }

    pub(crate) fn models(&self) -> impl Iterator<Item = Spec> {
        self.models.iter().flat_map(|(pattern, entry)| self.specs_of(pattern, entry))
    }

    pub(crate) fn listed_sources(&self) -> impl Iterator<Item = Spec> {
        self.sources.listed.iter().flat_map(|(name, entry)| self.specs_of(name, entry))
    }
}

impl Sources {
    pub(crate) fn has_prefix_of(&self, name: &str) -> bool {
        self.prefix.as_ref().is_some_and(|prefix| name.starts_with(prefix))
    }

    /// The entry of [`Self::files`] for this name's extension.
    pub(crate) fn weights_for(&self, name: &str) -> Option<&str> {
        self.files.get(&Path::new(name).extension()?.to_str()?.to_lowercase()).map(String::as_str)
    }
}

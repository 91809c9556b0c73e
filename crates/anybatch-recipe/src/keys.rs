//! TOML tables as values by dotted key, such as `augment.flip`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anybatch_core::{Error, Result};
use toml::{Table, Value};

/// Raised whenever a later release needs to migrate what this one writes.
pub const FORMAT_VERSION: u32 = 2;

pub(crate) type Keys = BTreeMap<String, Value>;

/// In the table's own order. A recipe has one level of sections, so a table inside a section is a value.
pub(crate) fn dotted(table: Table) -> impl Iterator<Item = (String, Value)> {
    table.into_iter().flat_map(|(key, value)| match value {
        Value::Table(section) => section.into_iter().map(|(name, value)| (format!("{key}.{name}"), value)).collect(),
        value => vec![(key, value)],
    })
}

pub(crate) fn flatten(table: Table) -> Keys {
    dotted(table).collect()
}

pub(crate) fn nest(keys: Keys) -> Table {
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

/// Tables are merged at every depth. Any other value of `over` replaces that of `base`.
pub(crate) fn merge(base: &mut Table, over: Table) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(inner)), Value::Table(other)) => merge(inner, other),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

pub(crate) fn number(value: &Value) -> Option<f64> {
    value.as_float().or(value.as_integer().map(|whole| whole as f64))
}

/// A recipe file's keys, without its format version.
pub(crate) fn read(path: &Path) -> Result<Keys> {
    let refuse = |why: String| Error::Refused(format!("cannot read the recipe {}: {why}", path.display()));
    let bytes = fs::read(path).map_err(|error| refuse(error.to_string()))?;
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| refuse("its encoding is not UTF-8; save it as UTF-8".into()))?;
    let mut table: Table = text.trim_start_matches('\u{feff}').parse().map_err(|error| refuse(format!("{error}")))?;
    match table.remove("format_version").as_ref().and_then(Value::as_integer) {
        Some(version) if version > FORMAT_VERSION.into() => Err(refuse(format!(
            "it has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade anybatch"
        ))),
        _ => Ok(flatten(table)),
    }
}

//! What the user gave the tool, by flag or by file.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use anybatch_core::{Error, Result};

/// Far more than any config, and little enough to go through at once.
const LARGEST_CONFIG: u64 = 1 << 20;
pub(crate) const DEEPEST_NESTING: usize = 24;
/// Nesting repeats a section's name for each of its keys.
const LONGEST_NAME: usize = 1000;
const LONGEST_SHOWN: usize = 100;

#[derive(Clone, Debug)]
pub(crate) struct Setting {
    pub(crate) text: String,
    /// Its name and value, as a message shows them.
    pub(crate) shown: String,
    /// `FILE:LINE`, unless it is from the command line.
    pub(crate) place: Option<String>,
}

/// By name: a flag's first spelling, or a config's keys joined by dots.
pub(crate) type Settings = BTreeMap<String, Setting>;

impl Setting {
    /// `label` is the name and whatever the tool puts between it and a value.
    pub(crate) fn new(label: &str, text: &str) -> Self {
        let mut short: String = text.chars().take(LONGEST_SHOWN).collect();
        if short.len() < text.len() {
            short += "...";
        }
        let shown = format!("{label}{short}").trim_end().replace(char::is_control, " ");
        Self { text: text.to_owned(), shown, place: None }
    }

    pub(crate) fn in_file(name: &str, text: &str, file: &Path, line: usize) -> Self {
        let label = if text.is_empty() { name.to_owned() } else { format!("{name}: ") };
        Self { place: Some(format!("{}:{line}", file.display())), ..Self::new(&label, text) }
    }
}

pub(crate) fn refusal_at(file: &Path, line: impl Display, why: impl Display) -> Error {
    Error::Refused(format!("{}:{line}: {why}", file.display()))
}

/// The name of `key` inside `sections`.
pub(crate) fn dotted(sections: &[&str], key: &str) -> std::result::Result<String, &'static str> {
    let name = [sections, &[key]].concat().join(".");
    let is_too_long = name.len() > LONGEST_NAME || sections.len() > DEEPEST_NESTING;
    if is_too_long { Err("this setting is nested too deeply, or its name is too long") } else { Ok(name) }
}

pub(crate) fn read_config(file: &Path) -> Result<String> {
    let refuse = |why: &dyn Display| Error::Refused(format!("{}: {why}; give the config's path", file.display()));
    match file.metadata() {
        Err(error) => Err(refuse(&error)),
        Ok(found) if !found.is_file() => Err(refuse(&"this is not a file")),
        Ok(found) if found.len() > LARGEST_CONFIG => Err(refuse(&"at over 1 MiB, this is too large for a config")),
        Ok(_) => anybatch_dataset::pbtxt::read_text(file).map_err(|finding| Error::Refused(finding.to_string())),
    }
}

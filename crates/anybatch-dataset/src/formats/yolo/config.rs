//! Ultralytics' `data.yaml` and Darknet's `obj.data`. Both are read as data only: `download` is never run.

use std::fmt;
use std::path::Path;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use crate::discover::locate;
use crate::io::files::has_extension;
use crate::io::text::{self, quoted};
use crate::types::draft::SplitName;
use crate::types::paths::folder_of;
use crate::types::{Finding, limits};

/// A folder or list of images, as written.
pub(super) struct Source {
    pub(super) split: SplitName,
    pub(super) written: String,
    pub(super) line: u32,
}

pub(super) struct Config {
    /// The `path` key.
    pub(super) root: Option<String>,
    pub(super) sources: Vec<Source>,
    pub(super) classes: Vec<String>,
    pub(super) has_keypoints: bool,
    pub(super) has_download: bool,
}

pub(crate) fn is_config(file: &Path) -> bool {
    let start = text::peek(file);
    let has_key = |keys: &[&str]| {
        let mut found = text::lines(&start).filter_map(|(_, line)| line.split_once([':', '=']));
        found.any(|(key, _)| keys.contains(&key.trim().trim_matches(['"', '\''])))
    };
    has_key(&["train", "val"]) && has_key(&["names", "nc"])
}

pub(super) fn read(file: &Path) -> Result<Config, Finding> {
    let contents = text::read(file)?;
    let config = if has_extension(file, &["data"]) { darknet(file, &contents) } else { ultralytics(file, &contents) }?;
    if config.sources.is_empty() {
        let remedy = "add a line such as `train: images/train`";
        return Err(Finding::error("bad-config", file, "it names no `train`, `val` or `test` images", remedy));
    }
    Ok(config)
}

pub(super) fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|class| class.to_string()).collect()
}

fn darknet(file: &Path, contents: &str) -> Result<Config, Finding> {
    let (mut sources, mut names, mut count) = (Vec::new(), None, None);
    for (line, setting) in text::lines(contents) {
        let Some((key, value)) = setting.split_once('=') else { continue };
        let uncommented = value.split(" #").next().unwrap_or(value);
        let (key, value) = (key.trim(), uncommented.trim().trim_matches(['"', '\'']));
        if let Some(split) = SplitName::of_word(key) {
            sources.push(Source { split, written: value.to_owned(), line });
        } else if key == "classes" {
            count = Some((value.to_owned(), line));
        } else if key == "names" {
            let found = locate::file(folder_of(file), value).ok_or_else(|| {
                let message = format!("the names file {} does not exist", quoted(value));
                Finding::error("missing-path", file, message, "put it beside this file").at(line)
            })?;
            names = Some(super::names::read(&found.path)?);
        }
    }
    Ok(Config { root: None, sources, classes: classes(file, names, count)?, has_keypoints: false, has_download: false })
}

#[derive(Deserialize)]
struct Yaml {
    path: Option<String>,
    train: Option<Spanned<Strings>>,
    #[serde(alias = "valid", alias = "validation")]
    val: Option<Spanned<Strings>>,
    test: Option<Spanned<Strings>>,
    names: Option<Spanned<Strings>>,
    nc: Option<Spanned<String>>,
    kpt_shape: Option<IgnoredAny>,
    download: Option<IgnoredAny>,
}

fn ultralytics(file: &Path, contents: &str) -> Result<Config, Finding> {
    fn line_of<T>(value: &Spanned<T>) -> u32 {
        value.referenced.line() as u32
    }
    let yaml: Yaml = serde_saphyr::from_str(contents).map_err(|error| {
        let line = error.location().map(|location| location.line() as u32);
        let message = format!("the YAML cannot be read: {}", error.without_snippet());
        let remedy = "correct it; indent with spaces, and put Windows paths in single quotes or none";
        Finding::error("bad-config", file, message, remedy).at(line)
    })?;

    let mut sources = Vec::new();
    for (split, paths) in SplitName::ALL.into_iter().zip([yaml.train, yaml.val, yaml.test]) {
        let Some(paths) = paths else { continue };
        let line = line_of(&paths);
        let written = paths.value.0.into_iter().filter(|written| !written.is_empty());
        sources.extend(written.map(|written| Source { split, written, line }));
    }
    let count = yaml.nc.map(|count| (count.value.clone(), line_of(&count)));
    Ok(Config {
        root: yaml.path,
        sources,
        classes: classes(file, yaml.names.map(|names| names.value.0), count)?,
        has_keypoints: yaml.kpt_shape.is_some(),
        has_download: yaml.download.is_some(),
    })
}

/// Reconciles the names with the stated count and its line. Either is enough.
fn classes(file: &Path, names: Option<Vec<String>>, count: Option<(String, u32)>) -> Result<Vec<String>, Finding> {
    let error = |message: String| {
        Finding::error("bad-config", file, message, "list every class once in `names`, as in `names: [cat, dog]`")
    };
    let names = names.filter(|names| !names.is_empty());
    let Some((written, line)) = count else { return names.ok_or_else(|| error("it names no classes".into())) };
    let count = text::number(&written).filter(|count| count.fract() == 0.0).map(|count| count as usize);
    match (names, count) {
        (Some(names), Some(count)) if names.len() == count => Ok(names),
        (None, Some(count @ 1..=limits::CLASSES)) => Ok(numbered(count)),
        (Some(names), Some(_)) => {
            Err(error(format!("the number of classes is {written}, but the number of names is {}", names.len()))
                .at(line))
        }
        _ => Err(error(format!("{} is not a number of classes", quoted(&written))).at(line)),
    }
}

/// One string, a list of them, or a map of them by index. Items keep their spelling: `no` and `007` are names.
struct Strings(Vec<String>);

impl<'de> Deserialize<'de> for Strings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StringsVisitor).map(Self)
    }
}

struct StringsVisitor;

impl<'de> Visitor<'de> for StringsVisitor {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list, or a map from 0, 1, 2...")
    }

    fn visit_str<E>(self, value: &str) -> Result<Self::Value, E> {
        Ok(vec![value.trim().to_owned()])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, name)) = map.next_entry::<String, String>()? {
            entries.push((key.parse::<usize>().ok(), name));
        }
        entries.sort();
        match (0..entries.len()).find(|&index| entries[index].0 != Some(index)) {
            Some(gap) => Err(serde::de::Error::custom(format!("classes must be numbered 0, 1, 2...; expected {gap}"))),
            None => Ok(entries.into_iter().map(|(_, name)| name).collect()),
        }
    }
}

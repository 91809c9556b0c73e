//! Ultralytics' `data.yaml` and Darknet's `obj.data`. Both are read as data only: `download` is never run.

use std::fmt;
use std::path::Path;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use super::columns::Columns;
use crate::discover::locate;
use crate::io::files::has_extension;
use crate::io::text::{self, quoted};
use crate::types::draft::SplitName;
use crate::types::paths::folder_of;
use crate::types::{Finding, limits};

/// Names, each with the number that rows use for it, in the order of the numbers.
pub(super) type Numbered = Vec<(u32, String)>;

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
    /// Empty if the file gives neither names nor a count.
    pub(super) classes: Numbered,
    /// `None` if the file does not say.
    pub(super) columns: Option<Columns>,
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

pub(super) fn read(file: &Path, findings: &mut Vec<Finding>) -> Result<Config, Finding> {
    let contents = text::read(file)?;
    if has_extension(file, &["data"]) {
        darknet(file, &contents, findings)
    } else {
        ultralytics(file, &contents, findings)
    }
}

pub(super) fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|class| class.to_string()).collect()
}

fn darknet(file: &Path, contents: &str, findings: &mut Vec<Finding>) -> Result<Config, Finding> {
    let (mut sources, mut names, mut count) = (Vec::new(), Vec::new(), None);
    for (line, setting) in text::lines(contents) {
        let Some((key, value)) = setting.split_once('=') else { continue };
        let uncommented = value.split(" #").next().unwrap_or(value);
        let (key, value) = (key.trim(), uncommented.trim().trim_matches(['"', '\'']));
        if let Some(split) = SplitName::of_word(key) {
            sources.push(Source { split, written: value.to_owned(), line });
        } else if key == "classes" {
            count = Some((value.to_owned(), line));
        } else if key == "names" {
            if let Some(found) = locate::file(folder_of(file), value) {
                names = (0..).zip(super::names::read(&found.path)?).collect();
            } else {
                let message = format!("the names file {} does not exist", quoted(value));
                findings.push(Finding::warning("missing-path", file, message, "put it beside this file").at(line));
            }
        }
    }
    Ok(Config {
        root: None,
        sources,
        classes: classes(file, names, count, findings)?,
        columns: None,
        has_download: false,
    })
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
    channels: Option<Spanned<String>>,
    task: Option<String>,
    kpt_shape: Option<IgnoredAny>,
    download: Option<IgnoredAny>,
}

fn ultralytics(file: &Path, contents: &str, findings: &mut Vec<Finding>) -> Result<Config, Finding> {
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
        let written =
            paths.value.0.into_iter().filter_map(|(_, written)| written).filter(|written| !written.is_empty());
        sources.extend(written.map(|written| Source { split, written, line }));
    }
    if let Some(channels) =
        yaml.channels.filter(|channels| text::number(&channels.value).is_some_and(|count| count > 3.0))
    {
        let count = &channels.value;
        let message = format!(
            "it has `channels: {count}`, but the models take three bands; of bands that are stored as pages, only the \
             first of {count} pages is used"
        );
        let remedy = "choose the bands with --bands, such as --bands 1,2,3";
        findings.push(Finding::warning("bands-unused", file, message, remedy).at(line_of(&channels)));
    }
    let count = yaml.nc.map(|count| (count.value.clone(), line_of(&count)));
    let names = yaml.names.map(|names| {
        let line = line_of(&names);
        numbered_names(names.value)
            .map_err(|(message, remedy)| Finding::error("bad-config", file, message, remedy).at(line))
    });
    let has_polygons = yaml.task.is_some_and(|task| ["segment", "obb"].contains(&task.as_str()));
    Ok(Config {
        root: yaml.path,
        sources,
        classes: classes(file, names.transpose()?.unwrap_or_default(), count, findings)?,
        columns: yaml.kpt_shape.map(|_| Columns::Keypoints).or(has_polygons.then_some(Columns::Polygons)),
        has_download: yaml.download.is_some(),
    })
}

/// An error has its message and its remedy.
fn numbered_names(Strings(entries): Strings) -> Result<Numbered, (String, &'static str)> {
    const SPACE: &str = "put a space after each colon, as in `0: cat`";
    let is_glued = |text: &str| text.split_once(':').is_some_and(|(number, _)| number.parse::<u32>().is_ok());
    let mut names = Vec::new();
    for (place, (key, name)) in (0..).zip(entries) {
        let id = match (key, &name) {
            (Key::Alone, Some(text)) if is_glued(text) => {
                return Err((format!("`names` is the one text {}", quoted(text)), SPACE));
            }
            (Key::Alone, Some(text)) if text.contains(',') => {
                return Ok((0..)
                    .zip(text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned))
                    .collect());
            }
            (Key::Alone | Key::InList, _) => place,
            (Key::Named(key), _) if is_glued(&key) => {
                return Err((format!("`names` has the key {}", quoted(&key)), SPACE));
            }
            (Key::Named(key), _) => key.parse().map_err(|_| {
                (
                    format!("`names` has the key {}, which is no class's number", quoted(&key)),
                    "write `0: cat`, `1: dog` and so on",
                )
            })?,
        };
        let remedy = "name it; a class that is called null needs quotes, as in 'null'";
        names.push((id, name.filter(|name| !name.is_empty()).ok_or((format!("class {id} has no name"), remedy))?));
    }
    names.sort();
    match names.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(pair) => Err((format!("class {} has two names", pair[0].0), "give each number one name")),
        None => Ok(names),
    }
}

/// Reconciles the names with the stated count and its line. Either is enough, and the names say more.
fn classes(
    file: &Path,
    names: Numbered,
    count: Option<(String, u32)>,
    findings: &mut Vec<Finding>,
) -> Result<Numbered, Finding> {
    const REMEDY: &str = "list every class once in `names`, as in `names: [cat, dog]`";
    let Some((written, line)) = count else { return Ok(names) };
    let count = text::number(&written).filter(|count| count.fract() == 0.0).map(|count| count as usize);
    match (names.last(), count) {
        (None, Some(count @ 1..=limits::CLASSES)) => Ok((0..).zip(numbered(count)).collect()),
        (None, _) | (_, None) => {
            Err(Finding::error("bad-config", file, format!("{} is not a number of classes", quoted(&written)), REMEDY)
                .at(line))
        }
        (Some((last, _)), Some(count)) => {
            if count != names.len() && count != *last as usize + 1 {
                let message = format!(
                    "the number of classes is {written}, but the number of names is {}; the names are used",
                    names.len()
                );
                findings.push(Finding::warning("config-ignored", file, message, REMEDY).at(line));
            }
            Ok(names)
        }
    }
}

/// Where one of some [`Strings`] stands.
enum Key {
    Alone,
    InList,
    Named(String),
}

/// One string, a list of them, or a map of them. Items keep their spelling: `no` and `007` are names.
struct Strings(Vec<(Key, Option<String>)>);

impl<'de> Deserialize<'de> for Strings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StringsVisitor).map(Self)
    }
}

struct StringsVisitor;

impl<'de> Visitor<'de> for StringsVisitor {
    type Value = Vec<(Key, Option<String>)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list, or a map from the classes' numbers")
    }

    fn visit_str<E>(self, value: &str) -> Result<Self::Value, E> {
        Ok(vec![(Key::Alone, Some(value.trim().to_owned()))])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).map(|item| Ok((Key::InList, item?))).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose())
            .map(|entry| entry.map(|(key, name)| (Key::Named(key), name)))
            .collect()
    }
}

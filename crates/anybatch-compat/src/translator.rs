//! Takes settings one by one, and keeps account of what became of each.
//!
//! A setting that cannot be followed is put on the list of objections, and its default stands in for it. So the work
//! goes on, and the user hears of all objections at once.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use anybatch_core::Error;
use toml::Value;

use crate::own::Own;
use crate::settings::Settings;
use crate::{Note, NoteKind, value};

const MOST_OBJECTIONS_SHOWN: usize = 30;
/// Each is compared with every known name, and a file may hold thousands.
const MOST_UNKNOWN_REFUSED: usize = 10 * MOST_OBJECTIONS_SHOWN;
/// More devices than this are a slip, and would be listed one by one.
const MOST_DEVICES: u32 = 1024;

/// A recipe key or one of `train`'s other flags, with the setting that it came from.
#[derive(Clone, Debug)]
pub(crate) struct Choice<T> {
    pub(crate) key: &'static str,
    pub(crate) value: T,
    pub(crate) source: String,
}

pub(crate) struct Translator<'a> {
    pub(crate) own: &'a Own,
    settings: Settings,
    /// The names that were asked for, whether or not they were given.
    taken: BTreeSet<String>,
    data: Vec<String>,
    pub(crate) keys: Vec<Choice<Value>>,
    /// With `_` for `-`, as keys are.
    pub(crate) flags: Vec<Choice<Vec<String>>>,
    pub(crate) notes: Vec<Note>,
    /// By setting; the first is the cause, and any other follows from it.
    objections: BTreeMap<String, String>,
}

/// A whole number is an integer, which keys of either type take. Arithmetic's last digits are dropped.
pub(crate) fn amount(number: f64) -> Value {
    let number = format!("{number:.11e}").parse().unwrap_or(number);
    if number.fract() == 0.0 && number.abs() < 1e15 { Value::Integer(number as i64) } else { number.into() }
}

pub(crate) fn has_files(folder: &Path) -> bool {
    folder.read_dir().is_ok_and(|mut entries| entries.next().is_some())
}

/// The one of `known` that `name` could be a misspelling of. A short name is allowed fewer slips.
fn meant_by<'a>(name: &str, known: &'a BTreeSet<String>) -> Option<&'a String> {
    let distance = |other: &&String| strsim::osa_distance(&name.to_lowercase(), &other.to_lowercase());
    known.iter().min_by_key(distance).filter(|other| distance(other) <= (name.len() / 3).min(2))
}

/// Reading settings.
impl<'a> Translator<'a> {
    pub(crate) fn new(settings: Settings, own: &'a Own) -> Self {
        Self {
            own,
            settings,
            taken: BTreeSet::new(),
            data: Vec::new(),
            keys: Vec::new(),
            flags: Vec::new(),
            notes: Vec::new(),
            objections: BTreeMap::new(),
        }
    }

    /// All that were given.
    pub(crate) fn names(&self) -> Vec<String> {
        self.settings.keys().cloned().collect()
    }

    /// The names that were given: this one, and those in its section.
    pub(crate) fn within(&self, name: &str) -> Vec<String> {
        let is_inside = |rest: &str| rest.is_empty() || rest.starts_with('.');
        self.settings.keys().filter(|given| given.strip_prefix(name).is_some_and(is_inside)).cloned().collect()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        !self.within(name).is_empty()
    }

    /// Whether it was given in a file, and not on the command line.
    pub(crate) fn is_in_file(&self, name: &str) -> bool {
        self.settings.get(name).is_some_and(|setting| setting.place.is_some())
    }

    /// Marks `name` as known, as an empty block of a config must be, and leaves its section to be taken key by key.
    pub(crate) fn accept(&mut self, name: &str) {
        self.taken.insert(name.to_owned());
    }

    /// Its value, even if that is `None` or empty.
    pub(crate) fn written(&mut self, name: &str) -> Option<String> {
        self.accept(name);
        self.settings.get(name).map(|setting| setting.text.clone())
    }

    pub(crate) fn text(&mut self, name: &str) -> Option<String> {
        self.written(name).filter(|text| !value::is_nothing(text)).map(|text| value::with_home(value::unquoted(&text)))
    }

    /// `wanted` completes "it must be".
    pub(crate) fn parsed<T>(&mut self, name: &str, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let parsed = parse(&self.written(name)?);
        if parsed.is_none() {
            self.refuse(name, format!("it must be {wanted}"));
        }
        parsed
    }

    pub(crate) fn number(&mut self, name: &str, default: f64) -> f64 {
        self.parsed(name, "a number", value::number).unwrap_or(default)
    }

    pub(crate) fn count(&mut self, name: &str, default: u32) -> u32 {
        self.parsed(name, "a whole number, 0 or more", value::count).unwrap_or(default)
    }

    pub(crate) fn positive(&mut self, name: &str, default: u32) -> u32 {
        self.parsed(name, "a whole number, 1 or more", |text| value::count(text).filter(|&n| n > 0)).unwrap_or(default)
    }

    pub(crate) fn device_count(&mut self, name: &str) -> u32 {
        let plausible = |text: &str| value::count(text).filter(|count| (1..=MOST_DEVICES).contains(count));
        self.parsed(name, &format!("a whole number from 1 to {MOST_DEVICES}"), plausible).unwrap_or(1)
    }

    pub(crate) fn switch(&mut self, name: &str, default: bool) -> bool {
        self.parsed(name, "True or False", value::switch).unwrap_or(default)
    }

    pub(crate) fn counts(&mut self, name: &str) -> Option<Vec<u32>> {
        self.parsed(name, "a list of whole numbers", |text| value::items(text).into_iter().map(value::count).collect())
    }

    pub(crate) fn numbers(&mut self, name: &str) -> Option<Vec<f64>> {
        self.parsed(name, "a list of numbers", |text| value::items(text).into_iter().map(value::number).collect())
    }

    /// One of `words`, in any case. The first is the default.
    pub(crate) fn word(&mut self, name: &str, words: &[&'static str]) -> &'static str {
        let find = |text: &str| words.iter().find(|word| word.eq_ignore_ascii_case(value::unquoted(text))).copied();
        self.parsed(name, &words.join(" or "), find).unwrap_or(words[0])
    }
}

/// Saying what becomes of them.
impl Translator<'_> {
    pub(crate) fn set(&mut self, key: &'static str, value: impl Into<Value>, source: &str) {
        self.keys.retain(|choice| choice.key != key);
        self.keys.push(Choice { key, value: value.into(), source: source.to_owned() });
    }

    /// For a number that means the same in both tools.
    pub(crate) fn copy(&mut self, name: &str, default: f64, key: &'static str) -> f64 {
        let number = self.number(name, default);
        self.set(key, amount(number), name);
        number
    }

    /// The learning rate is multiplied by `gamma` at each of `milestones`, which are in `unit`.
    pub(crate) fn set_milestones(&mut self, milestones: &[u32], unit: &str, gamma: f64, source: &str) {
        self.set("lr_schedule", if milestones.is_empty() { "constant" } else { "step" }, source);
        if !milestones.is_empty() {
            self.set("lr_milestones", milestones.iter().map(|at| format!("{at}{unit}")).collect::<Vec<_>>(), source);
            self.set("lr_gamma", amount(gamma), source);
        }
    }

    pub(crate) fn flag(&mut self, key: &'static str, values: impl IntoIterator<Item = impl Display>, source: &str) {
        let value = values.into_iter().map(|value| value.to_string()).collect();
        self.flags.retain(|choice| choice.key != key);
        self.flags.push(Choice { key, value, source: source.to_owned() });
    }

    /// A flag that takes no value.
    pub(crate) fn bare_flag(&mut self, key: &'static str, source: &str) {
        self.flag(key, [""; 0], source);
    }

    /// The tool's output folder, or a folder in it if the tool's own files are there.
    pub(crate) fn out(&mut self, folder: &Path, source: &str) {
        let is_theirs = has_files(folder) && !folder.join("recipe.toml").is_file();
        let own = if is_theirs { folder.join("anybatch") } else { folder.to_owned() };
        if is_theirs && !self.own.replaces("out") {
            self.note(
                NoteKind::Differs,
                source,
                format!("the folder is not empty, so the run goes into {}", own.display()),
            );
        }
        self.flag("out", [own.display()], source);
    }

    /// The run's length in the tool's own unit, `epochs` or `steps`, once the user's flags have had their say.
    pub(crate) fn length(&self, unit: &str, theirs: u32) -> u32 {
        self.own.get(unit).and_then(value::count).unwrap_or(theirs)
    }

    /// A number of loader processes. Where none is given, anybatch chooses its own.
    pub(crate) fn workers(&mut self, name: &str) {
        let parse = |text: &str| value::count(text).and_then(|count| u16::try_from(count).ok());
        if let Some(workers) = self.parsed(name, "a whole number from 0 to 65535", parse) {
            self.flag("workers", [workers], name);
        }
    }

    /// A batch that the tool cut between this many devices, each with statistics of its own.
    pub(crate) fn set_batch(&mut self, batch: u32, source: &str, devices: u32, devices_source: &str) {
        let group = batch.div_ceil(devices.max(1));
        self.set("batch", batch, source);
        self.set("group", group, source);
        if devices > batch {
            self.note(
                NoteKind::Differs,
                devices_source,
                format!("a batch of {batch} leaves some of the {devices} devices idle"),
            );
        } else if devices > 1 {
            let text = format!(
                "each of the {devices} devices had {group} images; --group {group} keeps that on any number of devices"
            );
            self.note(NoteKind::Translated, devices_source, text);
        }
    }

    pub(crate) fn set_data(&mut self, path: String, source: &str) {
        if !self.own.data.is_empty() && self.has(source) {
            self.note(NoteKind::Translated, source, "replaced by the dataset after `--`");
        }
        self.data = vec![path];
    }

    /// After [`Self::set_data`], another that is merged with it.
    pub(crate) fn add_data(&mut self, path: String) {
        self.data.push(path);
    }

    /// Those that the run will have.
    pub(crate) fn datasets(&self) -> &[String] {
        if self.own.data.is_empty() { &self.data } else { &self.own.data }
    }

    /// The first of them.
    pub(crate) fn dataset(&self) -> Option<&str> {
        self.datasets().first().map(String::as_str)
    }

    /// Takes `name`, or all of its section. Notes with the same text become one.
    pub(crate) fn note(&mut self, kind: NoteKind, name: &str, text: impl Into<String>) {
        let text = text.into();
        let given = self.within(name);
        let shown = match (self.settings.get(name), &given[..]) {
            (Some(setting), [_]) if setting.place.is_none() => setting.shown.clone(),
            (Some(_), [_]) | (None, []) => name.to_owned(),
            _ => format!("{name}.*"),
        };
        self.taken.extend(given);
        match self.notes.iter_mut().find(|note| note.kind == kind && note.text == text) {
            Some(note) if note.settings.contains(&shown) => {}
            Some(note) => note.settings.push(shown),
            None => self.notes.push(Note { kind, settings: vec![shown], text }),
        }
    }

    /// Notes those of `names`, which are separated by spaces, that were given.
    pub(crate) fn note_any(&mut self, kind: NoteKind, section: &str, names: &str, text: &str) {
        for name in names.split_whitespace().map(|name| format!("{section}{name}")) {
            if self.has(&name) {
                self.note(kind, &name, text);
            }
            self.taken.insert(name);
        }
    }

    pub(crate) fn unneeded(&mut self, names: &str, why: &str) {
        self.note_any(NoteKind::Unneeded, "", names, why);
    }

    /// Takes `name`, or all of its section. `why` ends with the remedy.
    pub(crate) fn refuse(&mut self, name: &str, why: impl Display) {
        let given = self.within(name);
        let place = given.first().and_then(|first| self.settings[first].place.as_ref());
        let shown = self.settings.get(name).map_or(name, |setting| &setting.shown);
        let objection = format!("{shown}{}: {why}", place.map(|place| format!(" ({place})")).unwrap_or_default());
        self.taken.extend(given);
        self.objections.entry(name.to_owned()).or_insert(objection);
    }

    /// For something that anybatch does in one way, which is the tool's default.
    pub(crate) fn only(&mut self, name: &str, wanted: &str, why: &str) {
        if self.written(name).is_some_and(|text| !value::means(&text, wanted)) {
            self.refuse(name, format!("{why}; leave it at {wanted}"));
        }
    }

    /// Objects to every setting that nothing took.
    pub(crate) fn refuse_the_rest(&mut self) {
        let known = self.taken.clone();
        let unknown = self.settings.keys().filter(|name| !known.contains(*name));
        let rest: Vec<_> = unknown.take(MOST_UNKNOWN_REFUSED).cloned().collect();
        for name in rest {
            let remedy = match meant_by(&name, &known) {
                Some(other) => format!("did you mean {other}?"),
                None if name.starts_with('-') => "remove it, or if it is anybatch's own, put it after `--`".into(),
                None => "remove it".into(),
            };
            self.refuse(&name, format!("anybatch knows no such setting; {remedy}"));
        }
    }

    /// The objections so far, if there are any.
    pub(crate) fn verdict(&self) -> Result<(), Error> {
        let mut lines: Vec<_> = self.objections.values().take(MOST_OBJECTIONS_SHOWN).cloned().collect();
        if self.objections.len() > lines.len() {
            lines.push("and more".into());
        }
        match &lines[..] {
            [] => Ok(()),
            [only] => Err(Error::Refused(only.clone())),
            _ => Err(Error::Refused(format!("these settings cannot be translated:\n  {}", lines.join("\n  ")))),
        }
    }
}

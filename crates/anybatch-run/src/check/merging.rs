//! Several datasets as one, with the classes that a user has chosen.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anybatch_core::{Error, Result};
use anybatch_dataset::{Dataset, Finding, Format, Object, Role, Sample, Split, counted};
use anybatch_recipe::Selection;
use serde::Serialize;

/// As the old name of `--rename`, it stands for every class that has no rule of its own.
const EVERY_CLASS: &str = "*";
const MOST_NAMES_SHOWN: usize = 20;

/// The counts after one dataset or one choice.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Counts {
    pub(crate) after: String,
    pub(crate) classes: usize,
    pub(crate) train_images: usize,
    pub(crate) train_objects: usize,
    pub(crate) val_images: usize,
    pub(crate) val_objects: usize,
}

impl Counts {
    pub(crate) fn of(after: impl Into<String>, Dataset { classes, train, val, .. }: &Dataset) -> Self {
        let [train_objects, val_objects] =
            [train, val].map(|split| split.objects().iter().filter(|object| object.role != Role::Ignored).count());
        let (train_images, val_images) = (train.len(), val.len());
        Self { after: after.into(), classes: classes.len(), train_images, train_objects, val_images, val_objects }
    }
}

pub(crate) struct Merged {
    /// Its `warnings` are those of merging.
    pub(crate) dataset: Dataset,
    pub(crate) formats: String,
    pub(crate) counts: Vec<Counts>,
}

/// Adds the images to `into`. `numbers` has each class's new number, or `None` if its objects are left out.
fn append(into: &mut Split, from: &Split, numbers: &[Option<u32>]) {
    for sample in from.samples() {
        let number =
            |object: &Object| if object.role == Role::Ignored { Some(0) } else { numbers[object.class as usize] };
        let kept =
            || sample.objects.iter().enumerate().filter_map(|(index, object)| Some((index, object, number(object)?)));
        let objects: Vec<_> = kept().map(|(_, object, class)| Object { class, ..*object }).collect();
        let masks: Vec<_> = kept().filter_map(|(index, ..)| sample.masks.get(index).cloned()).collect();
        into.push(Sample { objects: &objects, masks: &masks, ..sample });
    }
}

/// The numbers of `names` in `classes`, which gains those that it lacks.
fn numbers_in<'a>(classes: &mut Vec<String>, names: impl Iterator<Item = Option<&'a str>>) -> Vec<Option<u32>> {
    let mut known: HashMap<_, _> = classes.iter().cloned().zip(0..).collect();
    let number = |name: &str| {
        *known.entry(name.to_owned()).or_insert_with(|| {
            classes.push(name.to_owned());
            classes.len() as u32 - 1
        })
    };
    names.scan(number, |number, name| Some(name.map(number))).collect()
}

fn simplified(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// `is_val` if only its validation images are wanted, in place of those so far.
fn join(merged: &mut Dataset, mut other: Dataset, path: &Path, is_val: bool) -> Result<()> {
    if (merged.format == Format::Frames) != (other.format == Format::Frames) {
        return Err(Error::Refused(format!(
            "{} cannot be merged, since only one of the datasets has clips of video; leave one out",
            path.display()
        )));
    }
    let numbers = numbers_in(&mut merged.classes, other.classes.iter().map(|name| Some(name.as_str())));
    if is_val {
        let pieces = other.splits().into_iter().map(|(_, split)| split).filter(|split| !split.is_empty());
        let val = match pieces.collect::<Vec<_>>()[..] {
            [only] => only,
            _ if !other.val.is_empty() => &other.val,
            _ => {
                return Err(Error::Refused(format!(
                    "--val {} has several splits, and none is val; name one split's labels",
                    path.display()
                )));
            }
        };
        merged.val = Split::default();
        append(&mut merged.val, val, &numbers);
    } else {
        for (into, from) in
            [(&mut merged.train, &other.train), (&mut merged.val, &other.val), (&mut merged.test, &other.test)]
        {
            append(into, from, &numbers);
        }
    }
    merged.folders.append(&mut other.folders);
    Ok(())
}

/// A message and its remedy.
fn unknown_name(classes: &[String], selection: &Selection) -> Option<(String, String)> {
    let is_class = |name: &str| classes.iter().any(|class| class == name);
    let renamed = selection.renamings().map(|(old, _)| old).find(|old| *old != EVERY_CLASS && !is_class(old));
    let kept = selection
        .keep_classes
        .iter()
        .find(|name| !is_class(name) && selection.renamings().all(|(_, new)| new != *name));
    let (flag, name) = renamed.map(|name| ("--rename", name)).or(kept.map(|name| ("--keep-classes", name.as_str())))?;
    let remedy = match classes.iter().find(|class| simplified(class) == simplified(name)) {
        Some(alike) => format!("did you mean `{alike}`?"),
        None if name.contains('/') && Path::new(name).exists() => "put datasets before the flags".into(),
        None if classes.len() > MOST_NAMES_SHOWN => "`anybatch check DATA --json` lists the names".into(),
        None => format!("give names, with spaces between them, from {}", classes.join(", ")),
    };
    Some((format!("{flag}: the data has no class `{name}`"), remedy))
}

/// Each class gets the name that `name_of` gives, and those of one name become one. `None` leaves its objects out.
fn reclassify<'a>(dataset: &mut Dataset, name_of: impl Fn(&str) -> Option<&'a str>) {
    let old = std::mem::take(&mut dataset.classes);
    let numbers = numbers_in(
        &mut dataset.classes,
        old.iter().map(|name| name_of(name).map(|new| if new.is_empty() { name } else { new })),
    );
    for split in [&mut dataset.train, &mut dataset.val, &mut dataset.test] {
        let from = std::mem::take(split);
        append(split, &from, &numbers);
    }
}

/// Names that merging keeps apart, although they seem to mean one class; and validation classes that nothing teaches.
fn doubts(dataset: &Dataset, path: &Path, has_val: bool) -> Vec<Finding> {
    let (mut seen, mut findings) = (HashMap::new(), Vec::new());
    for name in &dataset.classes {
        if let Some(other) = seen.insert(simplified(name), name) {
            let message = format!("`{other}` and `{name}` are two classes, since datasets are merged by exact names");
            findings.push(Finding::warning(
                "class-lookalike",
                path,
                message,
                format!("if they are one, pass --rename '{name}={other}'"),
            ));
        }
    }
    let [train, val] = [&dataset.train, &dataset.val].map(|split| split.objects_by_class(dataset.classes.len()));
    let untrained = (0..train.len()).filter(|&class| has_val && train[class] == 0 && val[class] > 0);
    let names: Vec<_> = untrained.take(MOST_NAMES_SHOWN).map(|class| format!("`{}`", dataset.classes[class])).collect();
    if !names.is_empty() {
        let message = format!("--val has objects of {}, and the training images have none", names.join(", "));
        findings.push(Finding::warning("class-untrained", path, message, "use --rename or --keep-classes"));
    }
    findings
}

/// Each dataset was checked by itself, so this finds the files that one dataset trains on and another scores.
fn overlap(dataset: &Dataset) -> Option<Finding> {
    let name = |sample: Sample<'_>| (sample.path.canonicalize().ok(), sample.record.map(|record| record.number));
    let trained_on: HashSet<_> = dataset.train.samples().map(name).filter(|(path, _)| path.is_some()).collect();
    let shared: Vec<_> = dataset.val.samples().filter(|&sample| trained_on.contains(&name(sample))).collect();
    let message = format!("after merging, val shares {} with train", counted(shared.len(), "image"));
    let remedy = "keep each image in one split, or scores on val will be too high";
    Some(Finding::warning("split-overlap", shared.first()?.path, message, remedy))
}

/// `datasets` are those of [`Selection::paths`]. Unless the choices must suit them (`is_strict`), a name that they lack is no
/// error, since a run may be scored on data with fewer classes.
pub(crate) fn merge(datasets: Vec<Dataset>, first: &Path, selection: &Selection, is_strict: bool) -> Result<Merged> {
    let (paths, mut formats) = (selection.paths(first), Vec::new());
    for format in datasets.iter().map(|own| own.format.to_string()) {
        formats.extend((!formats.contains(&format)).then_some(format));
    }
    let mut datasets = datasets.into_iter();
    let mut dataset = Dataset { warnings: Vec::new(), ..datasets.next().expect("there is a dataset") };
    let mut counts = vec![Counts::of(first.display().to_string(), &dataset)];
    for (number, (other, path)) in datasets.zip(&paths[1..]).enumerate() {
        let is_val = number == selection.more_data.len();
        join(&mut dataset, other, path, is_val)?;
        counts.push(Counts::of(format!("{} {}", if is_val { "--val" } else { "+" }, path.display()), &dataset));
    }
    let unknown = unknown_name(&dataset.classes, selection);
    if let Some(fault) = unknown.as_ref().filter(|_| is_strict) {
        return Err(Error::Refused(format!("{}; {}", fault.0, fault.1)));
    }
    let rules: HashMap<_, _> = selection.renamings().collect();
    let new_name = |name: &str| rules.get(name).or(rules.get(EVERY_CLASS)).copied().unwrap_or_default();
    if !selection.keep_classes.is_empty() {
        let is_kept = |name: &str| selection.keep_classes.iter().any(|kept| kept == name || kept == new_name(name));
        reclassify(&mut dataset, |name| is_kept(name).then_some(""));
        counts.push(Counts::of("--keep-classes", &dataset));
    }
    if !rules.is_empty() {
        reclassify(&mut dataset, |name| Some(new_name(name)));
        counts.push(Counts::of("--rename", &dataset));
    }
    if paths.len() > 1 {
        dataset.warnings = doubts(&dataset, first, paths.len() > 1 + selection.more_data.len());
        dataset.warnings.extend(overlap(&dataset));
    }
    if let Some((message, _)) = unknown.filter(|_| !selection.keep_classes.is_empty()) {
        let message = format!("the run's {message}, and objects of other classes are background");
        dataset.warnings.push(Finding::warning("class-unlisted", first, message, "use the run's class names"));
    }
    Ok(Merged { dataset, formats: formats.join(" + "), counts })
}

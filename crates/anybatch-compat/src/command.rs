//! From what a translator chose to the shortest command that says it.

use std::path::Path;

use anybatch_core::{Error, Result};
use anybatch_recipe::{Choices, Facts, Holds, Recipe};
use toml::Value;

use crate::own::{FLAGGED_KEYS, Own};
use crate::translator::{Choice, Translator};
use crate::{NoteKind, Translation, value};

/// Printed even where they are anybatch's defaults.
const HEADLINES: [&str; 8] = ["model", "weights", "imgsz", "batch", "group", "epochs", "steps", "lr"];

pub(crate) fn assemble(mut translator: Translator<'_>) -> Result<Translation> {
    translator.refuse_the_rest();
    give_way(&mut translator);
    let checked = check(&mut translator);
    // Objections to the tool's settings come first, since what else the recipe refuses may follow from them.
    translator.verdict()?;
    let wanted = checked?;
    if translator.datasets().is_empty() {
        return Err(Error::Refused("no dataset is given; add `-- DATA`".into()));
    }
    let as_operand = |data: &String| if data.starts_with('-') { format!("./{data}") } else { data.clone() };
    let mut arguments: Vec<_> = translator.datasets().iter().map(as_operand).collect();

    let Translator { own, mut keys, flags, mut notes, .. } = translator;
    drop_defaults(&mut keys, own, &wanted);
    keys.sort_by_key(|choice| FLAGGED_KEYS.iter().position(|key| *key == choice.key).unwrap_or(usize::MAX));
    arguments.extend(keys.iter().flat_map(flag_for_key));
    arguments.extend(flags.into_iter().flat_map(|choice| flag(choice.key, choice.value)));
    arguments.extend(own.words.iter().cloned());
    notes.sort_by_key(|note| note.kind);
    Ok(Translation { arguments, notes })
}

/// Drops each key, but for the headlines, without which the recipes are still those `wanted`.
fn drop_defaults(keys: &mut Vec<Choice<Value>>, own: &Own, wanted: &[Recipe; 2]) {
    for index in (0..keys.len()).rev() {
        let choice = keys.remove(index);
        if HEADLINES.contains(&choice.key) || !recipes(keys, own).is_ok_and(|without| without == *wanted) {
            keys.insert(index, choice);
        }
    }
}

/// The key's own flag, or else `--set`.
fn flag_for_key(choice: &Choice<Value>) -> Vec<String> {
    let Choice { key, value, .. } = choice;
    match value {
        _ if !FLAGGED_KEYS.contains(key) => flag("set", vec![format!("{key}={}", bare(value))]),
        Value::Boolean(true) => flag(key, Vec::new()),
        Value::Array(items) => flag(key, items.iter().map(bare).collect()),
        _ => flag(key, vec![bare(value)]),
    }
}

/// As a command line takes it: a string has no quotes, and a list no spaces between its items.
fn bare(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Float(number) => number.to_string(),
        Value::Array(items) => format!("[{}]", items.iter().map(Value::to_string).collect::<Vec<_>>().join(",")),
        _ => value.to_string(),
    }
}

fn flag(key: &str, values: Vec<String>) -> Vec<String> {
    let name = format!("--{}", key.replace('_', "-"));
    match &values[..] {
        [only] if only.starts_with('-') => vec![format!("{name}={only}")],
        _ => [vec![name], values].concat(),
    }
}

/// Drops what the user's own flags replace.
fn give_way(translator: &mut Translator<'_>) {
    let own = translator.own;
    let own_batch = own.get("batch").and_then(value::count).map(i64::from);
    let outgrows_batch = |choice: &Choice<Value>| {
        choice.key == "group" && own_batch.is_some_and(|batch| choice.value.as_integer() > Some(batch))
    };
    let keys = translator.keys.extract_if(.., |choice| own.replaces(choice.key) || outgrows_batch(choice));
    let flags = translator.flags.extract_if(.., |choice| own.replaces(choice.key));
    let replaced: Vec<_> = keys.map(|choice| choice.source).chain(flags.map(|choice| choice.source)).collect();
    for source in replaced {
        if translator.has(&source) {
            translator.note(NoteKind::Translated, &source, "overridden after `--`");
        }
    }
}

/// Objects to each setting whose value the recipe refuses.
fn check(translator: &mut Translator<'_>) -> Result<[Recipe; 2]> {
    loop {
        let error = match recipes(&translator.keys, translator.own) {
            Err(error) => error.to_string(),
            recipes => return recipes,
        };
        // The recipe's refusals quote the key at fault first.
        let named = error.split('`').nth(1);
        let Some(index) = translator.keys.iter().position(|choice| Some(choice.key) == named) else {
            return Err(Error::Refused(error));
        };
        let source = translator.keys.remove(index).source;
        translator.refuse(&source, error);
    }
}

/// For the smallest dataset on a CPU, and for a huge one on a GPU. A default that is right for both is right between.
fn recipes(keys: &[Choice<Value>], own: &Own) -> Result<[Recipe; 2]> {
    let mut choices = Choices::default();
    if let Some(preset) = own.get("augment") {
        choices.set_augment(preset.parse().map_err(Error::Refused)?);
    }
    for choice in keys {
        choices.set(choice.key, choice.value.clone());
    }
    own.assignments().try_for_each(|assignment| choices.assign(&assignment))?;
    let resolve = |classes: usize, train_images: usize, on_gpu: bool| {
        let classes = &vec![String::new(); classes];
        let holds = Holds::ClipsWithSmallFrames;
        choices.resolve(&Facts { data: Path::new(""), classes, train_images, holds, on_gpu })
    };
    Ok([resolve(1, 1, false)?, resolve(2, 10_000_000, true)?])
}

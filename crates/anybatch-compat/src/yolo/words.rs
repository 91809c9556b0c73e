//! `[TASK] MODE KEY=VALUE...`, over the settings of the file that `cfg=` names.

use std::path::Path;

use anybatch_core::{Error, Result};

use crate::settings::{Setting, Settings};
use crate::{value, yaml};

const TASKS: [&str; 7] = ["detect", "segment", "semantic", "depth", "classify", "pose", "obb"];
const MODES: [&str; 6] = ["train", "val", "predict", "export", "track", "benchmark"];

/// Joins what the shell cut at the spaces of `epochs = 3` and `imgsz=[640, 480]`.
fn rejoined(words: &[String]) -> Vec<String> {
    let mut joined = Vec::<String>::new();
    for word in words {
        let goes_on = |last: &String| {
            let is_open = last.matches(['[', '(']).count() > last.matches([']', ')']).count();
            word.starts_with('=') || ((last.ends_with('=') || is_open) && !word.contains('='))
        };
        match joined.last_mut() {
            Some(last) if goes_on(last) => last.push_str(word),
            _ => joined.push(word.clone()),
        }
    }
    joined
}

pub(super) fn read(words: &[String]) -> Result<Settings> {
    let mut settings = Settings::new();
    for word in rejoined(words) {
        let bare = word.trim_start_matches("--").trim_end_matches(',');
        let (name, text) = match bare.split_once('=') {
            Some((name, text)) => (name.trim(), text),
            None if TASKS.contains(&bare) => ("task", bare),
            None if MODES.contains(&bare) => ("mode", bare),
            None if word.starts_with('-') || ["data", "model", "cfg", "project", "name"].contains(&bare) => {
                let remedy = "write KEY=VALUE, and put anybatch's own flags after `--`";
                return Err(Error::Refused(format!("`{word}` has no value; {remedy}")));
            }
            None => {
                settings.insert(bare.to_owned(), Setting { text: "True".into(), ..Setting::new(bare, "") });
                continue;
            }
        };
        settings.insert(name.to_owned(), Setting::new(&format!("{name}="), text));
    }
    let Some(file) = settings.remove("cfg").filter(|file| !value::is_nothing(&file.text)) else { return Ok(settings) };
    let mut stored = yaml::read(Path::new(value::unquoted(&file.text)))?;
    // A run's args.yaml names the file whose settings it already holds.
    stored.remove("cfg");
    stored.extend(settings);
    Ok(stored)
}

//! The user's own arguments for `anybatch train`. They are passed on as they are, and read only to see what they replace.

use std::collections::BTreeMap;

use anybatch_core::{Error, Result};

use crate::flags::{is_flag, split_attached};
use crate::value;

/// The keys that have a flag of their own, in the order in which they are printed.
pub(crate) const FLAGGED_KEYS: [&str; 24] = [
    "model",
    "backbone",
    "weights",
    "imgsz",
    "min_size",
    "max_size",
    "batch",
    "group",
    "epochs",
    "steps",
    "patience",
    "optimizer",
    "lr",
    "lr_schedule",
    "warmup",
    "weight_decay",
    "freeze",
    "seed",
    "precision",
    "keep_classes",
    "rename",
    "fraction",
    "balance",
    "tile",
];
/// The flags that take no value.
const SWITCHES: [&str; 8] = ["balance", "tile_whole", "trust_code", "resume", "no_cache", "skip_bad", "help", "h"];
/// The flags that take every word up to the next flag.
const LISTS: [&str; 6] = ["keep_classes", "rename", "devices", "memory", "min_size", "freeze"];

#[derive(Debug, Default)]
pub(crate) struct Own {
    pub(crate) data: Vec<String>,
    /// All but the datasets.
    pub(crate) words: Vec<String>,
    /// By recipe key, or by flag with `_` for `-`. A key's value is as `--set` takes it.
    values: BTreeMap<String, String>,
    /// The keys that `--set` gave.
    pub(crate) assigned: Vec<String>,
}

/// The flag's main spelling, with `_` for `-`.
fn name_of(flag: &str) -> Result<String> {
    match flag.trim_start_matches('-') {
        "batch-size" => Ok("batch".into()),
        "device" | "gpu-devices" => Ok("devices".into()),
        "recipe" => Err(Error::Refused(
            "every translated flag would override --recipe; give its keys with --set KEY=VALUE".into(),
        )),
        name => Ok(name.replace('-', "_")),
    }
}

impl Own {
    pub(crate) fn read(words: &[String]) -> Result<Self> {
        let mut own = Self::default();
        let mut words = words.iter().peekable();
        while let Some(word) = words.next() {
            if !is_flag(word) {
                own.data.push(word.clone());
                continue;
            }
            own.words.push(word.clone());
            let (flag, attached) = split_attached(word);
            let name = name_of(flag)?;
            let takes_words = attached.is_none() && !SWITCHES.contains(&name.as_str());
            let mut values = Vec::from_iter(attached);
            while takes_words && (values.is_empty() || LISTS.contains(&name.as_str())) {
                let Some(next) = words.next_if(|next| !is_flag(next)) else { break };
                own.words.push(next.clone());
                values.push(next);
            }
            own.record(name, values.join(","));
        }
        Ok(own)
    }

    fn record(&mut self, name: String, text: String) {
        match (name.as_str(), text.split_once('=')) {
            ("set", Some((key, text))) => {
                self.assigned.push(key.trim().to_owned());
                self.values.insert(key.trim().to_owned(), text.trim().to_owned())
            }
            ("balance", _) => self.values.insert(name, "true".into()),
            ("min_size", _) => self.values.insert(name, format!("[{text}]")),
            // A flag takes `.01`, and TOML does not.
            ("lr" | "weight_decay", _) => {
                self.values.insert(name, value::number(&text).map_or(text, |x| x.to_string()))
            }
            _ => self.values.insert(name, text),
        };
    }

    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(|text| value::unquoted(text))
    }

    /// Whether it names a backbone other than Detectron2's own.
    pub(crate) fn has_other_backbone(&self) -> bool {
        self.get("backbone").is_some_and(|name| name != "resnet50")
    }

    /// Whether a translated key or flag has to give way.
    pub(crate) fn replaces(&self, key: &str) -> bool {
        let rivals: &[&str] = match key {
            "epochs" | "steps" => &["epochs", "steps"],
            "imgsz" => &["imgsz", "min_size", "max_size", "tile"],
            "min_size" | "max_size" => &["imgsz", "tile", key],
            "clip_tensor_norm" => &["clip_norm", key],
            // No detector is published on another backbone.
            "weights" if self.has_other_backbone() => return true,
            _ if key.starts_with("augment.") => &["augment", key],
            _ => &[key],
        };
        rivals.iter().any(|rival| self.values.contains_key(*rival))
    }

    /// What it says of the recipe, as `KEY=VALUE`.
    pub(crate) fn assignments(&self) -> impl Iterator<Item = String> {
        let is_key = |(key, _): &(&String, _)| FLAGGED_KEYS.contains(&key.as_str()) || self.assigned.contains(key);
        self.values.iter().filter(is_key).map(|(key, text)| format!("{key}={text}"))
    }
}

//! The keywords of `anybatch.train`, as a job's arguments.
//!
//! They come as one JSON object, in which a keyword that was not given is missing. Workers get the same text.

use std::fmt::Display;
use std::str::FromStr;

use anybatch_core::{Error, Result};
use serde_json::{Map, Value};

use crate::arguments::{
    CHECKPOINT_EVERY, EVAL_EVERY, MachineArgs, PixelArgs, RecipeArgs, SelectionArgs, StepArgs, TileArgs, TrainArgs,
};

/// Pairs of keywords that exclude each other.
const RIVALS: [(&str, &str); 3] = [("epochs", "steps"), ("imgsz", "min_size"), ("imgsz", "max_size")];

/// Each is taken out as it is read.
struct Keywords(Map<String, Value>);

/// A number may be given as text, and text as a number.
fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn parse<T: FromStr<Err: Display>>(name: &str, text: &str) -> Result<T> {
    text.parse().map_err(|why| Error::Refused(format!("{name}={text} is not valid: {why}")))
}

impl Keywords {
    fn one<T: FromStr<Err: Display>>(&mut self, name: &str) -> Result<Option<T>> {
        self.0.remove(name).map(|value| parse(name, &text_of(&value))).transpose()
    }

    fn one_or<T: FromStr<Err: Display>>(&mut self, name: &str, default: &str) -> Result<T> {
        self.one(name)?.map_or_else(|| parse(name, default), Ok)
    }

    /// A list, one value, or values between commas. An empty list is as if none were given.
    fn list<T: FromStr<Err: Display>>(&mut self, name: &str) -> Result<Option<Vec<T>>> {
        let value = self.0.remove(name);
        let items = value.as_ref().map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
        let text = items.filter(|items| !items.is_empty()).map(|items| items.iter().map(text_of).collect::<Vec<_>>());
        text.map(|texts| texts.join(",").split(',').map(|text| parse(name, text)).collect()).transpose()
    }

    /// A list or one value, each taken whole.
    fn texts(&mut self, name: &str) -> Option<Vec<String>> {
        self.0.remove(name).map(|value| {
            value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice).iter().map(text_of).collect()
        })
    }

    fn is_on(&mut self, name: &str) -> Result<bool> {
        self.one_or(name, "false")
    }

    fn recipe(&mut self) -> Result<RecipeArgs> {
        let entry = |(key, value): (String, Value)| match toml::Value::try_from(&value) {
            Ok(value) => Ok((key, value)),
            Err(_) => Err(Error::Refused(format!("set: `{key}` is {value}, which a recipe cannot hold"))),
        };
        let keys = match self.0.remove("set") {
            None => Vec::new(),
            Some(Value::Object(keys)) => keys.into_iter().map(entry).collect::<Result<_>>()?,
            Some(other) => return Err(Error::Refused(format!("set is {other}; give a dict, such as {{\"lr\": 0.5}}"))),
        };
        Ok(RecipeArgs {
            model: self.one("model")?,
            backbone: self.one("backbone")?,
            weights: self.one("weights")?,
            batch: self.one("batch")?,
            group: self.one("group")?,
            imgsz: self.list::<String>("imgsz")?.map(|sides| sides.join("x")),
            min_size: self.list("min_size")?,
            max_size: self.one("max_size")?,
            epochs: self.one("epochs")?,
            steps: self.one("steps")?,
            patience: self.one("patience")?,
            lr: self.one("lr")?,
            lr_schedule: self.one("lr_schedule")?,
            warmup: self.one("warmup")?,
            optimizer: self.one("optimizer")?,
            weight_decay: self.one("weight_decay")?,
            freeze: self.list("freeze")?,
            seed: self.one("seed")?,
            augment: self.one("augment")?,
            precision: self.one("precision")?,
            skip_bad: self.is_on("skip_bad")?,
            pixels: PixelArgs {
                levels: self.list::<String>("levels")?.map(|ends| ends.join(":")),
                bands: self.list("bands")?,
            },
            train_on: self.list("train_on")?,
            selection: SelectionArgs {
                val: self.one("val")?,
                keep_classes: self.texts("keep_classes"),
                rename: self.texts("rename"),
                fraction: self.one("fraction")?,
                balance: self.is_on("balance")?,
            },
            tiles: TileArgs {
                tile: self.list::<String>("tile")?.map(|sides| sides.join("x")),
                tile_overlap: self.one("tile_overlap")?,
                tile_whole: self.is_on("tile_whole")?,
            },
            transform: self.one("transform")?,
            recipe: self.one("recipe")?,
            set: Vec::new(),
            keys,
        })
    }
}

pub(crate) fn train_arguments(json: &str) -> Result<TrainArgs> {
    let mut given = Keywords(serde_json::from_str(json).map_err(|error| Error::Refused(error.to_string()))?);
    for (one, other) in RIVALS {
        if given.0.contains_key(one) && given.0.contains_key(other) {
            return Err(Error::Refused(format!("{one} cannot be used with {other}; give one of them")));
        }
    }
    let arguments = TrainArgs {
        data: given.texts("data").unwrap_or(vec![String::new()]).into_iter().map(Into::into).collect(),
        out: given.one("out")?,
        eval_every: given.one_or("eval_every", EVAL_EVERY)?,
        checkpoint_every: given.one_or("checkpoint_every", CHECKPOINT_EVERY)?,
        resume: given.is_on("resume")?,
        trust_code: given.is_on("trust_code")?,
        recipe: given.recipe()?,
        machine: MachineArgs {
            devices: given.list("devices")?.unwrap_or_default(),
            memory: given.list("memory")?.unwrap_or_default(),
            workers: given.one("workers")?,
        },
        step: StepArgs {
            host_memory: given.one("host_memory")?,
            strategy: given.one_or("strategy", "auto")?,
            micro_batch: given.one("micro_batch")?,
            page_dir: given.one("page_dir")?,
            no_cache: given.is_on("no_cache")?,
        },
    };
    given.0.keys().next().map_or(Ok(arguments), |name| Err(Error::Refused(format!("train has no keyword `{name}`"))))
}

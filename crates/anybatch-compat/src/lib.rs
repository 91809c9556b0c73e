//! Another tool's command, as the arguments of `anybatch train`. `docs/from` has a page for each tool.
//!
//! ```
//! use anybatch_compat::{Tool, translate};
//!
//! let theirs = ["--batch-size", "64", "--train-set", "clips", "--gpu", "0,1"].map(String::from);
//! let ours = ["--devices", "cpu"].map(String::from);
//! let translation = translate("tdan".parse::<Tool>()?, &theirs, &ours)?;
//! assert!(translation.command_line().starts_with("anybatch train clips --model tdan"));
//! assert!(translation.arguments.windows(2).any(|pair| pair == ["--group", "32"]));
//! assert!(translation.notes[0].to_string().starts_with("--gpu 0,1: "));
//! # Ok::<(), anybatch_core::Error>(())
//! ```
//!
//! A tool's module reads its flags and files into `settings`, and takes each through a `translator`: into a recipe key
//! or a flag, into a note, or into a refusal. One that nothing took is refused, so none can be dropped unseen. `command`
//! then lays the user's own flags over the result, and has the recipe check it. Files are only read, and never run.

mod command;
mod detectron2;
mod flags;
mod note;
mod own;
mod settings;
mod ssd;
mod tdan;
mod tf;
mod translator;
mod value;
mod yaml;
mod yolo;

use std::fmt;
use std::str::FromStr;

use anybatch_core::{Error, Result};

pub use crate::note::{Note, NoteKind};
use crate::own::Own;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    /// pytorch-ssd's `train_ssd.py`.
    TrainSsd,
    /// Ultralytics' `yolo train`.
    Yolo,
    /// Detectron2's `train_net.py`.
    Detectron2,
    /// The TensorFlow Object Detection API.
    Tf,
    /// TDAN's `train.py`.
    Tdan,
}

impl Tool {
    pub const ALL: [Self; 5] = [Self::TrainSsd, Self::Yolo, Self::Detectron2, Self::Tf, Self::Tdan];

    /// The word that follows `anybatch compat`.
    pub fn name(self) -> &'static str {
        match self {
            Self::TrainSsd => "train_ssd",
            Self::Yolo => "yolo",
            Self::Detectron2 => "detectron2",
            Self::Tf => "tf",
            Self::Tdan => "tdan",
        }
    }
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Tool {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|tool| tool.name() == name).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::Refused(format!("`{name}` is not a supported tool; choose from {names}"))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Translation {
    /// What follows `anybatch train`: the dataset, the translated flags, and then the user's own.
    pub arguments: Vec<String>,
    /// For the user to read before the run, the weightiest kind first. Each displays as one line.
    pub notes: Vec<Note>,
}

impl Translation {
    pub fn command_line(&self) -> String {
        command_line(self.arguments.iter().map(String::as_str))
    }
}

/// `anybatch train` with these arguments, quoted for a POSIX shell.
pub fn command_line<'a>(arguments: impl Iterator<Item = &'a str>) -> String {
    let quoted = |word: &str| {
        let is_plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./=:,+%@".contains(c));
        if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
    };
    format!("anybatch train {}", arguments.map(quoted).collect::<Vec<_>>().join(" "))
}

/// `theirs` are the tool's arguments. `ours` are those after `--`: any of `anybatch train`'s, the dataset included,
/// and they win. Relative paths start from the working directory.
///
/// The only error is [`Error::Refused`], which names every setting that stands in the way, each with its remedy.
/// Whether the dataset, the weights and the devices exist is left to `anybatch train`.
pub fn translate(tool: Tool, theirs: &[String], ours: &[String]) -> Result<Translation> {
    let own = Own::read(ours)?;
    let translator = match tool {
        Tool::TrainSsd => ssd::translate(theirs, &own),
        Tool::Yolo => yolo::translate(theirs, &own),
        Tool::Detectron2 => detectron2::translate(theirs, &own),
        Tool::Tf => tf::translate(theirs, &own),
        Tool::Tdan => tdan::translate(theirs, &own),
    };
    command::assemble(translator?)
}

//! Readers for datasets, and the one form that they produce.
//!
//! [`open`] detects the format. That format's reader turns the label files into drafts, one an image, and `assemble`
//! checks each draft against its image's header and repairs its boxes. Nothing here writes into a dataset.

mod assemble;
mod boxes;
pub mod coco;
mod cvat;
mod detect;
mod doubts;
mod draft;
mod files;
mod finding;
pub mod header;
mod kind;
mod limits;
mod listed;
mod locate;
pub mod mask;
mod overlap;
mod parallel;
pub mod pbtxt;
mod record;
mod split;
mod split_folders;
mod split_lists;
mod table;
mod text;
mod tfrecord;
mod unused;
mod video;
mod voc;
mod xml;
mod yolo;

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

pub use finding::{Finding, Refusal, Severity, counted, grouped, printable, summarise};
pub use record::Record;
pub use split::{Object, Role, Sample, Size, Split};
pub use tfrecord::masked_crc;
pub use video::{Clip, holds_only_frames};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Yolo,
    Voc,
    Coco,
    Cvat,
    OpenImages,
    Csv,
    Tfrecord,
    Frames,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Yolo => "yolo",
            Self::Voc => "voc",
            Self::Coco => "coco",
            Self::Cvat => "cvat",
            Self::OpenImages => "open-images",
            Self::Csv => "csv",
            Self::Tfrecord => "tfrecord",
            Self::Frames => "frames",
        })
    }
}

/// Unless errors were skipped, at least one split has images; any of the three may be empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Dataset {
    pub format: Format,
    /// Names by [`Object::class`], with no background class.
    pub classes: Vec<String>,
    pub train: Split,
    pub val: Split,
    pub test: Split,
    /// Canonical folders that hold the dataset's files, none inside another. Nothing may be written inside them.
    pub folders: Vec<PathBuf>,
    pub warnings: Vec<Finding>,
}

/// How to read a dataset. The default reads boxes, and keeps nothing.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Without this, masks take no memory and their faults are not found.
    pub masks: bool,
    /// Whether a folder holds clips of frames. With `None`, it does if it has Vimeo-90K's or TDAN's layout.
    pub clips: Option<bool>,
    /// A folder for what is slow to make from TFRecords. It is not used if it lies beside them.
    pub cache: Option<&'a Path>,
    /// Hears, on the calling thread, how much of a stage is done and its total. It may stop the reading.
    pub progress: Option<&'a dyn Fn(Stage, u64, u64) -> ControlFlow<()>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Counted in bytes.
    Labels,
    /// Counted in images.
    Headers,
}

impl Options<'_> {
    fn report(&self, file: &Path, stage: Stage, done: u64, total: u64) -> Result<(), Finding> {
        match self.progress.map(|progress| progress(stage, done, total)) {
            Some(ControlFlow::Break(())) => {
                Err(Finding::error("interrupted", file, "reading was stopped", "open it again"))
            }
            _ => Ok(()),
        }
    }
}

/// All that was found in a dataset, good and bad.
#[derive(Debug)]
pub struct Inspection {
    /// Without the images and objects that are errors, and with no `warnings`. `None` if nothing could be read.
    pub dataset: Option<Dataset>,
    pub findings: Vec<Finding>,
}

impl Inspection {
    /// With `skip_bad`, errors in single images and objects are borne, and come among the dataset's `warnings`.
    pub fn accept(self, skip_bad: bool) -> Result<Dataset, Refusal> {
        let Self { dataset, mut findings } = self;
        let refuses = |finding: &Finding| finding.is_error() && !(skip_bad && finding.is_skippable);
        let has_images = |dataset: &Dataset| dataset.splits().iter().any(|(_, split)| !split.is_empty());
        if let Some(dataset) = dataset.filter(|dataset| has_images(dataset) && !findings.iter().any(refuses)) {
            return Ok(Dataset { warnings: findings, ..dataset });
        }
        findings.sort_by_key(|finding| (!finding.is_error(), !refuses(finding)));
        Err(Refusal { findings })
    }
}

impl Dataset {
    pub fn splits(&self) -> [(&'static str, &Split); 3] {
        [("train", &self.train), ("val", &self.val), ("test", &self.test)]
    }
}

/// Reads a folder, a `data.yaml`, a file of labels, or TFRecord shards by name or pattern. No image is decoded.
pub fn inspect(path: &Path, options: &Options<'_>) -> Inspection {
    let mut findings = Vec::new();
    let dataset = read(path, options, &mut findings).map_err(|fatal| findings.push(fatal)).ok();
    Inspection { dataset, findings }
}

/// As [`inspect`], but any error refuses the dataset. A refusal holds all of them, not only the first.
pub fn open(path: &Path, options: &Options<'_>) -> Result<Dataset, Refusal> {
    inspect(path, options).accept(false)
}

fn read(path: &Path, options: &Options<'_>, findings: &mut Vec<Finding>) -> Result<Dataset, Finding> {
    let pattern = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    if let Some(shards) = tfrecord::of_pattern(&pattern, findings) {
        let reading = tfrecord::read(&shards?, options, findings)?;
        return assemble::assemble(&pattern, reading, unused::Scope::File, options, findings);
    }
    let path = files::anchor(path)?;
    if options.clips.unwrap_or_else(|| video::is_laid_out(&path)) {
        return video::read(&path, findings);
    }
    let (reading, scope) = detect::read(&path, options, findings)?;
    assemble::assemble(&path, reading, scope, options, findings)
}

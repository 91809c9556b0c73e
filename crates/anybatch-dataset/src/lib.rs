//! Readers for datasets, and the one form that they produce.
//!
//! [`open`] detects the format. That format's reader turns the label files into drafts, one an image, and `assemble`
//! checks each draft against its image's header and repairs its boxes. Nothing here writes into a dataset.

mod assemble;
mod boxes;
pub mod coco;
mod detect;
mod draft;
mod files;
mod finding;
mod header;
mod locate;
pub mod mask;
mod overlap;
mod parallel;
mod record;
mod split;
mod text;
mod tfrecord;
mod video;
mod voc;
mod yolo;

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

pub use finding::{Finding, Refusal, Severity, summarise};
pub use record::Record;
pub use split::{Object, Role, Sample, Size, Split};
pub use video::Clip;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Yolo,
    Voc,
    Coco,
    Tfrecord,
    Frames,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Yolo => "yolo",
            Self::Voc => "voc",
            Self::Coco => "coco",
            Self::Tfrecord => "tfrecord",
            Self::Frames => "frames",
        })
    }
}

/// At least one split has images; any of the three may be empty.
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
    /// Hears, on the calling thread, the bytes of TFRecords that are done and their total. It may stop the reading.
    pub progress: Option<&'a dyn Fn(u64, u64) -> ControlFlow<()>>,
}

/// Reads a folder, a `data.yaml`, a COCO JSON, or TFRecord shards by name or pattern. A refusal holds every error
/// found, not only the first.
pub fn open(path: &Path, options: &Options<'_>) -> Result<Dataset, Refusal> {
    let mut findings = Vec::new();
    let pattern = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let outcome = if let Some(shards) = tfrecord::of_pattern(&pattern, &mut findings) {
        let reading = tfrecord::read(&shards?, options, &mut findings);
        reading.and_then(|reading| assemble::assemble(&pattern, reading, &mut findings))
    } else {
        let path = files::anchor(path)?;
        if options.clips.unwrap_or_else(|| video::is_laid_out(&path)) {
            video::read(&path, &mut findings)
        } else {
            let reading = detect::read(&path, options, &mut findings);
            reading.and_then(|reading| assemble::assemble(&path, reading, &mut findings))
        }
    };
    match outcome {
        Ok(dataset) if findings.iter().all(|finding| finding.severity == Severity::Warning) => {
            return Ok(Dataset { warnings: findings, ..dataset });
        }
        Ok(_) => {}
        Err(fatal) => findings.push(fatal),
    }
    findings.sort_by_key(|finding| finding.severity == Severity::Warning);
    Err(Refusal { findings })
}

//! Readers for detection datasets, and the one form that they produce.
//!
//! [`open`] detects the format. That format's reader turns the label files into drafts, one an image, and `assemble`
//! checks each draft against its image's header and repairs its boxes. Nothing here writes a file.

mod assemble;
mod boxes;
pub mod coco;
mod detect;
mod draft;
mod files;
mod finding;
mod header;
mod locate;
mod overlap;
mod parallel;
mod split;
mod text;
mod voc;
mod yolo;

use std::fmt;
use std::path::{Path, PathBuf};

pub use finding::{Finding, Refusal, Severity, summarise};
pub use split::{Object, Role, Sample, Size, Split};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Yolo,
    Voc,
    Coco,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Yolo => "yolo",
            Self::Voc => "voc",
            Self::Coco => "coco",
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

/// Reads a folder, a `data.yaml` or a COCO JSON. A refusal holds every error found, not only the first.
pub fn open(path: &Path) -> Result<Dataset, Refusal> {
    let path = files::anchor(path)?;
    let mut findings = Vec::new();
    let outcome = match detect::read(&path, &mut findings) {
        Ok(reading) => assemble::assemble(&path, reading, &mut findings),
        Err(fatal) => Err(fatal),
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

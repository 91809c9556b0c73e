//! A whole dataset, and what was found in it.

use std::fmt;
use std::path::PathBuf;

use crate::types::{Finding, Refusal, Split};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Yolo,
    Voc,
    Coco,
    Cvat,
    OpenImages,
    Csv,
    Tfrecord,
    Labelme,
    Via,
    CreateMl,
    LabelStudio,
    Kitti,
    VisDrone,
    Dota,
    MaskImages,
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
            Self::Labelme => "labelme",
            Self::Via => "via",
            Self::CreateMl => "create-ml",
            Self::LabelStudio => "label-studio",
            Self::Kitti => "kitti",
            Self::VisDrone => "visdrone",
            Self::Dota => "dota",
            Self::MaskImages => "mask-images",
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

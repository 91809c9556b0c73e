//! Readers for datasets, and the one form that they produce.
//!
//! [`open`] detects the format. That format's reader turns the label files into drafts, one per image, and `validate`
//! checks each draft against its image's header and repairs its boxes. Nothing here writes into a dataset.
//!
//! Each folder imports only from those before it: `types`, `io`, `discover`, `formats`, `validate`.

mod discover;
mod formats;
mod io;
mod types;
mod validate;

use std::path::Path;

pub use formats::coco;
pub use formats::tfrecord::{class_names_by_id, masked_crc};
pub use formats::video::holds_only_frames;
use formats::{tfrecord, video};
use io::files;
pub use io::tiff::is_tiff;
pub use io::{header, pbtxt, raster};
use types::draft::Scope;
pub use types::finding::{counted, grouped, printable, summarise};
pub use types::{
    Channels, Clip, Dataset, Finding, Format, Inspection, Levels, Object, Options, PixelFormat, Record, Refusal, Role,
    Sample, Severity, Size, Split, Stage, mask,
};

/// Reads a folder, a `data.yaml`, a file of labels, or TFRecord shards by name or pattern. Only mask images are decoded.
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
        return validate::assemble(&pattern, reading, Scope::File, options, findings);
    }
    let path = files::anchor(path)?;
    if options.clips.unwrap_or_else(|| video::is_laid_out(&path)) {
        return video::read(&path, findings);
    }
    let (reading, scope) = formats::read(&path, options, findings)?;
    validate::assemble(&path, reading, scope, options, findings)
}

//! Clips for super-resolution: Vimeo-90K's septuplets, pairs of `HR` and `LR_bicubic`, and plain folders of frames.

mod layouts;

use std::path::{Path, PathBuf};

pub use layouts::holds_only_frames;
pub(crate) use layouts::is_laid_out;

use crate::io::{header, parallel};
use crate::types::draft::SplitName;
use crate::types::{Clip, Dataset, Finding, Format, Header, Sample, Size, Split};

struct Draft {
    split: SplitName,
    folder: PathBuf,
    high: Vec<PathBuf>,
    low: Vec<PathBuf>,
    scores_only_centre: bool,
}

impl Draft {
    /// Of the first large frame.
    fn check(&self, expects_low: bool) -> Result<Header, Finding> {
        let Self { folder, high, low, .. } = self;
        let error = |message: String, remedy| Err(Finding::error("bad-clip", folder, message, remedy));
        if high.len() < Clip::WINDOW {
            let message = format!("the clip has {} frames, and needs {}", high.len(), Clip::WINDOW);
            return error(message, "restore its frames, or move it out of the dataset");
        } else if expects_low && low.len() != high.len() {
            let message =
                format!("the clip has {} high-resolution frames and {} low-resolution frames", high.len(), low.len());
            return error(
                message,
                "give every frame a low-resolution copy, or remove all low-resolution frames from the dataset",
            );
        } else if let Some((high, low)) = high.iter().zip(low).find(|(high, low)| high.file_stem() != low.file_stem()) {
            return error(
                format!("{} is paired with {}", high.display(), low.display()),
                "give both frames of a pair the same name",
            );
        }
        let first_header = header::read(&high[0])?;
        let size = first_header.stored;
        let wanted = high.iter().map(|file| (file, size)).chain(low.iter().map(|file| (file, Clip::low_size(size))));
        for (file, wanted) in wanted {
            let found = header::read(file)?.stored;
            if found != wanted {
                let (first, scale) =
                    (high[0].display(), if wanted == size { String::new() } else { scale(found, size) });
                let message = format!("the frame is {found}, and must be {wanted} to match {first}{scale}");
                return Err(Finding::error("size-mismatch", file, message, "make the clip's frames again"));
            }
        }
        Ok(first_header)
    }
}

/// Ends the message about a small frame of the wrong size.
fn scale(low: Size, high: Size) -> String {
    let (across, down) = (f64::from(low.width) / f64::from(high.width), f64::from(low.height) / f64::from(high.height));
    format!(
        ": its width and height are {across:.3} and {down:.3} times that frame's, not {}",
        1.0 / f64::from(Clip::SCALE)
    )
}

pub(crate) fn read(root: &Path, findings: &mut Vec<Finding>) -> Result<Dataset, Finding> {
    let drafts = layouts::drafts(root, findings)?;
    if drafts.is_empty() {
        let remedy = "give Vimeo-90K's folder, one with HR and LR_bicubic, or folders of frames";
        return Err(Finding::error("no-images", root, "there are no clips of frames here", remedy));
    }
    let has_low = drafts.iter().any(|draft| !draft.low.is_empty());
    let headers = parallel::map(&drafts, findings, |draft, findings| {
        draft.check(has_low).map_err(|error| findings.push(error.skippable())).ok()
    });
    let mut splits: [Split; 3] = Default::default();
    for (Draft { split, high, low, scores_only_centre, .. }, header) in drafts.into_iter().zip(headers) {
        let Some(Header { stored: size, format, .. }) = header else { continue };
        let scored = if scores_only_centre { high.len() / 2..high.len() / 2 + 1 } else { 0..high.len() };
        let clip = Clip { high: high.into(), low: low.into(), scored };
        splits[split as usize].push(Sample { clip: Some(&clip), format, ..Sample::new(&clip.high[0], size, &[]) });
    }
    let ([train, val, test], folders) = (splits, root.canonicalize().into_iter().collect());
    Ok(Dataset { format: Format::Frames, classes: Vec::new(), train, val, test, folders, warnings: Vec::new() })
}

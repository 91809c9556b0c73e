//! Checks drafts against their images and packs them into a dataset.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use crate::draft::{Draft, Reading};
use crate::files::{folder_of, is_home};
use crate::header::{self, Header};
use crate::{Dataset, Finding, Sample, Severity, Size, Split, boxes, overlap, parallel};

pub(crate) fn assemble(data: &Path, reading: Reading, findings: &mut Vec<Finding>) -> Result<Dataset, Finding> {
    let Reading { format, classes, drafts } = reading;
    if findings.iter().all(|finding| finding.severity == Severity::Warning) {
        if drafts.is_empty() {
            let message = format!("this {format} dataset has no images");
            return Err(Finding::error("no-images", data, message, "put the images where the labels say they are"));
        }
        if classes.is_empty() {
            let message = format!("this {format} dataset has no classes and no objects");
            return Err(Finding::error("no-labels", data, message, "export it again with its labels"));
        }
    }

    let checked = parallel::map(&drafts, findings, |draft, findings| {
        let header = draft.record.as_ref().map_or_else(|| header::read(&draft.image), |record| Ok(record.1));
        let header = header.map_err(|error| findings.push(error)).ok()?;
        let (size, orientation) = labelled_frame(draft, header, findings)?;
        Some((size, orientation, header.fingerprint, boxes::repair(draft, format, size, findings)))
    });
    let mut splits: [Split; 3] = Default::default();
    let mut images = Vec::with_capacity(drafts.len());
    for (draft, checked) in drafts.iter().zip(checked) {
        let Some((size, orientation, fingerprint, (objects, masks))) = checked else { continue };
        let (path, record) = (&draft.image, draft.record.as_ref().map(|record| &record.0));
        splits[draft.split as usize].push(Sample {
            record,
            orientation,
            masks: &masks,
            ..Sample::new(path, size, &objects)
        });
        images.push(overlap::Image { split: draft.split, path, record, fingerprint });
    }
    overlap::report(&images, findings);
    report_missing_masks(&drafts, findings);

    let [train, val, test] = splits;
    Ok(Dataset { format, classes, train, val, test, folders: folders(data, &drafts), warnings: Vec::new() })
}

fn report_missing_masks(drafts: &[Draft], findings: &mut Vec<Finding>) {
    let labels = || drafts.iter().flat_map(|draft| draft.labels.iter().map(move |label| (draft, label)));
    let missing = labels().filter(|(_, label)| label.mask.is_none());
    if let Some((draft, label)) = missing.clone().next().filter(|_| labels().any(|(_, label)| label.mask.is_some())) {
        let (count, total) = (missing.count(), labels().count());
        let message = format!("{count} of {total} objects have no mask, this one first; only their boxes are used");
        findings.push(Finding::warning("mask-missing", &draft.source, message, "draw their masks").at(label.line));
    }
}

/// The size and orientation that the labels were drawn on: upright, unless the declared size shows otherwise.
fn labelled_frame(draft: &Draft, header: Header, findings: &mut Vec<Finding>) -> Option<(Size, u8)> {
    let upright = header.upright();
    // A half turn or a mirror does not show in the size. TensorFlow would not apply it to a record.
    let is_as_stored = draft.record.is_some() && header.orientation != 1 && upright == header.stored;
    let Some((declared, line)) = draft.declared.filter(|(declared, _)| *declared != upright || is_as_stored) else {
        return Some((upright, header.orientation));
    };
    let image = draft.image.display();
    if declared == header.stored {
        let message =
            format!("the labels are for the stored {declared} pixels of {image}; its EXIF rotation is ignored");
        let remedy = "remove the rotation tag, so that every tool shows the image as it was labelled";
        findings.push(Finding::warning("exif-ignored", &draft.source, message, remedy).at(line));
        return Some((declared, 1));
    }
    let message = format!("the declared size is {declared}, but {image} is {upright}");
    let remedy = "correct the size, and the boxes too if the image was resized or turned after labelling";
    findings.push(Finding::error("size-mismatch", &draft.source, message, remedy).at(line));
    None
}

/// The folders that hold images and labels, and the dataset's root. A `data.yaml` kept in a project does not make the
/// whole project a dataset, so for a file the root is the deepest folder under it that holds everything.
fn folders(data: &Path, drafts: &[Draft]) -> Vec<PathBuf> {
    let holders: HashSet<&Path> =
        drafts.iter().flat_map(|draft| [folder_of(&draft.image), folder_of(&draft.source)]).collect();
    let root = if data.is_dir() {
        Some(data)
    } else {
        let holds_all = |folder: &&Path| holders.iter().all(|holder| holder.starts_with(folder));
        let common = holders.iter().next().and_then(|holder| holder.ancestors().find(holds_all));
        common.filter(|common| common.starts_with(folder_of(data)))
    };
    let sorted: BTreeSet<_> = holders.iter().chain(&root).filter_map(|folder| folder.canonicalize().ok()).collect();
    let mut folders: Vec<_> = sorted.into_iter().filter(|folder| !is_home(folder)).collect();
    folders.dedup_by(|inner, outer| inner.starts_with(outer));
    folders
}

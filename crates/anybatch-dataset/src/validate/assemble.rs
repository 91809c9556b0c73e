//! Checks drafts against their images and packs them into a dataset.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use crate::io::files::{is_home, is_image};
use crate::io::{header, parallel};
use crate::types::draft::{Draft, Reading, Scope};
use crate::types::finding::{marked_skippable, noting_errors};
use crate::types::mask::Shape;
use crate::types::paths::{common_folder, folder_of};
use crate::types::{Dataset, Finding, Format, Header, Object, Options, Sample, Size, Split, Stage, limits};
use crate::validate::{boxes, encodings, overlap, unused, warnings};

/// Images are checked this many at a time, so that their objects are held once and progress is heard.
const IMAGES_AT_ONCE: usize = 4096;

pub(crate) fn assemble(
    data: &Path,
    reading: Reading,
    scope: Scope,
    options: &Options<'_>,
    findings: &mut Vec<Finding>,
) -> Result<Dataset, Finding> {
    // Where there are errors already, they are why nothing was read.
    if !findings.iter().any(Finding::is_error) {
        refuse_empty(data, &reading)?;
    }
    limits::check_classes(data, reading.classes.len())?;

    let (format, drafts) = (reading.format, &reading.drafts);
    let mut splits: [Split; 3] = Default::default();
    let (mut images, mut sizes) = (Vec::with_capacity(drafts.len()), Vec::with_capacity(drafts.len()));
    for some in drafts.chunks(IMAGES_AT_ONCE) {
        let checked = marked_skippable(findings, |findings| {
            parallel::map(some, findings, |draft, findings| check(draft, format, findings))
        });
        for (draft, checked) in some.iter().zip(checked) {
            sizes.push(checked.as_ref().map(|checked| checked.size));
            let Some(Checked { size, orientation, header, objects, masks }) = checked else { continue };
            let (path, record) = (&draft.image, draft.record.as_ref().map(|record| &record.0));
            let sample = Sample {
                record,
                orientation,
                format: header.format,
                masks: &masks,
                ..Sample::new(path, size, &objects)
            };
            splits[draft.split as usize].push(sample);
            images.push(overlap::Image { split: draft.split, path, record, fingerprint: header.fingerprint });
        }
        options.report(data, Stage::Headers, sizes.len() as u64, drafts.len() as u64)?;
    }
    overlap::report(&images, findings);
    warnings::report(data, &reading, &sizes, findings);
    let folders = folders(data, drafts);
    encodings::report(data, &reading, &folders, findings);
    unused::report(data, &reading, scope, &folders, findings);

    let [train, val, test] = splits;
    Ok(Dataset { format, classes: reading.classes, train, val, test, folders, warnings: Vec::new() })
}

fn refuse_empty(data: &Path, Reading { format, classes, drafts }: &Reading) -> Result<(), Finding> {
    if drafts.is_empty() {
        let message = format!("this {format} dataset has no images");
        return Err(Finding::error("no-images", data, message, "put the images where the labels say they are"));
    }
    if classes.is_empty() {
        let message = format!("this {format} dataset has no classes and no objects");
        return Err(Finding::error("no-labels", data, message, "export it again with its labels"));
    }
    Ok(())
}

/// An image that can be used, and its repaired labels.
struct Checked {
    size: Size,
    orientation: u8,
    header: Header,
    objects: Vec<Object>,
    masks: Vec<Option<Shape>>,
}

fn check(draft: &Draft, format: Format, findings: &mut Vec<Finding>) -> Option<Checked> {
    let header = draft.record.as_ref().map_or_else(|| header::read(&draft.image), |record| Ok(record.1));
    let header = limits::check_objects(&draft.source, draft.labels.len()).and(header);
    let header = header.map_err(|error| findings.push(error)).ok()?;
    if header.format.lacks_end {
        let message = "the file has all its pixels, but lacks its end marker";
        findings.push(Finding::warning("end-marker-missing", &draft.image, message, "save it again, for other tools"));
    }
    let (size, orientation) = labelled_frame(draft, header, findings)?;
    let ((objects, masks), has_erred) =
        noting_errors(findings, |findings| boxes::repair(draft, format, size, findings));
    // An image that has lost all its objects to errors is no background.
    if objects.is_empty() && (has_erred || draft.lost_labels) {
        return None;
    }
    Some(Checked { size, orientation, header, objects, masks })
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
        let message = format!(
            "the labels were drawn on {image} without its EXIF rotation ({declared}), so the rotation is ignored"
        );
        let remedy = "remove the rotation tag, so that every tool shows the image as it was labelled";
        findings.push(Finding::warning("exif-ignored", &draft.source, message, remedy).at(line));
        return Some((declared, 1));
    }
    let own = if is_image(&draft.source) { "mask's" } else { "declared" };
    let message = format!("the {own} size is {declared}, but {image} is {upright}");
    let remedy = "correct the size, and the boxes too if the image was resized or rotated after labelling";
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
        common_folder(holders.iter().copied()).filter(|common| common.starts_with(folder_of(data)))
    };
    let sorted: BTreeSet<_> = holders.iter().chain(&root).filter_map(|folder| folder.canonicalize().ok()).collect();
    let mut folders: Vec<_> = sorted.into_iter().filter(|folder| !is_home(folder)).collect();
    folders.dedup_by(|inner, outer| inner.starts_with(outer));
    folders
}

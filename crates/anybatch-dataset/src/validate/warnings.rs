//! What is odd about a dataset as a whole, though each of its labels can be read.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use unicode_normalization::UnicodeNormalization;

use crate::io::text::quoted;
use crate::types::draft::{Draft, Reading, SplitName, Units};
use crate::types::finding::counted;
use crate::types::part::Part;
use crate::types::{Finding, Format, Role, Size};
use crate::validate::boxes::ROUNDING;

/// Fewer boxes than this can all look like corners by chance.
const LEAST_BOXES: usize = 4;
/// The fraction of the image by which a box must leave it to be far outside.
const FAR_OUTSIDE: f64 = 0.05;
const MOST_CLASSES_NAMED: usize = 5;

/// A class's objects in train, val and test.
type Counts = [usize; 3];

/// `sizes` has one for each draft whose image was read.
pub(crate) fn report(data: &Path, reading: &Reading, sizes: &[Option<Size>], findings: &mut Vec<Finding>) {
    let Reading { format, classes, drafts } = reading;
    if [Format::Coco, Format::Yolo].contains(format) {
        findings.extend(corners_for_sizes(drafts, sizes));
    }
    findings.extend(missing_masks(drafts));
    repeated_images(drafts, findings);
    shared_labels(drafts, findings);

    let mut counts: Vec<Counts> = vec![[0; 3]; classes.len()];
    for draft in drafts {
        draft
            .labels
            .iter()
            .filter(|label| label.role != Role::Ignored)
            .for_each(|label| counts[label.class as usize][draft.split as usize] += 1);
    }
    lookalikes(data, classes, &counts, findings);
    findings.extend(Part::ALL.into_iter().filter_map(|part| ignored_part(drafts, part)));
    // Errors may be what took the objects.
    if !findings.iter().any(Finding::is_error) {
        findings.extend([SplitName::Train, SplitName::Val].into_iter().filter_map(|split| no_objects(drafts, split)));
    }
    findings.extend(untrained(data, classes, &counts));
}

fn no_objects(drafts: &[Draft], split: SplitName) -> Option<Finding> {
    let of_split = || drafts.iter().filter(|draft| draft.split == split);
    let first = of_split().next().filter(|_| of_split().all(|draft| draft.labels.is_empty()))?;
    let message = format!("{} has {} and no objects", split.as_str(), counted(of_split().count(), "image"));
    Some(Finding::warning("no-objects", &first.source, message, "export it again with its labels"))
}

/// Classes that `val` has and `train` lacks, unless it lacks them all.
fn untrained(data: &Path, classes: &[String], counts: &[Counts]) -> Option<Finding> {
    let untrained = classes.iter().zip(counts).filter(|(_, [train, val, _])| *train == 0 && *val > 0);
    let names: Vec<_> = untrained.map(|(name, _)| quoted(name)).collect();
    if names.is_empty() || counts.iter().all(|[train, ..]| *train == 0) {
        return None;
    }
    let (named, others) = names.split_at(names.len().min(MOST_CLASSES_NAMED));
    let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    let message = format!("val has objects of {}{more}, and train has none", named.join(", "));
    Some(Finding::warning(
        "class-untrained",
        data,
        message,
        "move some of those images to train, or correct the class names",
    ))
}

fn ignored_part(drafts: &[Draft], part: Part) -> Option<Finding> {
    let labels = drafts.iter().flat_map(|draft| draft.labels.iter().map(move |label| (draft, label)));
    let mut with_part = labels.filter(|(_, label)| label.ignored.has(part));
    let ((draft, first), (what, remedy)) = (with_part.next()?, part.describe());
    let message = format!("in {}, such as this one, {what}", counted(1 + with_part.count(), "object"));
    Some(Finding::warning("part-ignored", &draft.source, message, remedy).at(first.line))
}

/// Boxes that were written as two corners, where a position and a size belong.
fn corners_for_sizes(drafts: &[Draft], sizes: &[Option<Size>]) -> Option<Finding> {
    let (mut count, mut outside, mut first) = (0, 0, None);
    for (draft, size) in drafts.iter().zip(sizes).filter_map(|(draft, size)| Some((draft, (*size)?))) {
        let is_yolo = draft.units == Units::Fractions;
        let limits = if is_yolo { [1.0; 2] } else { [size.width, size.height].map(f64::from) };
        for label in &draft.labels {
            let mut leaves = false;
            for (axis, limit) in limits.into_iter().enumerate() {
                let (low, high) = (label.xyxy[axis], label.xyxy[axis + 2]);
                // The two numbers as the file has them. One box that cannot be corners settles it.
                let (position, length) = (if is_yolo { low.midpoint(high) } else { low }, high - low);
                let fits_as_corners = position < length && length <= limit * (1.0 + ROUNDING);
                if !fits_as_corners {
                    return None;
                }
                leaves |= low < -FAR_OUTSIDE * limit || high > (1.0 + FAR_OUTSIDE) * limit;
            }
            (count, outside) = (count + 1, outside + usize::from(leaves));
            first = first.or(leaves.then_some((draft, label.line)));
        }
    }
    let (draft, line) = first.filter(|_| count >= LEAST_BOXES && 4 * outside >= count)?;
    let message = format!(
        "{outside} of the {count} boxes extend far outside their images, but all fit if they are read as left, top, \
         right and bottom"
    );
    let form = if draft.units == Units::Fractions { "x_centre, y_centre" } else { "left, top" };
    let remedy = format!(
        "write each box as {form}, width and height; if the boxes already have that form, clip them to their images"
    );
    Some(Finding::error("corners-for-size", &draft.source, message, remedy).at(line))
}

fn missing_masks(drafts: &[Draft]) -> Option<Finding> {
    let all = || drafts.iter().flat_map(|draft| draft.labels.iter().map(move |label| (draft, label)));
    let labels = || all().filter(|(_, label)| label.role != Role::Ignored);
    let missing = labels().filter(|(_, label)| label.mask.is_none());
    let (draft, label) = missing.clone().next().filter(|_| labels().any(|(_, label)| label.mask.is_some()))?;
    let (count, total) = (missing.count(), labels().count());
    let message = format!("{count} of {total} objects have no mask, including this one; only their boxes are used");
    Some(Finding::warning("mask-missing", &draft.source, message, "draw their masks").at(label.line))
}

/// An image that one split has twice, from one label file or from two.
fn repeated_images(drafts: &[Draft], findings: &mut Vec<Finding>) {
    let (mut by_image, mut conflicts) = (HashMap::with_capacity(drafts.len()), BTreeMap::new());
    for draft in drafts.iter().filter(|draft| draft.record.is_none()) {
        let Some(earlier) = by_image.insert((draft.split, draft.image.as_os_str()), draft) else { continue };
        let labels = |own: &Draft| own.labels.iter().map(|label| (label.xyxy, label.class)).collect::<Vec<_>>();
        if earlier.source == draft.source && draft.split.as_str() == "train" && labels(earlier) == labels(draft) {
            // A training image is listed again so that it is seen more often.
        } else if earlier.source == draft.source {
            let message = format!("{} lists this image more than once, and each entry is used", draft.split.as_str());
            findings.push(Finding::warning("duplicate-image", &draft.image, message, "list it once"));
        } else {
            conflicts.entry([earlier, draft].map(|each| each.source.parent())).or_insert((earlier, draft));
        }
    }
    for (earlier, draft) in conflicts.into_values() {
        let message =
            format!("both this file and {} have labels for {}", earlier.source.display(), draft.image.display());
        let remedy = "give the label file to use, or move the other file away";
        findings.push(Finding::error("several-datasets", &draft.source, message, remedy));
    }
}

/// `a.jpg` and `a.png` both take `a.txt`.
fn shared_labels(drafts: &[Draft], findings: &mut Vec<Finding>) {
    for (first, second) in drafts.iter().zip(drafts.iter().skip(1)) {
        let stem = first.source.file_stem();
        let are_namesakes = first.image.file_stem() == stem && second.image.file_stem() == stem;
        if are_namesakes && first.source == second.source && first.image != second.image {
            let message = format!("both {} and {} use this label file", first.image.display(), second.image.display());
            findings.push(Finding::warning("duplicate-image", &first.source, message, "rename or remove one image"));
        }
    }
}

/// Classes whose names differ only in case, spaces or punctuation, or not at all.
fn lookalikes(data: &Path, classes: &[String], counts: &[Counts], findings: &mut Vec<Finding>) {
    let totals = counts.iter().map(|count| count.iter().sum::<usize>());
    let mut by_letters = HashMap::new();
    for (name, count) in classes.iter().zip(totals).filter(|(_, count)| *count > 0) {
        let folded = name.nfkc().collect::<String>().to_lowercase().replace([' ', '_', '-'], "");
        let earlier = by_letters.insert(folded.trim_end_matches('.').to_owned(), (name, count));
        // `1-2` and `12` are different numbers.
        let Some(earlier) = earlier.filter(|_| name.contains(char::is_alphabetic)) else { continue };
        let [first, second] =
            [earlier, (name, count)].map(|(name, count)| format!("{} ({})", quoted(name), counted(count, "object")));
        let message = format!("{first} and {second} are read as two classes");
        let remedy = "if they are the same class, give them the same name or id";
        findings.push(Finding::warning("class-lookalike", data, message, remedy));
    }
}

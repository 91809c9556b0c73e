//! What is odd about a dataset as a whole, though each of its labels can be read.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use unicode_normalization::UnicodeNormalization;

use crate::draft::{Draft, Reading, SplitName, Units};
use crate::finding::counted;
use crate::text::quoted;
use crate::{Finding, Format, Size};

/// Fewer boxes than this can all look like corners by chance.
const LEAST_BOXES: usize = 4;

/// `sizes` has one for each draft whose image was read.
pub(crate) fn report(data: &Path, reading: &Reading, sizes: &[Option<Size>], findings: &mut Vec<Finding>) {
    let Reading { format, classes, drafts } = reading;
    if [Format::Coco, Format::Yolo].contains(format) {
        findings.extend(corners_for_sizes(drafts, sizes));
    }
    findings.extend(missing_masks(drafts));
    repeated_images(drafts, findings);

    let mut counts = vec![[0_usize; 3]; classes.len()];
    for draft in drafts {
        draft.labels.iter().for_each(|label| counts[label.class as usize][draft.split as usize] += 1);
    }
    lookalikes(data, classes, &counts, findings);
    findings.extend(classes.iter().find(|name| is_garbled(name)).map(|name| {
        let message = format!("{} seems to be in an encoding such as GBK, and is read as Windows-1252", quoted(name));
        Finding::warning("class-garbled", data, message, "save the file that names the classes as UTF-8")
    }));
    let total = |split: SplitName| counts.iter().map(|count| count[split as usize]).sum::<usize>();
    for split in [SplitName::Train, SplitName::Val] {
        let mut of_split = drafts.iter().filter(|draft| draft.split == split);
        if total(split) == 0
            && !findings.iter().any(Finding::is_error)
            && let Some(first) = of_split.next()
        {
            let message = format!("{} has {} and no objects", split.as_str(), counted(of_split.count() + 1, "image"));
            findings.push(Finding::warning("no-objects", &first.source, message, "export it again with its labels"));
        }
    }
    let untrained = classes.iter().zip(&counts).filter(|(_, [train, val, _])| *train == 0 && *val > 0);
    let names: Vec<_> = untrained.filter(|_| total(SplitName::Train) > 0).map(|(name, _)| quoted(name)).collect();
    if !names.is_empty() {
        let more = if names.len() > 5 { format!(" and {} more", names.len() - 5) } else { String::new() };
        let message =
            format!("val has objects of {}{more}, and train has none", names[..names.len().min(5)].join(", "));
        findings.push(Finding::warning("class-untrained", data, message, "move some to train, or correct the names"));
    }
}

/// Two bytes a letter come out as runs of accented letters and signs, such as no Western word has.
fn is_garbled(name: &str) -> bool {
    let mut runs = name.split(|letter| !('\u{80}'..='\u{ff}').contains(&letter));
    runs.any(|run| run.chars().count() > if run.chars().all(|letter| letter >= 'À') { 3 } else { 1 })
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
                let position = if is_yolo { low.midpoint(high) } else { low };
                (position < high - low && high - low <= limit * 1.001).then_some(())?;
                leaves |= low < -0.05 * limit || high > 1.05 * limit;
            }
            (count, outside) = (count + 1, outside + usize::from(leaves));
            first = first.or(leaves.then_some((draft, label.line)));
        }
    }
    let (draft, line) = first.filter(|_| count >= LEAST_BOXES && 4 * outside >= count)?;
    let message = format!(
        "{outside} of the {count} boxes reach far outside their images, and all would fit as left, top, right and bottom"
    );
    let form = if draft.units == Units::Fractions { "x_centre, y_centre" } else { "left, top" };
    let remedy = format!("write {form}, width and height; or if they are so already, clip them to their images");
    Some(Finding::error("corners-for-size", &draft.source, message, remedy).at(line))
}

fn missing_masks(drafts: &[Draft]) -> Option<Finding> {
    let labels = || drafts.iter().flat_map(|draft| draft.labels.iter().map(move |label| (draft, label)));
    let missing = labels().filter(|(_, label)| label.mask.is_none());
    let (draft, label) = missing.clone().next().filter(|_| labels().any(|(_, label)| label.mask.is_some()))?;
    let (count, total) = (missing.count(), labels().count());
    let message = format!("{count} of {total} objects have no mask, this one first; only their boxes are used");
    Some(Finding::warning("mask-missing", &draft.source, message, "draw their masks").at(label.line))
}

/// An image that one split has twice, or labels that two images claim.
fn repeated_images(drafts: &[Draft], findings: &mut Vec<Finding>) {
    let (mut by_image, mut conflicts) = (HashMap::with_capacity(drafts.len()), BTreeMap::new());
    for draft in drafts.iter().filter(|draft| draft.record.is_none()) {
        let Some(earlier) = by_image.insert((draft.split, draft.image.as_os_str()), draft) else { continue };
        if earlier.source == draft.source {
            let message = format!("{} lists this image more than once, and it counts each time", draft.split.as_str());
            findings.push(Finding::warning("duplicate-image", &draft.image, message, "list it once"));
        } else {
            conflicts.entry([earlier, draft].map(|each| each.source.parent())).or_insert((earlier, draft));
        }
    }
    for (earlier, draft) in conflicts.into_values() {
        let message = format!("both this file and {} label {}", earlier.source.display(), draft.image.display());
        findings.push(Finding::error(
            "several-datasets",
            &draft.source,
            message,
            "give the one to use, or move the other",
        ));
    }
    for pair in drafts.windows(2).filter(|pair| pair[0].source == pair[1].source && pair[0].image != pair[1].image) {
        if pair[0].source.file_stem() == pair[0].image.file_stem()
            && pair[0].image.file_stem() == pair[1].image.file_stem()
        {
            let message = format!("both {} and {} take these labels", pair[0].image.display(), pair[1].image.display());
            findings.push(Finding::warning("duplicate-image", &pair[0].source, message, "rename or remove one image"));
        }
    }
}

/// Classes whose names differ only in case, spaces or punctuation, or not at all.
fn lookalikes(data: &Path, classes: &[String], counts: &[[usize; 3]], findings: &mut Vec<Finding>) {
    let mut by_letters = HashMap::new();
    for (name, count) in
        classes.iter().zip(counts.iter().map(|count| count.iter().sum::<usize>())).filter(|(_, count)| *count > 0)
    {
        let letters = name
            .nfkc()
            .collect::<String>()
            .to_lowercase()
            .replace([' ', '_', '-'], "")
            .trim_end_matches('.')
            .to_owned();
        if let Some((other, others)) =
            by_letters.insert(letters, (name, count)).filter(|_| name.contains(char::is_alphabetic))
        {
            let [first, second] = [(other, others), (name, count)]
                .map(|(name, count)| format!("{} ({})", quoted(name), counted(count, "object")));
            let message = format!("{first} and {second} are read as two classes");
            findings.push(Finding::warning(
                "class-lookalike",
                data,
                message,
                "if they are one, spell or number them alike",
            ));
        }
    }
}

//! Data whose objects are marked as crowds or as difficult, so that there is little or nothing to train on.

use std::path::Path;

use anybatch_dataset::{Finding, Role, Split, counted};

/// Brush tools and converters set these marks on ordinary objects.
const MARKS: [(Role, &str, &str); 2] =
    [(Role::Crowd, "crowds (`iscrowd`)", "crowds"), (Role::Difficult, "difficult", "difficult")];

/// A warning for each mark that most of a split's objects have, or else that all objects of a class have.
pub(crate) fn marked_objects(data: &Path, name: &str, split: &Split, classes: &[String]) -> Vec<Finding> {
    let objects = || split.objects().iter().filter(|object| object.role != Role::Ignored);
    let mut has_ordinary = vec![false; classes.len()];
    objects()
        .filter(|object| object.role == Role::Ordinary)
        .for_each(|object| has_ordinary[object.class as usize] = true);
    let warning = |(role, marked, word): (Role, &str, &str)| {
        let with_mark = || objects().filter(move |object| object.role == role);
        let (count, total) = (with_mark().count(), objects().count());
        let subject = if 2 * count > total {
            format!(
                "{} {} of {name}",
                if count == total { "all".into() } else { format!("{count} of the") },
                counted(total, "object")
            )
        } else {
            let lost = with_mark().find(|object| name == "train" && !has_ordinary[object.class as usize])?;
            format!("the objects of `{}` in {name}", classes[lost.class as usize])
        };
        let message = format!("{subject} are marked as {marked}, and such objects are not trained on or scored");
        let remedy = format!("if they are ordinary objects, train with --train-on {word}");
        Some(Finding::warning("objects-marked", data, message, remedy))
    };
    MARKS.into_iter().filter_map(warning).collect()
}

//! Images that are both trained on and scored on.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

use crate::io::parallel;
use crate::types::draft::SplitName;
use crate::types::finding::counted;
use crate::types::{Finding, Record};

pub(crate) struct Image<'a> {
    pub(crate) split: SplitName,
    pub(crate) path: &'a Path,
    pub(crate) record: Option<&'a Record>,
    pub(crate) fingerprint: u64,
}

/// Warns once for each of `val` and `test` that shares files with `train`, under any name.
pub(crate) fn report(images: &[Image<'_>], findings: &mut Vec<Finding>) {
    let fingerprints = |of_train: bool| -> HashSet<u64> {
        let side = images.iter().filter(|image| (image.split == SplitName::Train) == of_train);
        side.map(|image| image.fingerprint).collect()
    };
    // Only files whose fingerprint is on both sides are read in full.
    let shared = &fingerprints(true) & &fingerprints(false);
    let suspects: Vec<_> = images.iter().filter(|image| shared.contains(&image.fingerprint)).collect();
    let contents = parallel::map(&suspects, findings, |image, _| content_hash(image));
    let hashed = |split| {
        let of_split = suspects.iter().zip(&contents).filter(move |(image, _)| image.split == split);
        of_split.filter_map(|(image, content)| Some(((*content)?, image.path)))
    };

    let trained_on: HashMap<u64, &Path> = hashed(SplitName::Train).collect();
    for split in [SplitName::Val, SplitName::Test] {
        let copies: Vec<_> =
            hashed(split).filter_map(|(content, path)| Some((path, trained_on.get(&content)?))).collect();
        if let Some((copy, original)) = copies.first() {
            let (name, count) = (split.as_str(), counted(copies.len(), "image"));
            let message = format!("{name} shares {count} with train; this image is a copy of {}", original.display());
            let remedy = format!("keep each image in one split, or scores on {name} will be too high");
            findings.push(Finding::warning("split-overlap", copy, message, remedy));
        }
    }
}

fn content_hash(&Image { path, record, fingerprint, .. }: &Image<'_>) -> Option<u64> {
    if let Some(record) = record {
        return Some(fingerprint ^ u64::from(record.checksum));
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(&std::fs::read(path).ok()?);
    Some(hasher.finish())
}

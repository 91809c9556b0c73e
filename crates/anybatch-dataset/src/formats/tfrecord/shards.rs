//! Which files are shards, and which split each is of.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::frames;
use crate::io::files::{self, Listing, has_extension, is_image, lower_name};
use crate::types::Finding;
use crate::types::draft::{SplitName, words};
use crate::types::paths::{common_folder, folder_of};

/// A name without its `-00003-of-00010`, and that total.
fn numbering(file: &Path) -> Option<(PathBuf, usize)> {
    let (before, after) = file.file_name()?.to_str()?.rsplit_once("-of-")?;
    let (base, index) = before.rsplit_once('-')?;
    let total = after.split('.').next()?.parse().ok()?;
    index.parse::<usize>().ok().map(|_| (file.with_file_name(base), total))
}

/// By content, or by name: a damaged shard must be reported, not skipped.
pub(super) fn is_shard(file: &Path) -> bool {
    let name = lower_name(file);
    // TensorBoard's events have the same framing, and checkpoints the same numbering.
    let is_other = is_image(file) || has_extension(file, &["txt", "xml", "json", "py", "index", "idx"]);
    if is_other || name.contains("tfevents") || name.contains(".data-") {
        return false;
    }
    let is_marked = |part: &str| ["record", "records", "tfrecord", "tfrecords", "tfrec"].contains(&part);
    name.split(['.', '-']).skip(1).any(is_marked) || numbering(file).is_some() || frames::begins_with_a_record(file)
}

/// The shards of `train.record@10`, of a glob, or of a name that lacks its numbering. `None` for any other path.
pub(crate) fn of_pattern(pattern: &Path, findings: &mut Vec<Finding>) -> Option<Result<Vec<PathBuf>, Finding>> {
    let text = pattern.to_str().filter(|_| !pattern.exists())?;
    let counted = text.rsplit_once('@').and_then(|(base, total)| Some((base, total.parse::<usize>().ok()?)));
    let base = Path::new(counted.map_or(text, |(base, _)| base));
    let mut shards = Listing::of(folder_of(base)).files;
    shards.retain(|file| {
        numbering(file).is_some_and(|(own, total)| own == base && counted.is_none_or(|(_, asked)| asked == total))
    });
    if shards.is_empty() && counted.is_none() {
        text.contains(['*', '?', '[']).then_some(())?;
        shards = glob::glob(text).into_iter().flatten().flatten().filter(|file| is_shard(file)).collect();
    }
    let missing =
        |message| Finding::error("missing-path", pattern, message, "correct the pattern, or restore the shards");
    Some(match counted {
        _ if shards.is_empty() => Err(missing("no TFRecord shard matches this pattern".to_owned())),
        Some((_, total)) if shards.len() < total => {
            Err(missing(format!("only {} of the {total} shards exist", shards.len())))
        }
        _ => {
            report_gaps(&shards, findings);
            shards.iter().map(|shard| files::anchor(shard)).collect()
        }
    })
}

pub(super) fn report_gaps(shards: &[PathBuf], findings: &mut Vec<Finding>) {
    let mut found = BTreeMap::<_, usize>::new();
    for set in shards.iter().filter_map(|shard| numbering(shard)) {
        *found.entry(set).or_default() += 1;
    }
    for ((base, total), count) in found.into_iter().filter(|((_, total), count)| count < total) {
        let message = format!("only {count} of the {total} shards with this name are read");
        findings.push(Finding::warning("shards-missing", base, message, "restore the other shards, if you need them"));
    }
}

/// Records that were written again with another number of shards, or compressed, would all be read twice.
pub(super) fn refuse_duplicates(shards: &[PathBuf]) -> Result<(), Finding> {
    let mut sets = BTreeMap::new();
    for shard in shards {
        let is_compressed = has_extension(shard, &["gz", "gzip", "zz", "zlib"]);
        let plain = if is_compressed { shard.with_extension("") } else { shard.clone() };
        let (base, total) = numbering(&plain).unwrap_or((plain, 0));
        let (form, first) = *sets.entry(base).or_insert(((total, is_compressed), shard));
        if form != (total, is_compressed) {
            let message = format!("this and {} look like two copies of the same records", first.display());
            let remedy = "remove one copy, or choose one by a pattern such as train.record@10";
            return Err(Finding::error("several-datasets", shard, message, remedy));
        }
    }
    Ok(())
}

/// The last word that names a split. `dev` is one among shards, though COCO's `test-dev` is a test set.
fn split_named(path: &str) -> Option<SplitName> {
    let words = words(path);
    let words: Vec<_> = words.split_whitespace().collect();
    (0..words.len()).rev().find_map(|at| match words[..=at] {
        [.., "test", "dev"] | [.., "testdev"] => Some(SplitName::Test),
        [.., "dev"] => Some(SplitName::Val),
        _ => SplitName::of_word(words[at]),
    })
}

/// By the words of each path below what all share. Shards that name one split between them have none: they are `train`.
/// So is one without a name, unless others are called that: then it may be held out, and is not read.
pub(super) fn by_split<'a>(shards: &'a [PathBuf], findings: &mut Vec<Finding>) -> Vec<(SplitName, &'a PathBuf)> {
    let root = common_folder(shards.iter().map(|shard| folder_of(shard)));
    let named = |shard: &PathBuf| {
        split_named(&root.and_then(|root| shard.strip_prefix(root).ok()).unwrap_or(shard).to_string_lossy())
    };
    let names: Vec<_> = shards.iter().map(named).collect();
    let (is_one_piece, has_train) =
        (names.iter().all(|name| *name == names[0]), names.contains(&Some(SplitName::Train)));
    let mut placed = Vec::new();
    for (name, shard) in names.into_iter().zip(shards) {
        match name {
            _ if is_one_piece => placed.push((SplitName::Train, shard)),
            None if has_train => {
                let message = "other shards have `train` in their name and this shard has no split in its name, so it \
                               is not read";
                findings.push(Finding::warning("labels-unused", shard, message, "put train, val or test in its name"));
            }
            name => placed.push((name.unwrap_or(SplitName::Train), shard)),
        }
    }
    placed.sort_by_key(|(split, _)| *split as usize);
    placed
}

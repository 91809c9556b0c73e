//! Which files are the frames of which clip.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Draft;
use crate::io::files::{self, Listing, is_image, lower_name, swap_component};
use crate::io::text;
use crate::types::draft::SplitName;
use crate::types::paths::folder_of;
use crate::types::{Clip, Finding};

/// The folders of large frames and of their small twins: the usual names, and those that Vid4 is often found under.
const PAIRS: [(&str, &str); 2] = [("HR", "LR_bicubic"), ("GT", "BIx4")];
/// Words in the names of other folders of shrunken frames.
const SMALL: [&str; 7] = ["lr", "lq", "lrx4", "bix4", "bdx4", "x4", "bicubic"];
/// Vimeo-90K has no other held-out clips than its test list.
const LISTS: [(&str, SplitName); 2] = [("sep_trainlist.txt", SplitName::Train), ("sep_testlist.txt", SplitName::Val)];

fn is_under(folder: &Path, root: &Path, name: &str) -> bool {
    folder.strip_prefix(root).unwrap_or(folder).iter().any(|part| part.eq_ignore_ascii_case(name))
}

/// The folder with Vimeo-90K's lists: this one, or the one that its archive unpacks to.
fn septuplet_root(root: &Path) -> Option<PathBuf> {
    let has_list = |folder: &PathBuf| LISTS.iter().any(|(name, _)| folder.join(name).is_file());
    [root.to_owned(), root.join("vimeo_septuplet")].into_iter().find(has_list)
}

/// Whether the folder's own layout says that it holds clips. Plain folders of frames do not.
pub(crate) fn is_laid_out(root: &Path) -> bool {
    fn has_pair(folder: &Path, depth: u32) -> bool {
        let inner = Listing::of(folder).folders;
        let has = |name: &str| inner.iter().any(|folder| lower_name(folder) == name.to_lowercase());
        // A few are enough to tell, and a large tree is not listed twice.
        PAIRS.iter().any(|(high, low)| has(high) && has(low))
            || depth > 0 && inner.iter().take(4).any(|folder| has_pair(folder, depth - 1))
    }
    septuplet_root(root).is_some() || has_pair(root, 2)
}

/// Whether all files under `root` are images, numbered without a gap in each folder.
pub fn holds_only_frames(root: &Path) -> bool {
    let number = |file: &PathBuf| {
        let stem = file.file_stem().filter(|_| is_image(file))?.to_str()?;
        stem.rsplit(|c: char| !c.is_ascii_digit()).next()?.parse::<u64>().ok()
    };
    let is_clip = |siblings: &[PathBuf]| {
        let mut numbers = siblings.iter().map(number).collect::<Option<Vec<_>>>().unwrap_or_default();
        numbers.sort_unstable();
        numbers.len() >= Clip::WINDOW && numbers.windows(2).all(|pair| pair[1] - pair[0] == 1)
    };
    let files = files::walk(root, &mut Vec::new());
    !files.is_empty() && files.chunk_by(|a, b| a.parent() == b.parent()).all(is_clip)
}

/// By name, with numbers by their value, so that `frame2` comes before `frame10`.
fn in_order(mut frames: Vec<PathBuf>) -> Vec<PathBuf> {
    frames.retain(|file| is_image(file));
    frames.sort_by_cached_key(|file| {
        let name: Vec<char> = lower_name(file).chars().collect();
        let padded = |run: &[char]| {
            let text = String::from_iter(run);
            if run[0].is_ascii_digit() { format!("{text:0>20}") } else { text }
        };
        name.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).map(padded).collect::<String>()
    });
    frames
}

fn septuplets(root: &Path, findings: &mut Vec<Finding>) -> Result<Vec<Draft>, Finding> {
    let mut drafts = Vec::new();
    for (list, split) in LISTS.map(|(name, split)| (root.join(name), split)) {
        let keys = if list.exists() { text::read(&list)? } else { String::new() };
        for (line, key) in text::lines(&keys) {
            let folder = root.join("sequences").join(key.trim_matches('"').replace('\\', "/"));
            if folder.is_dir() {
                let high = in_order(Listing::of(&folder).files);
                drafts.push(Draft { split, folder, high, low: Vec::new(), scores_only_centre: true });
            } else {
                let message = format!("the clip {} is not at {}", text::quoted(key), folder.display());
                let remedy = "restore it, or delete the line";
                findings.push(Finding::error("missing-path", &list, message, remedy).at(line).skippable());
            }
        }
    }
    Ok(drafts)
}

/// Each folder of images is a clip, with small frames if it has a twin.
fn folders(root: &Path, findings: &mut Vec<Finding>) -> Vec<Draft> {
    let mut by_folder = BTreeMap::<PathBuf, Vec<PathBuf>>::new();
    for file in files::walk(root, findings).into_iter().filter(|file| is_image(file)) {
        by_folder.entry(folder_of(&file).to_owned()).or_default().push(file);
    }
    let is_small = |folder: &Path| {
        let below = folder.strip_prefix(root).unwrap_or(folder).to_string_lossy().to_lowercase();
        below.split(|c: char| !c.is_alphanumeric()).any(|word| SMALL.contains(&word))
    };
    let (small, large): (Vec<_>, Vec<_>) = by_folder.into_iter().partition(|(folder, _)| is_small(folder));
    let folded = |folder: &Path| folder.to_string_lossy().to_lowercase();
    let mut small: BTreeMap<_, _> = small.into_iter().map(|(folder, files)| (folded(&folder), files)).collect();
    let draft = |(folder, high): (PathBuf, Vec<PathBuf>)| {
        let twin = PAIRS.iter().find(|(high, _)| is_under(&folder, root, high));
        let twin = twin.and_then(|(high, low)| swap_component(&folder, &[high], low));
        let low = in_order(twin.and_then(|twin| small.remove(&folded(&twin))).unwrap_or_default());
        Draft {
            split: SplitName::of_file(&high[0], root),
            folder,
            high: in_order(high),
            low,
            scores_only_centre: false,
        }
    };
    let drafts = large.into_iter().map(draft).collect();
    for files in small.into_values() {
        let message = "the folder's name says that these frames are low-resolution, but no high-resolution clip \
                       matches them, so they are not used";
        let remedy = "pair HR with LR_bicubic, or rename the folder";
        findings.push(Finding::warning("labels-unused", folder_of(&files[0]), message, remedy));
    }
    drafts
}

pub(super) fn drafts(root: &Path, findings: &mut Vec<Finding>) -> Result<Vec<Draft>, Finding> {
    match septuplet_root(root) {
        Some(root) => septuplets(&root, findings),
        None => Ok(folders(root, findings)),
    }
}

//! Finding what a label file names, when the path was written for another computer.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use unicode_normalization::UnicodeNormalization;

use crate::io::files::{IMAGE_EXTENSIONS, is_image};
use crate::io::text::{self, quoted};
use crate::types::Finding;
use crate::types::paths::folder_of;

/// Trying every tail takes time by the square of this.
const MOST_COMPONENTS: usize = 64;
/// How many of a list's paths are tried from each folder that they might start from.
const PATHS_SAMPLED: usize = 32;

#[derive(Debug)]
pub(crate) struct Found {
    pub(crate) path: PathBuf,
    /// Leading components of the written path that had to be left off; 0 if it was right as written.
    pub(crate) dropped: usize,
    /// Whether it has another name than was written, or is in another folder than the rest of its list.
    pub(crate) is_elsewhere: bool,
}

/// What `written` may mean from `base`, best first: the path itself, then ever shorter tails of it. Either kind of
/// slash separates.
pub(crate) fn candidates<'a>(base: &'a Path, written: &'a str) -> impl Iterator<Item = Found> + 'a {
    let mut parts: Vec<_> = written.split(['/', '\\']).filter(|part| !["", "."].contains(part)).collect();
    parts.drain(..parts.len().saturating_sub(MOST_COMPONENTS));
    let as_written = join(if written.starts_with('/') { Path::new("/") } else { base }, &parts);
    let first_tail = usize::from(!written.starts_with('/'));
    let tails = (first_tail..parts.len()).map(move |start| (join(base, &parts[start..]), start + 1 - first_tail));
    std::iter::once((as_written, 0)).chain(tails).map(|(path, dropped)| Found { path, dropped, is_elsewhere: false })
}

fn join(base: &Path, parts: &[&str]) -> PathBuf {
    let mut path = base.to_owned();
    for part in parts {
        if *part == ".." && !path.is_symlink() && !path.ends_with("..") {
            path.pop();
        } else {
            path.push(part);
        }
    }
    path
}

/// `written`, then the same text with its accents composed and decomposed: macOS takes these for one name.
pub(crate) fn spellings(written: &str) -> Vec<String> {
    let mut spellings = vec![written.to_owned()];
    if !written.is_ascii() {
        spellings.extend([written.nfc().collect(), written.nfd().collect()]);
    }
    spellings
}

/// The file that `written` names.
pub(crate) fn file(base: &Path, written: &str) -> Option<Found> {
    let as_written = |written: &str| spellings(written).iter().find_map(|spelling| file_spelled(base, spelling));
    as_written(written).or_else(|| {
        let found = unwrapped(written).iter().filter(|path| *path != written).find_map(|path| as_written(path))?;
        Some(Found { is_elsewhere: true, ..found })
    })
}

/// The path inside an address such as Label Studio's `/data/local-files/?d=photos%5Ca.png`. Then that path without the
/// eight hexadecimal digits that Label Studio puts before the name of an upload.
pub(crate) fn unwrapped(written: &str) -> [String; 2] {
    let path = written.split_once("?d=").map_or_else(|| written.split('?').next().unwrap_or(written), |(_, path)| path);
    let path = percent_decode_str(path).decode_utf8_lossy().into_owned();
    let (folder, name) = path.split_at(path.rfind(['/', '\\']).map_or(0, |slash| slash + 1));
    let is_upload =
        |(digits, _): &(&str, &str)| digits.len() == 8 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    let original = format!("{folder}{}", name.split_once('-').filter(is_upload).map_or(name, |(_, name)| name));
    [path, original]
}

/// As [`file`], but the name may lack its extension.
pub(crate) fn image(base: &Path, written: &str) -> Option<Found> {
    let guesses = IMAGE_EXTENSIONS.iter().filter(|_| !is_image(written.as_ref()));
    file(base, written)
        .or_else(|| guesses.into_iter().find_map(|extension| file(base, &format!("{written}.{extension}"))))
}

/// Lists made on Windows and macOS often have the extension in the wrong case.
fn file_spelled(base: &Path, written: &str) -> Option<Found> {
    candidates(base, written).find_map(|found| {
        if found.path.is_file() {
            return Some(found);
        }
        let extension = found.path.extension()?;
        let cases = [extension.to_ascii_lowercase(), extension.to_ascii_uppercase()];
        let path = cases.iter().map(|case| found.path.with_extension(case)).find(|path| path.is_file())?;
        Some(Found { path, ..found })
    })
}

/// The first of `bases` that best accounts for a sample of `written`. One base serves a whole list, so that a missing
/// `val/1.jpg` is reported instead of being replaced by `train/1.jpg`.
pub(crate) fn best_base<'a>(bases: &'a [PathBuf], written: &[&str]) -> Option<&'a Path> {
    let score = |base: &Path| {
        let sample = written.iter().step_by(written.len().div_ceil(PATHS_SAMPLED).max(1));
        let found: Vec<_> = sample.filter_map(|written| image(base, written)).collect();
        (found.len(), std::cmp::Reverse(found.iter().map(|found| found.dropped).sum::<usize>()))
    };
    let (best, (found, _)) = bases.iter().rev().map(|base| (base, score(base))).max_by_key(|(_, score)| *score)?;
    (found > 0).then_some(best)
}

/// Cutting a path down may reach another image of the same name. Forgets those that were cut further than others of
/// their written folder, and those that paths in two folders were cut down to.
pub(crate) fn drop_namesakes(written: &[&str], found: &mut [Option<Found>]) {
    if found.iter().flatten().all(|found| found.dropped == 0) {
        return;
    }
    let folders: Vec<_> =
        written.iter().map(|path| path.rsplit_once(['/', '\\']).map_or("", |(folder, _)| folder)).collect();
    let (mut least, mut claims) = (HashMap::new(), HashMap::<_, HashSet<_>>::new());
    for (folder, found) in folders.iter().zip(&*found).filter_map(|(folder, found)| Some((folder, found.as_ref()?))) {
        least.entry(folder).and_modify(|least| *least = found.dropped.min(*least)).or_insert(found.dropped);
        claims.entry(found.path.clone()).or_default().insert(folder);
    }
    for (folder, found) in folders.iter().zip(found) {
        found.take_if(|found| found.dropped > least[folder] || found.dropped > 0 && claims[&found.path].len() > 1);
    }
}

pub(crate) fn relocated(source: &Path, written: &str, found: &Path) -> Finding {
    let shown = found.strip_prefix(folder_of(source)).unwrap_or(found);
    let message = format!("{} does not exist as written; using `{}`", quoted(written), shown.display());
    Finding::warning("path-relocated", source, message, "write the path relative to this file")
}

pub(crate) fn missing_image(source: &Path, written: &str, searched: &Path) -> Finding {
    let message = format!("image {} is not in {}", quoted(written), searched.display());
    let remedy = if written.to_uppercase().contains("E+") && text::number(written).is_some() {
        "a spreadsheet has turned the name into a number: import that column as text"
    } else {
        "restore the image, or remove its entry"
    };
    Finding::error("missing-image", source, message, remedy).skippable()
}

//! Finding the images that one file lists by name, as COCO, CSV and CVAT files do.

use std::path::{Path, PathBuf};

use crate::draft::SplitName;
use crate::files::{Listing, folder_of, lower_name};
use crate::finding::counted;
use crate::{Finding, locate, parallel, text};

/// More than this are a part that was never fetched, as is usual with Open Images, and are only counted.
const MOST_MISSING_NAMED: usize = 1000;

/// The file of each name, which is given with its line. `split` is the one that the images are said to be of.
pub(crate) fn find_images(
    file: &Path,
    split: Option<SplitName>,
    images: &[(&str, u32)],
    findings: &mut Vec<Finding>,
) -> Vec<Option<PathBuf>> {
    let (own, of_other_splits) = image_folders(file, split);
    let names: Vec<_> = images.iter().map(|(name, _)| *name).collect();
    let Some(base) = locate::best_base(&own, &names).or_else(|| locate::best_base(&of_other_splits, &names)) else {
        if let Some(&(first, line)) = images.first() {
            let (count, name) = (counted(images.len(), "image"), text::quoted(first));
            let message = format!("it lists {count}, but no folder near it holds them; the first is {name}");
            let remedy = "put the images beside this file, or in an `images` folder beside it or its folder";
            findings.push(Finding::error("missing-image", file, message, remedy).at(line));
        }
        return vec![None; images.len()];
    };
    let found = parallel::map(&names, findings, |name, _| locate::image(base, name));
    let mut missing = images.iter().zip(&found).filter(|(_, found)| found.is_none()).map(|(image, _)| *image);
    let error = |(name, line)| locate::missing_image(file, name, base).at(line);
    findings.extend(missing.by_ref().take(MOST_MISSING_NAMED).map(error));
    if let Some(next) = missing.next().map(error) {
        findings.push(Finding { message: format!("{}, nor are {} more", next.message, missing.count()), ..next });
    }
    findings.extend(images.iter().zip(&found).find_map(|(&(name, line), found)| {
        let moved = found.as_ref().filter(|found| found.dropped > 0)?;
        Some(locate::relocated(file, name, &moved.path).at(line))
    }));
    found.into_iter().map(|found| Some(found?.path)).collect()
}

/// Where the names in `file` may start from, best first. Other splits' folders are kept apart as a last resort: a validation
/// set may be cut from `train2017`, but a `train` folder may also hold other images with the same names.
fn image_folders(file: &Path, split: Option<SplitName>) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let (home, above) = (folder_of(file), folder_of(folder_of(file)));
    let split_of = |path: &Path| path.strip_prefix(above).ok().and_then(SplitName::of_path);
    let is_for_images = |folder: &PathBuf| {
        let name = lower_name(folder);
        ["images", "jpegimages", "img", "imgs", "data"].contains(&name.as_str())
            || SplitName::of_path(name.as_ref()).is_some()
            || lower_name(file).contains(&name)
    };
    let children = |folder: &Path| Listing::of(folder).folders.into_iter().filter(is_for_images).collect::<Vec<_>>();

    let mut folders = vec![home.to_owned()];
    for parent in [home, above] {
        for child in children(parent) {
            folders.extend([vec![child.clone()], children(&child)].concat());
        }
    }
    folders.push(above.to_owned());
    let own = split.or_else(|| split_of(file));
    folders.sort_by_key(|folder| split_of(folder) != own);
    folders.into_iter().partition(|folder| split_of(folder).is_none_or(|split| Some(split) == own))
}

//! Finding the images that one file lists by name, as COCO, CSV and CVAT files do.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::discover::locate;
use crate::discover::paired::is_under_masks;
use crate::io::files::{self, Listing, is_image, lower_name};
use crate::io::{parallel, text};
use crate::types::Finding;
use crate::types::draft::{SplitName, words};
use crate::types::finding::counted;
use crate::types::paths::folder_of;

/// More than this are a part that was never fetched, as is usual with Open Images, and are only counted.
const MOST_MISSING_NAMED: usize = 1000;
const FOR_IMAGES: [&str; 6] = ["images", "image", "jpegimages", "img", "imgs", "data"];

/// The file of each name, which is given with its line. `split` is the one that the images are said to be of.
pub(crate) fn find_images(
    file: &Path,
    split: Option<SplitName>,
    images: &[(&str, u32)],
    findings: &mut Vec<Finding>,
) -> Vec<Option<PathBuf>> {
    let names: Vec<_> = images.iter().map(|(name, _)| *name).collect();
    let tiers = image_folders(file, split);
    let best = tiers.iter().find_map(|tier| Some((locate::best_base(tier, &names)?, tier)));
    let mut found = parallel::map(&names, findings, |name, _| locate::image(best?.0, name));
    // A file that names no split may list the images of all.
    let own = split.or_else(|| split_near(file));
    if found.iter().any(Option::is_none) && (own.is_none() || best.is_none_or(|(_, tier)| *tier != tiers[2])) {
        // With no image found, they may be in a folder of any name beside the file.
        let whole = Some(folder_of(file)).filter(|home| best.is_none() && !files::is_home(home));
        find_one_by_one(&tiers[..if own.is_none() { 3 } else { 2 }].concat(), whole, own, &names, &mut found);
    }
    let first_found = found.iter().flatten().next().map(|found| folder_of(&found.path).to_owned());
    let Some((base, tier)) = best.or(first_found.as_deref().map(|folder| (folder, &tiers[2]))) else {
        if let Some(&(first, line)) = images.first() {
            let (count, name) = (counted(images.len(), "image"), text::quoted(first));
            let message =
                format!("this file lists {count}, but none was found in a nearby folder; the first is {name}");
            let remedy =
                "put the images beside this file, or in an `images` folder that is beside this file or one level up";
            findings.push(Finding::error("missing-image", file, message, remedy).at(line));
        }
        return vec![None; images.len()];
    };
    locate::drop_namesakes(&names, &mut found);
    let has_first =
        |folder: &&PathBuf| *folder != base && locate::image(folder, names[0]).is_some_and(|found| found.dropped == 0);
    if best.is_some()
        && !is_plain(base, file)
        && let Some(rival) = tier.iter().find(has_first)
    {
        let message =
            format!("both {} and {} have images with the names that this file lists", base.display(), rival.display());
        findings.push(Finding::error("several-datasets", file, message, "rename the correct folder to `images`"));
    }
    let mut missing = images.iter().zip(&found).filter(|(_, found)| found.is_none()).map(|(image, _)| *image);
    let error = |(name, line)| locate::missing_image(file, name, base).at(line);
    findings.extend(missing.by_ref().take(MOST_MISSING_NAMED).map(error));
    if let Some(next) = missing.next().map(error) {
        findings.push(Finding {
            message: format!("{}, and {} more images are missing", next.message, missing.count()),
            ..next
        });
    }
    findings.extend(images.iter().zip(&found).find_map(|(&(name, line), found)| {
        let moved = found.as_ref().filter(|found| found.dropped > 0 || found.is_elsewhere)?;
        Some(locate::relocated(file, name, &moved.path).at(line))
    }));
    found.into_iter().map(|found| Some(found?.path)).collect()
}

/// Looks for each name that has no image yet in all of `folders`, and in the subfolders of those called `images` and of
/// `whole`. A name must lead to exactly one file, which no other name has.
fn find_one_by_one(
    folders: &[PathBuf],
    whole: Option<&Path>,
    split: Option<SplitName>,
    names: &[&str],
    found: &mut [Option<locate::Found>],
) {
    let mut by_stem = HashMap::<String, BTreeSet<PathBuf>>::new();
    let mut taken: HashSet<_> = found.iter().flatten().map(|found| found.path.clone()).collect();
    let taken_names: HashSet<_> = taken.iter().filter_map(|path| path.file_name().map(OsStr::to_owned)).collect();
    // Label Studio writes an upload's name with underscores for its spaces.
    let key = |stem: &OsStr| stem.to_string_lossy().replace(' ', "_");
    for folder in folders {
        let is_for_images = FOR_IMAGES.contains(&lower_name(folder).as_str()) && lower_name(folder) != "data";
        let is_walked = is_for_images || Some(&**folder) == whole;
        let files = if is_walked { files::walk(folder, &mut Vec::new()) } else { Listing::of(folder).files };
        for siblings in files.chunk_by(|a, b| a.parent() == b.parent()) {
            let holder = folder_of(&siblings[0]);
            let inside = holder.strip_prefix(folder).ok().and_then(SplitName::of_path);
            // Thumbnails, drawings and other splits have other pictures under the same names.
            let is_copy = |file: &PathBuf| {
                !taken.contains(file) && file.file_name().is_some_and(|name| taken_names.contains(name))
            };
            if inside.zip(split).is_none_or(|(inside, own)| inside == own)
                && !is_under_masks(holder, folder)
                && !siblings.iter().any(is_copy)
            {
                for image in siblings.iter().filter(|file| is_image(file)) {
                    by_stem.entry(key(image.file_stem().unwrap_or_default())).or_default().insert(image.clone());
                }
            }
        }
    }
    for (name, found) in names.iter().zip(found).filter(|(_, found)| found.is_none()) {
        let paths = locate::unwrapped(name).map(|path| PathBuf::from(path.replace('\\', "/")));
        let matches = |path: &PathBuf| {
            let (stem, extension) =
                if is_image(path) { (path.file_stem(), path.extension()) } else { (path.file_name(), None) };
            let is_of_type = |image: &&PathBuf| {
                extension.is_none_or(|wanted| image.extension().is_some_and(|own| own.eq_ignore_ascii_case(wanted)))
            };
            by_stem.get(&key(stem?)).map(|images| images.iter().filter(is_of_type).cloned().collect::<Vec<_>>())
        };
        if let Some(Ok([path])) = paths.iter().find_map(matches).map(<[_; 1]>::try_from)
            && taken.insert(path.clone())
        {
            let dropped = locate::candidates(Path::new(""), name).last().map_or(0, |shortest| shortest.dropped);
            *found = Some(locate::Found { path, dropped, is_elsewhere: true });
        }
    }
}

/// The split that the file's name or its folder's gives.
fn split_near(file: &Path) -> Option<SplitName> {
    file.strip_prefix(folder_of(folder_of(file))).ok().and_then(SplitName::of_path)
}

/// Whether the folder's name says no more than that it has images, or a split, or what `file` is named for.
fn is_plain(folder: &Path, file: &Path) -> bool {
    let is_telling = |word: &str| {
        !FOR_IMAGES.contains(&word) && SplitName::of_word(word).is_none() && !lower_name(file).contains(word)
    };
    file.starts_with(folder) || !words(&lower_name(folder)).split(' ').any(is_telling)
}

/// Where the names in `file` may start from, best first: in its own folder, beside that, and in other splits' folders.
/// A validation set may be cut from `train2017`, but beside its own split's folder those are other images.
fn image_folders(file: &Path, split: Option<SplitName>) -> [Vec<PathBuf>; 3] {
    let (home, above) = (folder_of(file), folder_of(folder_of(file)));
    let split_of = |path: &Path| path.strip_prefix(above).ok().and_then(SplitName::of_path);
    // What the file's own folder is called says nothing against what lies in it.
    let named = |folder: &Path| folder.strip_prefix(home).map_or_else(|_| split_of(folder), SplitName::of_path);
    let own = split.or_else(|| split_near(file));
    let mut folders = folders_near(file);
    folders.sort_by_key(|folder| (!is_plain(folder, file), named(folder) != own));

    let (mut inside, mut beside, mut of_other_splits) = (Vec::new(), Vec::new(), Vec::new());
    for folder in folders {
        let is_inside = folder.starts_with(home);
        if named(&folder).is_some_and(|other| Some(other) != own) {
            if is_inside || split_of(home).is_none() {
                of_other_splits.push(folder);
            }
        } else if is_inside {
            inside.push(folder);
        } else {
            beside.push(folder);
        }
    }
    [inside, beside, of_other_splits]
}

/// The file's folder and the one above, and two levels of those in them that are named as if they held its images.
fn folders_near(file: &Path) -> Vec<PathBuf> {
    let (home, above) = (folder_of(file), folder_of(folder_of(file)));
    let is_for_images = |folder: &PathBuf| {
        let name = lower_name(folder);
        FOR_IMAGES.contains(&name.as_str())
            || folder.file_name().and_then(|name| SplitName::of_path(name.as_ref())).is_some()
            || lower_name(file).contains(&name)
    };
    let children = |folder: &Path| Listing::of(folder).folders.into_iter().filter(is_for_images).collect::<Vec<_>>();

    let mut folders = vec![home.to_owned()];
    for parent in [home, above] {
        for child in children(parent).into_iter().filter(|child| parent == home || is_plain(child, file)) {
            let inner = children(&child);
            folders.push(child);
            folders.extend(inner);
        }
    }
    folders.push(above.to_owned());
    let mut seen = HashSet::new();
    folders.retain(|folder| seen.insert(folder.clone()));
    folders
}

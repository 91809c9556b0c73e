//! From the paths that a configuration or a list gives to images and their label files.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::config::{Config, Source};
use crate::discover::locate;
use crate::discover::paired::is_under_masks;
use crate::io::files::{self, Listing, is_image, swap_component};
use crate::io::text::{self, quoted};
use crate::types::draft::{SplitName, words};
use crate::types::finding::counted;
use crate::types::paths::folder_of;
use crate::types::{Finding, Severity};

/// The conventional names are tried first, since `images/img/a.jpg` has two that could be meant.
const IMAGE_FOLDERS: [&[&str]; 2] = [&["images", "JPEGImages"], &["image", "imgs", "img"]];
const LABEL_FOLDERS: [&str; 5] = ["labels", "Labels", "label", "annotations", "Annotations"];
/// Words in the names of folders whose images have no objects.
const BACKGROUNDS: [&str; 8] = ["background", "backgrounds", "bg", "negative", "negatives", "neg", "empty", "null"];

pub(super) struct Entry {
    pub(super) split: SplitName,
    pub(super) image: PathBuf,
    /// Set where the labels cannot be found from the image's path.
    pub(super) labels: Option<PathBuf>,
}

impl Entry {
    pub(super) fn in_folder(split: SplitName, image: PathBuf) -> Self {
        Self { split, image, labels: None }
    }
}

/// Where an image's labels may be: in the `labels` twin of its `images` folder, or beside it.
pub(super) fn label_paths(image: &Path) -> impl Iterator<Item = PathBuf> {
    let twins = IMAGE_FOLDERS
        .into_iter()
        .flat_map(move |names| LABEL_FOLDERS.into_iter().filter_map(move |twin| swap_component(image, names, twin)));
    // Only `labels` and `Labels` come before the image's own folder.
    let (usual, unusual) = (twins.clone().take(2), twins.skip(2));
    let subfolder = image.file_name().map(|name| folder_of(image).join("labels").join(name));
    let places = usual.chain([image.to_owned()]).chain(subfolder).chain(unusual);
    places
        .flat_map(|place| [place.with_extension("txt"), place.with_extension("TXT"), place.with_added_extension("txt")])
}

/// A broken link counts, so that it is reported instead of making its image a background.
pub(super) fn label_file(image: &Path) -> Option<PathBuf> {
    label_paths(image).find(|path| path.symlink_metadata().is_ok())
}

pub(super) fn of_config(file: &Path, config: &Config, findings: &mut Vec<Finding>) -> Vec<Entry> {
    let mut entries = Vec::new();
    for source in &config.sources {
        let Some((path, is_as_written)) = resolve(file, config.root.as_deref(), source) else {
            findings.push(missing_source(file, config, source));
            continue;
        };
        if !is_as_written {
            let written = Path::new(config.root.as_deref().unwrap_or_default()).join(&source.written);
            findings.push(locate::relocated(file, &written.to_string_lossy(), &path).at(source.line));
        }
        if path.is_dir() {
            let images: Vec<_> = files::walk(&path, findings).into_iter().filter(|file| is_image(file)).collect();
            if images.is_empty() {
                let message = format!("{} has no images", path.display());
                findings.push(absent(
                    source,
                    Finding::error("no-images", file, message, "write the path of the folder that has the images"),
                ));
            }
            let own = images.into_iter().map(|image| Entry::in_folder(source.split, image)).collect();
            entries.extend(without_strays(own, |folder| is_under_masks(folder, &path), findings));
        } else if text::peek(&path).trim().is_empty() {
            let message = format!("the list {} is empty or cannot be read", path.display());
            findings.push(absent(source, Finding::error("no-images", file, message, "list one image per line in it")));
        } else {
            entries.extend(of_list(&path, source.split, findings));
        }
    }
    entries
}

/// The folder or list that `source` means, and whether it is where the file says.
fn resolve(file: &Path, root: Option<&str>, source: &Source) -> Option<(PathBuf, bool)> {
    let home = folder_of(file);
    let mut roots: Vec<_> = locate::candidates(home, root.unwrap_or(".")).map(|found| found.path).collect();
    roots.push(home.to_owned());
    // Ultralytics takes a relative `path` from its `datasets` folder, which is beside the project or in it.
    let datasets =
        root.into_iter().flat_map(|root| [home, folder_of(home)].map(|above| (above.join("datasets"), root)));
    let in_datasets = datasets
        .flat_map(|(folder, root)| locate::candidates(&folder, root).map(|found| found.path).collect::<Vec<_>>());
    roots.extend(in_datasets);
    // A tail must still name the split: `../valid/images` cut down to `images` would take in the training images.
    let named = SplitName::of_path(source.written.as_ref());
    let keeps_split = |root: &Path, found: &locate::Found| {
        found.dropped == 0
            || named.is_none()
            || found.path.strip_prefix(root).ok().and_then(SplitName::of_path) == named
    };
    for (index, root) in roots.iter().enumerate() {
        let mut candidates = locate::candidates(root, &source.written);
        if let Some(found) = candidates.find(|found| keeps_split(root, found) && found.path.exists()) {
            return Some((found.path, index == 0 && found.dropped == 0));
        }
    }
    // Configurations kept in a project's `data` or `cfg` folder give paths from the project's root.
    let project = locate::candidates(folder_of(home), root.unwrap_or(".")).next()?.path;
    let in_project = locate::candidates(&project, &source.written).next().filter(|found| found.path.exists());
    // The split's folder may have been renamed, as from `valid` to `val`.
    let renamed = || {
        let parts: Vec<_> = source.written.split(['/', '\\']).filter(|part| !part.is_empty()).collect();
        let at = parts.iter().rposition(|part| SplitName::of_word(part).is_some())?;
        let mut folders =
            [home.to_owned(), home.join("images")].into_iter().flat_map(|parent| Listing::of(&parent).folders);
        let folder =
            folders.find(|folder| SplitName::of_word(&files::lower_name(folder)) == SplitName::of_word(parts[at]))?;
        let whole = parts[at + 1..].iter().fold(folder.clone(), |path, part| path.join(part));
        if whole.exists() { Some(whole) } else { (parts[at + 1..] == ["images"]).then_some(folder) }
    };
    in_project.map(|found| found.path).or_else(renamed).map(|path| (path, false))
}

fn missing_source(file: &Path, config: &Config, source: &Source) -> Finding {
    let (split, written) = (source.split.as_str(), quoted(&source.written));
    let under = config.root.as_ref().map(|root| format!(" under `path` {}", quoted(root))).unwrap_or_default();
    let message = format!("the {split} path {written} does not exist, either as written{under} or beside this file");
    let remedy = if config.has_download {
        "`download` is never run, so download the data yourself, and write the path relative to this file"
    } else {
        "write the path relative to this file, or remove the line"
    };
    absent(source, Finding::error("missing-path", file, message, remedy))
}

/// Exports name all three splits whether or not they have them, and training needs only `train`.
fn absent(source: &Source, finding: Finding) -> Finding {
    let severity = if source.split == SplitName::Train { finding.severity } else { Severity::Warning };
    Finding { severity, ..finding }.at(source.line)
}

/// Every image under `root`, in the split that its folders name.
pub(super) fn of_folder(root: &Path, files: &[PathBuf], findings: &mut Vec<Finding>) -> Vec<Entry> {
    let images = files.iter().filter(|file| is_image(file));
    let entries = images.map(|image| Entry::in_folder(SplitName::of_file(image, root), image.clone())).collect();
    let may_be_stray = |folder: &Path| {
        let (name, below) = (files::lower_name(folder), folder.strip_prefix(root).unwrap_or(folder));
        let is_images = |above: &&Path| {
            IMAGE_FOLDERS.concat().iter().any(|own| own.eq_ignore_ascii_case(&files::lower_name(above)))
        };
        let has_twin = |images: &Path| LABEL_FOLDERS.iter().any(|twin| images.with_file_name(twin).is_dir());
        let images = folder.ancestors().take_while(|above| above.starts_with(root)).find(is_images);
        let is_in_layout = images.is_some_and(|images| has_twin(images) || SplitName::of_path(below).is_some());
        // A trainer's `runs/detect/train` is no split.
        let is_split = SplitName::of_word(&name).is_some() && folder_of(folder) == root;
        let is_background = words(&name).split(' ').any(|word| BACKGROUNDS.contains(&word));
        is_under_masks(folder, root) || !is_in_layout && !is_split && !is_background
    };
    without_strays(entries, may_be_stray, findings)
}

/// Leaves out the folders that `may_be_stray` and have no label file. Masks and unlabelled copies are no backgrounds.
fn without_strays(
    entries: Vec<Entry>,
    may_be_stray: impl Fn(&Path) -> bool,
    findings: &mut Vec<Finding>,
) -> Vec<Entry> {
    let mut strays = HashSet::new();
    for siblings in entries.chunk_by(|a, b| a.image.parent() == b.image.parent()) {
        let folder = folder_of(&siblings[0].image);
        if may_be_stray(folder) && siblings.iter().all(|entry| label_file(&entry.image).is_none()) {
            let message =
                format!("the folder has {} and no label files, so it is left out", counted(siblings.len(), "image"));
            let remedy =
                "if the images have no objects, give each an empty label file, or call the folder `backgrounds`";
            findings.push(Finding::warning("image-unlabelled", folder, message, remedy));
            strays.insert(folder.to_owned());
        }
    }
    entries.into_iter().filter(|entry| strays.is_empty() || !strays.contains(folder_of(&entry.image))).collect()
}

/// The images that a text file lists, one per line.
pub(super) fn of_list(list: &Path, split: SplitName, findings: &mut Vec<Finding>) -> Vec<Entry> {
    let contents = text::read(list).map_err(|error| findings.push(error)).unwrap_or_default();
    let lines: Vec<_> = text::lines(&contents).map(|(line, written)| (line, written.trim_matches('"'))).collect();
    let (home, above) = (folder_of(list), folder_of(folder_of(list)));
    let bases = [home.to_owned(), above.to_owned(), home.join("images"), above.join("images")];
    let written: Vec<_> = lines.iter().map(|(_, written)| *written).collect();
    let base = locate::best_base(&bases, &written).unwrap_or(home);

    let mut entries = Vec::new();
    let mut relocation = None;
    let mut found: Vec<_> = written.iter().map(|written| locate::file(base, written)).collect();
    locate::drop_namesakes(&written, &mut found);
    for ((line, written), found) in lines.into_iter().zip(found) {
        let Some(locate::Found { path: image, dropped, .. }) = found else {
            findings.push(locate::missing_image(list, written, base).at(line));
            continue;
        };
        let mut labels = None;
        if dropped > 0 {
            relocation.get_or_insert_with(|| locate::relocated(list, written, &image).at(line));
            // An export without images leaves the labels where the list says that the images are.
            if label_file(&image).is_none() {
                labels = locate::candidates(home, written).find_map(|found| label_file(&found.path));
            }
        }
        entries.push(Entry { split, image, labels });
    }
    findings.extend(relocation);
    entries
}

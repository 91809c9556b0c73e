//! Accounts for every label file: one that gave no image its labels is named in a finding.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::discover::paired::is_under_masks;
use crate::formats::Kind;
use crate::io::files::{self, has_extension, is_image};
use crate::io::parallel;
use crate::types::draft::{Reading, Scope, SplitName};
use crate::types::finding::counted;
use crate::types::paths::folder_of;
use crate::types::{Finding, Format};

/// Past this, a folder's files of one kind are counted in one finding.
const MOST_NAMED: usize = 100;

/// Files by the canonical path of their folder, so that links do not hide that two are one.
#[derive(Default)]
struct Files<'a>(HashMap<PathBuf, HashSet<&'a OsStr>>);

impl<'a> Files<'a> {
    fn of(paths: impl Iterator<Item = &'a Path>) -> Self {
        let mut written = HashMap::<_, HashSet<_>>::new();
        paths.for_each(|path| written.entry(folder_of(path).as_os_str()).or_default().extend(path.file_name()));
        let mut files = Self::default();
        for (folder, names) in written {
            files.0.entry(Path::new(folder).canonicalize().unwrap_or_default()).or_default().extend(names);
        }
        files
    }

    fn lacking<'b>(&self, siblings: &'b [PathBuf]) -> impl Iterator<Item = &'b PathBuf> {
        let names = folder_of(&siblings[0]).canonicalize().ok().and_then(|folder| self.0.get(&folder));
        siblings
            .iter()
            .filter(move |file| names.zip(file.file_name()).is_none_or(|(names, name)| !names.contains(name)))
    }
}

/// `folders` are those that hold the dataset.
pub(crate) fn report(data: &Path, reading: &Reading, scope: Scope, folders: &[PathBuf], findings: &mut Vec<Finding>) {
    let Some(own) = Kind::of_format(reading.format).filter(|_| scope != Scope::File) else { return };
    let all: Vec<_> = folders.iter().flat_map(|folder| files::walk(folder, &mut Vec::new())).collect();
    let unused = unused_labels(&all, reading, own, findings);
    // These readers account for such images themselves.
    if ![Format::Yolo, Format::OpenImages, Format::Csv, Format::Tfrecord, Format::LabelStudio].contains(&reading.format)
    {
        let named = unused.values().flatten().copied().chain(findings.iter().map(|finding| &finding.file));
        let unlabelled = unlabelled_images(data, &all, reading, &named.filter_map(|file| file.file_stem()).collect());
        findings.extend(unlabelled);
    }
    let apart = LazyCell::new(|| branches_apart(data, &all, reading));
    for ((folder, kind), files) in unused {
        let may_be_a_dataset = scope == Scope::Guessed && kind != own && !matches!(kind, Kind::Foreign(_));
        if let Some(branch) = branch_of(folder, data).filter(|branch| may_be_a_dataset && apart.contains(*branch)) {
            let message = format!(
                "{} has {kind} labels and images of its own, and other folders have {own} labels",
                branch.display()
            );
            findings.push(Finding::error("several-datasets", files[0], message, "give the folder of one dataset"));
        } else {
            findings.extend(warnings(&files, kind, own));
        }
    }
}

/// The label files that gave no draft and are in no finding, by their folder and kind.
fn unused_labels<'a>(
    all: &'a [PathBuf],
    reading: &Reading,
    own: Kind,
    findings: &[Finding],
) -> BTreeMap<(&'a Path, Kind), Vec<&'a PathBuf>> {
    let sources = reading.drafts.iter().map(|draft| draft.source.as_path());
    let accounted = Files::of(sources.chain(findings.iter().map(|finding| finding.file.as_path())));
    let rest = all.chunk_by(|a, b| a.parent() == b.parent()).flat_map(|siblings| accounted.lacking(siblings));
    let rest: Vec<_> = rest.filter(|file| !is_image(file)).collect();

    let mut unused = BTreeMap::<_, Vec<_>>::new();
    for (&file, kind) in rest.iter().zip(parallel::map(&rest, &mut Vec::new(), |file, _| Kind::of(file))) {
        // An empty label file has no boxes to lose, and a damaged one shows only in where it lies.
        let kind = kind.or_else(|| is_among_sources(file, reading, &accounted).then_some(own));
        if let Some(kind) = kind {
            unused.entry((folder_of(file), kind)).or_default().push(file);
        }
    }
    unused
}

/// For one folder's unused `files` of one `kind`, in a dataset of the kind `own`.
fn warnings(files: &[&PathBuf], kind: Kind, own: Kind) -> Vec<Finding> {
    let (message, remedy) = match kind {
        Kind::Foreign(_) => (format!("{kind} labels are not supported"), "to use them, export them as COCO"),
        _ if kind == own => (
            "this label file is not used: its image is missing, or is in no list or split".to_owned(),
            "restore the image, add it to a split, or delete the file",
        ),
        Kind::Read(_) => (
            format!("the dataset is read as {own}, so these {kind} labels are not used"),
            "to use them, give their own file or folder",
        ),
    };
    if files.len() > MOST_NAMED || kind != own && files.len() > 1 {
        let message = format!("{message}; the same is true of {} more in this folder", files.len() - 1);
        return vec![Finding::warning("labels-unused", files[0], message, remedy)];
    }
    files.iter().map(|&file| Finding::warning("labels-unused", file, &message, remedy)).collect()
}

/// One finding for each folder of the dataset's images, or of a split, that has images which nothing labels.
/// Those with one of the `named` stems have a finding already.
fn unlabelled_images(data: &Path, all: &[PathBuf], reading: &Reading, named: &HashSet<&OsStr>) -> Vec<Finding> {
    let used = Files::of(reading.drafts.iter().map(|draft| draft.image.as_path()));
    let has_file_per_image =
        [Format::Labelme, Format::Kitti, Format::VisDrone, Format::Dota, Format::MaskImages].contains(&reading.format);
    let of_folder = |siblings: &[PathBuf]| {
        let folder = folder_of(&siblings[0]);
        let is_of_split = folder
            .strip_prefix(data)
            .is_ok_and(|below| below.iter().any(|name| SplitName::of_word(&name.to_string_lossy()).is_some()))
            && !folder.starts_with(data.join("runs"));
        let is_in_use = folder.canonicalize().is_ok_and(|folder| used.0.contains_key(&folder));
        // With a label file for each image, the folders in use have their backgrounds, and any other may have lost its labels.
        let is_reported = if has_file_per_image {
            !is_in_use && !folder.starts_with(data.join("runs"))
        } else {
            is_of_split || is_in_use
        };
        (is_reported && !is_under_masks(folder, data)).then_some(())?;
        let is_unnamed = |file: &&PathBuf| is_image(file) && file.file_stem().is_some_and(|stem| !named.contains(stem));
        let mut images = used.lacking(siblings).filter(is_unnamed);
        let (first, count) = (images.next()?, counted(1 + images.count(), "image"));
        let message =
            format!("this folder has {count} in no label file or list, such as this one; such images are skipped");
        Some(Finding::warning("image-unlabelled", first, message, "to use them, label them or list them"))
    };
    all.chunk_by(|a, b| a.parent() == b.parent()).filter_map(of_folder).collect()
}

/// Whether `file` is a damaged XML file in a folder of annotations.
fn is_among_sources(file: &Path, reading: &Reading, accounted: &Files<'_>) -> bool {
    reading.format == Format::Voc
        && has_extension(file, &["xml"])
        && folder_of(file).canonicalize().is_ok_and(|folder| accounted.0.contains_key(&folder))
}

/// The child of `data` that `path` is or lies in.
fn branch_of<'a>(path: &'a Path, data: &Path) -> Option<&'a Path> {
    path.ancestors().find(|above| above.parent() == Some(data))
}

/// The children of `data` that hold images, and nothing of the dataset. Trainers keep their predictions in `runs`.
fn branches_apart<'a>(data: &Path, all: &'a [PathBuf], reading: &Reading) -> HashSet<&'a Path> {
    let of_dataset = reading.drafts.iter().flat_map(|draft| [&draft.image, &draft.source]);
    let used: HashSet<_> = of_dataset.filter_map(|file| branch_of(file, data)).collect();
    let with_images = all.iter().filter(|file| is_image(file)).filter_map(|image| branch_of(image, data));
    with_images.filter(|branch| !branch.ends_with("runs") && !used.contains(*branch)).collect()
}

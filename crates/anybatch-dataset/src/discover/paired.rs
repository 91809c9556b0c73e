//! Finding the image that belongs to a label file, in formats with such a file for each image.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use crate::io::files::{IMAGE_EXTENSIONS, Listing, has_extension, is_image, lower_name, swap_component};
use crate::io::text::quoted;
use crate::types::Finding;
use crate::types::draft::{Draft, SplitName, words};
use crate::types::paths::folder_of;

const IMAGE_FOLDERS: [&str; 8] = ["JPEGImages", "images", "Images", "PNGImages", "img", "image_2", "image", "imgs"];
/// The last words of the names of folders of labels.
const LABEL_WORDS: [&str; 12] =
    ["annotations", "annotation", "annot", "ann", "anns", "labels", "label", "xmls", "xml", "txt", "json", "jsons"];
/// Words in the names of folders that hold nothing but masks.
const MASK_WORDS: [&str; 10] =
    ["masks", "mask", "gt", "groundtruth", "truth", "segmentation", "segmentations", "seg", "instances", "trimaps"];

pub(crate) fn is_label_folder(folder: &Path) -> bool {
    let name = words(&folder.file_name().unwrap_or_default().to_string_lossy());
    name.split_whitespace().next_back().is_some_and(|last| LABEL_WORDS.contains(&last))
        || name.split_whitespace().any(|word| MASK_WORDS.contains(&word))
}

/// Whether its name says that the pictures in it are labels. Photographs of faces are sorted into `with_mask`.
pub(crate) fn is_mask_folder(folder: &Path) -> bool {
    is_label_folder(folder) && !["with", "no", "incorrect"].iter().any(|word| lower_name(folder).starts_with(word))
}

/// Whether `folder` is, or lies in, a folder of masks below `root`.
pub(crate) fn is_under_masks(folder: &Path, root: &Path) -> bool {
    folder.ancestors().take_while(|above| *above != root && above.starts_with(root)).any(is_mask_folder)
}

/// The images of each folder looked in so far, by stem. Listing a folder once costs less than trying extensions.
#[derive(Default)]
pub(crate) struct ImageIndex {
    folders: HashMap<PathBuf, HashMap<OsString, Vec<PathBuf>>>,
}

impl ImageIndex {
    /// The image named as `labels` is, or else the one that it states as `filename`. Renaming files leaves that stale.
    pub(crate) fn find(&mut self, labels: &Path, filename: Option<&str>) -> Option<PathBuf> {
        let stated = filename.map(|written| folder_of(labels).join(written.replace('\\', "/")));
        let filename = stated.as_deref().and_then(Path::file_name).map(Path::new);
        // `a.jpg.xml` belongs to `a.jpg`.
        let own = labels.file_stem().map(Path::new);
        let stems = [labels.file_stem(), own.filter(|own| is_image(own)).and_then(Path::file_stem)];
        // A label file made by copying another still names that one's image.
        let extension = labels.extension().unwrap_or_default();
        let is_unclaimed = |name: &&Path| !labels.with_file_name(name).with_extension(extension).exists();
        let named = std::iter::once_with(|| filename.filter(is_unclaimed).and_then(Path::file_stem));
        let mut stems = stems.into_iter().chain(named).flatten();
        let near =
            stems.find_map(|stem| places(folder_of(labels)).find_map(|folder| self.in_folder(folder, stem, filename)));
        // labelme writes the image's path from the label file's folder.
        near.or_else(|| stated.clone().filter(|path| path.file_stem() == labels.file_stem() && path.is_file()))
    }

    /// The image that is named as `name` is, which stands in the folder of `mask`. It is not the mask itself.
    pub(crate) fn find_for_mask(&mut self, name: &Path, mask: &Path) -> Option<PathBuf> {
        let (stem, own) = (name.file_stem()?, folder_of(name));
        let mut usual = places(own).skip((name == mask).into());
        usual.find_map(|folder| self.in_folder(folder, stem, None).filter(|image| image != mask)).or_else(|| {
            // The images' folder may have any name, if it is the only one beside the masks' that has this image.
            let siblings = is_mask_folder(own).then(|| Listing::of(folder_of(own)).folders)?;
            let others = siblings.into_iter().filter(|folder| !is_label_folder(folder));
            let images: Vec<_> = others.filter_map(|folder| self.in_folder(folder, stem, None)).collect();
            <[_; 1]>::try_from(images).ok().map(|[only]| only)
        })
    }

    pub(crate) fn missing(labels: &Path, filename: Option<&str>) -> Finding {
        let stem = labels.file_stem().unwrap_or_default().to_string_lossy();
        let message =
            format!("image {} is not beside this file, or in JPEGImages or images", quoted(filename.unwrap_or(&stem)));
        Finding::error("missing-image", labels, message, "restore the image, or remove its annotation").skippable()
    }

    fn in_folder(&mut self, folder: PathBuf, stem: &OsStr, filename: Option<&Path>) -> Option<PathBuf> {
        let images = self.folders.entry(folder).or_insert_with_key(|folder| by_stem(folder)).get(stem)?;
        let rank = |image: &&PathBuf| {
            let is_named = filename.is_some_and(|name| image.ends_with(name));
            (!is_named, IMAGE_EXTENSIONS.iter().position(|extension| has_extension(image, &[extension])))
        };
        images.iter().min_by_key(rank).cloned()
    }
}

/// Where the images for a folder of labels may be, best first.
fn places(labels: &Path) -> impl Iterator<Item = PathBuf> {
    let named = LazyCell::new(|| labels.ancestors().take(3).find(|folder| is_label_folder(folder)).map(lower_name));
    let twins = IMAGE_FOLDERS.into_iter().filter_map(move |name| {
        swap_component(labels, &["Annotations", "labels", "xmls", "xml"], name)
            .or_else(|| swap_component(labels, &[named.as_deref()?], name))
    });
    // `val_annotations` goes with `val_images`, or with `val`.
    let name = labels.file_name().unwrap_or_default().to_string_lossy();
    let word = ["annotations", "labels", "masks", "annot"].into_iter().find(|word| name.contains(word));
    let [renamed, shortened] = ["images", ""].map(|other| {
        let twin = name.replace(word?, other);
        Some(twin.trim_matches(['_', '-'])).filter(|twin| !twin.is_empty()).map(|twin| labels.with_file_name(twin))
    });
    let nearby = labels.ancestors().take(3).flat_map(|above| IMAGE_FOLDERS.map(|name| above.join(name)));
    let of_splits = ["train", "val", "valid", "test"].into_iter().filter(|_| is_label_folder(labels));
    let of_splits = of_splits.map(|split| labels.with_file_name("images").join(split));
    let (own, parent) = (labels.to_owned(), folder_of(labels).to_owned());
    [own].into_iter().chain(twins).chain(renamed).chain(nearby).chain([parent]).chain(of_splits).chain(shortened)
}

fn by_stem(folder: &Path) -> HashMap<OsString, Vec<PathBuf>> {
    let mut images: HashMap<_, Vec<_>> = HashMap::new();
    for image in Listing::of(folder).files.into_iter().filter(|file| is_image(file)) {
        images.entry(image.file_stem().unwrap_or_default().to_owned()).or_default().push(image);
    }
    images
}

/// Images with no label file among those that have one. Labelling tools write none for an image with no objects.
/// The `others` are accounted for: they are masks, or have a label file that cannot be read.
pub(crate) fn unlabelled(
    root: &Path,
    files: &[PathBuf],
    drafts: &[Draft],
    others: &[PathBuf],
    findings: &mut Vec<Finding>,
) -> Vec<Draft> {
    let annotated = drafts.iter().map(|draft| &draft.image).chain(others);
    let annotated: HashSet<_> = annotated.map(|image| image.with_extension("")).collect();
    let folders: HashSet<_> = drafts.iter().map(|draft| folder_of(&draft.image)).collect();
    let images = files.iter().filter(|file| is_image(file) && folders.contains(folder_of(file)));
    let background = |image: &PathBuf| {
        let message = "the image has no annotation, so it is treated as having no objects";
        findings.push(Finding::warning("image-unlabelled", image, message, "if it has objects, label it or remove it"));
        Draft::background(SplitName::of_file(image, root), image.clone())
    };
    images.filter(|image| !annotated.contains(&image.with_extension(""))).map(background).collect()
}

//! Finding the image that belongs to an annotation.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use crate::io::files::{IMAGE_EXTENSIONS, Listing, has_extension, is_image, lower_name, swap_component};
use crate::types::paths::folder_of;

const IMAGE_FOLDERS: [&str; 5] = ["JPEGImages", "images", "Images", "PNGImages", "img"];

/// The images of each folder looked in so far, by stem. Listing a folder once costs less than trying extensions.
#[derive(Default)]
pub(super) struct ImageIndex {
    folders: HashMap<PathBuf, HashMap<OsString, Vec<PathBuf>>>,
}

impl ImageIndex {
    /// The image named as `xml` is, or else the one that its `<filename>` names. Renaming files leaves that stale.
    pub(super) fn find(&mut self, xml: &Path, filename: Option<&str>) -> Option<PathBuf> {
        let filename = filename.and_then(|written| written.rsplit(['/', '\\']).next()).map(Path::new);
        // `a.jpg.xml` belongs to `a.jpg`.
        let own = xml.file_stem().map(Path::new);
        let stems = [xml.file_stem(), own.filter(|own| is_image(own)).and_then(Path::file_stem)];
        // An annotation made by copying another still names that one's image.
        let is_unclaimed = |name: &&Path| !xml.with_file_name(name).with_extension("xml").exists();
        let named = std::iter::once_with(|| filename.filter(is_unclaimed).and_then(Path::file_stem));
        let mut stems = stems.into_iter().chain(named).flatten();
        stems.find_map(|stem| places(folder_of(xml)).find_map(|folder| self.in_folder(folder, stem, filename)))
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

/// Where the images for a folder of annotations may be, best first.
fn places(annotations: &Path) -> impl Iterator<Item = PathBuf> {
    let twin = |name| swap_component(annotations, &["Annotations", "labels", "xmls", "xml"], name);
    let twins = IMAGE_FOLDERS.into_iter().filter_map(twin);
    // `val_annotations` goes with `val_images`.
    let name = annotations.file_name().unwrap_or_default().to_string_lossy();
    let word = ["annotations", "labels"].into_iter().find(|word| name.contains(word));
    let renamed = word.map(|word| annotations.with_file_name(name.replace(word, "images")));
    let nearby = annotations.ancestors().take(3).flat_map(|above| IMAGE_FOLDERS.map(|name| above.join(name)));
    let parent = folder_of(annotations).to_owned();
    let is_flat = lower_name(annotations) == "annotations";
    let of_splits = ["train", "val", "valid", "test"].into_iter().filter(move |_| is_flat);
    let of_splits = of_splits.map(|split| annotations.with_file_name("images").join(split));
    [annotations.to_owned()].into_iter().chain(twins).chain(renamed).chain(nearby).chain([parent]).chain(of_splits)
}

fn by_stem(folder: &Path) -> HashMap<OsString, Vec<PathBuf>> {
    let mut images: HashMap<_, Vec<_>> = HashMap::new();
    for image in Listing::of(folder).files.into_iter().filter(|file| is_image(file)) {
        images.entry(image.file_stem().unwrap_or_default().to_owned()).or_default().push(image);
    }
    images
}

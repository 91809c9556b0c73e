//! Which pictures are masks, and of which images.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::discover::paired::{ImageIndex, is_mask_folder};
use crate::formats::Folder;
use crate::io::files::{is_image, lower_name};
use crate::types::Finding;
use crate::types::draft::SplitName;
use crate::types::paths::folder_of;

/// What may follow the image's name in its mask's.
const SUFFIXES: [&str; 8] = ["mask", "masks", "label", "gt", "seg", "segmentation", "l", "lab"];

pub(super) struct Pair<'a> {
    pub(super) mask: &'a Path,
    pub(super) image: Option<PathBuf>,
    /// Of the folder that makes the file a mask, in lower case. Empty if only the file's own name does.
    pub(super) folder_name: String,
}

impl Pair<'_> {
    pub(super) fn says_objects(&self) -> bool {
        ["instance", "object"].iter().any(|word| self.folder_name.contains(word))
    }

    /// The name of a folder such as `masks/cat`, where the images are not sorted in the same way.
    pub(super) fn class_folder(&self) -> Option<String> {
        let (own, image) = (folder_of(self.mask), self.image.as_ref()?);
        let name = own.file_name()?.to_string_lossy();
        let is_class = !self.folder_name.is_empty() && !is_mask_folder(own) && SplitName::of_word(&name).is_none();
        (is_class && lower_name(own) != lower_name(folder_of(image))).then(|| name.into_owned())
    }
}

/// `a_mask.png` and `a_mask_1.png` are masks of `a`.
fn without_suffix(mask: &Path) -> Option<PathBuf> {
    const SEPARATORS: [char; 3] = ['_', '-', '.'];
    let unnumbered = mask.file_stem()?.to_str()?.trim_end_matches(|c: char| c.is_ascii_digit());
    let (stem, suffix) = unnumbered.trim_end_matches(SEPARATORS).rsplit_once(SEPARATORS)?;
    let name = || mask.with_file_name(stem).with_added_extension(mask.extension().unwrap_or_default());
    SUFFIXES.contains(&suffix.to_lowercase().as_str()).then(name)
}

/// Each mask with its image, if it has one. Of several kinds of mask, such as classes and objects, only one is read.
pub(super) fn find<'a>(folder: &Folder<'a>, findings: &mut Vec<Finding>) -> Vec<Pair<'a>> {
    let (mut index, mut kinds) = (ImageIndex::default(), BTreeMap::<_, Vec<_>>::new());
    for mask in folder.files.iter().filter(|file| is_image(file)) {
        let mut above = mask.ancestors().skip(1).take_while(|above| *above != folder.root);
        let folder_name = above.find(|above| is_mask_folder(above)).map(lower_name).unwrap_or_default();
        let image = without_suffix(mask).and_then(|name| index.find_for_mask(&name, mask));
        // Beside its images, a file is a mask only if it has an image.
        if image.is_some() || !folder_name.is_empty() {
            let pair = Pair { mask, image: image.or_else(|| index.find_for_mask(mask, mask)), folder_name };
            kinds.entry((pair.says_objects(), pair.folder_name.clone())).or_default().push(pair);
        }
    }
    let (mut chosen, mut images) = (Vec::new(), BTreeSet::new());
    for pairs in kinds.into_values().filter(|pairs| pairs.iter().any(|pair| pair.image.is_some())) {
        if pairs.iter().filter_map(|pair| pair.image.as_ref()).any(|image| images.contains(image)) {
            let message = "another folder has masks of the same images, so this folder's masks are not used";
            let remedy = "to use them, move the other folder away";
            findings.push(Finding::warning("labels-unused", pairs[0].mask, message, remedy));
        } else {
            images.extend(pairs.iter().filter_map(|pair| pair.image.clone()));
            chosen.extend(pairs);
        }
    }
    chosen
}

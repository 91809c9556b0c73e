//! A folder of masks, each a picture of its image's size in which a value stands for a class or for an object.

mod meaning;
mod names;
mod pairs;
mod regions;

use std::collections::BTreeMap;

use meaning::Meaning;
use pairs::Pair;

use crate::discover::paired::ImageIndex;
use crate::formats::labelled::{FilePerImage, ImageLabels, Labelled};
use crate::formats::{Folder, Reader};
use crate::io::parallel;
use crate::io::raster::Palette;
use crate::types::draft::Reading;
use crate::types::finding::{counted, marked_skippable};
use crate::types::{Finding, Format, Options};

pub(super) const READER: Reader = Reader {
    name: "mask image",
    formats: &[Format::MaskImages],
    read_folder: |folder, options, findings| {
        let pairs = pairs::find(folder, findings);
        (!pairs.is_empty()).then(|| read(folder, &pairs, options, findings))
    },
    ..Reader::DEFAULT
};

fn read(
    folder: &Folder<'_>,
    pairs: &[Pair<'_>],
    options: &Options<'_>,
    findings: &mut Vec<Finding>,
) -> Result<Reading, Finding> {
    let list = names::find(folder.files).map(names::read).transpose()?;
    let has_indices = !list.as_ref().is_some_and(|list| list.has_colours) && regions::share_a_palette(pairs);
    let palette = if has_indices { Palette::Indices } else { Palette::Colours };
    let read_one = |pair: &Pair<'_>, findings: &mut Vec<Finding>| {
        let read = if pair.image.is_some() {
            regions::read(pair.mask, palette)
        } else {
            Err(ImageIndex::missing(pair.mask, None))
        };
        read.map_err(|error| findings.push(error)).ok()
    };
    let masks = marked_skippable(findings, |findings| parallel::map(pairs, findings, read_one));
    let meaning = Meaning::of(&pairs[0], &masks.iter().flatten().collect::<Vec<_>>(), list, findings);
    let mut soft = pairs.iter().zip(&masks).filter(|(_, mask)| mask.as_ref().is_some_and(|mask| mask.was_soft));
    if let Some((first, _)) = soft.next() {
        let message =
            format!("in {}, such as this one, soft edges are thresholded at 128", counted(1 + soft.count(), "mask"));
        findings.push(Finding::warning(
            "part-ignored",
            first.mask,
            message,
            "save masks as PNG, without anti-aliasing",
        ));
    }

    // An image may have a mask for each object, or for each class.
    let mut images = BTreeMap::new();
    for (pair, mask) in pairs.iter().zip(masks) {
        let Some(image) = &pair.image else { continue };
        let unlabelled = || Labelled::in_folder(folder.root, image.clone(), pair.mask, ImageLabels::default());
        let labels = &mut images.entry(image).or_insert_with(unlabelled).labels;
        match mask {
            Some(mask) if labels.declared.is_none_or(|(size, _)| size == mask.size) => {
                labels.declared = Some((mask.size, 1));
                let objects = meaning.objects(pair, mask).into_iter();
                labels.objects.extend(objects.map(|(class, object)| (class, object.into_label(1, options.masks))));
            }
            other => {
                let error = |_| {
                    let message = "another mask of the same image has another size";
                    Finding::error("size-mismatch", pair.mask, message, "give every mask its image's size").skippable()
                };
                findings.extend(other.map(error));
                labels.lost_labels = true;
            }
        }
    }
    let files: Vec<_> = pairs.iter().map(|pair| pair.mask.to_owned()).collect();
    let format = FilePerImage { format: Format::MaskImages, declared_classes: &[], masks: options.masks };
    Ok(format.finish(folder, images.into_values().collect(), &files, findings))
}

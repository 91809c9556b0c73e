//! Pascal VOC: an XML file for each image, split by the lists in `ImageSets` or by folder.

mod annotation;
mod classes;
mod image_sets;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use annotation::{Annotation, is_annotation};

use crate::discover::paired::{ImageIndex, unlabelled};
use crate::discover::{locate, split_lists};
use crate::formats::{Reader, cvat, is_text_labels};
use crate::io::files::{has_extension, lower_name};
use crate::io::parallel;
use crate::io::text::{self, Decoder, quoted};
use crate::types::draft::{Draft, Label, Reading, SplitName};
use crate::types::finding::marked_skippable;
use crate::types::paths::folder_of;
use crate::types::{Finding, Format};

type Chosen<'a> = Vec<(SplitName, &'a Path)>;

pub(super) const READER: Reader = Reader {
    name: "Pascal VOC",
    formats: &[Format::Voc],
    extensions: &["xml"],
    recognises: |file| {
        let start = text::peek(file);
        is_annotation(&start) && !cvat::is_annotations(&start)
    },
    is_laid_out: |folder| folder.root.join("ImageSets").is_dir() && folder.has_labels(&READER),
    read_folder: |folder, _, findings| {
        folder.has_labels(&READER).then(|| Ok(read(folder.root, folder.files, findings)))
    },
    ..Reader::DEFAULT
};

fn read(root: &Path, files: &[PathBuf], findings: &mut Vec<Finding>) -> Reading {
    let mut index = ImageIndex::default();
    let (mut chosen, mut backgrounds, mut has_lists) = (Chosen::new(), Vec::new(), false);
    for (annotations, xmls) in by_annotations_folder(files) {
        let listed = annotations.map(|folder| image_sets::read(folder_of(folder), findings)).unwrap_or_default();
        if let Some(annotations) = annotations.filter(|_| !listed.is_empty()) {
            has_lists = true;
            chosen.extend(choose_listed(annotations, &xmls, listed, &mut index, &mut backgrounds, findings));
        } else {
            chosen.extend(xmls.into_iter().map(|xml| (SplitName::of_file(xml, root), xml)));
        }
    }

    let decoder = Decoder::new(chosen.iter().map(|(_, xml)| *xml));
    let annotations = marked_skippable(findings, |findings| {
        parallel::map(&chosen, findings, |(_, xml), findings| {
            annotation::read(xml, &decoder, findings).map_err(|error| findings.push(error)).ok()
        })
    });
    let classes = classes::names(root, annotations.iter().flatten(), findings);
    let class_of: HashMap<_, _> = classes.iter().zip(0..).collect();
    let mut drafts = Vec::new();
    let mut unreadable = Vec::new();
    for ((split, xml), annotation) in chosen.into_iter().zip(annotations) {
        let Some(Annotation { filename, declared, objects, lost_labels }) = annotation else {
            unreadable.extend(index.find(xml, None));
            continue;
        };
        let Some(image) = index.find(xml, filename.as_deref()) else {
            findings.push(ImageIndex::missing(xml, filename.as_deref()));
            continue;
        };
        // One folder of annotations may serve a folder of images for each split.
        let split = if has_lists || split != SplitName::Train { split } else { SplitName::of_file(&image, root) };
        let labels = objects.iter().map(|(name, label)| Label { class: class_of[name], ..label.clone() }).collect();
        drafts.push(Draft { source: xml.to_owned(), declared, labels, lost_labels, ..Draft::background(split, image) });
    }
    if has_lists {
        drafts.extend(backgrounds);
    } else {
        drafts.extend(unlabelled(root, files, &drafts, &unreadable, findings));
        split_lists::apply(files, is_text_labels, &mut drafts, findings);
    }
    Reading { format: Format::Voc, classes, drafts }
}

/// The XML files by the `Annotations` folder above them, if there is one: `VOCdevkit` holds one for each year.
/// Elsewhere, a folder's XML files count only if one of them is an annotation.
fn by_annotations_folder(files: &[PathBuf]) -> BTreeMap<Option<&Path>, Vec<&Path>> {
    let xmls: Vec<_> = files.iter().filter(|file| has_extension(file, &["xml"])).map(PathBuf::as_path).collect();
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for siblings in xmls.chunk_by(|a, b| a.parent() == b.parent()) {
        let annotations = siblings[0].ancestors().find(|folder| lower_name(folder) == "annotations");
        if annotations.is_some() || siblings.iter().any(|xml| is_annotation(&text::peek(xml))) {
            groups.entry(annotations).or_default().extend(siblings);
        }
    }
    groups
}

/// The annotations that the lists name. A listed test image that has none joins `backgrounds`.
fn choose_listed<'a>(
    annotations: &Path,
    xmls: &[&'a Path],
    listed: Vec<(SplitName, image_sets::Listed)>,
    index: &mut ImageIndex,
    backgrounds: &mut Vec<Draft>,
    findings: &mut Vec<Finding>,
) -> Chosen<'a> {
    let by_id: HashMap<_, _> = xmls.iter().map(|&xml| (xml.with_extension(""), xml)).collect();
    let mut chosen = Chosen::new();
    for (split, image_sets::Listed { id, list, line }) in listed {
        let last_part = id.rsplit('/').next().unwrap_or(&id);
        if let Some(xml) =
            [&id, last_part].into_iter().flat_map(locate::spellings).find_map(|id| by_id.get(&annotations.join(id)))
        {
            chosen.push((split, xml));
            continue;
        }
        let expected = annotations.join(format!("{id}.xml"));
        let message = format!("{} has no annotation at {}", quoted(&id), expected.display());
        let remedy = "restore the annotation, or remove the line";
        // Challenges keep the annotations of their test images to themselves.
        if split == SplitName::Test
            && let Some(image) = index.find(&expected, None)
        {
            findings.push(Finding::warning("image-unlabelled", list, message, remedy).at(line));
            backgrounds.push(Draft::background(split, image));
        } else {
            findings.push(Finding::error("missing-path", list, message, remedy).at(line).skippable());
        }
    }
    chosen
}

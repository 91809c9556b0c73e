//! Pascal VOC: an XML file for each image, split by the lists in `ImageSets` or by folder.

mod annotation;
mod image_sets;
mod images;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use annotation::Annotation;
pub(crate) use annotation::is_annotation;
use images::ImageIndex;

use crate::draft::{Draft, Label, Reading, SplitName};
use crate::files::{Listing, folder_of, has_extension, lower_name};
use crate::finding::{counted, of_samples};
use crate::text::{self, quoted};
use crate::{Finding, Format, files, locate, parallel, split_lists};

type Chosen<'a> = Vec<(SplitName, &'a Path)>;

pub(crate) fn read(root: &Path, files: &[PathBuf], findings: &mut Vec<Finding>) -> Reading {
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

    let annotations = of_samples(findings, |findings| {
        parallel::map(&chosen, findings, |(_, xml), findings| {
            annotation::read(xml, findings).map_err(|error| findings.push(error)).ok()
        })
    });
    let classes = classes(root, annotations.iter().flatten(), findings);
    let class_of: HashMap<_, _> = classes.iter().zip(0..).collect();
    let mut drafts = Vec::new();
    let mut spoilt = Vec::new();
    for ((split, xml), annotation) in chosen.into_iter().zip(annotations) {
        let Some(Annotation { filename, declared, objects, lost_labels }) = annotation else {
            spoilt.extend(index.find(xml, None));
            continue;
        };
        let Some(image) = index.find(xml, filename.as_deref()) else {
            let name = filename.unwrap_or_else(|| xml.file_stem().unwrap_or_default().to_string_lossy().into_owned());
            let message = format!("image {} is not beside this file, or in JPEGImages or images", quoted(&name));
            findings.push(
                Finding::error("missing-image", xml, message, "restore the image, or remove its annotation")
                    .skippable(),
            );
            continue;
        };
        // One folder of annotations may serve a folder of images for each split.
        let split = if has_lists || split != SplitName::Train { split } else { SplitName::of_file(&image, root) };
        let labels = objects.iter().map(|(name, label)| Label { class: class_of[name], ..label.clone() }).collect();
        drafts.push(Draft { source: xml.to_owned(), declared, labels, lost_labels, ..Draft::background(split, image) });
    }
    if !has_lists {
        backgrounds = unannotated(root, files, &drafts, &spoilt, findings);
    }
    drafts.extend(backgrounds);
    if !has_lists {
        split_lists::apply(files, &mut drafts, findings);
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

/// Images with no XML file among those that have one. Labelling tools write none for an image with no objects.
/// The `spoilt` have one that cannot be read.
fn unannotated(
    root: &Path,
    files: &[PathBuf],
    drafts: &[Draft],
    spoilt: &[PathBuf],
    findings: &mut Vec<Finding>,
) -> Vec<Draft> {
    let annotated = drafts.iter().map(|draft| &draft.image).chain(spoilt);
    let annotated: HashSet<_> = annotated.map(|image| image.with_extension("")).collect();
    let folders: HashSet<_> = drafts.iter().map(|draft| folder_of(&draft.image)).collect();
    let images = files.iter().filter(|file| files::is_image(file) && folders.contains(folder_of(file)));
    let background = |image: &PathBuf| {
        let message = "the image has no annotation, so is taken to have no objects";
        findings.push(Finding::warning("image-unlabelled", image, message, "if it has some, label or remove it"));
        Draft::background(SplitName::of_file(image, root), image.clone())
    };
    images.filter(|image| !annotated.contains(&image.with_extension(""))).map(background).collect()
}

/// The names in the label list in its order, then any others that the annotations use, sorted.
fn classes<'a>(
    root: &Path,
    annotations: impl Iterator<Item = &'a Annotation>,
    findings: &mut Vec<Finding>,
) -> Vec<String> {
    let mut unlisted: BTreeMap<&str, usize> = BTreeMap::new();
    for (name, _) in annotations.flat_map(|annotation| &annotation.objects) {
        *unlisted.entry(name).or_default() += 1;
    }
    let home = if lower_name(root) == "annotations" { folder_of(root) } else { root };
    let beside = Listing::of(home).files;
    let named = |name: &&str| beside.iter().find(|file| lower_name(file) == *name);
    let Some(list) = ["labels.txt", "labelmap.txt", "classes.txt"].iter().find_map(named) else {
        return unlisted.into_keys().map(str::to_owned).collect();
    };

    let contents = text::read(list).map_err(|error| findings.push(error)).unwrap_or_default();
    let is_cvat = lower_name(list) == "labelmap.txt";
    let (mut classes, mut seen) = (Vec::new(), BTreeSet::new());
    let lines = text::lines(&contents).map(|(_, line)| line).filter(|line| !(is_cvat && line.starts_with('#')));
    // CVAT writes `name:colour:parts:actions`.
    let mut names: Vec<_> =
        lines.map(|line| line.split_once(':').filter(|_| is_cvat).map_or(line, |(name, _)| name)).collect();
    // pytorch-ssd once took all names on one line.
    if let [line] = names[..]
        && !unlisted.contains_key(line)
    {
        names = line.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    }
    for name in names {
        let is_used = unlisted.remove(name).is_some();
        let is_placeholder = !is_used && name.trim_matches('_').eq_ignore_ascii_case("background");
        if !is_placeholder && seen.insert(name) {
            classes.push(name.to_owned());
        }
    }
    for (name, count) in unlisted {
        let message = format!("{} is not listed but names {}, so is added", quoted(name), counted(count, "object"));
        findings.push(Finding::warning("class-unlisted", list, message, "list it, or correct its spelling"));
        classes.push(name.to_owned());
    }
    classes
}

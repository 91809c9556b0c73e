//! What the formats share that name each object's class: one image's labels, and a dataset of such images.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::discover::listed::find_images;
use crate::discover::paired::{ImageIndex, unlabelled};
use crate::discover::split_files::by_split;
use crate::discover::{locate, split_folders, split_lists};
use crate::formats::{Folder, is_text_labels};
use crate::io::files::{has_extension, lower_name};
use crate::io::parallel;
use crate::io::text::{Decoder, quoted};
use crate::types::draft::{Classes, Draft, Label, Reading, SplitName};
use crate::types::finding::marked_skippable;
use crate::types::outline::Drawn;
use crate::types::paths::folder_of;
use crate::types::{Finding, Format, Role, Size};

/// The one class of a dataset that names none.
const UNNAMED: &str = "object";

/// Each object has its class's name, or `None` where the file gives none.
#[derive(Default)]
pub(super) struct ImageLabels {
    pub(super) declared: Option<(Size, u32)>,
    pub(super) objects: Vec<(Option<String>, Label)>,
    pub(super) lost_labels: bool,
}

/// Where the objects of one label file go.
pub(super) struct Collector<'a> {
    pub(super) file: &'a Path,
    pub(super) masks: bool,
    pub(super) findings: &'a mut Vec<Finding>,
    pub(super) labels: ImageLabels,
}

impl<'a> Collector<'a> {
    pub(super) fn new(file: &'a Path, masks: bool, findings: &'a mut Vec<Finding>) -> Self {
        Self { file, masks, findings, labels: ImageLabels::default() }
    }

    /// `kind` is the file's own word for the shape. Returns the label, if the shape gives one.
    pub(super) fn add(&mut self, class: Option<String>, kind: &str, line: u32, drawn: Drawn) -> Option<&mut Label> {
        match drawn {
            Ok(Some(outline)) => {
                self.labels.objects.push((class, outline.into_label(line, self.masks)));
                return self.labels.objects.last_mut().map(|(_, label)| label);
            }
            Ok(None) => {
                let owner = class.map(|name| format!(" of a {}", quoted(&name))).unwrap_or_default();
                let message = format!("the {}{owner} has no area, and is skipped", quoted(kind));
                self.findings
                    .push(Finding::warning("labels-unused", self.file, message, "draw a box instead").at(line));
            }
            Err(why) => {
                let message = format!("a {} cannot be read: {why}", quoted(kind));
                self.fail(Finding::error("bad-object", self.file, message, "draw it again, or delete it").at(line));
            }
        }
        None
    }

    pub(super) fn fail(&mut self, error: Finding) {
        self.findings.push(error.skippable());
        self.labels.lost_labels = true;
    }
}

/// An image that was found, and the labels that `source` gives it.
pub(super) struct Labelled {
    pub(super) split: SplitName,
    pub(super) image: PathBuf,
    pub(super) source: PathBuf,
    pub(super) labels: ImageLabels,
}

/// The classes are those `declared`, and then the other names in use, sorted.
pub(super) fn number_classes(
    format: Format,
    images: Vec<Labelled>,
    declared: &[&str],
    findings: &mut Vec<Finding>,
) -> Reading {
    let objects = images.iter().flat_map(|image| &image.labels.objects);
    let names: BTreeSet<_> = objects.filter_map(|(name, _)| name.as_deref()).collect();
    let mut classes = Classes::default();
    for name in declared.iter().chain(&names) {
        classes.number(name);
    }
    let is_unnamed = classes.names.is_empty();
    let mut drafts = Vec::with_capacity(images.len());
    for Labelled { split, image, source, labels: ImageLabels { declared, objects, mut lost_labels } } in images {
        let mut labels = Vec::with_capacity(objects.len());
        for (name, label) in objects {
            if let Some(name) = name {
                labels.push(Label { class: classes.number(&name), ..label });
            } else if is_unnamed {
                if classes.names.is_empty() {
                    let message = format!("no object names a class, so all are of the class `{UNNAMED}`");
                    findings.push(Finding::warning("classes-unnamed", &source, message, "name the classes"));
                }
                labels.push(Label { class: classes.number(UNNAMED), ..label });
            } else if label.role == Role::Ignored {
                labels.push(label);
            } else {
                let message = format!("an object of {} has no class, and others have one", image.display());
                let error = Finding::error("bad-object", &source, message, "give it a class, or delete it");
                findings.push(error.at(label.line).skippable());
                lost_labels = true;
            }
        }
        drafts.push(Draft { source, declared, labels, lost_labels, ..Draft::background(split, image) });
    }
    Reading { format, classes: classes.names, drafts }
}

/// A format with a label file for each image, which is named as the image is.
pub(super) struct FilePerImage<'a> {
    pub(super) format: Format,
    pub(super) declared_classes: &'a [&'a str],
    pub(super) masks: bool,
}

impl FilePerImage<'_> {
    /// `parse` fills the collector, and returns the image's name if the file states it.
    pub(super) fn read(
        &self,
        folder: &Folder<'_>,
        sources: &[PathBuf],
        findings: &mut Vec<Finding>,
        parse: impl Fn(&Decoder<'_>, &mut Collector<'_>) -> Result<Option<String>, Finding> + Sync,
    ) -> Reading {
        let decoder = Decoder::new(sources.iter().map(PathBuf::as_path));
        let read = |source: &PathBuf, findings: &mut Vec<Finding>| {
            let mut collector = Collector::new(source, self.masks, findings);
            let name = parse(&decoder, &mut collector).map_err(|error| collector.fail(error)).ok().flatten();
            (name, collector.labels)
        };
        let parsed = marked_skippable(findings, |findings| parallel::map(sources, findings, read));
        let (mut index, mut images) = (ImageIndex::default(), Vec::new());
        for (source, (name, labels)) in sources.iter().zip(parsed) {
            match index.find(source, name.as_deref()) {
                Some(image) => images.push(Labelled::in_folder(folder.root, image, source, labels)),
                None if labels.objects.is_empty() => {}
                None if self.format == Format::Labelme => {
                    let remedy = "restore the image's own file, since a copy in `imageData` is not read".into();
                    findings.push(Finding { remedy, ..ImageIndex::missing(source, name.as_deref()) });
                }
                None => findings.push(ImageIndex::missing(source, name.as_deref())),
            }
        }
        self.finish(folder, images, &[], findings)
    }

    /// Adds the images that have no label file, and follows any lists of the splits. `masks` are no such images.
    pub(super) fn finish(
        &self,
        folder: &Folder<'_>,
        images: Vec<Labelled>,
        masks: &[PathBuf],
        findings: &mut Vec<Finding>,
    ) -> Reading {
        let mut reading = number_classes(self.format, images, self.declared_classes, findings);
        reading.drafts.extend(unlabelled(folder.root, folder.files, &reading.drafts, masks, findings));
        split_lists::apply(folder.files, is_text_labels, &mut reading.drafts, findings);
        reading
    }
}

impl Labelled {
    /// One folder of labels may serve a folder of images for each split.
    pub(super) fn in_folder(root: &Path, image: PathBuf, source: &Path, labels: ImageLabels) -> Self {
        let split = match SplitName::of_file(source, root) {
            SplitName::Train => SplitName::of_file(&image, root),
            held_out => held_out,
        };
        Self { split, image, source: source.to_owned(), labels }
    }
}

/// One image's entry in a file that lists several.
pub(super) struct Entry<T> {
    pub(super) name: String,
    pub(super) line: u32,
    pub(super) contents: T,
}

/// An entry whose image was found.
pub(super) struct Located<T> {
    split: SplitName,
    pub(super) image: PathBuf,
    pub(super) source: PathBuf,
    pub(super) line: u32,
    pub(super) contents: T,
}

/// For formats whose files list images. `folder` is the one that the user gave, if it was not one file.
pub(super) fn locate_entries<T>(
    folder: Option<&Folder<'_>>,
    sources: &[PathBuf],
    findings: &mut Vec<Finding>,
    entries_of: impl Fn(&Path, &Decoder<'_>, &mut Vec<Finding>) -> Result<Vec<Entry<T>>, Finding>,
) -> Vec<Located<T>> {
    let (decoder, mut index) = (Decoder::new(sources.iter().map(PathBuf::as_path)), ImageIndex::default());
    let root = folder.map(|folder| folder.root);
    // Some tools write such a file for each image. Its name then says nothing about a split.
    let (mut placed, mut shared) = (Vec::new(), Vec::new());
    for source in sources {
        match index.find(source, None) {
            Some(image) => {
                placed.push((SplitName::of_file(source, root.unwrap_or(folder_of(source))), &**source, Some(image)));
            }
            None => shared.push(source.clone()),
        }
    }
    let alone = || shared.iter().map(|source| (SplitName::Train, source.as_path())).collect();
    let by_name: Vec<_> = root.map_or_else(alone, |root| by_split(root, &shared, findings));
    placed.extend(by_name.into_iter().map(|(split, source)| (split, source, None)));

    let mut located = Vec::new();
    for (split, source, namesake) in placed {
        let entries = entries_of(source, &decoder, findings).unwrap_or_else(|error| {
            findings.push(Finding { is_skippable: namesake.is_some(), ..error });
            Vec::new()
        });
        let names: Vec<_> = entries.iter().map(|entry| (entry.name.as_str(), entry.line)).collect();
        let images = match namesake {
            Some(image) if entries.len() == 1 => vec![Some(image)],
            // Searching for each of many such files would list the same folders again and again.
            _ if let [(name, _)] = names[..]
                && sources.len() > SplitName::ALL.len()
                && let Some(image) = locate::unwrapped(name).iter().find_map(|name| index.find(source, Some(name))) =>
            {
                vec![Some(image)]
            }
            _ => find_images(source, None, &names, findings),
        };
        for (Entry { line, contents, .. }, image) in entries.into_iter().zip(images) {
            located.extend(image.map(|image| Located { split, image, source: source.to_owned(), line, contents }));
        }
    }
    located
}

/// `parse` fills the collector from one entry.
pub(super) fn read_entries<T: Sync>(
    format: Format,
    folder: Option<&Folder<'_>>,
    entries: Vec<Located<T>>,
    masks: bool,
    findings: &mut Vec<Finding>,
    parse: impl Fn(&Located<T>, &mut Collector<'_>) + Sync,
) -> Reading {
    let all = parallel::map(&entries, findings, |entry, findings| {
        let mut collector = Collector::new(&entry.source, masks, findings);
        parse(entry, &mut collector);
        collector.labels
    });
    let labelled = |(Located { split, image, source, .. }, labels)| Labelled { split, image, source, labels };
    let mut reading = number_classes(format, entries.into_iter().zip(all).map(labelled).collect(), &[], findings);
    split_folders::apply(&mut reading.drafts, findings);
    split_lists::apply(folder.map_or(&[], |folder| folder.files), is_text_labels, &mut reading.drafts, findings);
    reading
}

/// The files with this extension in folders named as those of the `recognised` files.
/// An empty or damaged one tells nothing itself.
pub(super) fn with_namesakes(folder: &Folder<'_>, recognised: Vec<PathBuf>, extension: &str) -> Vec<PathBuf> {
    let folders: BTreeSet<_> = recognised.iter().map(|file| lower_name(folder_of(file))).collect();
    let (recognised, mut index) = (BTreeSet::from_iter(recognised), ImageIndex::default());
    let is_labels = |file: &&PathBuf| {
        has_extension(file, &[extension])
            && folders.contains(&lower_name(folder_of(file)))
            && (recognised.contains(*file) || index.find(file, None).is_some())
    };
    folder.files.iter().filter(is_labels).cloned().collect()
}

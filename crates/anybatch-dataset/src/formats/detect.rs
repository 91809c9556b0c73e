//! Choosing the reader for a path.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::discover::paired::is_label_folder;
use crate::formats::foreign::UNKNOWN_CSV;
use crate::formats::{Kind, READERS, Reader, table, yolo};
use crate::io::files::{self, Listing, has_extension, lower_name};
use crate::io::parallel;
use crate::types::draft::{Reading, Scope, SplitName};
use crate::types::finding::counted;
use crate::types::paths::folder_of;
use crate::types::{Finding, Format, Options};

const WHAT_IS_READ: &str = "give images with labels in a format of docs/datasets.md, such as YOLO, Pascal VOC or COCO; for \
                            video frames, choose a super-resolution --model";

/// A folder that the user gave, as readers see it.
pub(super) struct Folder<'a> {
    pub(super) root: &'a Path,
    /// At any depth.
    pub(super) files: &'a [PathBuf],
    /// The one YOLO configuration among them.
    pub(super) config: Option<PathBuf>,
}

impl Folder<'_> {
    /// It stops at the first, since there may be a label file for each image.
    pub(super) fn has_labels(&self, reader: &Reader) -> bool {
        self.files.iter().any(|file| reader.owns(file))
    }

    /// `None` if there are no label files.
    pub(super) fn labels(&self, reader: &Reader) -> Option<Vec<PathBuf>> {
        let files: Vec<_> = self.files.iter().filter(|file| reader.takes_extension_of(file)).collect();
        let owned = parallel::map(&files, &mut Vec::new(), |&file, _| reader.owns(file).then(|| file.clone()));
        Some(owned.into_iter().flatten().collect::<Vec<_>>()).filter(|labels| !labels.is_empty())
    }
}

/// Also returns where label files must all be accounted for.
pub(crate) fn read(
    data: &Path,
    options: &Options<'_>,
    findings: &mut Vec<Finding>,
) -> Result<(Reading, Scope), Finding> {
    if data.is_dir() { read_folder(data, options, findings) } else { read_file(data, options, findings) }
}

fn read_file(file: &Path, options: &Options<'_>, findings: &mut Vec<Finding>) -> Result<(Reading, Scope), Finding> {
    let kind = Kind::of(file);
    let read = match kind {
        Some(Kind::Read(index)) => READERS[index].read_file,
        // COCO's other tasks may have boxes too, and the CSV reader says best what a header lacks.
        Some(Kind::Foreign(tool)) if !tool.starts_with("COCO") && tool != UNKNOWN_CSV => {
            let message = format!("this is a {tool} file, and that format is not supported");
            return Err(Finding::error("unknown-format", file, message, WHAT_IS_READ));
        }
        _ => None,
    };
    let last_resort = READERS.iter().find(|reader| reader.is_last_resort && has_extension(file, reader.extensions));
    let read = read.or_else(|| last_resort.filter(|_| !matches!(kind, Some(Kind::Read(_))))?.read_file);
    if read.is_none() && (has_extension(file, &["yaml", "yml", "data"]) || yolo::is_config(file)) {
        return Ok((yolo::read_config(file, options.masks, findings)?, Scope::Configured));
    }
    if let Some(read) = read.or_else(|| READERS.iter().find(|reader| (reader.resembles)(file))?.read_file) {
        return Ok((read(file, options, findings)?, Scope::File));
    }
    let remedy = match kind {
        Some(_) => "give the folder that contains the labels and the images",
        None if is_archive(file) => "unpack it, and give the folder",
        None => WHAT_IS_READ,
    };
    Err(Finding::error("unknown-format", file, "this file does not describe a dataset", remedy))
}

fn is_archive(file: &Path) -> bool {
    has_extension(file, &["zip", "tar", "gz", "tgz", "rar", "7z"])
}

fn read_folder(root: &Path, options: &Options<'_>, findings: &mut Vec<Finding>) -> Result<(Reading, Scope), Finding> {
    if let Some(config) = only_config(root, &Listing::of(root).files)? {
        return read_configured(root, &config, options, findings);
    }
    let files = files::walk(root, findings);
    let folder = Folder { root, files: &files, config: only_config(root, &files)? };
    let read = by_files(&folder, options, findings).or_else(|| from_above(root, options, findings).map(Ok));
    read.ok_or_else(|| unrecognised(root, &files))?
}

/// `None` if no reader finds its labels in the folder.
fn by_files(
    folder: &Folder<'_>,
    options: &Options<'_>,
    findings: &mut Vec<Finding>,
) -> Option<Result<(Reading, Scope), Finding>> {
    let laid_out = READERS.iter().find(|reader| (reader.is_laid_out)(folder));
    let reading =
        laid_out.into_iter().chain(READERS).find_map(|reader| (reader.read_folder)(folder, options, findings));
    let scope = if laid_out.is_some() { Scope::Configured } else { Scope::Guessed };
    Some(reading?.map(|reading| (reading, scope)))
}

/// A configuration that leads to no label at all must not hide labels of another format beside it.
fn read_configured(
    root: &Path,
    config: &Path,
    options: &Options<'_>,
    findings: &mut Vec<Finding>,
) -> Result<(Reading, Scope), Finding> {
    let has_labels = |reading: &Reading| reading.drafts.iter().any(|draft| draft.source != draft.image);
    let (mut own, mut others) = (Vec::new(), Vec::new());
    let reading = yolo::read_config(config, options.masks, &mut own);
    if !reading.as_ref().is_ok_and(has_labels) {
        let files = files::walk(root, &mut others);
        let other = by_files(&Folder { root, files: &files, config: None }, options, &mut others).and_then(Result::ok);
        if let Some((other, scope)) = other.filter(|(other, _)| other.format != Format::Yolo && has_labels(other)) {
            let message = format!("it leads to no YOLO labels, so the {} labels in its folder are read", other.format);
            findings.push(Finding::warning("config-ignored", config, message, "delete it, or correct its paths"));
            findings.append(&mut others);
            return Ok((other, scope));
        }
    }
    findings.append(&mut own);
    Ok((reading?, Scope::Configured))
}

/// For a folder of images, such as `JPEGImages` or `images/val`, whose labels are in a folder beside or above it.
fn from_above(root: &Path, options: &Options<'_>, findings: &mut Vec<Finding>) -> Option<(Reading, Scope)> {
    let has_label_folder =
        |above: &&Path| Listing::of(above).folders.iter().any(|each| is_label_folder(each) && !root.starts_with(each));
    let levels = if SplitName::of_path(root.file_name()?.as_ref()).is_some() { 2 } else { 1 };
    let above = root.ancestors().skip(1).take(levels).filter(|above| !files::is_home(above)).find(has_label_folder)?;
    let (files, mut found) = (files::walk(above, &mut Vec::new()), Vec::new());
    let (mut reading, _) = by_files(&Folder { root: above, files: &files, config: None }, options, &mut found)?.ok()?;
    reading.drafts.retain(|draft| draft.image.starts_with(root));
    let first = reading.drafts.iter().find(|draft| draft.source != draft.image)?;
    let message = format!("the folder has no labels, so those in {} are used", folder_of(&first.source).display());
    findings.push(Finding::warning("path-relocated", root, message, format!("give the folder {}", above.display())));
    findings.append(&mut found);
    let only = first.split;
    if reading.drafts.iter().all(|draft| draft.split == only) {
        reading.drafts.iter_mut().for_each(|draft| draft.split = SplitName::Train);
    }
    Some((reading, Scope::File))
}

fn unrecognised(root: &Path, files: &[PathBuf]) -> Finding {
    let mut found = BTreeMap::<_, (usize, &Path)>::new();
    for (file, kind) in files.iter().zip(parallel::map(files, &mut Vec::new(), |file, _| Kind::of(file))) {
        let noun = match (kind, file.extension()) {
            (Some(kind), _) => format!("{kind} file"),
            _ if files::is_image(file) => "image".to_owned(),
            (None, Some(extension)) => format!(".{} file", extension.to_string_lossy().to_lowercase()),
            (None, None) => "other file".to_owned(),
        };
        found.entry(noun).or_insert((0, file.strip_prefix(root).unwrap_or(file))).0 += 1;
    }
    let remedy = if found.contains_key("YOLO file") {
        "name each YOLO file after its image, and put it beside the image or in a `labels` folder with the same \
         layout as `images`"
    } else if found.contains_key(&format!("{UNKNOWN_CSV} file")) {
        &format!("give the CSV file a header with {}", table::EXPECTED)
    } else if files.iter().any(|file| is_archive(file)) && !found.contains_key("image") {
        "unpack the archive, and give the folder"
    } else {
        WHAT_IS_READ
    };
    let mut found: Vec<_> = found.into_iter().collect();
    found.sort_by_key(|(_, (count, _))| std::cmp::Reverse(*count));
    let shown =
        |(noun, (count, first)): &(String, (usize, &Path))| format!("{} ({})", counted(*count, noun), first.display());
    let message = match found.iter().take(6).map(shown).collect::<Vec<_>>().join(", ") {
        nothing if nothing.is_empty() => "the folder is empty".to_owned(),
        list => format!("no supported labels were found together with their images; the folder has {list}"),
    };
    Finding::error("unknown-format", root, message, remedy)
}

/// The one YOLO configuration among `files`, if there is any. The conventional name wins over others beside it.
fn only_config(root: &Path, files: &[PathBuf]) -> Result<Option<PathBuf>, Finding> {
    let is_conventional = |file: &PathBuf| ["data.yaml", "data.yml"].contains(&lower_name(file).as_str());
    let is_config = |file: &&PathBuf| has_extension(file, &["yaml", "yml", "data"]) && yolo::is_config(file);
    let mut configs: Vec<_> = files.iter().filter(|file| is_conventional(file) || is_config(file)).collect();
    if configs.iter().any(|file| is_conventional(file)) {
        configs.retain(|file| is_conventional(file));
    }
    if let [first, second, ..] = configs[..] {
        let message = format!("both {} and {} describe a dataset", first.display(), second.display());
        return Err(Finding::error("several-datasets", root, message, "give the file to use instead of the folder"));
    }
    Ok(configs.pop().cloned())
}

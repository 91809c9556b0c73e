//! The label formats. `labelled` has what the simpler ones share.
//!
//! To add one, write a module that defines a [`Reader`], add it to [`READERS`], and give it a [`Format`].

mod benchmarks;
pub mod coco;
mod create_ml;
mod cvat;
mod detect;
mod foreign;
mod label_studio;
mod labelled;
mod labelme;
mod mask_images;
mod table;
pub(crate) mod tfrecord;
mod via;
pub(crate) mod video;
mod voc;
mod yolo;

use std::fmt;
use std::path::Path;

use detect::Folder;
pub(crate) use detect::read;

use crate::io::files::{has_extension, is_image};
use crate::types::draft::Reading;
use crate::types::{Finding, Format, Options};

/// In the order of preference where a folder has several: converters leave their output beside the original.
/// Clips have no labels, so `video` has no row.
const READERS: &[Reader] = &[
    coco::READER,
    voc::READER,
    yolo::READER,
    tfrecord::READER,
    cvat::READER,
    table::READER,
    labelme::READER,
    via::READER,
    create_ml::READER,
    label_studio::READER,
    benchmarks::KITTI_READER,
    benchmarks::VISDRONE_READER,
    benchmarks::DOTA_READER,
    mask_images::READER,
];

/// Whether a JSON file that begins so is that of a labelling tool, though it may be named as COCO's files are.
fn is_of_a_tool(start: &str) -> bool {
    [labelme::begins, via::begins, create_ml::begins, label_studio::begins].iter().any(|begins| begins(start))
        || foreign::json_tool(start).is_some()
}

/// Whether a text file that begins so holds boxes.
fn is_text_labels(start: &str) -> bool {
    yolo::resembles(start) || benchmarks::begins(start)
}

type ReadFile = fn(&Path, &Options<'_>, &mut Vec<Finding>) -> Result<Reading, Finding>;
type ReadFolder = fn(&Folder<'_>, &Options<'_>, &mut Vec<Finding>) -> Option<Result<Reading, Finding>>;

struct Reader {
    /// Reads before "labels" or "file".
    name: &'static str,
    /// What its datasets are reported as.
    formats: &'static [Format],
    /// Of its label files. If there are none, it is asked about the files that no other reader is.
    extensions: &'static [&'static str],
    /// Whether a file with such an extension holds its labels. Of two readers that accept a file, the earlier has it.
    recognises: fn(&Path) -> bool,
    /// The same for a file that the user names, whose extension tells nothing.
    resembles: fn(&Path) -> bool,
    /// Whether it also gets a file that the user names, with its extension, that no reader recognises. It can then say
    /// what is wrong with the file.
    is_last_resort: bool,
    /// Whether a folder's layout says which files belong to the dataset. This reader then comes before the others.
    is_laid_out: fn(&Folder<'_>) -> bool,
    /// Gives `None` if the folder has none of its labels.
    read_folder: ReadFolder,
    /// `None` if one label file is not a dataset.
    read_file: Option<ReadFile>,
}

impl Reader {
    /// For the fields that a format has no use for.
    const DEFAULT: Self = Self {
        name: "",
        formats: &[],
        extensions: &[],
        recognises: |_| false,
        resembles: |_| false,
        is_last_resort: false,
        is_laid_out: |_| false,
        read_folder: |_, _, _| None,
        read_file: None,
    };

    fn takes_extension_of(&self, file: &Path) -> bool {
        if self.extensions.is_empty() {
            !is_image(file) && !READERS.iter().any(|other| has_extension(file, other.extensions))
        } else {
            has_extension(file, self.extensions)
        }
    }

    fn owns(&self, file: &Path) -> bool {
        self.takes_extension_of(file) && foreign::by_name(file).is_none() && (self.recognises)(file)
    }
}

/// The kind of labels that a file holds. Kinds sort in the order of [`READERS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// An index into [`READERS`].
    Read(usize),
    /// Labels that are not read, by the name of their tool or task.
    Foreign(&'static str),
}

impl Kind {
    /// By its name, and then by how it begins.
    pub(crate) fn of(file: &Path) -> Option<Self> {
        let foreign = || foreign::by_name(file).or_else(|| foreign::by_contents(file)).map(Self::Foreign);
        READERS.iter().position(|reader| reader.owns(file)).map(Self::Read).or_else(foreign)
    }

    /// `None` for a format without label files.
    pub(crate) fn of_format(format: Format) -> Option<Self> {
        READERS.iter().position(|reader| reader.formats.contains(&format)).map(Self::Read)
    }
}

/// Reads before "labels" or "file".
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::Read(index) => READERS[index].name,
            Self::Foreign(name) => name,
        })
    }
}

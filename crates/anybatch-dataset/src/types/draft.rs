//! What a reader hands over: labels as written, not yet checked against their images.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::types::mask::Shape;
use crate::types::part::Parts;
use crate::types::{Format, Header, Record, Role, Size};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SplitName {
    Train,
    Val,
    Test,
}

impl SplitName {
    pub(crate) const ALL: [Self; 3] = [Self::Train, Self::Val, Self::Test];

    pub(crate) fn as_str(self) -> &'static str {
        ["train", "val", "test"][self as usize]
    }

    pub(crate) fn of_word(word: &str) -> Option<Self> {
        match word.to_ascii_lowercase().as_str() {
            "train" | "training" | "trainval" | "trainset" => Some(Self::Train),
            "val" | "valid" | "validation" | "minival" | "valset" | "eval" => Some(Self::Val),
            "test" | "testing" | "testset" => Some(Self::Test),
            _ => None,
        }
    }

    /// The split that `path` names. A folder called just that decides, and `val` over any other, since a class may be
    /// called `train`. Otherwise the last word does, as in `images/val2017`, `obj_train_data` or `ValImages`.
    pub(crate) fn of_path(path: &Path) -> Option<Self> {
        let whole: Vec<_> = path.iter().filter_map(|part| Self::of_word(part.to_str()?)).collect();
        let by_word =
            || words(&path.to_string_lossy()).replace("train val", "trainval").rsplit(' ').find_map(Self::of_word);
        if whole.contains(&Self::Val) { Some(Self::Val) } else { whole.last().copied().or_else(by_word) }
    }

    /// The split that the folders between `root` and `file` name. Data with no split is all `train`.
    pub(crate) fn of_file(file: &Path, root: &Path) -> Self {
        file.strip_prefix(root).ok().and_then(Path::parent).and_then(Self::of_path).unwrap_or(Self::Train)
    }
}

/// The runs of letters in a name, in lower case and with spaces between, cut also before a capital.
pub(crate) fn words(name: &str) -> String {
    let (mut words, mut previous) = (String::new(), ' ');
    for letter in name.chars().map(|each| if each.is_alphabetic() { each } else { ' ' }) {
        if letter.is_uppercase() && previous.is_lowercase() {
            words.push(' ');
        }
        words.extend(letter.to_lowercase());
        previous = letter;
    }
    words
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum WrittenMask {
    /// A polygon as `x y x y ...`, in fractions of the image.
    Fractions(Box<[f64]>),
    /// With the size of the image that it is for, where it states one.
    Pixels(Shape, Option<Size>),
}

#[derive(Clone, Debug)]
pub(crate) struct Label {
    /// Finite, but perhaps swapped or outside the image. In the draft's units.
    pub(crate) xyxy: [f64; 4],
    pub(crate) class: u32,
    pub(crate) area: Option<f32>,
    pub(crate) role: Role,
    pub(crate) line: u32,
    pub(crate) mask: Option<WrittenMask>,
    pub(crate) ignored: Parts,
}

impl Label {
    pub(crate) fn new(xyxy: [f64; 4], class: u32, line: u32) -> Self {
        Self { xyxy, class, area: None, role: Role::Ordinary, line, mask: None, ignored: Parts::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Units {
    Pixels,
    /// Of the image's width and height.
    Fractions,
}

/// Beyond this a value is not a fraction that overshoots the image, but another unit.
pub(crate) const LARGEST_FRACTION: f64 = 2.0;
/// The remedy for such a value.
pub(crate) const MAKE_FRACTIONS: &str = "divide x by the image's width and y by its height";

/// One image and its labels.
#[derive(Debug)]
pub(crate) struct Draft {
    pub(crate) split: SplitName,
    pub(crate) image: PathBuf,
    /// The file that holds the labels, or the image itself where there is none.
    pub(crate) source: PathBuf,
    /// The image size that `source` states, and on which line.
    pub(crate) declared: Option<(Size, u32)>,
    pub(crate) labels: Vec<Label>,
    pub(crate) units: Units,
    /// Some of its labels were errors. If none is left it is not a background, and so is left out.
    pub(crate) lost_labels: bool,
    /// For an image inside a shard, which is then `image`.
    pub(crate) record: Option<Box<(Record, Header)>>,
}

impl Draft {
    pub(crate) fn background(split: SplitName, image: PathBuf) -> Self {
        let (source, units) = (image.clone(), Units::Pixels);
        Self { split, source, image, declared: None, labels: Vec::new(), units, lost_labels: false, record: None }
    }
}

/// Tools that do not know an image's size write zeros or nothing.
pub(crate) fn declared_size(width: Option<f64>, height: Option<f64>) -> Option<Size> {
    let side = |side: Option<f64>| side.filter(|side| *side >= 1.0).map(|side| side.round() as u32);
    Some(Size::new(side(width)?, side(height)?))
}

/// The dataset's one class map. Files may number their classes independently, so they are matched by name.
#[derive(Default)]
pub(crate) struct Classes {
    pub(crate) names: Vec<String>,
    numbers: HashMap<String, u32>,
}

impl Classes {
    pub(crate) fn number(&mut self, name: &str) -> u32 {
        if let Some(&number) = self.numbers.get(name) {
            return number;
        }
        self.names.push(name.to_owned());
        *self.numbers.entry(name.to_owned()).or_insert(self.names.len() as u32 - 1)
    }
}

#[derive(Debug)]
pub(crate) struct Reading {
    pub(crate) format: Format,
    pub(crate) classes: Vec<String>,
    pub(crate) drafts: Vec<Draft>,
}

/// What the user gave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// One label file or some shards. Their neighbours were not asked for.
    File,
    /// A dataset that says itself which files belong to it.
    Configured,
    /// A folder whose format was told from its files.
    Guessed,
}

#[cfg(test)]
mod tests {
    use super::SplitName::{self, Test, Train, Val};

    #[test]
    fn only_whole_words_name_a_split() {
        for (path, split) in [
            ("instances_val2017", Some(Val)),
            ("obj_Train_data", Some(Train)),
            ("test-dev2017", Some(Test)),
            ("train_test_split/validation", Some(Val)),
            ("val/train", Some(Val)),
            ("train/test_tube", Some(Train)),
            ("train_val.json", Some(Train)),
            ("ValImages", Some(Val)),
            ("festival/latest/trains", None),
        ] {
            assert_eq!(SplitName::of_path(path.as_ref()), split, "{path}");
        }
    }
}

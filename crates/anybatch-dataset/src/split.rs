//! The compact form that every reader produces.

use std::path::{Path, PathBuf};

/// Width and height in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: u32,
    pub height: u32,
}

impl Size {
    pub fn new(width: u32, height: u32) -> Self {
        Self { width, height }
    }

    pub fn pixels(self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

/// How an object takes part in training and scoring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Ordinary,
    /// COCO's `iscrowd`: not trained on, and predictions inside it are not scored.
    Crowd,
    /// Pascal VOC's `difficult`: not trained on, and neither finding nor missing it is scored.
    Difficult,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Object {
    /// Left, top, right, bottom in pixels, inside the image and with area. Pixel `i` spans `i..i + 1`.
    pub xyxy: [f32; 4],
    /// Index into the dataset's class names.
    pub class: u32,
    /// Square pixels, for COCO's size ranges: the declared area where the format has one, else the box's.
    pub area: f32,
    pub role: Role,
}

/// One image and its objects, borrowed from a [`Split`].
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    pub path: &'a Path,
    /// The size that the objects' coordinates refer to, after `orientation` is applied.
    pub size: Size,
    /// The EXIF orientation (1 to 8) to apply to the stored pixels; 1 leaves them as they are.
    pub orientation: u8,
    pub objects: &'a [Object],
}

#[derive(Clone, Debug, PartialEq)]
struct Image {
    path: PathBuf,
    size: Size,
    orientation: u8,
    objects_end: usize,
}

/// Images in a fixed order, with all their objects in one array.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Split {
    images: Vec<Image>,
    objects: Vec<Object>,
}

impl Split {
    pub fn push(&mut self, sample: Sample<'_>) {
        self.objects.extend_from_slice(sample.objects);
        let Sample { path, size, orientation, .. } = sample;
        self.images.push(Image { path: path.to_owned(), size, orientation, objects_end: self.objects.len() });
    }

    pub fn len(&self) -> usize {
        self.images.len()
    }

    pub fn is_empty(&self) -> bool {
        self.images.is_empty()
    }

    pub fn objects(&self) -> &[Object] {
        &self.objects
    }

    pub fn sample(&self, index: usize) -> Sample<'_> {
        let Image { path, size, orientation, objects_end } = &self.images[index];
        let start = index.checked_sub(1).map_or(0, |previous| self.images[previous].objects_end);
        Sample { path, size: *size, orientation: *orientation, objects: &self.objects[start..*objects_end] }
    }

    pub fn samples(&self) -> impl ExactSizeIterator<Item = Sample<'_>> {
        (0..self.len()).map(|index| self.sample(index))
    }
}

impl<'a> FromIterator<Sample<'a>> for Split {
    fn from_iter<I: IntoIterator<Item = Sample<'a>>>(samples: I) -> Self {
        let mut split = Self::default();
        for sample in samples {
            split.push(sample);
        }
        split
    }
}

//! The compact form that every reader produces.

use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use crate::types::mask::Shape;
use crate::types::paths::{common_folder, folder_of};
use crate::types::{Channels, Clip, PixelFormat, Record};

/// Width and height in pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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
    /// A region of no class, such as KITTI's `DontCare`: a crowd of every class. Its `class` is 0.
    Ignored,
}

impl Role {
    pub(crate) fn of(is_crowd: bool, is_difficult: bool) -> Self {
        match (is_crowd, is_difficult) {
            (true, _) => Self::Crowd,
            (_, true) => Self::Difficult,
            _ => Self::Ordinary,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Object {
    /// Left, top, right, bottom in pixels, inside the image and with area. Pixel `i` spans `i..i + 1`.
    pub xyxy: [f32; 4],
    /// Index into the dataset's class names.
    pub class: u32,
    /// Square pixels, for COCO's size ranges: the declared area where the format has one, else the mask's or the box's.
    pub area: f32,
    pub role: Role,
}

/// One image and its objects, borrowed from a [`Split`].
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    /// The image's file, or the shard that has its `record`.
    pub path: &'a Path,
    pub record: Option<&'a Record>,
    pub clip: Option<&'a Clip>,
    /// The size that the objects' coordinates refer to, after `orientation` is applied.
    pub size: Size,
    /// The EXIF orientation (1 to 8) to apply to the stored pixels; 1 leaves them as they are.
    pub orientation: u8,
    pub format: PixelFormat,
    pub channels: Channels,
    pub objects: &'a [Object],
    /// One for each object, or none at all.
    pub masks: &'a [Option<Shape>],
}

impl<'a> Sample<'a> {
    /// Its file, and its record's number in a shard. Entries that repeat an image have the same.
    pub fn image_key(&self) -> (&'a Path, Option<u32>) {
        (self.path, self.record.map(|record| record.number))
    }

    /// An upright image in a file of its own, with boxes only.
    pub fn new(path: &'a Path, size: Size, objects: &'a [Object]) -> Self {
        let (format, channels) = Default::default();
        Self { path, record: None, clip: None, size, orientation: 1, format, channels, objects, masks: &[] }
    }

    /// One of the frames of its clip.
    pub fn frame(self, path: &'a Path, size: Size) -> Self {
        Self { format: self.format, channels: self.channels, ..Self::new(path, size, &[]) }
    }

    /// The image itself, or each frame of its clip.
    pub fn files(self) -> impl Iterator<Item = Self> {
        let frames = move |files: &'a [PathBuf], size| files.iter().map(move |path| self.frame(path, size));
        let of_clip =
            move |clip: &'a Clip| frames(&clip.high, self.size).chain(frames(&clip.low, Clip::low_size(self.size)));
        self.clip.into_iter().flat_map(of_clip).chain(self.clip.is_none().then_some(self))
    }

    pub fn mask(&self, object: usize) -> Option<&'a Shape> {
        self.masks.get(object)?.as_ref()
    }
}

/// Where the image is, for a message.
impl std::fmt::Display for Sample<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.path.display())?;
        self.record.map_or(Ok(()), |record| write!(f, ", record {}", record.number))
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Image {
    path: PathBuf,
    record: Option<Box<Record>>,
    clip: Option<Box<Clip>>,
    size: Size,
    orientation: u8,
    format: PixelFormat,
    objects_end: usize,
    masks_end: usize,
}

/// Images in a fixed order, with all their objects in one array.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Split {
    images: Vec<Image>,
    objects: Vec<Object>,
    masks: Vec<Option<Shape>>,
    /// The same for every image.
    pub channels: Channels,
}

impl Split {
    pub fn push(&mut self, sample: Sample<'_>) {
        self.objects.extend_from_slice(sample.objects);
        self.masks.extend_from_slice(sample.masks);
        self.channels = sample.channels;
        let Sample { path, record, size, orientation, format, .. } = sample;
        let (record, objects_end, masks_end) = (record.cloned().map(Box::new), self.objects.len(), self.masks.len());
        let clip = sample.clip.cloned().map(Box::new);
        self.images.push(Image {
            path: path.to_owned(),
            record,
            clip,
            size,
            orientation,
            format,
            objects_end,
            masks_end,
        });
    }

    /// The objects of this role are then trained on and scored.
    pub fn make_ordinary(&mut self, role: Role) {
        self.objects.iter_mut().filter(|object| object.role == role).for_each(|object| object.role = Role::Ordinary);
    }

    /// For each of this many classes, the objects that are trained on.
    pub fn objects_by_class(&self, classes: usize) -> Vec<u64> {
        let mut counts = vec![0; classes];
        self.objects.iter().filter(|own| own.role == Role::Ordinary).for_each(|own| counts[own.class as usize] += 1);
        counts
    }

    /// The number of objects that have a mask.
    pub fn masks(&self) -> usize {
        self.masks.iter().flatten().count()
    }

    /// Of the files' names and sizes and of the labels, wherever the dataset lies. Checkpoints store it.
    pub fn digest(&self, with_masks: bool) -> u64 {
        let mut hasher = Xxh3::new();
        // Frames have the same names in every clip, so the folders in which clips differ count too.
        let clips = self.samples().filter(|sample| sample.clip.is_some()).map(|sample| sample.path);
        let root = common_folder(clips.clone().map(folder_of));
        for path in clips {
            let inside = root.and_then(|root| path.strip_prefix(root).ok()).unwrap_or(path);
            hasher.update(inside.as_os_str().as_encoded_bytes());
        }
        for file in self.samples().flat_map(Sample::files) {
            hasher.update(file.path.file_name().unwrap_or_default().as_encoded_bytes());
            let objects =
                file.objects.iter().flat_map(|each| each.xyxy.map(f32::to_bits).into_iter().chain([each.class]));
            let numbers = [file.size.width, file.size.height, file.objects.len() as u32].into_iter().chain(objects);
            numbers.for_each(|number| hasher.update(&number.to_le_bytes()));
        }
        for (index, object) in self.objects.iter().enumerate().filter(|(_, object)| object.role != Role::Ordinary) {
            hasher.update(&(index as u64).to_le_bytes());
            hasher.update(&[object.role as u8]);
        }
        for mask in self.masks.iter().filter(|_| with_masks) {
            hasher.update(&mask.as_ref().map_or(0, Shape::digest).to_le_bytes());
        }
        hasher.digest()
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
        let Image { ref path, ref record, ref clip, size, orientation, format, objects_end, masks_end } =
            self.images[index];
        let previous = index.checked_sub(1).map(|previous| &self.images[previous]);
        let objects = &self.objects[previous.map_or(0, |image| image.objects_end)..objects_end];
        let masks = &self.masks[previous.map_or(0, |image| image.masks_end)..masks_end];
        let (record, clip) = (record.as_deref(), clip.as_deref());
        Sample { path, record, clip, size, orientation, format, channels: self.channels, objects, masks }
    }

    pub fn samples(&self) -> impl ExactSizeIterator<Item = Sample<'_>> + Clone {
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

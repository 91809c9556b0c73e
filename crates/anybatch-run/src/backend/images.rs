//! A batch, as a model sees it.

use std::ops::{Deref, Range};
use std::sync::Arc;

use anybatch_dataset::Size;
use anybatch_loader::{Batch, Mask, holding};

/// One image's objects. The lists are in the same order.
#[derive(Clone, Debug, Default)]
pub struct Annotations {
    /// Left, top, right, bottom in pixels.
    pub boxes: Vec<[f32; 4]>,
    pub labels: Vec<u32>,
    pub masks: Vec<Option<Mask>>,
}

pub struct Images {
    /// N×H×W×3, RGB. If the batch is ragged, each image is the first `h×w×3` bytes of its share.
    pub pixels: Box<dyn Deref<Target = [u8]> + Send + Sync>,
    pub canvas: Size,
    /// The model's stride, if the batch is ragged: each image has a size of its own, and is still to be padded.
    pub ragged_stride: Option<u32>,
    pub sizes: Vec<Size>,
    /// Where these images begin in the batch of all workers, and the sizes of all of those.
    pub first: usize,
    pub all_sizes: Vec<Size>,
    /// The number of objects in each image of that batch. It may be empty if the model's spec does not ask for it.
    pub all_objects: Vec<usize>,
    /// The batch's epoch, from 0, and the run's number of epochs.
    pub epoch: (u64, u64),
    /// How many canvases each image has room for: 1, or a clip's.
    pub layers: usize,
    /// A seed for each image, for what a model draws at random.
    pub seeds: Vec<u64>,
    pub annotations: Vec<Annotations>,
    /// Whether a predicted box stands for its most likely class alone, rather than for each.
    pub best_class_only: bool,
    /// Whether each prediction comes with its image's loss.
    pub wants_loss: bool,
}

struct SharedPixels(Arc<Images>);

impl Deref for SharedPixels {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.pixels
    }
}

/// The smallest tensor that holds each of `sizes`, and that a model of this stride can take.
pub(crate) fn padded(sizes: impl IntoIterator<Item = Size>, stride: u32) -> Size {
    holding(sizes.into_iter().chain([Size::new(2 * stride, 2 * stride)]), stride)
}

impl Images {
    pub fn new(batch: Batch, ragged_stride: Option<u32>) -> Self {
        let Batch { pixels, canvas, sizes, first, all_sizes, seeds, boxes, labels, masks, counts, .. } = batch;
        let layers = pixels.len().checked_div(3 * canvas.pixels() as usize * counts.len()).unwrap_or(1);
        let (mut boxes, mut labels, mut masks) = (boxes.into_iter(), labels.into_iter(), masks.into_iter());
        let annotations = counts.iter().map(|&count| Annotations {
            boxes: boxes.by_ref().take(count as usize).collect(),
            labels: labels.by_ref().take(count as usize).collect(),
            masks: masks.by_ref().take(count as usize).collect(),
        });
        let (pixels, annotations) = (Box::new(pixels), annotations.collect());
        Self {
            pixels,
            canvas,
            ragged_stride,
            sizes,
            first,
            all_sizes,
            all_objects: Vec::new(),
            epoch: (0, 1),
            layers,
            seeds,
            annotations,
            best_class_only: false,
            wants_loss: false,
        }
    }

    /// `count` images that fill the canvas and have no objects.
    pub(crate) fn unlabelled(pixels: Vec<u8>, canvas: Size, layers: usize, count: usize) -> Self {
        Self {
            pixels: Box::new(pixels),
            canvas,
            ragged_stride: None,
            sizes: vec![canvas; count],
            first: 0,
            all_sizes: vec![canvas; count],
            all_objects: Vec::new(),
            epoch: (0, 1),
            layers,
            seeds: vec![0; count],
            annotations: vec![Annotations::default(); count],
            best_class_only: false,
            wants_loss: false,
        }
    }

    /// The same pixels, with other objects.
    pub fn annotated(self: &Arc<Self>, annotations: Vec<Annotations>) -> Self {
        let (sizes, all_sizes, seeds) = (self.sizes.clone(), self.all_sizes.clone(), self.seeds.clone());
        Self {
            pixels: Box::new(SharedPixels(Arc::clone(self))),
            sizes,
            all_sizes,
            seeds,
            annotations,
            all_objects: Vec::new(),
            ..**self
        }
    }

    /// The size of the tensor that holds these images, of all workers', together.
    pub fn extent(&self, images: Range<usize>) -> Size {
        self.ragged_stride.map_or(self.canvas, |stride| padded(self.all_sizes[images].iter().copied(), stride))
    }

    pub fn objects(&self) -> Vec<usize> {
        self.annotations.iter().map(|own| own.boxes.len()).collect()
    }

    /// The bytes that an image has room for.
    pub(crate) fn pixels_of(&self, image: usize) -> &[u8] {
        let length = self.pixels.len() / self.sizes.len();
        &self.pixels[image * length..][..length]
    }
}

//! Made-up images: the worst case of a run for the planner to measure, and small ones for the equivalence check.

use std::sync::Arc;

use anybatch_core::Result;
use anybatch_dataset::mask::Shape;
use anybatch_dataset::{Sample, Size, Split};
use anybatch_loader::Mask;
use anybatch_memory::pager::Limits;
use anybatch_memory::{Phase, Plan, Probe, Profile, STAGES, Workload};
use anybatch_recipe::Recipe;
use rand::rngs::ChaCha8Rng;
use rand::{Rng, SeedableRng};

use crate::backend::{Annotations, DeviceMemory, Images};
use crate::events::{Event, Observer};

/// Zooming in can raise the share of an image that its boxes cover.
const ZOOM_ALLOWANCE: f32 = 2.0;
/// A probe's sides are multiples of this many pixels, rounded up to the model's stride.
const SIDE_UNIT: u32 = 32;
/// The equivalence check's images have sides of at most this many units, and this many objects.
const SAMPLE_UNITS: u32 = 4;
const SAMPLE_OBJECTS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct WorstCase {
    /// `None` when nothing is trained.
    pub(crate) train_canvas: Option<Size>,
    pub(crate) eval_canvas: Size,
    /// As in [`Images`].
    pub(crate) layers: usize,
    pub(crate) stride: u32,
    pub(crate) objects: usize,
    /// The boxes' summed area over the image's. Matching costs more the more anchors the boxes hold.
    pub(crate) coverage: f32,
}

pub(crate) fn most_coverage(split: &Split) -> f32 {
    let coverage = |sample: Sample<'_>| {
        let areas = sample.objects.iter().map(|object| object.xyxy).map(|[x0, y0, x1, y1]| (x1 - x0) * (y1 - y0));
        areas.sum::<f32>() / sample.size.pixels() as f32
    };
    split.samples().map(coverage).fold(0.0, f32::max) * ZOOM_ALLOWANCE
}

impl WorstCase {
    pub(crate) fn without_training(recipe: &Recipe, eval_canvas: Size, layers: usize) -> Self {
        Self { train_canvas: None, eval_canvas, layers, stride: recipe.probe_stride(), objects: 0, coverage: 0.0 }
    }

    fn canvas(&self, phase: Phase, shrink: f64) -> Size {
        let canvas = self.train_canvas.filter(|_| phase == Phase::Train).unwrap_or(self.eval_canvas);
        let unit = SIDE_UNIT.next_multiple_of(self.stride);
        let side = |full: u32| ((f64::from(full) / shrink) as u32).next_multiple_of(unit).max(2 * unit).min(full);
        Size::new(side(canvas.width), side(canvas.height))
    }

    /// One image for each seed.
    fn images(&self, canvas: Size, seeds: &[u64]) -> Images {
        let count = seeds.len();
        let side = (self.coverage / self.objects.max(1) as f32).sqrt().clamp(0.01, 1.0);
        let (width, height) = (canvas.width as f32, canvas.height as f32);
        // Multiples of these two irrational numbers spread points evenly over a square.
        let place = |index: usize| {
            let [left, top] = [0.754_877_7, 0.569_840_3].map(|step: f32| (index as f32 * step).fract() * (1.0 - side));
            [left * width, top * height, (left + side) * width, (top + side) * height]
        };
        let bytes = canvas.pixels() as usize * 3 * self.layers;
        let mut pixels = vec![0; bytes * count];
        for (image, &seed) in pixels.chunks_mut(bytes).zip(seeds) {
            ChaCha8Rng::seed_from_u64(seed).fill_bytes(image);
        }
        let mask = |xyxy: &[f32; 4]| {
            let [left, top, right, bottom] = xyxy.map(f64::from);
            Some(Mask::new(Shape::of_polygons(&[[left, top, right, top, left, bottom]])?, canvas))
        };
        let annotate = |&seed: &u64| {
            let boxes: Vec<_> = (0..self.objects).map(|index| place(index + seed as usize)).collect();
            Annotations { masks: boxes.iter().map(mask).collect(), labels: vec![0; self.objects], boxes }
        };
        let annotations = seeds.iter().map(annotate).collect();
        let all_objects = vec![self.objects; count];
        Images {
            annotations,
            all_objects,
            seeds: seeds.into(),
            ..Images::unlabelled(pixels, canvas, self.layers, count)
        }
    }
}

impl Images {
    /// Small images of noise for a model of this stride, one for each seed. They differ in their number of objects and
    /// in their classes, so that a loss that divides by the wrong count is noticed.
    pub fn samples(&self, seeds: &[u64], stride: u32, classes: u32) -> Self {
        let side = SAMPLE_UNITS * SIDE_UNIT.next_multiple_of(stride);
        let canvas = Size::new(self.canvas.width.min(side), self.canvas.height.min(side));
        let (layers, objects) = (self.layers, SAMPLE_OBJECTS);
        let few = WorstCase { train_canvas: None, eval_canvas: canvas, layers, stride, objects, coverage: 0.5 };
        let mut images = few.images(canvas, seeds);
        for (Annotations { boxes, labels, masks }, &seed) in images.annotations.iter_mut().zip(seeds) {
            let count = 1 + seed as usize % SAMPLE_OBJECTS;
            boxes.truncate(count);
            masks.truncate(count);
            *labels = (0..count as u64).map(|index| ((seed + index) % u64::from(classes.max(1))) as u32).collect();
        }
        Self { all_objects: images.objects(), ..images }
    }
}

pub(crate) struct Probed<'a> {
    pub(crate) backend: &'a mut dyn DeviceMemory,
    pub(crate) worst_case: WorstCase,
    pub(crate) observer: &'a dyn Observer,
}

impl Probed<'_> {
    fn images(&self, Probe { phase, shrink, images }: Probe) -> Arc<Images> {
        let seeds: Vec<_> = (0..images as u64).collect();
        let wants_loss = self.worst_case.train_canvas.is_some();
        Arc::new(Images { wants_loss, ..self.worst_case.images(self.worst_case.canvas(phase, shrink), &seeds) })
    }
}

impl Workload for Probed<'_> {
    fn usage(&mut self) -> Result<u64> {
        self.backend.usage()
    }

    fn phases(&self) -> &'static [Phase] {
        if self.worst_case.train_canvas.is_some() { &[Phase::Train, Phase::Evaluate] } else { &[Phase::Evaluate] }
    }

    fn pixels(&self, phase: Phase, shrink: f64) -> u64 {
        self.worst_case.canvas(phase, shrink).pixels()
    }

    fn profile(&mut self, probe: Probe, limits: Limits) -> Result<Profile> {
        self.backend.profile(self.images(probe), probe.phase, limits)
    }

    fn time(&mut self, probe: Probe, plan: &Plan) -> Result<f64> {
        self.backend.time(self.images(probe), plan)
    }

    fn bus_seconds_per_byte(&mut self) -> Result<f64> {
        self.backend.bus_seconds_per_byte()
    }

    fn report(&self, done: usize) {
        if done == 0 {
            self.observer.on(Event::Fact(
                "measure",
                "measuring the model's memory and speed; the result is cached for this model and image size",
            ));
        }
        self.observer.on(Event::Progress { task: "measuring", done, total: STAGES });
    }
}

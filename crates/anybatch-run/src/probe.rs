//! Made-up images: the worst case of a run for the planner to measure, and small ones for the equivalence check.

use std::sync::Arc;

use anybatch_dataset::mask::Shape;
use anybatch_dataset::{Sample, Size, Split};
use anybatch_loader::Mask;
use anybatch_memory::pager::Limits;
use anybatch_memory::{Phase, Plan, Probe, Profile, STAGES, Workload};
use rand::rngs::ChaCha8Rng;
use rand::{Rng, SeedableRng};

use crate::framing::STRIDE;
use crate::{Backend, Event, Images, Observer, Result};

/// Zooming in can raise the share of an image that its boxes cover.
const ZOOM_ALLOWANCE: f32 = 2.0;
/// The equivalence check's images have sides of at most this many pixels, and this many objects.
const SAMPLE_SIDE: u32 = 4 * STRIDE;
const SAMPLE_OBJECTS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub(crate) struct WorstCase {
    /// `None` when nothing is trained.
    pub(crate) train_canvas: Option<Size>,
    pub(crate) eval_canvas: Size,
    /// As in [`Images`].
    pub(crate) layers: usize,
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

fn shrunk(canvas: Size, shrink: f64) -> Size {
    let side = |full: u32| ((f64::from(full) / shrink) as u32).next_multiple_of(STRIDE).max(2 * STRIDE).min(full);
    Size::new(side(canvas.width), side(canvas.height))
}

impl WorstCase {
    pub(crate) fn without_training(eval_canvas: Size, layers: usize) -> Self {
        Self { train_canvas: None, eval_canvas, layers, objects: 0, coverage: 0.0 }
    }

    fn canvas(&self, phase: Phase) -> Size {
        self.train_canvas.filter(|_| phase == Phase::Train).unwrap_or(self.eval_canvas)
    }

    /// One image for each seed.
    fn images(&self, canvas: Size, seeds: &[u64]) -> Images {
        let count = seeds.len();
        let side = (self.coverage / self.objects.max(1) as f32).sqrt().clamp(0.01, 1.0);
        let (width, height) = (canvas.width as f32, canvas.height as f32);
        // Multiples of these two irrational numbers spread points evenly over a square.
        let boxes =
            seeds.iter().flat_map(|&seed| (0..self.objects).map(move |index| index + seed as usize)).map(|index| {
                let [left, top] =
                    [0.754_877_7, 0.569_840_3].map(|step: f32| (index as f32 * step).fract() * (1.0 - side));
                [left * width, top * height, (left + side) * width, (top + side) * height]
            });
        let boxes: Vec<_> = boxes.collect();
        let bytes = canvas.pixels() as usize * 3 * self.layers;
        let mut pixels = vec![0; bytes * count];
        for (image, &seed) in pixels.chunks_mut(bytes).zip(seeds) {
            ChaCha8Rng::seed_from_u64(seed).fill_bytes(image);
        }
        let mask = |xyxy: &[f32; 4]| {
            let [left, top, right, bottom] = xyxy.map(f64::from);
            Some(Mask::new(Shape::of_polygons(&[[left, top, right, top, left, bottom]])?, canvas))
        };
        Images {
            masks: boxes.iter().map(mask).collect(),
            boxes,
            labels: vec![0; self.objects * count],
            counts: vec![self.objects as u32; count],
            seeds: seeds.into(),
            ..Images::unlabelled(pixels, canvas, self.layers, count)
        }
    }
}

impl Images {
    /// Small images of noise for the same model, one for each seed.
    pub fn samples(&self, seeds: &[u64]) -> Self {
        let canvas = Size::new(self.canvas.width.min(SAMPLE_SIDE), self.canvas.height.min(SAMPLE_SIDE));
        let few =
            WorstCase { objects: SAMPLE_OBJECTS, coverage: 0.5, ..WorstCase::without_training(canvas, self.layers) };
        few.images(canvas, seeds)
    }
}

pub(crate) struct Probed<'a> {
    pub(crate) backend: &'a mut dyn Backend,
    pub(crate) worst_case: WorstCase,
    pub(crate) observer: &'a dyn Observer,
}

impl Probed<'_> {
    fn images(&self, Probe { phase, shrink, images }: Probe) -> Arc<Images> {
        let seeds: Vec<_> = (0..images as u64).collect();
        Arc::new(self.worst_case.images(shrunk(self.worst_case.canvas(phase), shrink), &seeds))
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
        shrunk(self.worst_case.canvas(phase), shrink).pixels()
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
            self.observer.on(Event::Fact("measure", "the model's memory and speed, once for this model and size"));
        }
        self.observer.on(Event::Progress { task: "measuring", done, total: STAGES });
    }
}

//! The hardest image that a run can meet, for the planner to measure.

use std::sync::Arc;

use anybatch_dataset::mask::Shape;
use anybatch_dataset::{Sample, Size, Split};
use anybatch_loader::Mask;
use anybatch_memory::{Phase, Probe, Profile, Workload};

use crate::framing::STRIDE;
use crate::{Backend, Images, Result};

/// Zooming in can raise the share of an image that its boxes cover.
const ZOOM_ALLOWANCE: f32 = 2.0;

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

    fn images(&self, canvas: Size, count: usize) -> Images {
        let side = (self.coverage / self.objects.max(1) as f32).sqrt().clamp(0.01, 1.0);
        let (width, height) = (canvas.width as f32, canvas.height as f32);
        // Multiples of these two irrational numbers spread points evenly over a square.
        let boxes = (0..self.objects).map(|index| {
            let [left, top] = [0.754_877_7, 0.569_840_3].map(|step: f32| (index as f32 * step).fract() * (1.0 - side));
            [left * width, top * height, (left + side) * width, (top + side) * height]
        });
        let pixels: Vec<u8> =
            (0..canvas.pixels() * (3 * self.layers * count) as u64).map(|index| (index % 251) as u8).collect();
        let boxes = boxes.collect::<Vec<_>>().repeat(count);
        let mask = |xyxy: &[f32; 4]| {
            let [left, top, right, bottom] = xyxy.map(f64::from);
            Some(Mask::new(Shape::of_polygons(&[[left, top, right, top, left, bottom]])?, canvas))
        };
        Images {
            masks: boxes.iter().map(mask).collect(),
            boxes,
            labels: vec![0; self.objects * count],
            counts: vec![self.objects as u32; count],
            ..Images::unlabelled(pixels, canvas, self.layers, count)
        }
    }
}

pub(crate) struct Probed<'a> {
    pub(crate) backend: &'a mut dyn Backend,
    pub(crate) worst_case: WorstCase,
}

impl Workload for Probed<'_> {
    fn usage(&mut self) -> Result<u64> {
        self.backend.usage()
    }

    fn pixel_share(&self, phase: Phase, shrink: f64) -> f64 {
        let canvas = self.worst_case.canvas(phase);
        shrunk(canvas, shrink).pixels() as f64 / canvas.pixels() as f64
    }

    fn bus_seconds_a_byte(&mut self) -> Result<f64> {
        self.backend.bus_seconds_a_byte()
    }

    fn probe(&mut self, Probe { phase, shrink, images, limits }: Probe) -> Result<Profile> {
        let images = self.worst_case.images(shrunk(self.worst_case.canvas(phase), shrink), images);
        let phase = if self.worst_case.train_canvas.is_some() { phase } else { Phase::Evaluate };
        self.backend.probe(Arc::new(images), phase, limits)
    }
}

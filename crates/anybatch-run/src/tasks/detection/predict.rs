//! A detector on pictures and frames, a few of one size at a time.
//!
//! Each is resized and padded as a dataset of only its own size would be, so what is found in it does not depend on the others.

use std::path::Path;
use std::sync::Arc;
use std::thread;

use anybatch_core::{Error, Result};
use anybatch_dataset::{Size, Split};
use anybatch_loader::{Decoded, Loader};
use anybatch_media::{Input, Inputs, Pen, Picture, Results, Source, Video, rgb_bytes};
use anybatch_recipe::Recipe;

use super::evaluator::settings;
use super::in_memory::{Found, Prepared, input_for, of_size};
use crate::backend::Images;
use crate::events::Event;
use crate::tasks::prediction::{Needs, Session, originals, sizes_among, split_of, unscaled};

/// A mask as runs, for each column of its picture: a few spans, in a vector that may have doubled.
const MASK_BYTES_A_COLUMN: u64 = 64;
/// A detection with the grid of its mask, on both sides of the bindings.
const DETECTION_BYTES: u64 = 8 << 10;

pub(super) fn needs(recipe: &Recipe, inputs: &Inputs, pictures: &Split, draws: bool) -> Needs {
    let sizes = sizes_among(inputs);
    let largest = *sizes.last().expect("there is an input");
    let each_size = sizes.iter().map(|&size| (input_for(recipe, size), size));
    let scaling = each_size.clone().map(|(input, size)| Needs::decoding(&of_size(size), &input.loader(1, 1, 0)));
    let canvas = each_size.map(|(input, _)| input.canvas).max_by_key(|canvas| canvas.pixels()).unwrap_or(largest);
    let decoding = Needs::decoding(pictures, &unscaled(largest, 1, 1));
    let widest = sizes.iter().map(|size| u64::from(size.width)).max().unwrap_or(0);
    let detection = if recipe.spec.task.has_masks() { DETECTION_BYTES + MASK_BYTES_A_COLUMN * widest } else { 128 };
    let found = detection * settings(recipe).max_det as u64;
    // A frame is there as it came, resized, and in its batch.
    let copies = match (draws, inputs.videos.is_empty()) {
        (false, true) => 0,
        (true, true) => decoding + Needs::encoding(largest),
        (_, false) => (decoding + Needs::encoding(largest)).max((rgb_bytes(largest) + 2 * rgb_bytes(canvas)) as u64),
    };
    let videos = inputs.videos.iter().map(|input| input.source.memory_bytes(draws.then_some(input.source.size)));
    Needs {
        canvas,
        layers: 1,
        bytes_an_image: decoding + scaling.max().unwrap_or(0) + found + copies,
        bytes: videos.max().unwrap_or(0),
    }
}

/// Returns the number of detections.
pub(super) fn run(session: &mut Session<'_>, inputs: &Inputs, mut results: Results<'_>, draws: bool) -> Result<usize> {
    let pen = draws.then(|| Pen::new(&session.recipe.classes)).map(|(pen, warning)| {
        warning.inspect(|warning| session.observer.on(Event::Warning(warning)));
        pen
    });
    for mut rest in inputs.pictures.chunk_by(|one, next| one.source.size == next.source.size) {
        while !rest.is_empty() {
            let few = rest.split_off(..session.at_once().min(rest.len())).expect("it is no longer than the rest");
            session.detect_in_pictures(few, pen.as_ref(), &mut results)?;
        }
    }
    inputs.videos.iter().try_for_each(|video| session.detect_in_video(video, pen.as_ref(), &mut results))?;
    results.finish()
}

impl Session<'_> {
    /// Each has a thread of its own, and memory was set aside for each thread.
    fn at_once(&self) -> usize {
        self.planned.active.plan().eval_batch.min(self.planned.feeding.threads).min(self.recipe.batch.div_ceil(2))
    }

    fn find(&mut self, images: &Arc<Split>) -> Result<Vec<Found>> {
        let input = input_for(self.recipe, images.sample(0).size);
        let best_class_only = self.recipe.spec.nms.best_class_only;
        self.planned.infer(self.observer, |model, batch, threads| {
            let mut found = Vec::new();
            for batch in Loader::evaluation(Arc::clone(images), input.loader(batch.min(images.len()), threads, 0)) {
                let mut batch = batch.map_err(|error| Error::Failed(error.to_string()))?;
                let frames = std::mem::take(&mut batch.frames);
                let images = Images { best_class_only, ..input.images(batch) };
                let predictions = model.predict(Arc::new(images))?;
                found.extend(predictions.iter().zip(frames).map(|(prediction, frame)| Found::new(prediction, frame)));
            }
            Ok(found)
        })
    }

    fn find_in_frames(&mut self, frames: &[Vec<u8>], size: Size) -> Result<Vec<Found>> {
        let (recipe, input) = (self.recipe, input_for(self.recipe, size));
        let fitted = on_threads(frames.iter(), |rgb| Ok(input.fit(Decoded::of_rgb(rgb, size))))?;
        self.planned.infer(self.observer, |model, batch, _| {
            let mut found = Vec::new();
            for prepared in fitted.chunks(batch).map(|few| Prepared::new(recipe, few)) {
                found.extend(model.predict(Arc::clone(&prepared.images))?.iter().map(|own| prepared.found(own)));
            }
            Ok(found)
        })
    }

    fn detect_in_pictures(
        &mut self,
        few: &[Input<Picture>],
        pen: Option<&Pen>,
        results: &mut Results<'_>,
    ) -> Result<()> {
        let (split, size) = (Arc::new(split_of(few)), few[0].source.size);
        let decoding = pen.map(|pen| (pen, originals(Arc::clone(&split), few.len())));
        let found = self.find(&split)?;
        if let Some((pen, mut originals)) = decoding {
            let mut pixels = originals.next().expect("they are one batch")?;
            let paths = few.iter().map(|input| self.path_for(input)).collect::<Result<Vec<_>>>()?;
            let write = |((rgb, found), path): ((&mut [u8], &Found), &Path)| {
                pen.annotate(rgb, size, &found.detections, &found.masks);
                Picture::write(path, rgb, size)
            };
            on_threads(pixels.chunks_mut(rgb_bytes(size)).zip(&found).zip(paths.iter().map(AsRef::as_ref)), write)?;
        }
        for (input, found) in few.iter().zip(found) {
            let source = Source { path: &input.source.path, frame: None, size, output: pen.and(Some(&input.output)) };
            results.add(source, &found.detections, &found.masks)?;
        }
        self.advance(few.len())
    }

    fn detect_in_video(&mut self, input: &Input<Video>, pen: Option<&Pen>, results: &mut Results<'_>) -> Result<()> {
        let (video, size) = (&input.source, input.source.size);
        let (mut reader, mut numbers) = (video.read()?, 0..);
        let mut drawing = pen.map(|pen| Ok((pen, reader.write_like(&self.path_for(input)?, size)?))).transpose()?;
        loop {
            let frames = reader.by_ref().take(self.at_once()).collect::<Result<Vec<_>>>()?;
            if frames.is_empty() {
                break;
            }
            let (count, found) = (frames.len(), self.find_in_frames(&frames, size)?);
            for (mut rgb, Found { detections, masks, .. }) in frames.into_iter().zip(found) {
                let source =
                    Source { path: &video.path, frame: numbers.next(), size, output: pen.and(Some(&input.output)) };
                results.add(source, &detections, &masks)?;
                if let Some((pen, writer)) = &mut drawing {
                    pen.annotate(&mut rgb, size, &detections, &masks);
                    writer.push(&rgb)?;
                }
            }
            self.advance(count)?;
        }
        self.close(reader)?;
        drawing.map_or(Ok(()), |(_, writer)| writer.finish())
    }
}

/// A thread for each item.
fn on_threads<T: Send, U: Send>(
    items: impl Iterator<Item = T>,
    work: impl Fn(T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().expect("resizing and writing a picture do not panic")).collect()
    })
}

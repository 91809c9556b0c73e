//! A detector on pictures and frames, a few of one size at a time.
//!
//! Each is resized and padded as a dataset of only its own size would be, so what is found in it does not depend on the others.

use std::path::Path;
use std::sync::Arc;
use std::thread;

use anybatch_core::{Error, Result};
use anybatch_dataset::{Sample, Size, Split};
use anybatch_loader::{Decoded, ImageReader, LoadError, Loader, with_rgb};
use anybatch_media::{Input, Inputs, Pen, Picture, Results, Source, Video, rgb_bytes};
use anybatch_recipe::Recipe;

use super::evaluator::settings;
use super::in_memory::{Finder, Found, input_for, of_size};
use crate::backend::Images;
use crate::data::tiles_of;
use crate::events::Event;
use crate::tasks::prediction::{Needs, Session, originals, sizes_among, split_of, unscaled};

/// A mask as runs, for each column of its picture: a few spans, in a vector that may have doubled.
const MASK_BYTES_A_COLUMN: u64 = 64;
/// A detection with the grid of its mask, on both sides of the bindings.
const DETECTION_BYTES: u64 = 8 << 10;

/// A window's detection while it waits to be merged, and its mask as runs for an object of usual size.
const PIECE_BYTES: u64 = 256;
const PIECE_MASK_BYTES: u64 = 4 << 10;
/// With a threshold for showing, a window is taken to have no more detections than this.
const USUAL_PIECES: usize = 64;

/// Host memory for predicting on these images in windows, one at a time, if decoding takes `decoding`.
pub(crate) fn sliced_bytes(recipe: &Recipe, images: &Split, decoding: u64) -> u64 {
    let windows = |sample: Sample<'_>| tiles_of(recipe).map_or(0, |tiles| tiles.grid(sample.size).count());
    let pieces = settings(recipe).max_det.min(if recipe.is_max_det_per_window { USUAL_PIECES } else { usize::MAX });
    let piece = PIECE_BYTES + if recipe.spec.task.has_masks() { PIECE_MASK_BYTES } else { 0 };
    decoding + images.samples().map(windows).max().unwrap_or(0) as u64 * pieces as u64 * piece
}

fn needs_in_windows(recipe: &Recipe, inputs: &Inputs, pictures: &Split, draws: bool, largest: Size) -> Needs {
    let decoding = if draws { ImageReader::memory_bytes_as_rgb(pictures) } else { ImageReader::memory_bytes(pictures) };
    let of_video = |video: &Video| video.memory_bytes(draws.then_some(video.size)) + rgb_bytes(video.size) as u64;
    let decoding = inputs.videos.iter().map(|input| of_video(&input.source)).fold(decoding, u64::max);
    let bytes = sliced_bytes(recipe, &of_size(largest), decoding) + Needs::encoding(largest);
    Needs { canvas: input_for(recipe, largest).canvas, layers: 1, bytes_an_image: 0, bytes }
}

pub(super) fn needs(recipe: &Recipe, inputs: &Inputs, pictures: &Split, draws: bool) -> Needs {
    let sizes = sizes_among(inputs);
    let largest = *sizes.last().expect("there is an input");
    if recipe.tile.is_some() {
        return needs_in_windows(recipe, inputs, pictures, draws, largest);
    }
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
        if self.recipe.tile.is_some() {
            return 1;
        }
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

    fn find_in_decoded(&mut self, images: &[Decoded<'_>]) -> Result<Vec<Found>> {
        let (recipe, runtime) = (self.recipe, self.runtime);
        self.planned.infer(self.observer, |model, batch, _| {
            // One huge image may take minutes.
            let predict = &mut |images| runtime.check_interrupt().and_then(|()| model.predict(images));
            Finder { recipe, batch, predict }.find(images)
        })
    }

    /// It is decoded again to be drawn on, so that a huge image is never in memory twice.
    fn detect_in_windows(&mut self, input: &Input<Picture>, pen: Option<&Pen>) -> Result<Vec<Found>> {
        let (sample, unreadable) = (input.source.sample(), |error: LoadError| Error::Failed(error.to_string()));
        let found = self.find_in_decoded(&[ImageReader::default().read(sample).map_err(unreadable)?])?;
        if let (Some(pen), [Found { size, detections, masks }]) = (pen, &found[..]) {
            let path = self.path_for(input)?;
            let write = |rgb: &mut [u8]| {
                pen.annotate(rgb, *size, detections, masks);
                Picture::write(&path, rgb, *size)
            };
            with_rgb(sample, write).map_err(unreadable)??;
        }
        Ok(found)
    }

    fn detect_in_whole(&mut self, few: &[Input<Picture>], pen: Option<&Pen>) -> Result<Vec<Found>> {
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
        Ok(found)
    }

    fn detect_in_pictures(
        &mut self,
        few: &[Input<Picture>],
        pen: Option<&Pen>,
        results: &mut Results<'_>,
    ) -> Result<()> {
        let found = if self.recipe.tile.is_some() {
            self.detect_in_windows(&few[0], pen)
        } else {
            self.detect_in_whole(few, pen)
        }?;
        for (input, found) in few.iter().zip(found) {
            let source = Source {
                path: &input.source.path,
                frame: None,
                size: found.size,
                output: pen.and(Some(&input.output)),
            };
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
            let (count, found) = (
                frames.len(),
                self.find_in_decoded(&frames.iter().map(|rgb| Decoded::of_rgb(rgb, size)).collect::<Vec<_>>())?,
            );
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
        threads.into_iter().map(|thread| thread.join().expect("writing a picture does not panic")).collect()
    })
}

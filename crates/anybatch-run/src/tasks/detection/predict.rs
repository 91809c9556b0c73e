//! A detector on pictures and frames, a few of one size at a time.
//!
//! Each is resized and padded as a dataset of only its own size would be, so what is found in it does not depend on the others.

use std::path::Path;
use std::sync::Arc;
use std::{fs, thread};

use anybatch_core::{Error, Result};
use anybatch_dataset::mask::Runs;
use anybatch_dataset::{Sample, Size, Split};
use anybatch_loader::Loader;
use anybatch_media::{Input, Inputs, Pen, Picture, Results, Source, Video, rgb_bytes};
use anybatch_metrics::Detection;
use anybatch_recipe::Recipe;

use super::max_det;
use crate::backend::{Images, Prediction};
use crate::events::Event;
use crate::tasks::prediction::{Needs, Session, originals, sizes_among, split_of, unscaled};
use crate::tasks::task_of;

/// A mask as runs, for each column of its picture: a few spans, in a vector that may have doubled.
const MASK_BYTES_A_COLUMN: u64 = 64;
/// A detection with the grid of its mask, on both sides of the bindings.
const DETECTION_BYTES: u64 = 8 << 10;

/// One image's objects in its own pixels, best first. There is a mask for each, or for none.
struct Found {
    detections: Vec<Detection>,
    masks: Vec<Runs>,
}

/// A split that stands for any images of this size.
fn of_size(size: Size) -> Split {
    [Sample::new(Path::new(""), size, &[])].into_iter().collect()
}

pub(super) fn needs(recipe: &Recipe, inputs: &Inputs, pictures: &Split, draws: bool) -> Needs {
    let sizes = sizes_among(inputs);
    let largest = *sizes.last().expect("there is an input");
    let each_size = sizes.iter().map(|&size| (task_of(recipe).evaluation_input(recipe, &of_size(size)), size));
    let scaling = each_size.clone().map(|(input, size)| Needs::decoding(&of_size(size), &input.loader(1, 1, 0)));
    let canvas = each_size.map(|(input, _)| input.canvas).max_by_key(|canvas| canvas.pixels()).unwrap_or(largest);
    let decoding = Needs::decoding(pictures, &unscaled(largest, 1, 1));
    let widest = sizes.iter().map(|size| u64::from(size.width)).max().unwrap_or(0);
    let detection = if recipe.spec.task.has_masks() { DETECTION_BYTES + MASK_BYTES_A_COLUMN * widest } else { 128 };
    let found = detection * max_det(recipe) as u64;
    // A frame is there as it came, as a file, and as that file's bytes and pixels.
    let copies = match (draws, inputs.videos.is_empty()) {
        (false, true) => 0,
        (true, true) => decoding + Needs::encoding(largest),
        (_, false) => (decoding + Needs::encoding(largest)).max(3 * rgb_bytes(largest) as u64),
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
        let (input, size) = (task_of(self.recipe).evaluation_input(self.recipe, images), images.sample(0).size);
        let best_class_only = self.recipe.spec.nms.best_class_only;
        self.planned.infer(self.observer, |model, batch, threads| {
            let mut found = Vec::new();
            for batch in Loader::evaluation(Arc::clone(images), input.loader(batch.min(images.len()), threads, 0)) {
                let mut batch = batch.map_err(|error| Error::Failed(error.to_string()))?;
                let frames = std::mem::take(&mut batch.frames);
                let images = Images { best_class_only, ..input.images(batch) };
                let on_source = |(prediction, frame): (Prediction, _)| Found {
                    detections: prediction.detections_on_source(frame),
                    masks: prediction.masks_on_source(frame, size).collect(),
                };
                found.extend(model.predict(Arc::new(images))?.into_iter().zip(frames).map(on_source));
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

    /// The loader reads files, so frames pass through a temporary folder. They are then scaled exactly as in training.
    fn detect_in_video(&mut self, input: &Input<Video>, pen: Option<&Pen>, results: &mut Results<'_>) -> Result<()> {
        let (video, size) = (&input.source, input.source.size);
        let spool = tempfile::Builder::new().prefix("anybatch-frames-").tempdir().map_err(|error| {
            Error::Failed(format!("cannot make a temporary folder: {error}; set TMPDIR to one that can be written"))
        })?;
        let (mut reader, mut numbers) = (video.read()?, 0..);
        let mut drawing = pen.map(|pen| Ok((pen, reader.write_like(&self.path_for(input)?, size)?))).transpose()?;
        loop {
            let frames = reader.by_ref().take(self.at_once()).collect::<Result<Vec<_>>>()?;
            if frames.is_empty() {
                break;
            }
            let files = on_threads(frames.iter().enumerate(), |(index, rgb)| {
                let path = spool.path().join(format!("{index}.bmp"));
                fs::remove_file(&path).ok();
                Picture::write(&path, rgb, size)
            })?;
            let found = self.find(&Arc::new(files.iter().map(Picture::sample).collect()))?;
            for (mut rgb, Found { detections, masks }) in frames.into_iter().zip(found) {
                let source =
                    Source { path: &video.path, frame: numbers.next(), size, output: pen.and(Some(&input.output)) };
                results.add(source, &detections, &masks)?;
                if let Some((pen, writer)) = &mut drawing {
                    pen.annotate(&mut rgb, size, &detections, &masks);
                    writer.push(&rgb)?;
                }
            }
            self.advance(files.len())?;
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

//! What every task needs to predict on pictures and videos.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anybatch_core::{Error, MIB, Result};
use anybatch_dataset::{Size, Split};
use anybatch_loader::{Augment, Config, Fit, Loader, LoaderMemory, Pixels, Reuse};
use anybatch_media::{FrameReader, Ids, Input, Inputs, Picture, rgb_bytes};
use anybatch_recipe::Recipe;

use crate::backend::Runtime;
use crate::events::{Event, Observer};
use crate::placement::PlannedModel;
use crate::store;

/// What the user wants written.
pub(crate) struct Output {
    /// The ids that COCO results take, if they are not numbered in order.
    pub(crate) ids: Option<Ids>,
    /// Whether annotated copies are written.
    pub(crate) draws: bool,
}

pub(crate) fn split_of(pictures: &[Input<Picture>]) -> Split {
    pictures.iter().map(|input| input.source.sample()).collect()
}

/// For pictures of one size as they are, upright.
pub(super) fn unscaled(size: Size, batch: usize, threads: usize) -> Config {
    Config { fit: Fit::Native, threads, ..Config::new(size, batch) }
}

/// The pixels of pictures of one size, `batch` at a time. The first are decoded meanwhile.
pub(super) fn originals(pictures: Arc<Split>, batch: usize) -> impl Iterator<Item = Result<Pixels>> {
    let config = unscaled(pictures.sample(0).size, batch, batch);
    let batches = Loader::evaluation(pictures, config);
    batches.map(|batch| batch.map(|batch| batch.pixels).map_err(|error| Error::Failed(error.to_string())))
}

/// Each size that a picture or a frame has, once.
pub(super) fn sizes_among(inputs: &Inputs) -> Vec<Size> {
    let pictures = inputs.pictures.iter().map(|input| input.source.size);
    let mut sizes: Vec<_> = pictures.chain(inputs.videos.iter().map(|input| input.source.size)).collect();
    sizes.sort_unstable_by_key(|size| (size.pixels(), size.width));
    sizes.dedup();
    sizes
}

/// What the work takes, for the planner.
pub(crate) struct Needs {
    /// The largest tensor that the model sees.
    pub(crate) canvas: Size,
    pub(crate) layers: usize,
    /// Host bytes beside the model's: for each image in hand, and once.
    pub(crate) bytes_an_image: u64,
    pub(crate) bytes: u64,
}

impl Needs {
    /// What decoding one of `pictures` takes, with its pixels.
    pub(super) fn decoding(pictures: &Split, config: &Config) -> u64 {
        LoaderMemory::of(pictures, config, &Augment::default()).bytes(config, Reuse::default())
    }

    /// The most that encoding holds: a few rows, and tables.
    pub(super) fn encoding(size: Size) -> u64 {
        rgb_bytes(Size::new(size.width, 16)) as u64 + MIB
    }
}

/// A planned model at work on the inputs.
pub(crate) struct Session<'a> {
    pub(crate) recipe: &'a Recipe,
    pub(crate) planned: PlannedModel,
    pub(crate) out: &'a Path,
    pub(crate) runtime: &'a dyn Runtime,
    pub(crate) observer: &'a dyn Observer,
    /// Images done, and as far as containers tell, all.
    pub(crate) done: Cell<usize>,
    pub(crate) total: usize,
}

impl Session<'_> {
    pub(super) fn advance(&self, images: usize) -> Result<()> {
        let done = self.done.get() + images;
        self.done.set(done);
        self.observer.on(Event::Progress { task: "predicting", done, total: self.total.max(done + 1) });
        self.runtime.check_interrupt()
    }

    /// Where an input's copy goes, in a folder that exists.
    pub(super) fn path_for<T>(&self, input: &Input<T>) -> Result<PathBuf> {
        let path = self.out.join(&input.output);
        store::make(path.parent().unwrap_or(self.out)).map(|()| path)
    }

    pub(super) fn close(&self, reader: FrameReader) -> Result<()> {
        reader.finish()?.inspect(|damage| self.observer.on(Event::Warning(damage)));
        Ok(())
    }
}

//! The loader by itself, for a training loop that is not ours.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anybatch_core::{Error, Result};
use anybatch_dataset::{Size, Split};
use anybatch_loader::{Augment, Cache, Config, Fit, Loader, LoaderMemory, Ragged, Share, Stream, holding};
use anybatch_memory::host;
use anybatch_recipe::{Choices, Facts, Holds, ImageSize, TaskName};

use super::{Data, augmentation, tiles_of};
use crate::backend::Runtime;
use crate::events::Observer;
use crate::placement::default_threads;

/// Unless a size is given, the ranks of a machine keep images in this share of its free memory.
const DEFAULT_CACHE_SHARE: u64 = 4;

#[derive(Clone, Debug)]
pub struct FeedRequest {
    pub data: PathBuf,
    pub split: String,
    /// `batch`, `imgsz`, `seed` and the augmentation, over [`Choices::for_loader`].
    pub choices: Choices,
    pub masks: bool,
    pub shuffled: bool,
    /// The tensor's sides are multiples of this.
    pub stride: u32,
    pub rank: usize,
    pub ranks: usize,
    pub workers: Option<usize>,
    /// Whether decoded images are kept from one epoch to the next.
    pub between_epochs: bool,
    /// The room for decoded images. `None` chooses.
    pub cache_bytes: Option<u64>,
}

pub struct Feed {
    pub classes: Vec<String>,
    pub split: Arc<Split>,
    config: Config,
    augment: Augment,
    seed: u64,
    shuffled: bool,
    steps_an_epoch: u64,
    cache: Cache,
}

impl Feed {
    pub fn open(request: &FeedRequest, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Self> {
        let FeedRequest { rank, ranks, stride, masks, shuffled, between_epochs, cache_bytes, .. } = *request;
        if rank >= ranks || !(1..=1024).contains(&stride) {
            return Err(Error::Refused(format!(
                "rank is {rank} of {ranks} and stride is {stride}; rank must be below world_size, and stride from 1 to 1024"
            )));
        }
        // Settings are refused before a large dataset is read for nothing.
        let mut recipe = request.choices.resolve(&Facts {
            data: &request.data,
            classes: &[],
            train_images: 1,
            holds: Holds::Boxes,
            on_gpu: false,
        })?;
        if request.choices.has("augment.close_mosaic") {
            let remedy = "for the last epochs, make another with mosaic 0";
            return Err(Error::Refused(format!("a loader has no end, and so no close_mosaic; {remedy}")));
        }
        if recipe.tile.is_some() && !shuffled {
            return Err(Error::Refused(
                "tile draws random windows for training, so it needs shuffle=True; to validate, load whole images"
                    .into(),
            ));
        }
        let task = if masks { TaskName::InstanceSegmentation } else { TaskName::Detection };
        let mut data = Data::open(&request.data, (&recipe.selection, true), Some(task), false, runtime, observer)?;
        data.follow(&mut recipe, observer);
        data.sample(&recipe.selection, recipe.seed);
        let (name, split) = data.split(&request.split, false)?;
        let split = Arc::clone(if name == "train" { &data.sampled } else { split });
        if masks {
            data.require_masks(&split, "pass masks=False")?;
        }

        let threads = request.workers.unwrap_or_else(|| default_threads() / local_ranks(ranks)).max(1);
        let prefetch = Config::prefetch_for(threads, recipe.batch / ranks);
        let share = Share::even(rank, ranks, recipe.batch);
        let config = Config {
            fill: recipe.spec.input.pad_value,
            share,
            threads,
            prefetch,
            tiles: tiles_of(&recipe),
            ..sized(
                &split,
                recipe.size_limit().filter(|_| recipe.tile.is_some()).map(ImageSize::Inside).or(recipe.imgsz),
                recipe.batch,
                stride,
            )
        };
        let augment = augmentation(&recipe, u64::MAX);
        let room = cache_bytes.unwrap_or_else(|| host::available() / DEFAULT_CACHE_SHARE / local_ranks(ranks) as u64);
        // Sizing the cache reads every image's header, which is wasted where nothing would be kept.
        let reuse = (between_epochs || augment.combines())
            .then(|| LoaderMemory::of(&split, &config, &augment).reuse_within(room, &config, between_epochs));
        let cache = Cache::new(reuse.unwrap_or_default());
        let steps_an_epoch = config.an_epoch(&split).div_ceil(config.batch) as u64;
        Ok(Self { classes: data.classes, split, config, augment, seed: recipe.seed, shuffled, steps_an_epoch, cache })
    }

    pub fn steps_an_epoch(&self) -> u64 {
        self.steps_an_epoch
    }

    /// Loaders of one feed share its cache.
    pub fn loader(&self, steps: Range<u64>) -> Loader {
        let stream = Stream { seed: self.seed, shuffled: self.shuffled, steps };
        Loader::new(Arc::clone(&self.split), self.config.clone(), self.augment.clone(), &stream, self.cache.clone())
    }
}

/// The ranks that share this machine, as `torchrun` says; without it, all of them.
fn local_ranks(ranks: usize) -> usize {
    std::env::var("LOCAL_WORLD_SIZE").ok().and_then(|count| count.parse().ok()).unwrap_or(ranks).max(1)
}

/// A width and height make one canvas. Otherwise each batch is as large as its images need.
fn sized(split: &Split, size: Option<ImageSize>, batch: usize, stride: u32) -> Config {
    let fit = match size {
        Some(ImageSize::Inside(size)) => {
            return Config { fit: Fit::Inside(size), ..Config::new(holding([size].into_iter(), stride), batch) };
        }
        Some(ImageSize::LongSide(side)) => Fit::Inside(Size::new(side, side)),
        Some(ImageSize::Native) | None => Fit::Native,
    };
    let ragged = Ragged { short_sides: Vec::new(), longest: u32::MAX, by_aspect: false, pad_to: Some(stride) };
    let config = Config { fit, ragged: Some(ragged), ..Config::new(Size::default(), batch) };
    Config { canvas: holding(split.samples().map(|sample| config.largest_size(sample.size)), stride), ..config }
}

//! What all of a loader's threads share.

use std::sync::Arc;

use anybatch_dataset::{Size, Split};

use crate::cache::Cache;
use crate::config::{Augment, Config};
use crate::report::Clocks;
use crate::scene::Tile;
use crate::tile_order::DecodedSet;

/// With a [`crate::random::Key`], the first three decide an image.
pub(crate) struct Source {
    pub split: Arc<Split>,
    pub config: Config,
    pub augment: Augment,
    pub cache: Cache,
    /// With tiles, it takes the cache's place.
    pub decoded: Option<DecodedSet>,
    pub clocks: Clocks,
}

impl Source {
    /// The size at which a tile's image is worth keeping, if it has that size every time.
    pub(crate) fn lasting_size(&self, tile: &Tile) -> Option<Size> {
        self.config.scales_alike(&self.augment).then(|| tile.place.size())
    }
}

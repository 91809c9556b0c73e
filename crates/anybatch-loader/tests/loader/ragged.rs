//! Images that keep sizes of their own.

use std::collections::BTreeSet;

use anybatch_loader::{Augment, Batch, Config, Loader, Ragged, Size, is_wide};

use crate::fixtures::config;

fn ragged(batch: usize) -> Config {
    let ragged = Ragged { short_sides: vec![40, 50, 60], longest: 100, by_aspect: true };
    Config { ragged: Some(ragged), ..config(100, 60, batch) }
}

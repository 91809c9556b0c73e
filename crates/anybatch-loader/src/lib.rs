//! Decoding, augmentation and batching on threads.
//!
//! An image goes through three stages. `augment` draws a `Scene`, which says where source images go and how their
//! colours change, without touching a pixel. The scene then maps the boxes and masks, and `render` paints it straight
//! into the batch from what `decode` reads. `loader` spreads that work over threads.

mod augment;
mod batch;
mod cache;
mod clips;
mod config;
mod decode;
mod error;
mod geometry;
mod loader;
mod masks;
mod memory;
mod order;
mod picture;
mod polygon;
mod pool;
mod random;
mod recolour;
mod render;
mod report;
mod scene;
mod single;
mod source;
mod tile_order;
mod verify;
mod workers;

pub use anybatch_dataset::Size;
pub use augment::most_objects;
pub use batch::{Batch, Frame};
pub use cache::{Cache, Reuse};
pub use clips::{enlarge, enlarged};
pub use config::{Augment, Clips, Config, Filter, Fit, Grid, Ragged, Share, Tiles, Window, holding, is_wide};
pub use decode::{ValueRange, value_range};
pub use error::LoadError;
pub use loader::Loader;
pub use masks::Mask;
pub use memory::LoaderMemory;
pub use order::Stream;
pub use pool::Pixels;
pub use report::{Report, Stage};
pub use single::{Decoded, Fitted, ImageReader, with_rgb};
pub use verify::verify;

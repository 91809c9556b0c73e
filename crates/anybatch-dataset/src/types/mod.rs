//! The data that the other folders exchange. Nothing here imports from them.

mod channels;
mod clip;
mod dataset;
pub(crate) mod draft;
pub(crate) mod finding;
pub(crate) mod geometry;
mod header;
pub(crate) mod limits;
pub mod mask;
mod options;
pub(crate) mod outline;
pub(crate) mod part;
pub(crate) mod paths;
mod record;
mod split;

pub use channels::{Channels, Levels, PixelFormat};
pub use clip::Clip;
pub use dataset::{Dataset, Format, Inspection};
pub use finding::{Finding, Refusal, Severity};
pub use header::Header;
pub use options::{Options, Stage};
pub use record::Record;
pub use split::{Object, Role, Sample, Size, Split};

//! Readers for detection datasets, and the one form that they produce.

mod split;

pub use split::{Object, Role, Sample, Size, Split};

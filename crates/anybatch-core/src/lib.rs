//! What every other crate needs: the error type, and sizes and times as people write them.

mod bytes;
mod duration;
mod error;

pub use bytes::{Bytes, MIB};
pub use duration::duration;
pub use error::{Error, Result};

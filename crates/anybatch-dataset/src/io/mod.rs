//! Reading folders, text files and image headers, whatever the label format.

pub(crate) mod files;
pub mod header;
pub(crate) mod json;
pub(crate) mod parallel;
pub mod pbtxt;
pub mod raster;
mod signature;
pub(crate) mod text;
pub(crate) mod tiff;
pub(crate) mod xml;

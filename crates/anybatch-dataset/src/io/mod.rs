//! Reading folders, text files and image headers, whatever the label format.

pub(crate) mod files;
pub mod header;
pub(crate) mod parallel;
pub mod pbtxt;
pub(crate) mod text;
pub(crate) mod xml;

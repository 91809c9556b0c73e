//! Finding the images that labels name, and the split of each image. Readers share these.

pub(crate) mod listed;
pub(crate) mod locate;
pub(crate) mod paired;
pub(crate) mod split_files;
pub(crate) mod split_folders;
pub(crate) mod split_lists;

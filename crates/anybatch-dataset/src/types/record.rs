//! Images that are stored inside a larger file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

/// Where in a TFRecord shard an image is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// From 1.
    pub number: u32,
    /// The shard, or its inflated copy.
    pub(crate) file: Arc<Path>,
    pub(crate) offset: u64,
    /// The image's bytes.
    pub length: usize,
    pub(crate) checksum: u32,
}

impl Record {
    /// The file that holds the image.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// That file, from the image's first byte on.
    pub fn open(&self) -> io::Result<File> {
        let mut file = File::open(&self.file)?;
        file.seek(SeekFrom::Start(self.offset))?;
        Ok(file)
    }

    /// Fills `image`, of `length` bytes. If the shard has been rewritten, they may be another image's, which is an error.
    pub fn read(&self, image: &mut [u8]) -> io::Result<()> {
        match self.open().and_then(|mut file| file.read_exact(image)) {
            Ok(()) if crc32c::crc32c(image) == self.checksum => Ok(()),
            Err(error) if ![io::ErrorKind::UnexpectedEof, io::ErrorKind::NotFound].contains(&error.kind()) => {
                Err(error)
            }
            _ => Err(io::Error::other("the shard, or its copy in the cache, has changed since the dataset was opened")),
        }
    }
}

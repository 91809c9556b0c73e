//! An image file that belongs to no dataset.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};
use anybatch_dataset::{Channels, Finding, PixelFormat, Sample, Size, header};
use image::codecs::bmp::BmpEncoder;
use image::codecs::jpeg::JpegEncoder;
use image::{ExtendedColorType, ImageEncoder, ImageFormat, ImageResult};

/// High enough that thin lines and small text stay clean.
const JPEG_QUALITY: u8 = 92;
const PNG_CHUNK_BYTES: usize = 1 << 16;

#[derive(Clone, Debug)]
pub struct Picture {
    pub path: PathBuf,
    /// Upright.
    pub size: Size,
    /// EXIF's 1 to 8.
    orientation: u8,
    format: PixelFormat,
    pub channels: Channels,
}

/// Row by row. The image crate's encoder would hold the whole compressed image.
fn write_png(file: impl Write, rgb: &[u8], size: Size) -> io::Result<()> {
    let mut encoder = png::Encoder::new(file, size.width, size.height);
    encoder.set_color(png::ColorType::Rgb);
    encoder.set_compression(png::Compression::Fast);
    let mut writer = encoder.write_header()?;
    let mut rows = writer.stream_writer_with_size(PNG_CHUNK_BYTES)?;
    rows.write_all(rgb)?;
    rows.finish()?;
    Ok(writer.finish()?)
}

impl Picture {
    /// Reads the header only.
    pub fn open(path: &Path) -> Result<Self> {
        let header = header::read(path).map_err(|Finding { message, remedy, .. }| {
            Error::Refused(format!("cannot read {}: {message}; {remedy}", path.display()))
        })?;
        let (size, orientation, format) = (header.upright(), header.orientation, header.format);
        Ok(Self { path: path.to_owned(), size, orientation, format, channels: Channels::default() })
    }

    /// Writes a new file, as JPEG or BMP if its name says so, and otherwise as PNG.
    pub fn write(path: &Path, rgb: &[u8], size: Size) -> Result<Self> {
        let write = || -> ImageResult<()> {
            let (mut file, Size { width, height }) = (BufWriter::new(File::create_new(path)?), size);
            let colour = ExtendedColorType::Rgb8;
            match ImageFormat::from_path(path) {
                Ok(ImageFormat::Jpeg) => {
                    JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY).write_image(rgb, width, height, colour)?;
                }
                Ok(ImageFormat::Bmp) => BmpEncoder::new(&mut file).write_image(rgb, width, height, colour)?,
                _ => write_png(&mut file, rgb, size)?,
            }
            Ok(file.flush()?)
        };
        write()
            .map_err(|error| Error::Failed(format!("cannot write {}: {error}; free space there", path.display())))?;
        Ok(Self {
            path: path.to_owned(),
            size,
            orientation: 1,
            format: PixelFormat::default(),
            channels: Channels::default(),
        })
    }

    /// As the loader takes it.
    pub fn sample(&self) -> Sample<'_> {
        let Self { orientation, format, channels, .. } = *self;
        Sample { orientation, format, channels, ..Sample::new(&self.path, self.size, &[]) }
    }
}

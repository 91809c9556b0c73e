//! An image's size and orientation, and whether it is whole, without decoding it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use image::metadata::Orientation;
use image::{ImageDecoder, ImageError, ImageFormat, ImageReader};

use crate::io::files;
pub use crate::types::Header;
use crate::types::{Finding, Size, limits};

const TAIL_BYTES: u64 = 512;
const EXIF_PREFIX: &[u8] = b"Exif\0\0";
const JPEG_END: &[u8] = b"\xff\xd9";
const PNG_END: &[u8] = b"IEND\xae\x42\x60\x82";

enum Fault {
    Missing,
    Truncated,
    TooLarge(Size),
    Unreadable(String),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            io::ErrorKind::UnexpectedEof => Self::Truncated,
            _ => Self::Unreadable(error.to_string()),
        }
    }
}

impl From<ImageError> for Fault {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::IoError(error) => error.into(),
            other => Self::Unreadable(other.to_string()),
        }
    }
}

pub fn read(path: &Path) -> Result<Header, Finding> {
    files::open(path).map_err(Fault::from).and_then(|(file, _)| probe(file)).map_err(|fault| finding(fault, path))
}

/// Of an image that is stored in `holder`.
pub(crate) fn of_bytes(image: &[u8], holder: &Path) -> Result<Header, Finding> {
    probe(Cursor::new(image)).map_err(|fault| finding(fault, holder))
}

fn finding(fault: Fault, path: &Path) -> Finding {
    match fault {
        Fault::Missing => {
            Finding::error("missing-image", path, "the image does not exist", "restore it, or remove the link to it")
        }
        Fault::Truncated => Finding::error(
            "truncated-image",
            path,
            "the file ends before the image does",
            "copy it again, or remove it",
        ),
        Fault::TooLarge(size) => {
            let found = format!("the {size} image has {} pixels", size.pixels());
            limits::exceeded(path, &found, limits::PIXELS_PER_IMAGE, "cut the image into tiles")
        }
        Fault::Unreadable(why) => Finding::error(
            "unreadable-image",
            path,
            format!("the image cannot be read: {why}"),
            "replace it with a JPEG, PNG, WebP, BMP or TIFF file, or remove it",
        ),
    }
}

fn probe(mut file: impl Read + Seek) -> Result<Header, Fault> {
    let length = file.seek(SeekFrom::End(0))?;
    let mut tail = vec![0; length.min(TAIL_BYTES) as usize];
    file.seek(SeekFrom::Start(length - tail.len() as u64))?;
    file.read_exact(&mut tail)?;
    file.rewind()?;

    let mut reader = BufReader::with_capacity(4096, file);
    let mut start = [0; 16];
    reader.read_exact(&mut start)?;
    reader.seek_relative(-16)?;
    // WebP and BMP state their own length.
    let stated = |at: usize| u64::from(u32::from_le_bytes([start[at], start[at + 1], start[at + 2], start[at + 3]]));
    let ((stored, orientation), is_whole) = match image::guess_format(&start) {
        Ok(ImageFormat::Jpeg) => (jpeg(&mut reader)?, reaches(&mut reader, &tail, JPEG_END)?),
        Ok(format @ ImageFormat::Png) => (by_decoder(&mut reader, format)?, reaches(&mut reader, &tail, PNG_END)?),
        Ok(format @ ImageFormat::WebP) => (by_decoder(&mut reader, format)?, length >= stated(4) + 8),
        Ok(format @ ImageFormat::Bmp) => (by_decoder(&mut reader, format)?, length >= stated(2)),
        // Its parts lie anywhere, so only decoding shows that one is missing.
        Ok(format @ ImageFormat::Tiff) => (by_decoder(&mut reader, format)?, true),
        Ok(format) => return Err(Fault::Unreadable(format!("{} is not supported", format.to_mime_type()))),
        Err(_) => {
            return Err(Fault::Unreadable(format!(
                "its format is unknown, and its first bytes are `{}`",
                start.escape_ascii()
            )));
        }
    };
    if stored.pixels() > limits::PIXELS_PER_IMAGE {
        return Err(Fault::TooLarge(stored));
    }
    if !is_whole {
        return Err(Fault::Truncated);
    }
    if stored.pixels() == 0 {
        return Err(Fault::Unreadable(format!("its header gives the size {stored}")));
    }
    let mut hasher = DefaultHasher::new();
    (length, tail).hash(&mut hasher);
    Ok(Header { stored, orientation: orientation.to_exif(), fingerprint: hasher.finish() })
}

/// Whether the end marker follows the reader's position. It nearly always ends the file, but phones append videos and
/// depth maps.
fn reaches(reader: &mut impl Read, tail: &[u8], marker: &[u8]) -> io::Result<bool> {
    if tail.ends_with(marker) {
        return Ok(true);
    }
    let mut window = Vec::new();
    while reader.take(1 << 20).read_to_end(&mut window)? > 0 {
        if memchr::memmem::find(&window, marker).is_some() {
            return Ok(true);
        }
        window.drain(..window.len().saturating_sub(marker.len()));
    }
    Ok(false)
}

fn by_decoder(reader: &mut BufReader<impl Read + Seek>, format: ImageFormat) -> Result<(Size, Orientation), Fault> {
    let mut decoder = ImageReader::with_format(&mut *reader, format).into_decoder()?;
    let (width, height) = decoder.dimensions();
    // Some writers keep JPEG's prefix in other containers, where `ImageDecoder::orientation` does not expect it.
    let exif = decoder.exif_metadata().ok().flatten().unwrap_or_default();
    let orientation = Orientation::from_exif_chunk(exif.strip_prefix(EXIF_PREFIX).unwrap_or(&exif));
    // TIFF has it among its own tags.
    let orientation = orientation.or_else(|| decoder.orientation().ok());
    drop(decoder);
    reader.rewind()?;
    Ok((Size::new(width, height), orientation.unwrap_or(Orientation::NoTransforms)))
}

/// Walks the segments and stops at the first scan, past any thumbnail. `image` would read the whole file first.
fn jpeg(reader: &mut BufReader<impl Read + Seek>) -> Result<(Size, Orientation), Fault> {
    const APP1: u8 = 0xe1;
    const START_OF_SCAN: u8 = 0xda;
    let (mut size, mut orientation) = (None, None);
    loop {
        // Decoders skip stray bytes between segments, and any number of 0xff before a marker.
        reader.skip_until(0xff)?;
        let mut marker = 0xff;
        while marker == 0xff {
            [marker] = bytes(reader)?;
        }
        if matches!(marker, 0x00 | 0x01 | 0xd0..=0xd9) {
            continue;
        }
        let length = u16::from_be_bytes(bytes(reader)?).saturating_sub(2);
        match marker {
            START_OF_SCAN => break,
            0xc0..=0xc3 | 0xc5..=0xc7 | 0xc9..=0xcb | 0xcd..=0xcf => {
                let [_precision] = bytes(reader)?;
                let (height, width) = (u16::from_be_bytes(bytes(reader)?), u16::from_be_bytes(bytes(reader)?));
                size = Some(Size::new(width.into(), height.into()));
                reader.seek_relative(length.saturating_sub(5).into())?;
            }
            APP1 if orientation.is_none() => {
                let mut segment = vec![0; length.into()];
                reader.read_exact(&mut segment)?;
                orientation = segment.strip_prefix(EXIF_PREFIX).and_then(Orientation::from_exif_chunk);
            }
            _ => reader.seek_relative(length.into())?,
        }
    }
    let size = size.ok_or_else(|| Fault::Unreadable("the JPEG has no frame header".into()))?;
    Ok((size, orientation.unwrap_or(Orientation::NoTransforms)))
}

fn bytes<const N: usize>(reader: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes)?;
    Ok(bytes)
}

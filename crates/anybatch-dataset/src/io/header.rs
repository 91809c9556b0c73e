//! An image's size and orientation, and whether it is whole, without decoding it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use image::metadata::Orientation;
use image::{ImageDecoder, ImageError, ImageFormat, ImageReader};
use xxhash_rust::xxh3::xxh3_64;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::io::raster::{Palette, Raster};
use crate::io::tiff::{Tiff, is_tiff};
use crate::io::{files, signature};
pub use crate::types::Header;
use crate::types::{Finding, PixelFormat, Size, limits};

/// Enough to tell any type of file by.
const START_BYTES: u64 = 132;
const TAIL_BYTES: u64 = 512;
const EXIF_PREFIX: &[u8] = b"Exif\0\0";
const JPEG_END: &[u8] = b"\xff\xd9";
const PNG_END: &[u8] = b"IEND\xae\x42\x60\x82";

enum Fault {
    Missing,
    Truncated,
    TooLarge(Size),
    TooDeep(u64),
    Unreadable(String),
    /// What the file is, and the remedy.
    OtherType(&'static str, &'static str),
}

/// The stored size, EXIF's orientation, and the pixels' format.
type Description = (Size, u8, PixelFormat);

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
            ImageError::Unsupported(_) => {
                Self::Unreadable("it is a variant of its format that is not supported".into())
            }
            _ => Self::Unreadable("its header is damaged".into()),
        }
    }
}

pub fn read(path: &Path) -> Result<Header, Finding> {
    let header = files::open(path).map_err(Fault::from).and_then(|(file, _)| probe(file, || Tiff::open(path)));
    header.map_err(|fault| finding(fault, path))
}

/// Of an image that is stored in `holder`.
pub fn of_bytes(image: &[u8], holder: &Path) -> Result<Header, Finding> {
    probe(Cursor::new(image), || Tiff::of_bytes(image)).map_err(|fault| finding(fault, holder))
}

fn finding(fault: Fault, path: &Path) -> Finding {
    let unreadable = |why: &str, remedy| {
        Finding::error("unreadable-image", path, format!("the image cannot be read: {why}"), remedy)
    };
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
        Fault::TooDeep(bytes) => {
            let found = format!("the image decodes to {bytes} bytes");
            limits::exceeded(path, &found, limits::DECODED_BYTES, "cut the image into tiles")
        }
        Fault::Unreadable(why) => unreadable(&why, "save it again as a JPEG or PNG file, or remove it"),
        Fault::OtherType(what, remedy) => unreadable(what, remedy),
    }
}

fn probe(mut file: impl Read + Seek, tiff: impl FnOnce() -> Result<Tiff, String>) -> Result<Header, Fault> {
    let length = file.seek(SeekFrom::End(0))?;
    let mut tail = vec![0; length.min(TAIL_BYTES) as usize];
    file.seek(SeekFrom::Start(length - tail.len() as u64))?;
    file.read_exact(&mut tail)?;
    file.rewind()?;

    let mut reader = BufReader::with_capacity(4096, file);
    let mut start = vec![0; length.min(START_BYTES) as usize];
    reader.read_exact(&mut start)?;
    reader.seek_relative(-(start.len() as i64))?;
    // WebP and BMP state their own length.
    let stated = |at: usize| start[at..].first_chunk().map_or(length + 1, |bytes| u32::from_le_bytes(*bytes).into());
    let kind = image::guess_format(&start).ok();
    let ((stored, orientation, format), has_end) = match kind {
        _ if length == 0 => return Err(Fault::Truncated),
        // Its parts lie anywhere, so only decoding shows that one is missing.
        _ if is_tiff(&start) => (tiff().and_then(|tiff| tiff.describe()).map_err(Fault::Unreadable)?, true),
        Some(ImageFormat::Jpeg) => (jpeg(&mut reader)?, reaches(&mut reader, &tail, JPEG_END)?),
        Some(kind @ ImageFormat::Png) => (by_decoder(&mut reader, kind)?, reaches(&mut reader, &tail, PNG_END)?),
        Some(kind @ ImageFormat::WebP) => (by_decoder(&mut reader, kind)?, length >= stated(4) + 8),
        Some(kind @ ImageFormat::Bmp) => (by_decoder(&mut reader, kind)?, length >= stated(2)),
        _ => {
            let (what, remedy) = signature::identify(&start);
            return Err(Fault::OtherType(what, remedy));
        }
    };
    if stored.pixels() > limits::PIXELS_PER_IMAGE {
        return Err(Fault::TooLarge(stored));
    } else if stored.pixels() * u64::from(format.bytes) > limits::DECODED_BYTES {
        return Err(Fault::TooDeep(stored.pixels() * u64::from(format.bytes)));
    } else if !has_end && !has_all_pixels(&mut reader, kind)? {
        return Err(Fault::Truncated);
    } else if stored.pixels() == 0 {
        return Err(Fault::Unreadable(format!("its header gives the size {stored}")));
    }
    let mut hasher = DefaultHasher::new();
    (length, tail).hash(&mut hasher);
    Ok(Header {
        stored,
        orientation,
        format: PixelFormat { lacks_end: !has_end, ..format },
        fingerprint: hasher.finish(),
    })
}

/// For a file without its end marker, which some cameras and converters leave out.
fn has_all_pixels(reader: &mut (impl Read + Seek), kind: Option<ImageFormat>) -> io::Result<bool> {
    let mut file = Vec::new();
    reader.rewind().and_then(|()| reader.read_to_end(&mut file))?;
    // A decoder makes up the blocks that a JPEG lacks from whatever follows, and a whole one needs nothing more.
    let hash_with = |filler: u8| {
        let ended = [file.strip_suffix(b"\xff").unwrap_or(&file), &[filler; 64], JPEG_END].concat();
        let options = DecoderOptions::default().set_max_width(1 << 16).set_max_height(1 << 16);
        JpegDecoder::new_with_options(ZCursor::new(ended), options).decode().ok().map(|pixels| xxh3_64(&pixels))
    };
    Ok(match kind {
        Some(ImageFormat::Jpeg) => hash_with(0x00).is_some_and(|hash| [0x5a, 0xb7].map(hash_with) == [Some(hash); 2]),
        Some(ImageFormat::Png) => Raster::decode(&file, 0, Palette::Colours).is_ok(),
        _ => false,
    })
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

fn by_decoder(reader: &mut BufReader<impl Read + Seek>, format: ImageFormat) -> Result<Description, Fault> {
    let mut decoder = ImageReader::with_format(&mut *reader, format).into_decoder()?;
    let (width, height) = decoder.dimensions();
    // Some writers keep JPEG's prefix in other containers, where `ImageDecoder::orientation` does not expect it.
    let exif = decoder.exif_metadata().ok().flatten().unwrap_or_default();
    let orientation = Orientation::from_exif_chunk(exif.strip_prefix(EXIF_PREFIX).unwrap_or(&exif));
    let colour = decoder.color_type();
    let format = PixelFormat {
        is_deep: colour.bytes_per_pixel() > colour.channel_count(),
        bands: u16::from(colour.channel_count()) - u16::from(colour.has_alpha()),
        bytes: colour.bytes_per_pixel().into(),
        ..PixelFormat::default()
    };
    drop(decoder);
    reader.rewind()?;
    Ok((Size::new(width, height), orientation.map_or(1, Orientation::to_exif), format))
}

/// Walks the segments and stops at the first scan, past any thumbnail. `image` would read the whole file first.
fn jpeg(reader: &mut BufReader<impl Read + Seek>) -> Result<Description, Fault> {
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
                if let [bits @ 9..=255] = bytes(reader)? {
                    return Err(Fault::Unreadable(format!("it is a {bits}-bit JPEG, which is not supported")));
                }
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
    Ok((size, orientation.map_or(1, Orientation::to_exif), PixelFormat::default()))
}

fn bytes<const N: usize>(reader: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes)?;
    Ok(bytes)
}

//! TIFF and BigTIFF, through tiff-reader, and through fax for the CCITT coding of scanners.

use std::ops::Range;
use std::path::Path;

use tiff_reader::{ExtraSample, Ifd, OpenOptions, RasterLayout, TiffError, TiffFile};

use crate::io::raster::{Number, Palette, Raster};
use crate::types::{PixelFormat, Size, limits};

const SUBFILE_TYPE: u16 = 254;
const ORIENTATION: u16 = 274;
const T4_OPTIONS: u16 = 292;
const GDAL_NO_DATA: u16 = 42113;
/// The bits of a subfile type that mark an overview or a transparency mask.
const NOT_A_PAGE: u32 = 0b101;

const WHITE_IS_ZERO: u16 = 0;
const PALETTE: u16 = 3;
/// CMYK, YCbCr and Lab.
const OTHER_COLOURS: [u16; 3] = [5, 6, 8];
/// A large page is decoded in pieces of about this many pixels, if its strips or tiles allow that.
const PIECE_PIXELS: u32 = 1 << 22;

const UNCOMPRESSED: u16 = 1;
const GROUP_3: u16 = 3;
const GROUP_4: u16 = 4;

pub fn is_tiff(start: &[u8]) -> bool {
    matches!(start, [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..])
}

pub(crate) struct Tiff(TiffFile);

fn options() -> OpenOptions {
    // Each block is read once.
    OpenOptions { block_cache_bytes: 0, decode_output_bytes: limits::DECODED_BYTES as usize, ..OpenOptions::default() }
}

fn describe(error: TiffError) -> String {
    match error {
        TiffError::Truncated { .. } | TiffError::OffsetOutOfBounds { .. } => "the TIFF is truncated".into(),
        TiffError::UnsupportedCompression(code) => unsupported_compression(code),
        TiffError::UnsupportedBitsPerSample(bits) => {
            format!("this kind of TIFF with {bits}-bit values is not supported")
        }
        TiffError::UnsupportedSampleFormat(_) => "the TIFF's values are neither integers nor real numbers".into(),
        TiffError::DecompressionFailed { .. } => "the TIFF's compressed pixels are damaged".into(),
        TiffError::Io(error, _) => error.to_string(),
        _ => "the TIFF is damaged, or has a layout that is not supported".into(),
    }
}

fn unsupported_compression(code: u16) -> String {
    let name = match code {
        2 => "CCITT run-length",
        GROUP_3 => "two-dimensional CCITT Group 3",
        6 => "old-style JPEG",
        33003 | 33005 | 34712 => "JPEG 2000",
        34925 => "LZMA",
        50002 | 52546 => "JPEG XL",
        _ => return format!("the TIFF has compression number {code}, which is not supported"),
    };
    format!("the TIFF has {name} compression, which is not supported")
}

fn number_in(page: &Ifd, tag: u16) -> Option<u32> {
    page.tag(tag)?.value.as_u32()
}

/// Whether its values must be converted to be red, green and blue.
fn needs_conversion(page: &Ifd, palette: Palette) -> bool {
    let is_other = |colours| OTHER_COLOURS.contains(&colours) || colours == PALETTE && palette == Palette::Colours;
    page.photometric_interpretation().is_some_and(is_other)
}

/// The page's description, without its pixels.
fn empty_raster(page: &Ifd, palette: Palette) -> Result<(Raster, RasterLayout), TiffError> {
    let layout = if needs_conversion(page, palette) { page.decoded_raster_layout() } else { page.raster_layout() }?;
    let number = match layout.sample_format {
        1 => Number::Unsigned,
        2 => Number::Signed,
        3 => Number::Float,
        other => return Err(TiffError::UnsupportedSampleFormat(other)),
    };
    let is_alpha =
        |extra: &&ExtraSample| matches!(extra, ExtraSample::AssociatedAlpha | ExtraSample::UnassociatedAlpha);
    let alphas = page.extra_samples()?.iter().filter(is_alpha).count();
    let raster = Raster {
        size: Size::new(page.width(), page.height()),
        bands: layout.samples_per_pixel,
        data_bands: layout.samples_per_pixel.saturating_sub(alphas).max(1),
        is_deep: (layout.bits_per_sample > 8 || number == Number::Signed)
            && page.photometric_interpretation() != Some(PALETTE),
        is_inverted: page.photometric_interpretation() == Some(WHITE_IS_ZERO),
        no_data: page.tag(GDAL_NO_DATA).and_then(|tag| tag.value.as_str()?.trim_end_matches('\0').trim().parse().ok()),
        bytes: Vec::new(),
        number,
        bits: layout.bits_per_sample,
    };
    Ok((raster, layout))
}

/// Whether its strips hold the values as they are wanted, so that any rows can be read alone.
fn is_raw(page: &Ifd) -> bool {
    let has_bytes = page.raster_layout().is_ok_and(|layout| layout.bits_per_sample == 8);
    let coding = [page.compression(), page.planar_configuration(), page.predictor(), page.fill_order()];
    has_bytes && coding == [UNCOMPRESSED, 1, 1, 1] && !page.is_tiled() && !needs_conversion(page, Palette::Colours)
}

/// Whole strips or rows of tiles, so that none is decoded twice.
fn piece_rows(page: &Ifd) -> u32 {
    let block = match page.compression() {
        GROUP_3 | GROUP_4 => page.height(),
        _ if is_raw(page) => 1,
        _ => page.tile_height().filter(|_| page.is_tiled()).unwrap_or(page.rows_per_strip()).min(page.height()),
    };
    (PIECE_PIXELS / page.width().max(1)).max(1).next_multiple_of(block.max(1)).min(page.height())
}

impl Tiff {
    /// Reads no pixels.
    pub(crate) fn open(path: &Path) -> Result<Self, String> {
        TiffFile::open_with_options(path, options()).map(Self).map_err(describe)
    }

    pub(crate) fn of_bytes(file: &[u8]) -> Result<Self, String> {
        TiffFile::from_bytes_with_options(file.to_vec(), options()).map(Self).map_err(describe)
    }

    /// The first image, and the others of its size and type.
    fn pages(&self) -> Result<Vec<&Ifd>, String> {
        let first = self.0.ifds().first().ok_or("the TIFF has no image")?;
        let kind = |page: &Ifd| (page.width(), page.height(), page.samples_per_pixel(), page.bits_per_sample().ok());
        let is_page = |page: &&Ifd| number_in(page, SUBFILE_TYPE).unwrap_or(0) & NOT_A_PAGE == 0;
        let others = self.0.ifds()[1..].iter().filter(is_page).filter(|page| kind(page) == kind(first));
        Ok([first].into_iter().chain(others).collect())
    }

    /// The stored size, EXIF's orientation, and the pixels' format.
    pub(crate) fn describe(&self) -> Result<(Size, u8, PixelFormat), String> {
        let pages = self.pages()?;
        let (raster, layout) = empty_raster(pages[0], Palette::Colours).map_err(describe)?;
        let stored = pages[0].raster_layout().map_err(describe)?;
        let bytes = |layout: RasterLayout| (layout.samples_per_pixel * layout.bytes_per_sample) as u32;
        let format = PixelFormat {
            is_deep: raster.is_deep,
            bands: raster.data_bands as u16,
            pages: pages.len().try_into().unwrap_or(u16::MAX),
            bytes: bytes(layout).max(bytes(stored)),
            lacks_end: false,
        };
        let orientation = number_in(pages[0], ORIENTATION).filter(|number| (1..=8).contains(number));
        Ok((raster.size, orientation.unwrap_or(1) as u8, format))
    }

    pub(crate) fn decode(&self, page: usize, palette: Palette) -> Result<Raster, String> {
        let page = *self.pages()?.get(page).ok_or("the TIFF has too few pages")?;
        let (raster, _) = empty_raster(page, palette).map_err(describe)?;
        let bytes = match page.compression() {
            GROUP_3 | GROUP_4 => self.decode_fax(page, &raster),
            _ if needs_conversion(page, palette) => self.0.read_decoded_image_bytes_from_ifd(page),
            _ => self.0.read_image_bytes_from_ifd(page),
        };
        Ok(Raster { bytes: bytes.map_err(describe)?, ..raster })
    }

    pub(crate) fn piece_pixels(&self) -> Option<u64> {
        self.pages().ok()?.into_iter().map(|page| Size::new(page.width(), piece_rows(page)).pixels()).max()
    }

    /// As [`super::raster::Stored::for_each_piece`].
    pub(crate) fn for_each_piece(
        &self,
        number: usize,
        mut take: impl FnMut(usize, &Raster) -> Result<(), String>,
    ) -> Result<(), String> {
        let page = *self.pages()?.get(number).ok_or("the TIFF has too few pages")?;
        let [width, height, rows] = [page.width(), page.height(), piece_rows(page)].map(|side| side as usize);
        if rows == height {
            return take(0, &self.decode(number, Palette::Colours)?);
        }
        for (top, rows) in (0..height).step_by(rows).map(|top| (top, rows.min(height - top))) {
            let (raster, _) = empty_raster(page, Palette::Colours).map_err(describe)?;
            let bytes = match () {
                () if is_raw(page) => self.read_raw_rows(page, top..top + rows, width * raster.bands),
                () if needs_conversion(page, Palette::Colours) => {
                    self.0.read_decoded_window_bytes_from_ifd(page, top, 0, rows, width)
                }
                () => self.0.read_window_bytes_from_ifd(page, top, 0, rows, width),
            };
            let size = Size::new(width as u32, rows as u32);
            take(top * width, &Raster { size, bytes: bytes.map_err(describe)?, ..raster })?;
        }
        Ok(())
    }

    /// The library reads whole strips, and tifffile writes an image as one.
    fn read_raw_rows(&self, page: &Ifd, rows: Range<usize>, row_bytes: usize) -> Result<Vec<u8>, TiffError> {
        let (offsets, strip_rows) = (page.strip_offsets().unwrap_or_default(), page.rows_per_strip().max(1) as usize);
        let mut bytes = Vec::with_capacity(rows.len() * row_bytes);
        for row in rows {
            let start = offsets
                .get(row / strip_rows)
                .and_then(|strip| strip.checked_add((row % strip_rows * row_bytes) as u64));
            bytes.append(&mut self.0.source().read_exact_at(start.ok_or(TiffError::Other(String::new()))?, row_bytes)?);
        }
        Ok(bytes)
    }

    /// A byte for each pixel.
    fn decode_fax(&self, page: &Ifd, raster: &Raster) -> Result<Vec<u8>, TiffError> {
        let is_two_dimensional = number_in(page, T4_OPTIONS).is_some_and(|options| options & 1 == 1);
        if page.compression() == GROUP_3 && is_two_dimensional {
            return Err(TiffError::UnsupportedCompression(GROUP_3));
        }
        let width = u16::try_from(page.width()).ok().filter(|_| (raster.bands, raster.bits) == (1, 1));
        let strips = page.strip_offsets().zip(page.strip_byte_counts());
        let (width, (offsets, lengths)) = width.zip(strips).ok_or(TiffError::Other(String::new()))?;
        let (mut pixels, total) = (Vec::new(), raster.size.pixels() as usize);
        for (offset, length) in offsets.into_iter().zip(lengths) {
            let strip = self.0.source().read_exact_at(offset, length as usize)?;
            let coded = strip.into_iter().map(|byte| if page.fill_order() == 2 { byte.reverse_bits() } else { byte });
            let end = total.min(pixels.len() + page.rows_per_strip() as usize * usize::from(width));
            let row = |changes: &[u16]| {
                if pixels.len() < end {
                    pixels.extend(fax::decoder::pels(changes, width).map(|pel| u8::from(pel == fax::Color::Black)));
                }
            };
            // Writers often leave out the code that ends a strip, so the count of rows tells whether it was whole.
            let _ = match page.compression() {
                GROUP_3 => fax::decoder::decode_g3(coded.chain([0x00, 0x10, 0x01]), row),
                _ => fax::decoder::decode_g4(coded, width, None, row),
            };
            if pixels.len() < end {
                break;
            }
        }
        let damaged = TiffError::DecompressionFailed { index: 0, reason: String::new() };
        if pixels.len() == total { Ok(pixels) } else { Err(damaged) }
    }
}

//! Images of any type and number of bands, to 8-bit RGB through a sample's [`Channels`](anybatch_dataset::Channels).

use anybatch_dataset::header::{self, Header};
use anybatch_dataset::raster::{self, Raster, Stored};
use anybatch_dataset::{Levels, Sample, counted};

use super::check_size;

/// Tables and a few blocks.
const CODEC_BYTES: usize = 2 << 20;
/// An image's range is measured on about this many pixels of a band.
const PIXELS_MEASURED: usize = 1 << 16;
/// One value in this many may lie beyond each end of the range, as hot pixels do.
const VALUES_PER_OUTLIER: usize = 2000;

fn header_of(file: Stored<'_>, sample: Sample<'_>) -> Result<Header, String> {
    let header = match file {
        Stored::Bytes(bytes) => header::of_bytes(bytes, sample.path),
        Stored::Tiff(path) => header::read(path),
    };
    let header = header.map_err(|finding| finding.message)?;
    check_size(header.stored, sample).map(|()| header)
}

/// Calls `take` with each piece of each page that is needed: its first pixel's index, its values, and its band for red,
/// green and blue where the page has that band.
fn for_each_piece(
    file: Stored<'_>,
    sample: Sample<'_>,
    mut take: impl FnMut(usize, &Raster, [Option<usize>; 3]),
) -> Result<(), String> {
    let pages = usize::from(header_of(file, sample)?.format.pages);
    // The first page tells the bands of a page, and which are the default.
    let mut known = None::<(usize, [usize; 3])>;
    for page in 0..pages.max(1) {
        if known.is_some_and(|(per_page, bands)| bands.iter().all(|band| band / per_page != page)) {
            continue;
        }
        file.for_each_piece(page, |first, raster| {
            // A fourth band that is declared as alpha is often near infrared, so alpha can be chosen.
            let default = if raster.data_bands < 3 { [0; 3] } else { [0, 1, 2] };
            let chosen = sample.channels.bands.map_or(default, |bands| bands.map(usize::from));
            let (per_page, bands) = *known.get_or_insert((raster.bands, chosen));
            if let Some(missing) = bands.iter().find(|band| **band >= per_page * pages) {
                let count = counted(per_page * pages, "band");
                return Err(format!("--bands names band {}, but the image has {count}", missing + 1));
            } else if raster.bands != per_page {
                return Err("the pages of the TIFF have different colours".into());
            }
            take(first, raster, bands.map(|band| (band / per_page == page).then_some(band % per_page)));
            Ok(())
        })?;
    }
    Ok(())
}

/// `rgb` gets the pixels in their stored orientation.
pub(super) fn decode(file: Stored<'_>, sample: Sample<'_>, rgb: &mut [u8]) -> Result<(), String> {
    for_each_piece(file, sample, |first, raster, bands| {
        let rgb = &mut rgb[3 * first..];
        if let Some(pixels) = raster.as_rgb().filter(|_| bands == [Some(0), Some(1), Some(2)]) {
            return rgb[..pixels.len()].copy_from_slice(pixels);
        }
        let levels = sample.channels.levels.filter(|_| raster.is_deep).unwrap_or_else(|| raster.full_levels());
        let inversion = if raster.is_inverted { u8::MAX } else { 0 };
        for (channel, band) in bands.into_iter().enumerate().filter_map(|(channel, band)| Some((channel, band?))) {
            raster.for_each(band, |pixel, value| rgb[3 * pixel + channel] = levels.narrow(value) ^ inversion);
        }
    })
}

/// An upper bound on what [`decode`] allocates: two copies of the bytes that were read, and a piece as its blocks, as
/// stored, and with its colours converted. One block may be the whole piece, in a vector that has doubled.
pub(super) fn codec_bytes(header: Header, sample: Sample<'_>, file_bytes: usize) -> usize {
    let piece = sample.record.is_none().then(|| raster::tiff_piece_pixels(sample.path)).flatten();
    CODEC_BYTES + 2 * file_bytes + 4 * piece.unwrap_or(header.stored.pixels()) as usize * header.format.bytes as usize
}

/// The values that one image has in its chosen bands.
#[derive(Clone, Copy, Debug)]
pub struct ValueRange {
    pub low: f64,
    pub median: f64,
    pub high: f64,
    /// Of the image's type.
    pub full: Levels,
    pub is_float: bool,
}

/// `None` if every pixel is NaN or is marked as having no data.
pub(super) fn range(file: Stored<'_>, sample: Sample<'_>) -> Result<Option<ValueRange>, String> {
    // An odd step does not keep to the same columns.
    let (mut values, mut kind, step) = (Vec::new(), None, (sample.size.pixels() as usize / PIXELS_MEASURED) | 1);
    for_each_piece(file, sample, |first, raster, bands| {
        kind = Some((raster.full_levels(), raster.is_float()));
        // GDAL writes the marker in decimal, so it may match only at the image's own precision.
        let has_data =
            |value: f64| raster.no_data.is_none_or(|marker| (marker as f32).to_bits() != (value as f32).to_bits());
        for band in bands.into_iter().flatten() {
            raster.for_each(band, |pixel, value| {
                values.extend(((first + pixel) % step == 0 && value.is_finite() && has_data(value)).then_some(value));
            });
        }
    })?;
    values.sort_unstable_by(f64::total_cmp);
    let usual = &values[values.len() / VALUES_PER_OUTLIER..values.len() - values.len() / VALUES_PER_OUTLIER];
    Ok(kind.zip(usual.first().zip(usual.last())).map(|((full, is_float), (&low, &high))| ValueRange {
        low,
        median: usual[usual.len() / 2],
        high,
        full,
        is_float,
    }))
}

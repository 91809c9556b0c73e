//! Images of any type and number of bands, to 8-bit RGB through a sample's [`Channels`](anybatch_dataset::Channels).

use anybatch_dataset::header::{self, Header};
use anybatch_dataset::raster::{Palette, Raster};
use anybatch_dataset::{Levels, Sample, counted};

use super::check_size;

/// Tables and a few blocks.
const CODEC_BYTES: usize = 2 << 20;
/// An image's range is measured on about this many pixels of a band.
const PIXELS_MEASURED: usize = 1 << 16;
/// One value in this many may lie beyond each end of the range, as hot pixels do.
const VALUES_PER_OUTLIER: usize = 2000;

fn header_of(file: &[u8], sample: Sample<'_>) -> Result<Header, String> {
    let header = header::of_bytes(file, sample.path).map_err(|finding| finding.message)?;
    check_size(header.stored, sample).map(|()| header)
}

/// Calls `take` with each page that is needed, and with its band for red, green and blue where it has that band.
fn for_each_page(
    file: &[u8],
    sample: Sample<'_>,
    mut take: impl FnMut(&Raster, [Option<usize>; 3]),
) -> Result<(), String> {
    let format = header_of(file, sample)?.format;
    let first = Raster::decode(file, 0, Palette::Colours)?;
    // A fourth band that is declared as alpha is often near infrared, so alpha can be chosen.
    let (per_page, pages) = (first.bands, usize::from(format.pages));
    let default = if first.data_bands < 3 { [0; 3] } else { [0, 1, 2] };
    let bands = sample.channels.bands.map_or(default, |bands| bands.map(usize::from));
    if let Some(missing) = bands.iter().find(|band| **band >= per_page * pages) {
        return Err(format!(
            "--bands names band {}, but the image has {}",
            missing + 1,
            counted(per_page * pages, "band")
        ));
    }
    let mut first = Some(first);
    for page in (0..pages).filter(|page| bands.iter().any(|band| band / per_page == *page)) {
        let raster =
            first.take().filter(|_| page == 0).map_or_else(|| Raster::decode(file, page, Palette::Colours), Ok)?;
        if raster.bands != per_page {
            return Err("the pages of the TIFF have different colours".into());
        }
        take(&raster, bands.map(|band| (band / per_page == page).then_some(band % per_page)));
    }
    Ok(())
}

/// `rgb` gets the pixels in their stored orientation.
pub(super) fn decode(file: &[u8], sample: Sample<'_>, rgb: &mut [u8]) -> Result<(), String> {
    for_each_page(file, sample, |raster, bands| {
        if let Some(pixels) = raster.as_rgb().filter(|_| bands == [Some(0), Some(1), Some(2)]) {
            return rgb.copy_from_slice(pixels);
        }
        let levels = sample.channels.levels.filter(|_| raster.is_deep).unwrap_or_else(|| raster.full_levels());
        let inversion = if raster.is_inverted { u8::MAX } else { 0 };
        for (channel, band) in bands.into_iter().enumerate().filter_map(|(channel, band)| Some((channel, band?))) {
            raster.for_each(band, |pixel, value| rgb[3 * pixel + channel] = levels.narrow(value) ^ inversion);
        }
    })
}

/// An upper bound on what [`decode`] allocates: two copies of the file, and a page as its blocks, as stored, and with
/// its colours converted. One block may be the whole page, in a vector that has doubled.
pub(super) fn codec_bytes(header: Header, file_bytes: usize) -> usize {
    CODEC_BYTES + 2 * file_bytes + 4 * header.stored.pixels() as usize * header.format.bytes as usize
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
pub(super) fn range(file: &[u8], sample: Sample<'_>) -> Result<Option<ValueRange>, String> {
    // An odd step does not keep to the same columns.
    let (mut values, mut kind, step) = (Vec::new(), None, (sample.size.pixels() as usize / PIXELS_MEASURED) | 1);
    for_each_page(file, sample, |raster, bands| {
        kind = Some((raster.full_levels(), raster.is_float()));
        // GDAL writes the marker in decimal, so it may match only at the image's own precision.
        let has_data =
            |value: f64| raster.no_data.is_none_or(|marker| (marker as f32).to_bits() != (value as f32).to_bits());
        for band in bands.into_iter().flatten() {
            raster.for_each(band, |pixel, value| {
                values.extend((pixel % step == 0 && value.is_finite() && has_data(value)).then_some(value));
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

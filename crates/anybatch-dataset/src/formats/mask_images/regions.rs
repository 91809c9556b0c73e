//! From a mask image's pixels to its connected regions of one value.

use std::collections::{BTreeMap, HashMap};
use std::io::BufReader;
use std::path::Path;

use super::pairs::Pair;
use crate::io::files::{self, unreadable};
use crate::io::header;
use crate::io::raster::{Palette, Raster};
use crate::types::mask::{Runs, Shape, Span};
use crate::types::{Finding, Size, limits};

/// With more grey values than this, of which white is the commonest, a mask has one value and soft edges.
const MOST_SHARP_VALUES: usize = 16;
const PALETTES_SAMPLED: usize = 50;
const WHITE: u32 = 255;
/// Marks a value that is a colour, with red, green and blue in its three lower bytes.
pub(super) const COLOUR: u32 = 1 << 24;

pub(super) struct MaskImage {
    pub(super) size: Size,
    /// The regions of each value but 0. Pixels that touch at a corner are connected.
    pub(super) regions: BTreeMap<u32, Vec<Shape>>,
    /// Whether it was thresholded.
    pub(super) was_soft: bool,
    /// Whether no pixel of its first and last rows is 0.
    pub(super) fills_its_border: bool,
}

/// Whether the indices of palette PNGs are labels. A picture that was only reduced to few colours has a palette of
/// its own, or one that begins with white.
pub(super) fn share_a_palette(pairs: &[Pair<'_>]) -> bool {
    let palette_of = |pair: &Pair<'_>| {
        let reader = png::Decoder::new(BufReader::new(files::open(pair.mask).ok()?.0)).read_info().ok()?;
        Some(reader.info().palette.as_ref()?.to_vec())
    };
    let palettes: Vec<_> =
        pairs.iter().step_by(pairs.len().div_ceil(PALETTES_SAMPLED)).filter_map(palette_of).collect();
    let agrees = |pair: &[Vec<u8>]| pair[0].iter().zip(&pair[1]).all(|(one, other)| one == other);
    palettes.windows(2).all(agrees) && !palettes.iter().any(|palette| palette.starts_with(&[255; 3]))
}

pub(super) fn read(file: &Path, palette: Palette) -> Result<MaskImage, Finding> {
    let header::Header { stored: size, format, .. } = header::read(file)?;
    if format.pages > 1 {
        let message = format!("the mask has {} pages", format.pages);
        return Err(Finding::error("bad-mask", file, message, "save each page as a file, such as a_mask_1.png"));
    }
    let bytes = std::fs::read(file).map_err(|error| unreadable(file, &error))?;
    let raster = Raster::decode(&bytes, 0, palette)
        .map_err(|why| Finding::error("bad-mask", file, why, "save the mask again as a PNG file"))?;
    let mut values = values_of(&raster);
    let mut counts = HashMap::<u32, usize>::new();
    for run in values.chunk_by(|a, b| a == b).filter(|run| run[0] != 0) {
        *counts.entry(run[0]).or_default() += run.len();
        if counts.len() > limits::VALUES_PER_MASK {
            let remedy = "give masks with one value for each class or object";
            return Err(limits::exceeded(file, "the mask has too many values", limits::VALUES_PER_MASK, remedy));
        }
    }
    let commonest = counts.iter().max_by_key(|(value, count)| (**count, **value)).map(|(value, _)| *value);
    let is_grey = counts.keys().all(|value| *value <= WHITE);
    let is_jpeg = bytes.starts_with(b"\xff\xd8");
    // Classes and objects are numbered from 1, where an edge has every shade.
    let has_shades =
        counts.len() > MOST_SHARP_VALUES && counts.keys().any(|value| (WHITE / 2..WHITE - 8).contains(value));
    let was_soft = is_grey && (is_jpeg || has_shades) && commonest.is_none_or(|value| value > WHITE - 8);
    if was_soft {
        values = values.into_iter().map(|value| if value > WHITE / 2 { WHITE } else { 0 }).collect();
    } else if is_jpeg {
        let message = "the mask is a JPEG that is not black and white, and JPEG changes a mask's values";
        return Err(Finding::error("bad-mask", file, message, "export the masks as PNG files"));
    }
    let spans = spans_of(&values, size).ok_or_else(|| {
        limits::exceeded(file, "the mask has too many vertical runs", limits::SPANS_PER_MASK, "cut it into tiles")
    })?;
    let regions = connected(&spans);
    limits::check_objects(file, regions.values().map(Vec::len).sum())?;
    let border = values[..size.width as usize].iter().chain(&values[values.len() - size.width as usize..]);
    Ok(MaskImage { size, regions, was_soft, fills_its_border: border.copied().all(|value| value != 0) })
}

/// A grey pixel gives its level, whether or not the file has colours.
pub(super) fn of_colour([red, green, blue]: [u8; 3]) -> u32 {
    if red == green && green == blue { red.into() } else { COLOUR | u32::from_be_bytes([0, red, green, blue]) }
}

fn values_of(raster: &Raster) -> Vec<u32> {
    let mut values = vec![0_u32; raster.size.pixels() as usize];
    if raster.data_bands < 3 {
        let top = raster.full_levels().high;
        raster.for_each(0, |index, value| values[index] = if raster.is_inverted { top - value } else { value } as u32);
    } else {
        let levels = raster.full_levels();
        for band in 0..3 {
            raster.for_each(band, |index, value| values[index] = values[index] << 8 | u32::from(levels.narrow(value)));
        }
        values = values.into_iter().map(|value| of_colour([16, 8, 0].map(|shift| (value >> shift) as u8))).collect();
    }
    values
}

/// The vertical runs of one value, by column and then from the top.
fn spans_of(values: &[u32], size: Size) -> Option<Vec<(Span, u32)>> {
    let width = size.width as usize;
    let (blank, mut tops, mut spans) = (vec![0; width], vec![0; width], Vec::new());
    let rows = || [&blank[..]].into_iter().chain(values.chunks(width)).chain([&blank[..]]);
    for (y, (above, row)) in (0..).zip(rows().zip(rows().skip(1))).filter(|(_, (above, row))| above != row) {
        for x in (0..width).filter(|&x| above[x] != row[x]) {
            spans.extend((above[x] != 0).then_some((Span { x: x as u32, top: tops[x], bottom: y }, above[x])));
            tops[x] = y;
        }
        (spans.len() <= limits::SPANS_PER_MASK).then_some(())?;
    }
    spans.sort_unstable_by_key(|(span, _)| (span.x, span.top));
    Some(spans)
}

fn connected(spans: &[(Span, u32)]) -> BTreeMap<u32, Vec<Shape>> {
    fn root(parents: &mut [usize], mut index: usize) -> usize {
        while parents[index] != index {
            parents[index] = parents[parents[index]];
            index = parents[index];
        }
        index
    }
    let (mut parents, mut first) = ((0..spans.len()).collect::<Vec<_>>(), 0);
    for (index, (span, value)) in spans.iter().enumerate() {
        // The first span that is not above this one, in the column to its left.
        while (spans[first].0.x + 1, spans[first].0.bottom) < (span.x, span.top) {
            first += 1;
        }
        let touches = |other: &usize| spans[*other].0.x + 1 == span.x && spans[*other].0.top <= span.bottom;
        for other in (first..index).take_while(touches).filter(|other| spans[*other].1 == *value) {
            let [one, other] = [index, other].map(|index| root(&mut parents, index));
            parents[one.max(other)] = one.min(other);
        }
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (index, (span, value)) in spans.iter().enumerate() {
        groups.entry((*value, root(&mut parents, index))).or_default().push(*span);
    }
    let mut regions = BTreeMap::<_, Vec<_>>::new();
    for ((value, _), spans) in groups {
        regions.entry(value).or_default().push(Shape::of_runs(&Runs::union_of(spans)));
    }
    regions
}

//! Images that lose something on their way to 8-bit RGB: bands and pages that are left out, and levels that are flat.

use anybatch_dataset::{Channels, Finding, Levels, Sample, Split, counted};
use anybatch_loader::{ValueRange, value_range};

use crate::events::{Event, Observer};

/// Evenly spaced among those of more than eight bits.
const IMAGES_MEASURED: usize = 64;
/// An image is flat if its values span less than this fraction of its type's range. 14 of 16 bits span a quarter.
const FLAT: f64 = 0.26;
/// The same for levels that the user chose.
const FLAT_IF_CHOSEN: f64 = 1.0 / 16.0;
/// Values may pass an end of the type's range by this fraction of the range unremarked.
const OVERSHOOT: f64 = 0.05;

/// Gives the splits these `channels`, with levels from the data if they `are_automatic`. Returns the channels, and
/// warnings. Measured levels are told.
pub(crate) fn choose_channels(
    splits: &mut [&mut Split],
    mut channels: Channels,
    are_automatic: bool,
    observer: &dyn Observer,
) -> (Channels, Vec<Finding>) {
    for split in &mut *splits {
        split.channels = channels;
    }
    let samples = || splits.iter().flat_map(|split| split.samples());
    let deep: Vec<_> = samples().filter(|sample| sample.format.is_deep).collect();
    let measured = deep.iter().step_by(deep.len().div_ceil(IMAGES_MEASURED).max(1));
    // One that cannot be decoded is reported by the pass over all images.
    let ranges: Vec<_> = measured.filter_map(|&sample| Some((sample, value_range(sample)?))).collect();

    let mut findings = Vec::new();
    if let Some(first) = samples().next().filter(|_| deep.is_empty() && (are_automatic || channels.levels.is_some())) {
        let message = "no image has more than 8 bits per band, so the levels change nothing";
        findings.push(Finding::warning("levels-unused", first.path, message, "leave out --levels"));
    }
    if are_automatic {
        channels.levels =
            fitting(&ranges).inspect(|levels| observer.on(Event::Fact("note", &format!("--levels auto is {levels}"))));
    }
    findings.extend(flat(&ranges, channels.levels));
    if channels.bands.is_none() {
        findings.extend(left_out(samples(), "band", |sample| {
            (sample.format.bands, if sample.format.bands < 3 { 1 } else { 3 })
        }));
        findings.extend(left_out(samples(), "page", |sample| (sample.format.pages, 1)));
    }
    for split in &mut *splits {
        split.channels = channels;
    }
    (channels, findings)
}

/// `counts` gives how many of the `noun` an image has, and how many are used.
fn left_out<'a>(
    samples: impl Iterator<Item = Sample<'a>>,
    noun: &str,
    counts: impl Fn(Sample<'_>) -> (u16, u16),
) -> Option<Finding> {
    let mut with_more = samples.filter(|&sample| counts(sample).0 > counts(sample).1);
    let first = with_more.next()?;
    let ((all, used), images) = (counts(first), counted(1 + with_more.count(), "image"));
    let used = if used == 1 { "first is".to_owned() } else { format!("first {used} are") };
    let message = format!("{noun}s are left out of {images}: this one has {all} {noun}s, and only the {used} used");
    let remedy = format!("choose one {noun} or three with --bands, counted from 1, such as --bands 1,2,3");
    Some(Finding::warning("bands-unused", first.path, message, remedy))
}

fn extent(ranges: &[(Sample<'_>, ValueRange)]) -> Option<(f64, f64)> {
    ranges.iter().map(|(_, range)| (range.low, range.high)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// The range of the fewest bits that hold the values, if they fill it, as a camera's do. Otherwise their own range.
fn fitting(ranges: &[(Sample<'_>, ValueRange)]) -> Option<Levels> {
    let (low, high) = extent(ranges)?;
    let top = 2_f64.powf((high + 1.0).log2().ceil()) - 1.0;
    if ranges.iter().all(|(_, range)| !range.is_float) && low >= 0.0 && high - low > FLAT * top {
        return Some(Levels { low: 0.0, high: top });
    }
    // In the fewest digits, since a recipe stores them.
    let [low, high] = [low, high].map(|value| (value as f32).to_string().parse().unwrap_or(value));
    Some(Levels { low, high: if high > low { high } else { low + low.abs().max(1.0) } })
}

fn flat(ranges: &[(Sample<'_>, ValueRange)], chosen: Option<Levels>) -> Option<Finding> {
    let is_spoiled = |range: &ValueRange| {
        let Levels { low, high } = chosen.unwrap_or(range.full);
        let (margin, span) = (OVERSHOOT * (high - low), (range.high.min(high) - range.low.max(low)) / (high - low));
        let is_clipped = range.low < low - margin || range.high > high + margin;
        if chosen.is_some() { span < FLAT_IF_CHOSEN || range.median > high + margin } else { span < FLAT || is_clipped }
    };
    let spoiled: Vec<_> = ranges.iter().filter(|(_, range)| is_spoiled(range)).copied().collect();
    let (first, range) = spoiled.first().filter(|_| 4 * spoiled.len() >= ranges.len())?;
    let (levels, better, (low, high)) = (chosen.unwrap_or(range.full), fitting(&spoiled)?, extent(&spoiled)?);
    let kind = if range.is_float { "floats" } else { "values" };
    let bound = if better.high > high { format!(", and none is above {}", better.high) } else { String::new() };
    let message = format!(
        "with the levels {levels}, {} of {} measured turn black, flat or clipped: their {kind} lie from {} to {}{bound}",
        spoiled.len(),
        counted(ranges.len(), "image"),
        low as f32,
        high as f32
    );
    Some(Finding::warning(
        "levels-flat",
        first.path,
        format!("{message}; --levels {better} suits them"),
        "pass those --levels, or --levels auto",
    ))
}

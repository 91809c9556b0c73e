//! Looking through a dataset: for `check`, for `convert`, and before every run.

mod convert;
mod decoding;
pub(crate) mod density;
pub(crate) mod merging;
mod pixels;
mod report;
mod roles;
pub(crate) mod sampling;
pub(crate) mod sizes;
mod summary;

use std::path::Path;

use anybatch_core::{Error, Result};
use anybatch_dataset::{Channels, Dataset, Finding, Inspection, Levels, Options, Stage, counted, printable, summarise};
use anybatch_memory::pager::cache_folder;
use anybatch_recipe::{ImageSize, Selection, TaskName, default_model};

pub use self::convert::convert;
pub(crate) use self::decoding::{Decoding, leave_out_undecodable};
use self::merging::{Counts, Merged};
pub(crate) use self::pixels::choose_channels;
pub use self::report::Report;
pub(crate) use self::roles::marked_objects;
use crate::backend::{Runtime, Watch};
use crate::events::{Event, Observer};
use crate::placement::default_threads;

/// A run lists this many of the errors that it skips.
const MOST_SKIPPED_SHOWN: usize = 50;

/// What `check` is asked.
pub struct CheckJob<'a> {
    pub data: &'a Path,
    /// How many the user expects.
    pub classes: Option<usize>,
    pub imgsz: ImageSize,
    pub is_tiled: bool,
    pub selection: Selection,
    pub seed: u64,
    /// As a recipe has them.
    pub levels: &'a str,
    pub bands: &'a [u16],
}

/// Reads every label and decodes every image.
pub fn check(job: &CheckJob<'_>, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Report> {
    let CheckJob { data, classes, imgsz, is_tiled, levels, bands, ref selection, seed } = *job;
    let channels = (Channels::parse(levels, bands).map_err(Error::Refused)?, levels == Levels::AUTO);
    let (mut datasets, mut findings) = (Vec::new(), Vec::new());
    for path in selection.paths(data) {
        let mut inspection = inspect_as_images_or_clips(path, channels, runtime, observer)?;
        datasets.push(inspection.dataset);
        findings.append(&mut inspection.findings);
    }
    let datasets: Option<Vec<_>> = datasets.into_iter().collect();
    let mut merged = datasets.map(|datasets| merging::merge(datasets, data, selection, true)).transpose()?;
    if let Some(Merged { dataset, counts, .. }) = &mut merged {
        findings.append(&mut dataset.warnings);
        findings.extend(classes.and_then(|expected| compare_classes(data, &dataset.classes, expected)));
        let scored = if dataset.val.is_empty() { ("train", &dataset.train) } else { ("val", &dataset.val) };
        findings.extend(
            [scored, ("test", &dataset.test)].iter().filter_map(|(name, split)| density::finding(data, name, split)),
        );
        // A run samples from the images that its hold-out leaves.
        if (selection.fraction < 1.0 || selection.balance)
            && let Some([train, val]) = sampling::hold_out(&dataset.train, &dataset.val, seed)
        {
            [dataset.train, dataset.val] = sampling::kept_apart(&train, &val).unwrap_or([train, val]);
            counts.push(Counts::of("holding out", dataset));
        }
        counts.append(&mut sample(dataset, selection, seed));
    }
    Ok(Report::of(merged, findings, imgsz, is_tiled))
}

/// Returns the counts after each choice.
fn sample(dataset: &mut Dataset, selection: &Selection, seed: u64) -> Vec<Counts> {
    let mut counts = Vec::new();
    if selection.fraction < 1.0 {
        dataset.train = sampling::fraction_of(&dataset.train, selection.fraction, seed);
        counts.push(Counts::of("--fraction", dataset));
    }
    if selection.balance {
        dataset.train = sampling::balanced(&dataset.train, dataset.classes.len(), seed);
        counts.push(Counts::of("--balance", dataset));
    }
    counts
}

fn inspect_as_images_or_clips(
    data: &Path,
    channels: (Channels, bool),
    runtime: &dyn Runtime,
    observer: &dyn Observer,
) -> Result<Inspection> {
    let mut inspection = inspect_whole(data, None, channels, runtime, observer)?;
    let may_be_clips = inspection.dataset.is_none() && anybatch_dataset::holds_only_frames(data);
    let as_clips = may_be_clips.then(|| inspect_whole(data, Some(true), channels, runtime, observer)).transpose()?;
    // Numbered photographs of several sizes are no video.
    if let Some(as_clips) = as_clips.filter(|own| own.findings.iter().all(|finding| finding.code != "size-mismatch")) {
        inspection = as_clips;
        let message = "there are no labels, only numbered images, so they are read as clips of video";
        let model = &default_model(TaskName::SuperResolution).name;
        let remedy = format!("train on them with --model {model}; for a detector, add labels");
        inspection.findings.push(Finding::warning("no-labels", data, message, remedy));
    }
    Ok(inspection)
}

fn compare_classes(data: &Path, found: &[String], expected: usize) -> Option<Finding> {
    let more = if found.len() > 12 { ", ..." } else { "" };
    let message = format!(
        "--classes is {expected}, but the data has {}: {}{more}",
        found.len(),
        found[..found.len().min(12)].join(", ")
    );
    let remedy = if expected == found.len() + 1 {
        "do not count the background"
    } else {
        "correct the number, or the data's list of classes"
    };
    (expected != found.len()).then(|| Finding::error("class-count", data, message, remedy))
}

/// The labels, and the headers of the images.
pub(crate) fn inspect(
    data: &Path,
    masks: bool,
    clips: Option<bool>,
    runtime: &dyn Runtime,
    observer: &dyn Observer,
) -> Result<Inspection> {
    let (watch, cache) = (Watch::new(runtime, observer), cache_folder());
    let progress = |stage, done: u64, total: u64| match stage {
        Stage::Labels => watch.progress("reading MiB", (done >> 20) as usize, (total >> 20) as usize),
        Stage::Headers => watch.progress("finding images", done as usize, total as usize),
    };
    let inspection =
        anybatch_dataset::inspect(data, &Options { masks, clips, cache: Some(&cache), progress: Some(&progress) });
    watch.finish().map(|()| inspection)
}

/// `channels` come with whether their levels are to be measured.
fn inspect_whole(
    data: &Path,
    clips: Option<bool>,
    (channels, are_automatic): (Channels, bool),
    runtime: &dyn Runtime,
    observer: &dyn Observer,
) -> Result<Inspection> {
    let mut inspection = inspect(data, true, clips, runtime, observer)?;
    if let Some(Dataset { train, val, test, folders, classes, .. }) = &mut inspection.dataset {
        let findings = &mut inspection.findings;
        findings.extend(
            [("train", &*train), ("val", val)]
                .iter()
                .flat_map(|(name, split)| marked_objects(data, name, split, classes)),
        );
        findings.extend(choose_channels(&mut [train, val, test], channels, are_automatic, observer).1);
        let decoding = Decoding { folders, threads: default_threads(), trusts_memory: false };
        findings.extend(leave_out_undecodable([train, val, test], &decoding, runtime, observer)?);
    }
    Ok(inspection)
}

/// Whether `--skip-bad` gets past all of them.
fn are_bearable(findings: &[Finding]) -> bool {
    findings.iter().all(|finding| finding.is_skippable || !finding.is_error())
}

pub(crate) fn refuse(findings: &[Finding]) -> Error {
    let hint = if are_bearable(findings) {
        "\nWith --skip-bad, the images and objects that are errors are left out."
    } else {
        ""
    };
    Error::Refused(format!("{}{hint}", anybatch_dataset::grouped(findings)))
}

/// Tells of the warnings, and of the errors that are skipped.
pub(crate) fn accept(inspection: Inspection, skip_bad: bool, observer: &dyn Observer) -> Result<Dataset> {
    let dataset = inspection
        .accept(skip_bad)
        .map_err(|refusal| if skip_bad { Error::Refused(refusal.to_string()) } else { refuse(&refusal.findings) })?;
    tell(&dataset.warnings, observer);
    Ok(dataset)
}

pub(crate) fn tell(findings: &[Finding], observer: &dyn Observer) {
    let (skipped, warnings): (Vec<_>, Vec<_>) = findings.iter().cloned().partition(Finding::is_error);
    let mut lines = summarise(&warnings);
    let line = |error: &Finding| printable(&format!("skipped {}: {}: {}", error.code, error.place(), error.message));
    lines.extend(skipped.iter().take(MOST_SKIPPED_SHOWN).map(line));
    if skipped.len() > MOST_SKIPPED_SHOWN {
        let rest = counted(skipped.len() - MOST_SKIPPED_SHOWN, "more error");
        lines.push(format!("skipped {rest}; `anybatch check DATA --json` lists all"));
    }
    for line in &lines {
        observer.on(Event::Warning(line));
    }
}

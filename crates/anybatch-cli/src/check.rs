//! `anybatch check` and `anybatch convert`, which need no model and no device.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};
use anybatch_recipe::{ImageSize, Selection};
use anybatch_run::{CheckJob, Runtime};
use clap::Args;
use clap::builder::ArgPredicate;

use crate::arguments::{PixelArgs, SelectionArgs};
use crate::console::Console;

#[derive(Args)]
struct DataArgs {
    /// A dataset: a folder, a data.yaml, a file of labels, a shard or a shard pattern. Several are merged by class name
    #[arg(required = true)]
    data: Vec<PathBuf>,
    #[command(flatten)]
    selection: SelectionArgs,
    /// Decides which images --fraction and --balance take
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u32,
}

impl DataArgs {
    /// With the first dataset.
    fn selection(&self) -> Result<(&Path, Selection)> {
        let SelectionArgs { val, keep_classes, rename, fraction, balance } = self.selection.clone();
        let selection = Selection {
            more_data: self.data[1..].to_vec(),
            val: val.unwrap_or_default().into(),
            keep_classes: keep_classes.unwrap_or_default(),
            rename: rename.unwrap_or_default(),
            fraction: fraction.unwrap_or(1.0),
            balance,
        };
        match selection.fault() {
            Some((flag, why)) => Err(Error::Refused(format!("--{flag} {why}"))),
            None => Ok((&self.data[0], selection)),
        }
    }
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  anybatch check VOC2007
  anybatch check data.yaml --classes 4 --imgsz 1920x1080 --json")]
pub(crate) struct CheckArgs {
    #[command(flatten)]
    data: DataArgs,
    /// The number of classes that the data should have, without a background
    #[arg(long, value_name = "N")]
    classes: Option<usize>,
    /// The size at which to count objects that are too small to learn
    #[arg(
        long,
        value_name = "WxH|N|native",
        default_value = "640",
        default_value_if("tile", ArgPredicate::IsPresent, "native")
    )]
    imgsz: ImageSize,
    /// As in train. It makes --imgsz native by default
    #[arg(long, value_name = "WxH|N")]
    tile: Option<ImageSize>,
    #[command(flatten)]
    pixels: PixelArgs,
    /// Print JSON, with every finding
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
#[command(after_help = "\
Example:
  anybatch convert VOC2007 --format coco --out voc-as-coco")]
pub(crate) struct ConvertArgs {
    #[command(flatten)]
    data: DataArgs,
    /// The format to write
    #[arg(long, value_name = "NAME", default_value = "coco", value_parser = ["coco"])]
    format: String,
    /// A folder outside the dataset, for train.json, val.json, test.json and links to the images
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Leave out the images and objects that are errors
    #[arg(long)]
    skip_bad: bool,
}

impl CheckArgs {
    /// With errors, the report is still the result, so it is printed before the refusal.
    pub(crate) fn run(&self, runtime: &dyn Runtime, console: &Console<'_>) -> Result<String> {
        let (levels, bands) =
            (self.pixels.levels.as_deref().unwrap_or("full"), self.pixels.bands.as_deref().unwrap_or_default());
        let (data, selection) = self.data.selection()?;
        let seed = self.data.seed.into();
        let job = CheckJob {
            data,
            classes: self.classes,
            imgsz: self.imgsz,
            is_tiled: self.tile.is_some(),
            selection,
            seed,
            levels,
            bands,
        };
        let report = anybatch_run::check(&job, runtime, console)?;
        let text =
            if self.json { serde_json::to_string(&report).expect("it has string keys") } else { report.to_string() };
        let Some(first) = report.first_error() else { return Ok(text) };
        writeln!(io::stdout(), "{text}").ok();
        Err(Error::Refused(first))
    }
}

impl ConvertArgs {
    pub(crate) fn run(&self, runtime: &dyn Runtime, console: &Console<'_>) -> Result<String> {
        let (data, selection) = self.data.selection()?;
        let files =
            anybatch_run::convert(data, &selection, self.data.seed.into(), &self.out, self.skip_bad, runtime, console)?;
        Ok(files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join("\n"))
    }
}

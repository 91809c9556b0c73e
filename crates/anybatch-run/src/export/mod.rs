//! `anybatch export`: which formats suit which model, and the file's default place and input size.

mod description;
mod files;

use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};
use anybatch_dataset::Size;
use anybatch_recipe::{ExportFormat, ImageSize, Recipe, Resize};

use crate::backend::{Export, Exported, OnnxBatch, Runtime, padded};
use crate::events::{Event, Observer};
use crate::report::files::history_of;
use crate::store::trained::WhichWeights;
use crate::store::{self, resolved, trained};

/// The one format whose input has a fixed size.
const ONNX: &str = "onnx";

#[derive(Clone, Debug)]
pub struct ExportJob {
    pub run: PathBuf,
    pub format: String,
    pub out: Option<PathBuf>,
    pub imgsz: Option<ImageSize>,
    pub opset: Option<u32>,
    pub batch: Option<OnnxBatch>,
    pub trusts_code: bool,
}

impl ExportJob {
    fn format<'a>(&self, recipe: &'a Recipe) -> Result<&'a ExportFormat> {
        let (name, formats) = (&self.format, recipe.export_formats());
        let Some(format) = formats.iter().find(|format| format.name == *name) else {
            let remedy = match formats.iter().map(|format| &*format.name).collect::<Vec<_>>().join(" or ") {
                names if names.is_empty() => {
                    format!("{} has the weights under their source tool's names", recipe.weights)
                }
                names => format!("choose {names}"),
            };
            return Err(Error::Refused(format!("--format {name} cannot hold {}; {remedy}", recipe.model_name())));
        };
        if name != ONNX && (self.imgsz.is_some() || self.opset.is_some() || self.batch.is_some()) {
            return Err(Error::Refused(format!(
                "--batch, --imgsz and --opset are for onnx; leave them out for {name}"
            )));
        }
        Ok(format)
    }

    /// What images are resized to fit in, and the input that holds that. With `min_size`, it suits any wide image.
    fn input_size(&self, recipe: &Recipe, observer: &dyn Observer) -> Result<(Size, Size)> {
        let by_short_side = recipe.max_size.zip(recipe.min_size.iter().flatten().copied().max());
        let trained = recipe.size_limit().or(by_short_side.map(|(long, short)| Size::new(long, short.min(long))));
        let wanted = self.imgsz.map_or(trained, ImageSize::limit).ok_or_else(|| {
            let remedy = "give a size, such as --imgsz 1920x1080";
            Error::Refused(format!("an ONNX file has one input size, so it cannot be `native`; {remedy}"))
        })?;
        let stride = recipe.spec.input.stride;
        let size = if recipe.spec.input.resize == Resize::Stretch { wanted } else { padded([wanted], stride) };
        if size != wanted && self.imgsz.is_some() {
            let rule = format!("each side is a multiple of {stride}, and at least {}", 2 * stride);
            observer.on(Event::Warning(&format!("{rule}, so {wanted} is padded to {size}")));
        }
        observer.on(Event::Fact("input", &size.to_string()));
        Ok((wanted, size))
    }

    /// An `--out` that is a folder, or has no extension, gets a file of the default name.
    fn path(&self, recipe: &Recipe, format: &ExportFormat) -> Result<PathBuf> {
        let (out, extension) = (self.out.as_ref().unwrap_or(&self.run), format.extension.as_str());
        let is_folder = out.is_dir() || out.extension().is_none() || out.as_os_str().as_encoded_bytes().ends_with(b"/");
        let path = match &format.stem {
            Some(stem) => self.out.clone().unwrap_or(self.run.join(&format.name)).join(format!("{stem}.{extension}")),
            None if is_folder => out.join(format!("{}.{extension}", recipe.short_model_name())),
            None => out.clone(),
        };
        let is_own = |name: &str| resolved(&path).starts_with(resolved(&self.run.join(name)));
        if store::CONTENTS.into_iter().any(is_own) {
            return Err(Error::Refused(format!("{} is part of the run; choose another --out", path.display())));
        } else if format.needs_extension && path.extension().is_none_or(|own| own != extension) {
            let path = path.display();
            return Err(Error::Refused(format!(
                "{} would not open {path}; give --out a name that ends in .{extension}",
                format.name
            )));
        } else if path.exists() && !resolved(&path).starts_with(resolved(&self.run)) {
            return Err(Error::Refused(format!("{} exists; delete it, or choose another --out", path.display())));
        }
        trained::keep_out_of_its_data(std::slice::from_ref(&path), "--out", &self.run, recipe).map(|()| path)
    }
}

/// One line per class, in the order of the model's outputs.
fn labels(recipe: &Recipe, format: &ExportFormat) -> String {
    let names = format.background.iter().chain(&recipe.classes);
    names.map(|name| name.lines().collect::<Vec<_>>().join(" ") + "\n").collect()
}

/// Returns what was written, the model's file or folder first.
pub fn export(job: &ExportJob, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Vec<PathBuf>> {
    let recipe = trained::recipe_of(&job.run, WhichWeights::Best, job.trusts_code, runtime, observer)?;
    let format = job.format(&recipe)?;
    let path = job.path(&recipe, format)?;
    let (fit, size) = (format.name == ONNX).then(|| job.input_size(&recipe, observer)).transpose()?.unzip();
    let best_conf = || history_of(&job.run).ok()?.best_conf();
    let description = fit.map(|fit| description::describe(&recipe, fit, best_conf()).to_string());
    let (format_name, trained_size, ExportJob { opset, batch, .. }) = (format.name.clone(), recipe.size_limit(), job);
    let request = Export {
        format: format_name,
        path: path.clone(),
        size,
        trained_size,
        opset: *opset,
        batch: *batch,
        description,
    };
    let Exported { model, config, warning, texts } = runtime.export(&recipe, &request)?;
    warning.inspect(|warning| observer.on(Event::Warning(warning)));
    if let Some(tile) = recipe.tile {
        observer.on(Event::Warning(&format!(
            "the model was trained on windows of {tile}, and its export takes one window; cut large images yourself"
        )));
    }
    let config = config.map(|text| (path.with_extension("yaml"), text));
    let labels = (!format.names_classes).then(|| (path.with_file_name("labels.txt"), labels(&recipe, format)));
    let texts = texts.into_iter().map(|(name, text)| (path.with_file_name(name), text));
    let files = files::write(&path, &model, &config.into_iter().chain(labels).chain(texts).collect::<Vec<_>>())?;
    Ok(path.parent().filter(|_| format.stem.is_some()).map(Path::to_owned).into_iter().chain(files).collect())
}

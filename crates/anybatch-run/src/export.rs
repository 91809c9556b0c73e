//! `anybatch export`: which formats suit which model, and the file's default place and input size.

use std::path::PathBuf;

use anybatch_dataset::Size;

use crate::folder::{self, resolved};
use crate::framing::padded;
use crate::recipe::{Family, ImageSize, Recipe, word};
use crate::{Error, Event, Observer, Result, Runtime, trained};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Onnx,
    PytorchSsd,
    Ultralytics,
    Detectron2,
}

impl Format {
    pub const ALL: [Self; 4] = [Self::Onnx, Self::PytorchSsd, Self::Ultralytics, Self::Detectron2];

    pub fn name(self) -> &'static str {
        match self {
            Self::Onnx => "onnx",
            Self::PytorchSsd => "pytorch-ssd",
            Self::Ultralytics => "ultralytics",
            Self::Detectron2 => "detectron2",
        }
    }

    /// The tool that loads it goes by this.
    fn extension(self) -> &'static str {
        match self {
            Self::Onnx => "onnx",
            Self::PytorchSsd | Self::Detectron2 => "pth",
            Self::Ultralytics => "pt",
        }
    }

    fn suits(self, recipe: &Recipe) -> bool {
        match (self, recipe.model.family()) {
            (Self::Detectron2, Family::Rcnn) => recipe.backbone.as_deref() == Some("resnet50"),
            (Self::Onnx, family) => family != Family::Tdan,
            (Self::PytorchSsd, Family::Ssd) | (Self::Ultralytics, Family::Yolo) => true,
            _ => false,
        }
    }
}

#[derive(Clone, Debug)]
pub struct ExportJob {
    pub run: PathBuf,
    pub format: Format,
    pub out: Option<PathBuf>,
    pub imgsz: Option<ImageSize>,
    pub opset: Option<u32>,
}

/// What the tensor side is asked to write.
#[derive(Clone, Debug)]
pub struct Export {
    pub format: Format,
    pub path: PathBuf,
    /// The input's, for ONNX.
    pub size: Option<Size>,
    pub opset: Option<u32>,
}

impl ExportJob {
    fn check(&self, recipe: &Recipe) -> Result<()> {
        let name = self.format.name();
        if !self.format.suits(recipe) {
            let backbone = recipe.backbone.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
            let suitable: Vec<_> =
                Format::ALL.into_iter().filter(|each| each.suits(recipe)).map(Format::name).collect();
            let remedy = match suitable.join(" or ") {
                names if names.is_empty() => format!("{} has its weights under TDAN's own names", recipe.weights),
                names => format!("choose {names}"),
            };
            return Err(Error::Refused(format!(
                "--format {name} cannot hold {}{backbone}; {remedy}",
                word(recipe.model)
            )));
        } else if self.format != Format::Onnx && (self.imgsz.is_some() || self.opset.is_some()) {
            return Err(Error::Refused(format!("--imgsz and --opset are for onnx; leave them out for {name}")));
        }
        Ok(())
    }

    /// The size that holds any image as the run scaled it; for R-CNN, any wide one.
    fn size(&self, recipe: &Recipe, observer: &dyn Observer) -> Result<Size> {
        let sides = |imgsz: ImageSize| match imgsz {
            ImageSize::Inside(size) => Some(size),
            ImageSize::LongSide(side) => Some(Size::new(side, side)),
            ImageSize::Native => None,
        };
        let by_short_side = recipe.max_size.zip(recipe.min_size.iter().flatten().copied().max());
        let trained =
            recipe.imgsz.and_then(sides).or(by_short_side.map(|(long, short)| Size::new(long, short.min(long))));
        let wanted = self.imgsz.map_or(trained, sides).ok_or_else(|| {
            Error::Refused(
                "an ONNX file has one input size, and `native` is none; give one, such as --imgsz 1920x1080".into(),
            )
        })?;
        if recipe.model.family() == Family::Ssd {
            if let Some(trained) = trained.filter(|&trained| trained != wanted) {
                observer.on(Event::Warning(&format!("it was trained at {trained}, and has other priors at {wanted}")));
            }
            return Ok(wanted);
        }
        let size = padded([wanted].into_iter());
        if size != wanted && self.imgsz.is_some() {
            observer.on(Event::Warning(&format!("sides are multiples of 32 from 64, so {wanted} is padded to {size}")));
        }
        Ok(size)
    }

    /// An `--out` that is a folder, or has no extension, gets a file of the default name.
    fn path(&self, recipe: &Recipe) -> Result<PathBuf> {
        let (out, extension) = (self.out.as_ref().unwrap_or(&self.run), self.format.extension());
        let is_folder = out.is_dir() || out.extension().is_none() || out.as_os_str().as_encoded_bytes().ends_with(b"/");
        let path = if is_folder { out.join(format!("{}.{extension}", word(recipe.model))) } else { out.clone() };
        let is_own = |name: &str| resolved(&path).starts_with(resolved(&self.run.join(name)));
        if folder::CONTENTS.into_iter().any(is_own) {
            return Err(Error::Refused(format!("{} is part of the run; choose another --out", path.display())));
        } else if path.exists() && !resolved(&path).starts_with(resolved(&self.run)) {
            return Err(Error::Refused(format!("{} exists; delete it, or choose another --out", path.display())));
        }
        trained::keep_out_of_its_data(std::slice::from_ref(&path), &self.run, recipe).map(|()| path)
    }
}

/// Returns the files written, the model's first.
pub fn export(job: &ExportJob, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Vec<PathBuf>> {
    let recipe = trained::recipe_of(&job.run, observer)?;
    job.check(&recipe)?;
    let size = (job.format == Format::Onnx).then(|| job.size(&recipe, observer)).transpose()?;
    let path = job.path(&recipe)?;
    size.inspect(|size| observer.on(Event::Fact("input", &size.to_string())));
    path.parent().map_or(Ok(()), folder::make)?;
    runtime.export(&recipe, &Export { format: job.format, path, size, opset: job.opset })
}

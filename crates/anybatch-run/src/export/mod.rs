//! `anybatch export`: which formats suit which model, and the file's default place and input size.

mod files;

use std::path::PathBuf;

use anybatch_dataset::Size;

use crate::folder::{self, resolved};
use crate::framing::padded;
use crate::pairing::BACKGROUND;
use crate::recipe::{Family, ImageSize, Recipe, word};
use crate::{Error, Event, Observer, Result, Runtime, trained};

/// SSD has pytorch-ssd's published priors at this size, and evenly spread ones at any other.
const PUBLISHED_SSD_SIZE: Size = Size { width: 300, height: 300 };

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

/// What the tensor side is asked to make.
#[derive(Clone, Debug)]
pub struct Export {
    pub format: Format,
    /// Where it will be written.
    pub path: PathBuf,
    /// For ONNX, the input's. Otherwise what the run fitted images inside, if that was one size.
    pub size: Option<Size>,
    pub opset: Option<u32>,
}

pub struct Exported {
    pub model: Vec<u8>,
    /// YAML, for a tool that builds its model from a config.
    pub config: Option<String>,
}

impl ExportJob {
    fn check(&self, recipe: &Recipe) -> Result<()> {
        let name = self.format.name();
        if !self.format.suits(recipe) {
            let suitable: Vec<_> =
                Format::ALL.into_iter().filter(|each| each.suits(recipe)).map(Format::name).collect();
            let remedy = match suitable.join(" or ") {
                names if names.is_empty() => format!("{} has its weights under TDAN's own names", recipe.weights),
                names => format!("choose {names}"),
            };
            return Err(Error::Refused(format!("--format {name} cannot hold {}; {remedy}", recipe.model_name())));
        } else if self.format != Format::Onnx && (self.imgsz.is_some() || self.opset.is_some()) {
            return Err(Error::Refused(format!("--imgsz and --opset are for onnx; leave them out for {name}")));
        }
        Ok(())
    }

    /// The size that holds any image as the run scaled it; for R-CNN, any wide one.
    fn input_size(&self, recipe: &Recipe, observer: &dyn Observer) -> Result<Size> {
        let by_short_side = recipe.max_size.zip(recipe.min_size.iter().flatten().copied().max());
        let trained = recipe.size_limit().or(by_short_side.map(|(long, short)| Size::new(long, short.min(long))));
        let wanted = self.imgsz.map_or(trained, ImageSize::limit).ok_or_else(|| {
            Error::Refused(
                "an ONNX file has one input size, and `native` is none; give one, such as --imgsz 1920x1080".into(),
            )
        })?;
        if recipe.model.family() == Family::Ssd {
            if (wanted == PUBLISHED_SSD_SIZE) != (trained == Some(PUBLISHED_SSD_SIZE)) {
                return Err(Error::Refused(format!(
                    "SSD has other priors at {PUBLISHED_SSD_SIZE} than at any other size, so these weights would give \
                     wrong boxes at {wanted}; leave out --imgsz, or train at that size"
                )));
            }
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

    /// Also warns of what the other tool cannot know or do.
    fn checkpoint_size(&self, recipe: &Recipe, observer: &dyn Observer) -> Option<Size> {
        let size = recipe.size_limit();
        let warning = match (self.format, size) {
            (Format::PytorchSsd, Some(PUBLISHED_SSD_SIZE)) => None,
            (Format::PytorchSsd, Some(Size { width, height })) if width == height => {
                Some(format!("a checkpoint does not record its size, so give pytorch-ssd --resolution {width}"))
            }
            (Format::PytorchSsd, _) => {
                Some("pytorch-ssd has priors only for squares, so it can only fine-tune these weights".into())
            }
            (Format::Ultralytics, None) => Some(
                "this run kept each image's own size, which Ultralytics cannot; give it imgsz, or it takes 640".into(),
            ),
            _ => None,
        };
        warning.inspect(|warning| observer.on(Event::Warning(warning)));
        size.map(|size| if self.format == Format::Ultralytics { padded([size].into_iter()) } else { size })
    }

    /// An `--out` that is a folder, or has no extension, gets a file of the default name.
    fn path(&self, recipe: &Recipe) -> Result<PathBuf> {
        let (out, extension) = (self.out.as_ref().unwrap_or(&self.run), self.format.extension());
        let is_folder = out.is_dir() || out.extension().is_none() || out.as_os_str().as_encoded_bytes().ends_with(b"/");
        let path = if is_folder { out.join(format!("{}.{extension}", word(recipe.model))) } else { out.clone() };
        let is_own = |name: &str| resolved(&path).starts_with(resolved(&self.run.join(name)));
        if folder::CONTENTS.into_iter().any(is_own) {
            return Err(Error::Refused(format!("{} is part of the run; choose another --out", path.display())));
        } else if self.format == Format::Ultralytics && path.extension().is_none_or(|own| own != extension) {
            let path = path.display();
            return Err(Error::Refused(format!(
                "Ultralytics would not open {path}; give --out a name that ends in .pt"
            )));
        } else if path.exists() && !resolved(&path).starts_with(resolved(&self.run)) {
            return Err(Error::Refused(format!("{} exists; delete it, or choose another --out", path.display())));
        }
        trained::keep_out_of_its_data(std::slice::from_ref(&path), &self.run, recipe).map(|()| path)
    }
}

/// A line a class, in the order of the model's outputs.
fn labels(recipe: &Recipe) -> String {
    let background = (recipe.model.family() == Family::Ssd).then_some(BACKGROUND);
    let names = background.into_iter().chain(recipe.classes.iter().map(String::as_str));
    names.map(|name| name.lines().collect::<Vec<_>>().join(" ") + "\n").collect()
}

/// Returns the files written, the model's first.
pub fn export(job: &ExportJob, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<Vec<PathBuf>> {
    let (recipe, format) = (trained::recipe_of(&job.run, observer)?, job.format);
    job.check(&recipe)?;
    let path = job.path(&recipe)?;
    let size = if format == Format::Onnx {
        let size = job.input_size(&recipe, observer)?;
        observer.on(Event::Fact("input", &size.to_string()));
        Some(size)
    } else {
        job.checkpoint_size(&recipe, observer)
    };
    let Exported { model, config } =
        runtime.export(&recipe, &Export { format, path: path.clone(), size, opset: job.opset })?;
    let config = config.map(|text| (path.with_extension("yaml"), text));
    // Ultralytics' checkpoint names its classes itself.
    let labels = (format != Format::Ultralytics).then(|| (path.with_file_name("labels.txt"), labels(&recipe)));
    files::write(&path, &model, &config.into_iter().chain(labels).collect::<Vec<_>>())
}

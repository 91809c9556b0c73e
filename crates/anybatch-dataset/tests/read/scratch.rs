//! Small datasets in temporary folders.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use anybatch_dataset::{Dataset, Finding, Options, Refusal, Severity, Split};
use image::{ImageFormat, Rgb, RgbImage};

/// With masks, and without a cache.
pub(crate) fn open(path: &Path) -> Result<Dataset, Refusal> {
    anybatch_dataset::open(path, &Options { masks: true, ..Options::default() })
}

pub(crate) struct Scratch {
    folder: tempfile::TempDir,
}

impl Scratch {
    pub(crate) fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap() }
    }

    /// The dataset lies a level down, so that searching above it finds nothing of other tests.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join("set").join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self
    }

    /// A 200x100 PNG, whatever its name, that differs from those with other names.
    pub(crate) fn image(&self, name: &str) -> &Self {
        self.write(name, encoded(ImageFormat::Png, name))
    }

    #[track_caller]
    pub(crate) fn open(&self, name: &str) -> Dataset {
        open(&self.path(name)).unwrap_or_else(|refusal| panic!("{refusal}"))
    }

    /// The one error that refuses the dataset.
    #[track_caller]
    pub(crate) fn error(&self, name: &str) -> Finding {
        let refusal = open(&self.path(name)).unwrap_err();
        let errors = refusal.findings.iter().filter(|finding| finding.severity == Severity::Error);
        assert_eq!(errors.count(), 1, "{refusal}");
        refusal.findings[0].clone()
    }
}

pub(crate) fn encoded(format: ImageFormat, seed: &str) -> Vec<u8> {
    let seed = seed.as_bytes();
    let image = RgbImage::from_fn(200, 100, |x, y| Rgb([seed[x as usize % seed.len()], x as u8, y as u8]));
    let mut bytes = Cursor::new(Vec::new());
    image.write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

/// Classes and corners, rounded to whole pixels.
pub(crate) fn boxes(split: &Split) -> Vec<(u32, [i32; 4])> {
    split.objects().iter().map(|object| (object.class, object.xyxy.map(|side| side.round() as i32))).collect()
}

pub(crate) fn sizes(dataset: &Dataset) -> [usize; 3] {
    [dataset.train.len(), dataset.val.len(), dataset.test.len()]
}

pub(crate) fn warnings(dataset: &Dataset) -> Vec<&'static str> {
    dataset.warnings.iter().map(|warning| warning.code).collect()
}

#[track_caller]
pub(crate) fn assert_says(finding: &Finding, code: &str, line: impl Into<Option<u32>>, words: &str) {
    assert_eq!((finding.code, finding.line), (code, line.into()), "{finding}");
    assert!(finding.to_string().contains(words), "{finding}");
}

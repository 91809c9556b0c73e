//! COCO results, and the images and categories that their ids stand for. Both are written as they come.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anybatch_core::{Error, Result};
use anybatch_dataset::Size;
use anybatch_dataset::mask::{Runs, rle};
use anybatch_metrics::Detection;
use serde_json::{Value, json};

use crate::Ids;

/// A picture, or one frame of a video.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    pub path: &'a Path,
    /// From 0.
    pub frame: Option<usize>,
    pub size: Size,
    /// Its annotated copy, from the output folder.
    pub output: Option<&'a Path>,
}

/// A JSON array with one element per line. Its file gets its name once it is whole.
struct Array {
    file: BufWriter<File>,
    draft: PathBuf,
    length: usize,
}

impl Array {
    fn create(path: &Path, opening: &str) -> io::Result<Self> {
        let draft = path.with_added_extension("partial");
        let mut file = BufWriter::new(File::create_new(&draft)?);
        write!(file, "{opening}[").map(|()| Self { file, draft, length: 0 })
    }

    fn push(&mut self, element: &Value) -> io::Result<()> {
        self.length += 1;
        write!(self.file, "{}\n{element}", if self.length > 1 { "," } else { "" })
    }

    fn finish(mut self, closing: &str) -> io::Result<()> {
        writeln!(self.file, "\n]{closing}").and_then(|()| self.file.flush())?;
        fs::rename(&self.draft, self.draft.with_extension(""))
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        fs::remove_file(&self.draft).ok();
    }
}

/// With the digits that tell it from other `f32`s, and no more.
fn shortest(value: f32) -> Value {
    value.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}

pub struct Results<'a> {
    found: Array,
    images: Array,
    ids: Ids,
    classes: &'a [String],
    folder: &'a Path,
}

fn cannot_write(folder: &Path, error: &io::Error) -> Error {
    let folder = folder.display();
    Error::Failed(format!("cannot write the results to {folder}: {error}; free space there, or choose another --out"))
}

impl<'a> Results<'a> {
    pub const FILES: [&'static str; 2] = ["results.json", "images.json"];

    pub fn create(folder: &'a Path, ids: Ids, classes: &'a [String]) -> Result<Self> {
        let categories: Value =
            ids.categories.iter().zip(classes).map(|(id, name)| json!({"id": id, "name": name})).collect();
        // With these keys it is a COCO file that has no objects, and pycocotools loads the results against it.
        let opening = format!(r#"{{"info":{{}},"annotations":[],"categories":{categories},"images":"#);
        let create =
            |name, opening| Array::create(&folder.join(name), opening).map_err(|error| cannot_write(folder, &error));
        Ok(Self { found: create(Self::FILES[0], "")?, images: create(Self::FILES[1], &opening)?, ids, classes, folder })
    }

    /// Pictures come in their order, and before any frame. There is a mask for each detection, or for none.
    pub fn add(&mut self, source: Source<'_>, detections: &[Detection], masks: &[Runs]) -> Result<()> {
        self.write(source, detections, masks).map_err(|error| cannot_write(self.folder, &error))
    }

    fn write(&mut self, source: Source<'_>, detections: &[Detection], masks: &[Runs]) -> io::Result<()> {
        let Source { path, frame, size, output } = source;
        let id = self.ids.images.get(self.images.length).cloned().unwrap_or_else(|| (self.images.length + 1).into());
        let placed = |mut row: Value| {
            row["file_name"] = path.to_string_lossy().into();
            frame.inspect(|&frame| row["frame"] = frame.into());
            row
        };
        let mut image = placed(json!({"id": id, "width": size.width, "height": size.height}));
        output.inspect(|output| image["annotated"] = output.to_string_lossy().into());
        self.images.push(&image)?;
        for (index, &Detection { xyxy: [left, top, right, bottom], score, class }) in detections.iter().enumerate() {
            let bbox = [left, top, right - left, bottom - top].map(shortest);
            let (category, name) = (&self.ids.categories[class as usize], &self.classes[class as usize]);
            let mut result = placed(
                json!({"image_id": id, "category_id": category, "bbox": bbox, "score": shortest(score), "category_name": name}),
            );
            if let Some(mask) = masks.get(index) {
                let counts = rle::compress(&rle::counts(mask, size));
                result["segmentation"] = json!({"size": [size.height, size.width], "counts": counts});
            }
            self.found.push(&result)?;
        }
        Ok(())
    }

    /// Returns the number of detections.
    pub fn finish(self) -> Result<usize> {
        let count = self.found.length;
        let finished = self.images.finish("}").and_then(|()| self.found.finish(""));
        finished.map(|()| count).map_err(|error| cannot_write(self.folder, &error))
    }
}

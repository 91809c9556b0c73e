//! The dataset, and the image size, whose meaning depends on it.

use std::cell::OnceCell;
use std::path::PathBuf;

use anybatch_dataset::{Dataset, Options};

use crate::NoteKind::{Differs, Translated};
use crate::translator::{Translator, amount};

const STRIDE: u32 = 32;

/// Opened only if a setting needs it.
pub(super) struct Data {
    path: Option<PathBuf>,
    opened: OnceCell<Option<Dataset>>,
}

impl Data {
    pub(super) fn named(t: &mut Translator<'_>) -> Self {
        match t.text("data") {
            Some(path) => t.set_data(path, "data"),
            None if t.dataset().is_none() => t.refuse("data", "no dataset is downloaded; add data=data.yaml"),
            None => {}
        }
        Self { path: t.dataset().map(PathBuf::from), opened: OnceCell::new() }
    }

    /// Why it cannot be opened is for `anybatch train` to say.
    pub(super) fn get(&self) -> Option<&Dataset> {
        self.opened
            .get_or_init(|| {
                anybatch_dataset::open(self.path.as_ref()?, &Options { masks: true, ..Options::default() }).ok()
            })
            .as_ref()
    }
}

pub(super) fn classes(t: &mut Translator<'_>, data: &Data) {
    if t.switch("single_cls", false) {
        t.set("rename", vec!["*=item"], "single_cls");
    }
    let Some(numbers) = t.text("classes").and_then(|_| t.counts("classes")) else { return };
    let Some(Dataset { classes, .. }) = data.get() else {
        return t
            .refuse("classes", "the dataset cannot be read, so the names are not known; `anybatch check` says why");
    };
    match numbers.iter().map(|&number| classes.get(number as usize).cloned()).collect::<Option<Vec<_>>>() {
        Some(names) if !names.is_empty() => {
            t.set("keep_classes", names, "classes");
            t.note(
                Differs,
                "classes",
                "the model has only these classes, numbered from 0; Ultralytics' keeps all its outputs",
            );
        }
        _ => t.refuse(
            "classes",
            format!("the dataset's classes are numbered from 0 to {}", classes.len().saturating_sub(1)),
        ),
    }
}

/// A whole number above 1 counts images.
pub(super) fn fraction(t: &mut Translator<'_>, data: &Data) {
    let share = match (t.number("fraction", 1.0), data) {
        (count, data) if count > 1.0 && count.fract() == 0.0 => {
            data.get().map(|data| (count / data.train.len() as f64).min(1.0))
        }
        (share, _) => Some(share),
    };
    let Some(share) = share else { return t.refuse("fraction", "the dataset cannot be read, so give a share below 1") };
    t.set("fraction", amount(share), "fraction");
    if share < 1.0 {
        t.note(Differs, "fraction", "the seed chooses the images; Ultralytics takes the first ones by name");
    }
}

pub(super) fn image_size(t: &mut Translator<'_>, data: &Data) {
    match t.counts("imgsz").unwrap_or(vec![640])[..] {
        [side] => {
            let rounded = u64::from(side).next_multiple_of(STRIDE.into());
            t.set("imgsz", rounded.to_string(), "imgsz");
            if rounded != u64::from(side) {
                t.note(Translated, "imgsz", format!("rounded up to {rounded}, as Ultralytics does"));
            }
        }
        [first, second] if first == second || t.own.replaces("imgsz") => {
            t.set("imgsz", format!("{first}x{second}"), "imgsz");
        }
        [first, second] => orient(t, data, first, second),
        _ => t.refuse("imgsz", "it must be one side or two"),
    }
    if t.switch("rect", false) {
        let text = "no longer needed, because batches always follow the images' aspect ratio; in Ultralytics it also \
                    turns off mosaic and shuffling, but here both stay on, so add mosaic=0 to train without mosaic";
        t.note(Differs, "rect", text);
    }
}

/// Ultralytics trains at the longer side alone, so its users write a pair in either order.
fn orient(t: &mut Translator<'_>, data: &Data, first: u32, second: u32) {
    let (long, short) = (first.max(second), first.min(second));
    let shapes = data.get().map(|data| {
        let count =
            |shape| data.train.samples().filter(|image| image.size.width.cmp(&image.size.height) == shape).count();
        (count(std::cmp::Ordering::Greater), count(std::cmp::Ordering::Less), data.train.len())
    });
    let ((width, height), why) = match shapes {
        Some((wide, tall, all)) if wide > tall => ((long, short), format!("{wide} of {all} training images are wide")),
        Some((wide, tall, all)) if tall > wide => ((short, long), format!("{tall} of {all} training images are tall")),
        Some(_) => ((first, second), "there are as many wide images as tall ones, so the order is kept".into()),
        None => ((first, second), "the dataset cannot be read, so the order is kept".into()),
    };
    t.set("imgsz", format!("{width}x{height}"), "imgsz");
    t.note(Translated, "imgsz", format!("read in the data's orientation, as {width} wide and {height} high ({why})"));
}

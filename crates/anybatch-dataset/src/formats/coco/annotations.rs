//! A list of objects or detections, read before the images and categories that it refers to are known.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::value::RawValue;

use super::bbox;
use super::json::{self, Id, Number};
use super::segmentation::{self, Segmentation};
use super::stream::Batch;
use crate::io::parallel;
use crate::io::text::{self, quoted};
use crate::types::part::{Part, Parts};
use crate::types::{Finding, limits};

/// An object or a detection.
#[derive(Clone, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "each is a key of the file")]
pub struct Annotation {
    /// Index into [`super::Truth::images`].
    pub image: u32,
    /// Index into [`super::Truth::classes`].
    pub class: u32,
    /// Left, top, width and height in pixels, unrepaired.
    pub xywh: [f64; 4],
    /// If not, `xywh` is the box around the mask.
    pub states_box: bool,
    pub mask: Option<Segmentation>,
    pub area: Option<f64>,
    pub score: Option<f64>,
    pub is_crowd: bool,
    pub is_difficult: bool,
    /// A crowd whose category means nothing.
    pub is_of_any_class: bool,
    pub(crate) ignored: Parts,
    pub line: u32,
}

/// Ids, numbered as they are met.
#[derive(Default)]
pub(super) struct Ids(HashMap<Id, u32>);

impl Ids {
    fn number(&mut self, id: Id) -> u32 {
        let next = self.0.len() as u32;
        *self.0.entry(id).or_insert(next)
    }

    pub(super) fn in_order(self) -> Vec<Id> {
        let mut ids = vec![Id::Whole(0); self.0.len()];
        self.0.into_iter().for_each(|(id, number)| ids[number as usize] = id);
        ids
    }
}

/// Here an annotation's `image` and `class` are numbers in `image_ids` and `category_ids`.
pub(super) struct Unresolved<'a> {
    file: &'a Path,
    reads_masks: bool,
    spans_left: AtomicU64,
    pub(super) annotations: Vec<Annotation>,
    pub(super) image_ids: Ids,
    pub(super) category_ids: Ids,
    /// The images of annotations that could not be read.
    pub(super) images_with_losses: HashSet<Id>,
}

impl<'a> Unresolved<'a> {
    pub(super) fn new(file: &'a Path, reads_masks: bool) -> Self {
        Self {
            file,
            reads_masks,
            spans_left: limits::SPANS_PER_FILE.into(),
            annotations: Vec::new(),
            image_ids: Ids::default(),
            category_ids: Ids::default(),
            images_with_losses: HashSet::new(),
        }
    }

    pub(super) fn add(&mut self, batch: &Batch<'_>, errors: &mut Vec<Finding>) {
        self.spans_left.fetch_add(limits::SPANS_PER_BYTE * batch.length(), Ordering::Relaxed);
        let read = parallel::map(&batch.entries, errors, |entry, errors| {
            let text = batch.text(entry);
            self.read(&text, entry.line).or_else(|_| {
                let text = json::with_nulls(&text);
                self.read(&text, entry.line).map_err(|error| {
                    errors.push(error.skippable());
                    json::parse::<json::Owner>(&text).ok()
                })
            })
        });
        for each in read {
            match each {
                Ok((image, category, annotation)) => {
                    let (image, class) = (self.image_ids.number(image), self.category_ids.number(category));
                    self.annotations.push(Annotation { image, class, ..annotation });
                }
                Err(owner) => self.images_with_losses.extend(owner.map(|owner| owner.image_id)),
            }
        }
    }

    fn read(&self, entry: &str, line: u32) -> Result<(Id, Id, Annotation), Finding> {
        let box_form = "give it `image_id`, `category_id` and `bbox`: [left, top, width, height] in pixels";
        let written: json::Annotation<'_> = json::parse(entry).map_err(|(lines, why)| {
            Finding::error("bad-object", self.file, why, box_form).at(line.saturating_add(lines))
        })?;
        let error = |code, what: String, remedy| {
            let message = format!("an annotation of image {} has {what}", quoted(&written.image_id.to_string()));
            Finding::error(code, self.file, message, remedy).at(line)
        };
        let states_box = written.bbox.as_ref().is_some_and(|bbox| !bbox.is_empty());
        let mask = written.segmentation.filter(|_| self.reads_masks || !states_box);
        let mask = mask.map_or(Ok(None), |mask| segmentation::parse(mask, &self.spans_left)).map_err(|why| {
            let remedy = "give it lists of x and y, or RLE with `size` and `counts`";
            error("bad-mask", format!("a bad `segmentation`: {why}"), remedy)
        })?;
        let xywh = bbox::xywh(&written, mask.as_ref()).map_err(|what| error("bad-object", what, box_form))?;
        let has_digits = |raw: Option<&RawValue>| raw.is_some_and(|raw| raw.get().contains(|c| matches!(c, '1'..='9')));
        let is_read = self.reads_masks || !states_box;
        let ignored = Parts::default()
            .with(Part::Keypoints, has_digits(written.keypoints))
            .with(Part::Rotation, bbox::is_rotated(&written))
            .with(
                Part::ShortPolygon,
                mask.as_ref().map_or(is_read && has_digits(written.segmentation), |mask| mask.has_short_ring),
            );
        let value = |number: Option<Number>| number.map(|number| number.0);
        let annotation = Annotation {
            image: 0,
            class: 0,
            xywh,
            states_box,
            mask: mask.filter(|_| self.reads_masks),
            area: value(written.area),
            score: value(written.score),
            is_crowd: value(written.iscrowd).is_some_and(|flag| flag != 0.0),
            is_difficult: written.difficult.and_then(|flag| text::flag(&flag.to_string())).unwrap_or(false),
            is_of_any_class: written.any_class.is_some_and(|flag| flag.0 != 0.0),
            ignored,
            line,
        };
        Ok((written.image_id, written.category_id, annotation))
    }
}

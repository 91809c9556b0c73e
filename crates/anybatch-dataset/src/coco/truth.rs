//! A COCO file with its ids resolved to indices, and its numbers exactly as written.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;

use super::json::{self, Id, Number, Source};
use super::segmentation::{self, Segmentation};
use crate::draft::declared_size;
use crate::text::quoted;
use crate::{Finding, Refusal, Size};

#[derive(Clone, Debug)]
pub struct Image {
    /// Empty where the file gives none.
    pub file_name: String,
    pub size: Option<Size>,
    pub line: u32,
}

/// An object or a detection.
#[derive(Clone, Debug)]
pub struct Annotation {
    /// Index into [`Truth::images`].
    pub image: u32,
    /// Index into [`Truth::classes`].
    pub class: u32,
    /// Left, top, width and height in pixels, unrepaired.
    pub xywh: [f64; 4],
    /// If not, `xywh` is the box around the mask.
    pub states_box: bool,
    pub mask: Option<Segmentation>,
    pub area: Option<f64>,
    pub score: Option<f64>,
    pub is_crowd: bool,
    pub line: u32,
}

/// A ground-truth file. Reading it needs no image files.
#[derive(Debug)]
pub struct Truth {
    /// In the order of their ids where all are whole numbers, else in the file's.
    pub classes: Vec<String>,
    /// In the file's order.
    pub images: Vec<Image>,
    pub annotations: Vec<Annotation>,
    class_of: HashMap<String, u32>,
    /// `None` for an id that several images have.
    image_of: HashMap<String, Option<u32>>,
    reads_masks: bool,
}

impl Truth {
    /// `masks` says whether they are read, here and from results.
    pub fn read(path: &Path, masks: bool) -> Result<Self, Refusal> {
        let mut errors = Vec::new();
        let truth = Self::read_what_can_be(path, masks, &mut errors)?;
        if errors.is_empty() { Ok(truth) } else { Err(Refusal { findings: errors }) }
    }

    /// Reads a results file whose ids are this file's. Every annotation returned has a score.
    pub fn read_results(&self, path: &Path) -> Result<Vec<Annotation>, Refusal> {
        let source = Source::read(path)?;
        let mut errors = Vec::new();
        let results = self.resolve_all(&source, source.parse("a list of COCO results")?, &mut errors);
        errors.extend(results.iter().filter(|result| result.score.is_none()).map(|result| {
            Finding::error("bad-object", path, "the result has no `score`", "give every result one").at(result.line)
        }));
        if errors.is_empty() { Ok(results) } else { Err(Refusal { findings: errors }) }
    }

    pub(super) fn read_what_can_be(path: &Path, reads_masks: bool, errors: &mut Vec<Finding>) -> Result<Self, Finding> {
        let source = Source::read(path)?;
        let json::Instances { images, annotations, categories } = source.parse("a COCO instances file")?;
        let (classes, class_of) = index_categories(&source, categories, errors);
        let (images, image_of) = index_images(&source, images);
        let truth = Self { classes, images, annotations: Vec::new(), class_of, image_of, reads_masks };
        Ok(Self { annotations: truth.resolve_all(&source, annotations.unwrap_or_default(), errors), ..truth })
    }

    fn resolve_all(
        &self,
        source: &Source<'_>,
        all: Vec<json::Annotation<'_>>,
        errors: &mut Vec<Finding>,
    ) -> Vec<Annotation> {
        all.into_iter().filter_map(|one| self.resolve(source, &one).map_err(|error| errors.push(error)).ok()).collect()
    }

    fn resolve(&self, source: &Source<'_>, annotation: &json::Annotation<'_>) -> Result<Annotation, Finding> {
        let error = |code, id: Id<'_>, message: String, remedy: &str| {
            Finding::error(code, source.path, message, remedy).at(source.line(id))
        };
        let json::Annotation { image_id, category_id, .. } = *annotation;
        let image = match self.image_of.get(&*image_id.key()) {
            Some(Some(image)) => *image,
            Some(None) => {
                let message = format!("image_id {} belongs to more than one image", quoted(&image_id.key()));
                return Err(error("ambiguous-id", image_id, message, "give each image an id of its own"));
            }
            None => {
                let message = format!("image_id {} is not among the ground truth's images", quoted(&image_id.key()));
                return Err(error("unknown-image", image_id, message, "add the image to `images`, or correct the id"));
            }
        };
        let class = *self.class_of.get(&*category_id.key()).ok_or_else(|| {
            let message = format!("category_id {} is not among the known ids: {}", category_id.key(), self.known_ids());
            error("class-out-of-range", category_id, message, "add it to `categories`, or correct the id")
        })?;
        let states_box = annotation.bbox.as_ref().is_some_and(|bbox| !bbox.is_empty());
        let written = annotation.segmentation.filter(|_| self.reads_masks || !states_box);
        let mask = written.map_or(Ok(None), segmentation::parse).map_err(|what| {
            let message = format!("the `segmentation` of an object of image {}: {what}", quoted(&image_id.key()));
            error("bad-mask", image_id, message, "give it lists of x and y, or RLE with `size` and `counts`")
        })?;
        let xywh = bbox(annotation, mask.as_ref()).map_err(|what| {
            let message = format!("an annotation of image {} has {what}", quoted(&image_id.key()));
            error("bad-object", image_id, message, "give it `bbox`: [left, top, width, height] in pixels")
        })?;
        let value = |number: Option<Number>| number.map(|number| number.0);
        let is_crowd = value(annotation.iscrowd).is_some_and(|flag| flag != 0.0);
        let (area, score) = (value(annotation.area), value(annotation.score));
        let mask = mask.filter(|_| self.reads_masks);
        Ok(Annotation { image, class, xywh, states_box, mask, area, score, is_crowd, line: source.line(image_id) })
    }

    fn known_ids(&self) -> String {
        let id_of = |class: usize| self.class_of.iter().find(|(_, of)| **of as usize == class).map_or("", |(id, _)| id);
        match self.classes.len() {
            0 => "there are none".to_owned(),
            count @ ..=6 => (0..count).map(id_of).collect::<Vec<_>>().join(", "),
            count => format!("{count} from {} to {}", id_of(0), id_of(count - 1)),
        }
    }
}

/// The stated box, or else the one around the mask.
fn bbox(annotation: &json::Annotation<'_>, mask: Option<&Segmentation>) -> Result<[f64; 4], String> {
    match annotation.bbox.as_deref().unwrap_or_default() {
        [x, y, width, height] => Ok([x.0, y.0, width.0, height.0]),
        [] => {
            let [x1, y1, x2, y2] = mask.ok_or("no `bbox` and no mask")?.shape.bounds().unwrap_or_default();
            Ok([x1, y1, x2 - x1, y2 - y1])
        }
        other => Err(format!("a `bbox` of {} numbers", other.len())),
    }
}

fn index_categories(
    source: &Source<'_>,
    mut categories: Vec<json::Category<'_>>,
    errors: &mut Vec<Finding>,
) -> (Vec<String>, HashMap<String, u32>) {
    let number = |category: &json::Category<'_>| category.id.key().parse::<i128>().ok();
    if categories.iter().all(|category| number(category).is_some()) {
        categories.sort_by_key(number);
    }
    let (mut classes, mut class_of) = (Vec::<String>::new(), HashMap::new());
    for json::Category { id, name } in categories {
        let name = name.map(Id::key).filter(|name| !name.trim().is_empty()).unwrap_or(id.key()).trim().to_owned();
        let class = *class_of.entry(id.key().into_owned()).or_insert(classes.len() as u32);
        match classes.get(class as usize) {
            None => classes.push(name),
            Some(first) if *first == name => {}
            Some(first) => {
                let message = format!("category id {} is both {} and {}", id.key(), quoted(first), quoted(&name));
                let remedy = "give each category an id of its own";
                errors.push(Finding::error("ambiguous-id", source.path, message, remedy).at(source.line(id)));
            }
        }
    }
    (classes, class_of)
}

/// An entry that repeats both the id and the name of another is the same image.
fn index_images(source: &Source<'_>, entries: Vec<json::Image<'_>>) -> (Vec<Image>, HashMap<String, Option<u32>>) {
    let (mut images, mut image_of) = (Vec::<Image>::new(), HashMap::new());
    for json::Image { id, file_name, width, height } in entries {
        let file_name = file_name.unwrap_or_default();
        match image_of.entry(id.key().into_owned()) {
            Entry::Vacant(entry) => *entry.insert(None) = Some(images.len() as u32),
            Entry::Occupied(mut entry) => match *entry.get() {
                Some(first) if images[first as usize].file_name == file_name => continue,
                _ => *entry.get_mut() = None,
            },
        }
        let size = declared_size(width.map(|width| width.0), height.map(|height| height.0));
        images.push(Image { file_name, size, line: source.line(id) });
    }
    (images, image_of)
}

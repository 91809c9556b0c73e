//! A COCO file with its ids resolved to indices, and its numbers exactly as written.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde::de::DeserializeOwned;

use super::annotations::{Annotation, Unresolved};
use super::json::{self, Id};
use super::stream::{Batch, Stream};
use crate::io::parallel;
use crate::io::text::{Decoder, quoted};
use crate::types::draft::declared_size;
use crate::types::{Finding, Options, Refusal, Size, Stage};

#[derive(Clone, Debug)]
pub struct Image {
    /// Empty where the file gives none.
    pub file_name: String,
    pub size: Option<Size>,
    pub line: u32,
    pub(super) lost_labels: bool,
}

/// A ground-truth file. Reading it needs no image files.
#[derive(Debug, Default)]
pub struct Truth {
    /// In the order of their ids where all are whole numbers, else in the file's.
    pub classes: Vec<String>,
    /// In the file's order.
    pub images: Vec<Image>,
    pub annotations: Vec<Annotation>,
    class_of: HashMap<Id, u32>,
    /// More than one makes the id ambiguous.
    images_of: HashMap<Id, Vec<u32>>,
    reads_masks: bool,
}

impl Truth {
    /// `masks` says whether they are read, here and from results.
    pub fn read(path: &Path, masks: bool) -> Result<Self, Refusal> {
        let mut errors = Vec::new();
        let truth = Self::read_what_can_be(path, &Options { masks, ..Options::default() }, &mut errors)?;
        errors.retain(Finding::is_error);
        if errors.is_empty() { Ok(truth) } else { Err(Refusal { findings: errors }) }
    }

    /// Reads a results file whose ids are this file's. Every annotation returned has a score.
    pub fn read_results(&self, path: &Path) -> Result<Vec<Annotation>, Refusal> {
        let (mut unresolved, mut errors) = (Unresolved::new(path, self.reads_masks), Vec::new());
        let decoder = Decoder::new([path]);
        let mut stream = Stream::open(path, &decoder, "a list of COCO results")?;
        stream.list(|batch| {
            unresolved.add(batch, &mut errors);
            Ok(())
        })?;
        stream.end()?;
        let (results, _) = self.resolve(path, unresolved, &mut errors);
        errors.extend(results.iter().filter(|result| result.score.is_none()).map(|result| {
            Finding::error("bad-object", path, "the result has no `score`", "give every result a `score`")
                .at(result.line)
        }));
        if errors.is_empty() { Ok(results) } else { Err(Refusal { findings: errors }) }
    }

    /// A bad entry is left out and joins `errors`. Only a fault in the file as a whole is returned.
    pub(super) fn read_what_can_be(
        path: &Path,
        options: &Options<'_>,
        errors: &mut Vec<Finding>,
    ) -> Result<Self, Finding> {
        let mut truth = Self { reads_masks: options.masks, ..Self::default() };
        let (mut unresolved, mut categories) = (Unresolved::new(path, options.masks), Vec::new());
        let (mut absent, mut done) = (vec!["images", "categories"], 0);
        let total = path.metadata().map_or(0, |file| file.len());
        let decoder = Decoder::new([path]);
        let mut stream = Stream::open(path, &decoder, "a COCO instances file")?;
        stream.object(|stream, key| {
            absent.retain(|wanted| *wanted != key);
            if !["images", "categories", "annotations"].contains(&key) {
                return stream.skip_value();
            }
            stream.list(|batch| {
                match key {
                    "images" => entries(path, batch, errors).for_each(|(image, line)| truth.add_image(image, line)),
                    "categories" => categories.extend(entries(path, batch, errors)),
                    _ => unresolved.add(batch, errors),
                }
                done += batch.length();
                options.report(path, Stage::Labels, done.min(total), total)
            })
        })?;
        stream.end()?;
        if let Some(key) = absent.first() {
            return Err(stream.fault(&format!("it has no `{key}`")).at(None));
        }
        options.report(path, Stage::Labels, total, total)?;
        truth.add_categories(path, categories, errors);
        let (annotations, images_with_losses) = truth.resolve(path, unresolved, errors);
        for &image in images_with_losses.iter().filter_map(|id| truth.images_of.get(id)).flatten() {
            truth.images[image as usize].lost_labels = true;
        }
        Ok(Self { annotations, ..truth })
    }

    /// An entry that repeats both the id and the name of another is the same image.
    fn add_image(&mut self, json::Image { id, file_name, coco_url, width, height }: json::Image, line: u32) {
        let file_name = file_name.or(coco_url.map(|url| url.to_string())).unwrap_or_default();
        let namesakes = self.images_of.entry(id).or_insert_with(|| Vec::with_capacity(1));
        if namesakes.first().is_none_or(|&first| self.images[first as usize].file_name != file_name) {
            namesakes.push(self.images.len() as u32);
            let size = declared_size(width.map(|width| width.0), height.map(|height| height.0));
            self.images.push(Image { file_name, size, line, lost_labels: false });
        }
    }

    fn add_categories(&mut self, path: &Path, mut categories: Vec<(json::Category, u32)>, errors: &mut Vec<Finding>) {
        let number = |(category, _): &(json::Category, u32)| category.id.to_string().parse::<i128>().ok();
        if categories.iter().all(|category| number(category).is_some()) {
            categories.sort_by_cached_key(number);
        }
        let mut id_of = HashMap::new();
        for (json::Category { id, name }, line) in categories {
            let name = name.map(|name| name.to_string()).filter(|name| !name.trim().is_empty());
            if name.is_none() {
                let message = format!("category {id} has no name, so its id is used as the name");
                errors.push(Finding::warning("classes-unnamed", path, message, "give it a `name`").at(line));
            }
            let name = name.unwrap_or_else(|| id.to_string()).trim().to_owned();
            match self.class_of.entry(id) {
                Entry::Vacant(entry) => {
                    if let Some(other) = id_of.insert(name.clone(), entry.key().clone()) {
                        let message = format!("categories {other} and {} are both {}", entry.key(), quoted(&name));
                        let remedy = "they are read as one class; to keep them apart, rename one";
                        errors.push(Finding::warning("class-merged", path, message, remedy).at(line));
                    }
                    entry.insert(self.classes.len() as u32);
                    self.classes.push(name);
                }
                Entry::Occupied(entry) if self.classes[*entry.get() as usize] == name => {}
                Entry::Occupied(entry) => {
                    let (id, first) = (entry.key(), quoted(&self.classes[*entry.get() as usize]));
                    let message = format!("category id {id} is both {first} and {}", quoted(&name));
                    errors
                        .push(Finding::error("ambiguous-id", path, message, "give each category a unique id").at(line));
                }
            }
        }
    }

    /// The annotations whose ids are known, and the images that have lost others.
    fn resolve(
        &self,
        path: &Path,
        unresolved: Unresolved<'_>,
        errors: &mut Vec<Finding>,
    ) -> (Vec<Annotation>, HashSet<Id>) {
        let Unresolved { mut annotations, image_ids, category_ids, mut images_with_losses, .. } = unresolved;
        let (image_ids, category_ids) = (image_ids.in_order(), category_ids.in_order());
        let images: Vec<_> = image_ids.iter().map(|id| self.images_of.get(id).map(Vec::as_slice)).collect();
        let classes: Vec<_> = category_ids.iter().map(|id| self.class_of.get(id)).collect();
        let known = self.known_ids();
        annotations.retain_mut(|annotation| {
            let (image, class) = (annotation.image as usize, annotation.class as usize);
            let image_id = || quoted(&image_ids[image].to_string());
            let (code, message, remedy) = match (images[image], classes[class]) {
                (Some(&[image]), Some(&class)) => {
                    (annotation.image, annotation.class) = (image, class);
                    return true;
                }
                (Some([_]), None) => (
                    "class-out-of-range",
                    format!(
                        "in image {}, category_id {} is not among the known ids: {known}",
                        image_id(),
                        category_ids[class]
                    ),
                    "add it to `categories`, or correct the id",
                ),
                (Some(_), _) => (
                    "ambiguous-id",
                    format!("image_id {} belongs to more than one image", image_id()),
                    "give each image a unique id",
                ),
                (None, _) => (
                    "unknown-image",
                    format!("image_id {} is not among the ground truth's images", image_id()),
                    "add the image to `images`, or correct the id",
                ),
            };
            errors.push(Finding::error(code, path, message, remedy).at(annotation.line).skippable());
            images_with_losses.insert(image_ids[image].clone());
            false
        });
        (annotations, images_with_losses)
    }

    fn known_ids(&self) -> String {
        let mut ids: Vec<_> = self.class_of.iter().collect();
        ids.sort_unstable_by_key(|(_, class)| **class);
        match &ids[..] {
            [] => "there are none".to_owned(),
            [(first, _), .., (last, _)] if ids.len() > 6 => format!("{} from {first} to {last}", ids.len()),
            _ => ids.iter().map(|(id, _)| id.to_string()).collect::<Vec<_>>().join(", "),
        }
    }
}

/// The images or categories that can be read, with their lines.
fn entries<T: DeserializeOwned + Send>(
    path: &Path,
    batch: &Batch<'_>,
    errors: &mut Vec<Finding>,
) -> impl Iterator<Item = (T, u32)> + use<T> {
    let read = parallel::map(&batch.entries, errors, |entry, errors| {
        let text = batch.text(entry);
        let parsed = json::parse(&text).or_else(|_| json::parse(&json::with_nulls(&text))).map_err(|(lines, why)| {
            let error = Finding::error("bad-object", path, why, "correct the entry, or remove it");
            errors.push(error.at(entry.line.saturating_add(lines)).skippable());
        });
        Some((parsed.ok()?, entry.line))
    });
    read.into_iter().flatten()
}

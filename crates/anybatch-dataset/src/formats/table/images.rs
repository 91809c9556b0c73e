//! One CSV file's rows, gathered by the image that they name.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::columns::{Columns, EXPECTED};
use super::rows::{self, Row};
use crate::discover::listed::find_images;
use crate::io::text::{Decoder, quoted};
use crate::types::draft::{Classes, Draft, Label, SplitName};
use crate::types::finding::counted;
use crate::types::{Finding, Size};

/// Its first row gives all but its labels.
struct Image {
    name: String,
    line: u32,
    size: Option<Size>,
    split: Option<SplitName>,
    labels: Vec<Label>,
    lost_labels: bool,
}

impl Image {
    /// A row that gives another size or split than the first is about another image of the same name.
    fn check(&self, file: &Path, columns: &Columns, row: &Row<'_>) -> Result<(), Finding> {
        if let Some((first, own)) = self.size.zip(columns.size(row)).filter(|(first, own)| first != own) {
            let message = format!("the image is {own} here, but {first} on line {}", self.line);
            let remedy = "correct the size and the box";
            return Err(Finding::error("size-mismatch", file, message, remedy).at(row.line));
        }
        if let Some((first, own)) = self.split.zip(columns.split(row)).filter(|(first, own)| first != own) {
            let (name, first, own) = (quoted(&self.name), first.as_str(), own.as_str());
            let message = format!("{name} is in {own} here, but in {first} on line {}", self.line);
            let remedy = "put each image in one split; if these are two images, include their folders in their names";
            return Err(Finding::error("bad-row", file, message, remedy).at(row.line));
        }
        Ok(())
    }
}

pub(super) struct Images<'a> {
    file: &'a Path,
    columns: Columns,
    /// For the images whose rows give none.
    split: SplitName,
    in_order: Vec<Image>,
    by_name: HashMap<String, usize>,
}

impl<'a> Images<'a> {
    pub(super) fn read(
        file: &'a Path,
        decoder: &Decoder<'_>,
        split: SplitName,
        classes: &mut Classes,
        findings: &mut Vec<Finding>,
    ) -> Result<Self, Finding> {
        let columns = Columns::of(file)?.ok_or_else(|| {
            let remedy = format!("give it a header with {EXPECTED}");
            Finding::error("bad-csv", file, "no header row was found near the top of the file", remedy).at(1)
        })?;
        let (delimiter, header_line) = (columns.delimiter, columns.line);
        let mut images = Self { file, columns, split, in_order: Vec::new(), by_name: HashMap::new() };
        rows::read(file, decoder, delimiter, |row| {
            if row.line > header_line && !images.columns.is_header(row) {
                images.columns.refuse_open_quote(file, row)?;
                findings.extend(images.add(row, classes).err().map(Finding::skippable));
            }
            Ok(true)
        })?;
        Ok(images)
    }

    fn add(&mut self, row: &Row<'_>, classes: &mut Classes) -> Result<(), Finding> {
        let (name, label) = (row.field(self.columns.image), self.columns.label(self.file, row));
        let is_note = label.is_err() && row.fields().filter(|field| !field.is_empty()).count() == 1;
        if name.is_empty() || is_note {
            let (message, remedy) = ("the row does not give both an image and a box", "delete it, or name its image");
            return Err(Finding::error("bad-row", self.file, message, remedy).at(row.line));
        }
        let place = self.place_of(&name, row);
        let image = &mut self.in_order[place];
        let label = image.check(self.file, &self.columns, row).and(label);
        image.lost_labels |= label.is_err();
        image.labels.extend(label?.map(|(class, label)| Label { class: classes.number(&class), ..label }));
        Ok(())
    }

    /// Adds the image if `row` is its first.
    fn place_of(&mut self, name: &str, row: &Row<'_>) -> usize {
        if let Some(&place) = self.by_name.get(name) {
            return place;
        }
        let (place, size, split) = (self.in_order.len(), self.columns.size(row), self.columns.split(row));
        self.by_name.insert(name.to_owned(), place);
        let (name, labels) = (name.to_owned(), Vec::new());
        self.in_order.push(Image { name, line: row.line, size, split, labels, lost_labels: false });
        place
    }

    /// A column called `set` need not be about splits, so it is its values that tell.
    pub(super) fn states_splits(&self) -> bool {
        self.in_order.iter().any(|image| image.split.is_some())
    }

    /// A value such as `holdout` must not join the training data unremarked.
    fn unknown_splits(&self) -> Option<Finding> {
        let mut unknown = self.in_order.iter().filter(|image| image.split.is_none());
        let first = unknown.next().filter(|_| self.states_splits())?;
        let (count, name, split) = (counted(1 + unknown.count(), "image"), quoted(&first.name), self.split.as_str());
        let message = format!("no known split is given for {count}, such as {name}; such images go into {split}");
        Some(Finding::warning("split-inferred", self.file, message, "write train, val or test").at(first.line))
    }

    /// Of the images that can be found.
    pub(super) fn into_drafts(self, findings: &mut Vec<Finding>) -> Vec<Draft> {
        findings.extend(self.unknown_splits());
        let names: Vec<_> = self.in_order.iter().map(|image| (image.name.as_str(), image.line)).collect();
        let paths = find_images(self.file, None, &names, findings);
        let Self { file, columns, split, in_order, .. } = self;
        let draft = |(image, path): (Image, Option<PathBuf>)| {
            let background = Draft::background(image.split.unwrap_or(split), path?);
            Some(Draft {
                source: file.to_owned(),
                declared: image.size.map(|size| (size, image.line)),
                labels: image.labels,
                units: columns.units,
                lost_labels: image.lost_labels,
                ..background
            })
        };
        in_order.into_iter().zip(paths).filter_map(draft).collect()
    }
}

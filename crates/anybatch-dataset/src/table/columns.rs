//! What a CSV file's columns mean.

use std::path::Path;

use super::rows::{self, DELIMITERS, Row};
use crate::draft::{LARGEST_FRACTION, Label, SplitName, Units};
use crate::text::{self, quoted};
use crate::{Finding, Role};

/// Titles and a spreadsheet's `sep=` may stand above the header.
const ROWS_SEARCHED: usize = 20;
const SIDES: [&str; 4] = ["xmin", "ymin", "xmax", "ymax"];
pub(crate) const EXPECTED: &str = "ImageID, LabelName, XMin, XMax, YMin and YMax in fractions of the image, \
                                   or filename, class, xmin, ymin, xmax and ymax in pixels";

pub(super) struct Columns {
    pub(super) delimiter: u8,
    /// The header's.
    pub(super) line: u32,
    pub(super) units: Units,
    pub(super) image: usize,
    names: Vec<String>,
    class: usize,
    sides: [usize; 4],
    group: Option<usize>,
    split: Option<usize>,
    size: Option<[usize; 2]>,
}

fn folded(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).collect::<String>().to_lowercase()
}

impl Columns {
    pub(super) fn of(file: &Path) -> Result<Option<Self>, Finding> {
        let mut found = None;
        for delimiter in DELIMITERS {
            let mut searched = 0;
            rows::read(file, delimiter, |row| {
                found = Self::of_header(row, delimiter);
                searched += 1;
                Ok(found.is_none() && searched < ROWS_SEARCHED)
            })?;
            if found.is_some() {
                break;
            }
        }
        Ok(found)
    }

    fn of_header(header: &Row<'_>, delimiter: u8) -> Option<Self> {
        let names: Vec<_> = header.fields().take(1000).map(|name| folded(&name)).collect();
        let first = |wanted: &[&str]| wanted.iter().find_map(|wanted| names.iter().position(|name| name == wanted));
        let [left, top, right, bottom] = SIDES.map(|side| first(&[side]));
        // pytorch-ssd adds `ClassName` beside the machine id.
        let class = first(&["classname", "labelname", "class", "label"])?;
        let image = first(&["filename", "imageid", "image", "imagepath", "imagename"])?;
        let is_open_images = names[image] == "imageid" && first(&["classname", "labelname"]).is_some();
        Some(Self {
            delimiter,
            line: header.line,
            units: if is_open_images { Units::Fractions } else { Units::Pixels },
            image,
            class,
            sides: [left?, top?, right?, bottom?],
            group: first(&["isgroupof", "iscrowd"]),
            split: first(&["split", "subset", "set"]),
            size: first(&["width"]).zip(first(&["height"])).map(<[usize; 2]>::from),
            names,
        })
    }

    /// Joined files repeat it.
    pub(super) fn is_header(&self, row: &Row<'_>) -> bool {
        row.field(self.sides[0]).starts_with(char::is_alphabetic)
            && row.fields().zip(&self.names).all(|(field, name)| folded(&field) == *name)
    }

    pub(super) fn split(&self, row: &Row<'_>) -> Option<SplitName> {
        SplitName::of_word(&row.field(self.split?))
    }

    pub(super) fn size(&self, row: &Row<'_>) -> Option<crate::Size> {
        let [width, height] = self.size?.map(|column| text::number(&row.field(column)));
        crate::draft::declared_size(width, height)
    }

    /// The class's name and its label, or `None` for a row that only names an image.
    pub(super) fn label(&self, file: &Path, row: &Row<'_>) -> Result<Option<(String, Label)>, Finding> {
        let error = |code, message: String, remedy: &str| Finding::error(code, file, message, remedy).at(row.line);
        let (name, written) = (row.field(self.class), self.sides.map(|column| row.field(column)));
        if row.spans_lines()
            && (name.contains('\n') || row.fields().any(|field| field.matches(char::from(self.delimiter)).count() >= 4))
        {
            let message = "a quoted field runs over the following rows".to_owned();
            return Err(error("bad-csv", message, "close its quote"));
        }
        // Decimal commas without quotes shift every later column, and would be read as other numbers.
        let (count, expected) = (row.fields().len(), self.names.len());
        let has_points = written.iter().any(|side| side.contains('.'));
        let is_last_needed = [self.image, self.class].iter().chain(&self.sides).any(|column| column + 1 == expected);
        if count > expected
            && (row.fields().skip(expected).any(|field| !field.is_empty())
                || !has_points && (self.units == Units::Fractions || !is_last_needed))
        {
            let message = format!("the row has {count} fields, and the header {expected}");
            return Err(error("bad-row", message, "put quotes round numbers and names that hold the separator"));
        } else if name.is_empty() && written.iter().all(|side| side.is_empty()) && count > self.class {
            return Ok(None);
        } else if name.is_empty() {
            return Err(error("bad-row", "the row has no class".into(), "name its class, or delete the row"));
        }
        let mut xyxy = [0.0; 4];
        for ((side, written), column) in xyxy.iter_mut().zip(&written).zip(SIDES) {
            let message = || format!("{column} is {}, which is not a number", quoted(written));
            *side =
                text::number(written).ok_or_else(|| error("bad-row", message(), "correct it, or delete the row"))?;
        }
        if self.units == Units::Fractions
            && let Some(far) = xyxy.iter().find(|side| side.abs() > LARGEST_FRACTION)
        {
            let message =
                format!("{far} seems to be in pixels, but Open Images boxes are fractions of the image, 0 to 1");
            return Err(error("wrong-units", message, "divide x by the image's width and y by its height"));
        }
        // Open Images writes -1 where it is not known.
        let group =
            self.group.map(|column| row.field(column)).filter(|flag| text::number(flag).is_none_or(|flag| flag >= 0.0));
        let is_group = text::flag(group.as_deref().unwrap_or_default()).ok_or_else(|| {
            let message = format!("the group flag is {}", quoted(group.as_deref().unwrap_or_default()));
            error("bad-row", message, "write 0 or 1")
        })?;
        Ok(Some((name.into_owned(), Label { role: Role::of(is_group, false), ..Label::new(xyxy, 0, row.line) })))
    }
}

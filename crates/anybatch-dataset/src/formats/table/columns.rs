//! What a CSV file's columns mean.

use std::path::Path;

use super::rows::{self, DELIMITERS, Row};
use crate::io::files::is_image;
use crate::io::text::{self, Decoder, quoted};
use crate::types::draft::{LARGEST_FRACTION, Label, MAKE_FRACTIONS, SplitName, Units, declared_size};
use crate::types::{Finding, Role, Size};

/// Titles and a spreadsheet's `sep=` may stand above the header.
const ROWS_SEARCHED: usize = 20;
const MOST_COLUMNS: usize = 1000;
const SIDES: [&str; 4] = ["xmin", "ymin", "xmax", "ymax"];
/// Those of makesense.ai, which wrote no header before 2022.
const MAKESENSE: [&str; 8] =
    ["labelname", "bboxx", "bboxy", "bboxwidth", "bboxheight", "imagename", "imagewidth", "imageheight"];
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
    /// Whether the last two sides are a width and a height.
    has_sizes: bool,
    group: Option<usize>,
    split: Option<usize>,
    size: Option<[usize; 2]>,
}

fn folded(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).collect::<String>().to_lowercase()
}

impl Columns {
    pub(super) fn of(file: &Path) -> Result<Option<Self>, Finding> {
        let (mut found, decoder) = (None, Decoder::new([file]));
        for delimiter in DELIMITERS {
            let mut searched = 0;
            rows::read(file, &decoder, delimiter, |row| {
                found = Self::of_row(row, delimiter, searched == 0);
                searched += 1;
                Ok(found.is_none() && searched < ROWS_SEARCHED)
            })?;
            if found.is_some() {
                break;
            }
        }
        Ok(found)
    }

    fn of_row(row: &Row<'_>, delimiter: u8, is_first: bool) -> Option<Self> {
        let is_number = |column| text::number(&row.field(column)).is_some();
        let is_makesense = row.fields().len() == MAKESENSE.len() && is_image((*row.field(5)).as_ref());
        if is_first && is_makesense && [1, 2, 3, 4, 6, 7].into_iter().all(is_number) {
            return Self::of_names(MAKESENSE.map(str::to_owned).into(), row.line - 1, delimiter);
        }
        Self::of_names(row.fields().take(MOST_COLUMNS).map(|name| folded(&name)).collect(), row.line, delimiter)
    }

    fn of_names(names: Vec<String>, line: u32, delimiter: u8) -> Option<Self> {
        let first = |wanted: &[&str]| wanted.iter().find_map(|wanted| names.iter().position(|name| name == wanted));
        let has_sizes = first(&SIDES).is_none() && first(&MAKESENSE[1..2]).is_some();
        let forms = [SIDES, ["x1", "y1", "x2", "y2"], ["left", "top", "right", "bottom"]];
        let [left, top, right, bottom] = std::array::from_fn(|side| {
            if has_sizes { first(&[MAKESENSE[side + 1]]) } else { first(&forms.map(|form| form[side])) }
        });
        // Four corners of a rotated box would begin with the same two.
        first(&["x3"]).is_none().then_some(())?;
        // jetson-inference adds `ClassName` beside the machine id.
        let class = first(&["classname", "labelname", "class", "label"])?;
        let image = first(&["filename", "imageid", "image", "imagepath", "imagename", "file"])?;
        let is_open_images = names[image] == "imageid" && first(&["classname", "labelname"]).is_some();
        Some(Self {
            delimiter,
            line,
            units: if is_open_images { Units::Fractions } else { Units::Pixels },
            image,
            class,
            sides: [left?, top?, right?, bottom?],
            has_sizes,
            group: first(&["isgroupof", "iscrowd"]),
            split: first(&["split", "subset", "set"]),
            size: first(&["imagewidth", "width"]).zip(first(&["imageheight", "height"])).map(<[usize; 2]>::from),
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

    pub(super) fn size(&self, row: &Row<'_>) -> Option<Size> {
        let [width, height] = self.size?.map(|column| text::number(&row.field(column)));
        declared_size(width, height)
    }

    /// A quote that is never closed swallows the rows after it, so nothing in the file can be trusted.
    pub(super) fn refuse_open_quote(&self, file: &Path, row: &Row<'_>) -> Result<(), Finding> {
        let holds_a_box = |field: &str| field.matches(char::from(self.delimiter)).count() >= SIDES.len();
        if row.spans_lines() && (row.field(self.class).contains('\n') || row.fields().any(|field| holds_a_box(&field)))
        {
            let message = "a quoted field continues into the following rows";
            return Err(Finding::error("bad-csv", file, message, "close its quote").at(row.line));
        }
        Ok(())
    }

    /// Decimal commas without quotes shift every later column, and would be read as other numbers. Empty fields past
    /// the header's end are harmless only where something shows that nothing has shifted.
    fn is_shifted(&self, row: &Row<'_>) -> bool {
        let expected = self.names.len();
        if row.fields().len() <= expected {
            return false;
        }
        let has_points = self.sides.iter().any(|&column| row.field(column).contains('.'));
        let is_last_needed = [self.image, self.class].iter().chain(&self.sides).any(|column| column + 1 == expected);
        let is_in_place = has_points || self.units == Units::Pixels && is_last_needed;
        !is_in_place || row.fields().skip(expected).any(|field| !field.is_empty())
    }

    fn is_group(&self, row: &Row<'_>) -> Result<bool, String> {
        let flag = self.group.map(|column| row.field(column)).unwrap_or_default();
        // Open Images writes -1 where it is not known.
        if text::number(&flag).is_some_and(|number| number < 0.0) {
            return Ok(false);
        }
        text::flag(&flag).ok_or_else(|| format!("the group flag is {}", quoted(&flag)))
    }

    /// The class's name and its label, or `None` for a row that only names an image.
    pub(super) fn label(&self, file: &Path, row: &Row<'_>) -> Result<Option<(String, Label)>, Finding> {
        let error = |code, message: String, remedy: &str| Finding::error(code, file, message, remedy).at(row.line);
        let (name, written) = (row.field(self.class), self.sides.map(|column| row.field(column)));
        let count = row.fields().len();
        if self.is_shifted(row) {
            let message = format!("the row has {count} fields, and the header has {}", self.names.len());
            return Err(error("bad-row", message, "put quotes around numbers and names that contain the separator"));
        }
        if name.is_empty() {
            if written.iter().all(|side| side.is_empty()) && count > self.class {
                return Ok(None);
            }
            return Err(error("bad-row", "the row has no class".into(), "name its class, or delete the row"));
        }
        let mut xyxy = [0.0; 4];
        for ((side, written), column) in xyxy.iter_mut().zip(&written).zip(self.sides.map(|column| &self.names[column]))
        {
            let message = || format!("{column} is {}, which is not a number", quoted(written));
            *side =
                text::number(written).ok_or_else(|| error("bad-row", message(), "correct it, or delete the row"))?;
        }
        if self.has_sizes {
            xyxy = [xyxy[0], xyxy[1], xyxy[0] + xyxy[2], xyxy[1] + xyxy[3]];
        }
        if self.units == Units::Fractions
            && let Some(far) = xyxy.iter().find(|side| side.abs() > LARGEST_FRACTION)
        {
            let message =
                format!("{far} seems to be in pixels, but Open Images boxes are fractions of the image, 0 to 1");
            return Err(error("wrong-units", message, MAKE_FRACTIONS));
        }
        let is_group = self.is_group(row).map_err(|message| error("bad-row", message, "write 0 or 1"))?;
        Ok(Some((name.into_owned(), Label { role: Role::of(is_group, false), ..Label::new(xyxy, 0, row.line) })))
    }
}

//! The rows of a YOLO label file: `class cx cy w h`, or a class and a polygon, in fractions of the image.

use std::collections::HashSet;
use std::path::Path;

use super::columns::{BOX_FIELDS, Columns, must_be_keypoints, undeclared_keypoints};
use super::names::ClassList;
use crate::formats::benchmarks;
use crate::io::text::{self, fields, quoted, rows};
use crate::types::draft::{LARGEST_FRACTION, Label, MAKE_FRACTIONS, WrittenMask};
use crate::types::part::{Part, Parts};
use crate::types::{Finding, geometry, limits};

const ROW_FORM: &str = "write `class x_centre y_centre width height`, or a class and three or more `x y` points";

/// What is known about the rows before they are read.
#[derive(Clone, Copy)]
pub(super) struct Schema<'a> {
    /// `None` where the classes have only their numbers.
    pub(super) classes: Option<&'a ClassList>,
    pub(super) columns: Columns,
    /// Whether a polygon is kept beside its box.
    pub(super) masks: bool,
}

pub(super) fn parse(file: &Path, contents: &str, schema: Schema<'_>, findings: &mut Vec<Finding>) -> Vec<Label> {
    let mut labels = Vec::new();
    if let Err(error) = limits::check_objects(file, rows(contents).count()) {
        findings.push(error);
        return labels;
    }
    // A detector that saves scores gives every row one. In a single row, the extra number is a mistake.
    let has_scores = rows(contents).all(|(_, row)| ends_in_score(&split(row).1));
    let mut seen = HashSet::new();
    for (line, row) in rows(contents) {
        match parse_row(file, row, schema, has_scores) {
            Ok((label, values))
                if seen.insert((label.class, values.iter().map(|value| value.to_bits()).collect::<Vec<_>>())) =>
            {
                let mask = (schema.masks && values.len() > 4).then(|| WrittenMask::Fractions(values.into()));
                labels.push(Label { line, mask, ..label });
            }
            Ok(_) => {
                let message = format!("{} repeats an earlier row and is read once", quoted(row));
                findings.push(Finding::warning("duplicate-box", file, message, "delete the row").at(line));
            }
            Err(error) => findings.push(error.at(line)),
        }
    }
    labels
}

/// Whether `contents` begins like a label file, rather than a list of names, a note or another format's labels.
pub(crate) fn resembles(contents: &str) -> bool {
    // KITTI's calibration files have rows such as `P0: 7.2e+02 ...`.
    let is_row = |row: &str| !row.contains(':') && fields(row).into_iter().filter_map(text::number).count() >= 4;
    rows(contents).next().is_some_and(|(_, row)| is_row(row)) && !benchmarks::begins(contents)
}

/// The class as it is written, and the other fields. A class that is a name may have spaces.
pub(super) fn split(row: &str) -> (String, Vec<&str>) {
    let mut fields = fields(row);
    let words = fields.iter().take_while(|field| text::number(field).is_none()).count();
    let class = fields.drain(..words.max(1).min(fields.len())).collect::<Vec<_>>().join(" ");
    (class, fields)
}

/// A whole number for an x is more likely a track id, which some tools put second.
fn ends_in_score(fields: &[&str]) -> bool {
    let is_id = fields.len() == BOX_FIELDS && text::number(fields[0]).is_some_and(|x| x.fract() == 0.0);
    let is_one_more = fields.len() >= BOX_FIELDS && fields.len() % 2 == 1;
    is_one_more && !is_id && matches!(text::number(fields[fields.len() - 1]), Some(0.0..=1.0))
}

fn class_of(file: &Path, row: &str, written: &str, classes: Option<&ClassList>) -> Result<u32, Finding> {
    let bad_row = |what: String| Finding::error("bad-row", file, format!("{what} in {}", quoted(row)), ROW_FORM);
    let Some(id) = text::number(written) else {
        let unknown = || bad_row(format!("{} is neither a number nor a class's name", quoted(written)));
        return classes.and_then(|classes| classes.by_name(written)).ok_or_else(unknown);
    };
    if id.fract() != 0.0 {
        return Err(bad_row(format!("class {written} is not a whole number")));
    }
    let id = Some(id as u32).filter(|_| (0.0..=f64::from(u32::MAX)).contains(&id));
    let unnamed = || id.filter(|&id| (id as usize) < limits::CLASSES);
    classes.map_or_else(unnamed, |classes| classes.by_id(id?)).ok_or_else(|| {
        let known = classes.map_or_else(|| format!("range, 0 to {}", limits::CLASSES - 1), ClassList::describe_ids);
        let remedy = "add the class to the dataset's names, or correct the row; a list of names counts from 0";
        Finding::error("class-out-of-range", file, format!("class {written} is outside the known {known}"), remedy)
    })
}

/// The label, and the numbers of its box or polygon.
fn parse_row(file: &Path, row: &str, schema: Schema<'_>, has_score: bool) -> Result<(Label, Vec<f64>), Finding> {
    let bad_row = |what: String| Finding::error("bad-row", file, format!("{what} in {}", quoted(row)), ROW_FORM);
    let pieces = row.split(|c: char| c.is_whitespace() || ",;".contains(c)).filter(|field| !field.is_empty());
    limits::check_vertices(pieces.count() / 2).map_err(bad_row)?;
    let (class, fields) = split(row);
    let number =
        |field: &&str| text::number(field).ok_or_else(|| bad_row(format!("{} is not a number", quoted(field))));
    let mut values = fields.iter().map(number).collect::<Result<Vec<_>, _>>()?;
    let (extra, mut ignored) = (values.get(4..).unwrap_or_default(), Parts::default());
    match schema.columns {
        _ if extra.is_empty() => {}
        Columns::Keypoints => {
            ignored = ignored.with(Part::Keypoints, true);
            values.truncate(4);
        }
        Columns::Tracks if extra.len() == 2 => {
            ignored = ignored.with(Part::Score, true).with(Part::TrackId, true);
            values.truncate(4);
        }
        _ if must_be_keypoints(extra) => return Err(undeclared_keypoints(file, row)),
        _ if has_score => {
            ignored = ignored.with(Part::Score, true);
            values.pop();
        }
        _ => {}
    }

    let xyxy = match values[..] {
        [x, y, width, height] => [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0],
        ref points if points.len() >= 6 && points.len() % 2 == 0 => {
            geometry::around(points.as_chunks().0.iter().copied())
        }
        [_, _, _, _, _] => {
            let remedy = "remove the extra column if it is a track id; if it is an angle, write the box's four corners";
            return Err(Finding { remedy: remedy.into(), ..bad_row("there are 6 fields".into()) });
        }
        _ => return Err(bad_row(format!("there are {} fields", values.len() + 1))),
    };
    let class = class_of(file, row, &class, schema.classes)?;
    if values.iter().any(|value| value.abs() > LARGEST_FRACTION) {
        let message =
            format!("{} seems to be in pixels, but YOLO boxes are fractions of the image, 0 to 1", quoted(row));
        return Err(Finding::error("wrong-units", file, message, MAKE_FRACTIONS));
    }
    Ok((Label { ignored, ..Label::new(xyxy, class, 0) }, values))
}

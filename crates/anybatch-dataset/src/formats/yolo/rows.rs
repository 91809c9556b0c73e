//! The rows of a YOLO label file: `class cx cy w h`, or a class and a polygon, in fractions of the image.

use std::collections::HashSet;
use std::path::Path;

use crate::io::text::{self, quoted};
use crate::types::draft::{LARGEST_FRACTION, Label, MAKE_FRACTIONS, WrittenMask};
use crate::types::{Finding, geometry, limits};

const ROW_FORM: &str = "write `class x_centre y_centre width height`, or a class and three or more `x y` points";

/// A class and a box. A polygon or keypoints make a row longer.
const BOX_FIELDS: usize = 5;

/// What the configuration says about rows.
#[derive(Clone, Copy)]
pub(super) struct Schema {
    pub(super) classes: usize,
    /// Keypoints follow each box; without being told, such a row looks like a polygon.
    pub(super) has_keypoints: bool,
    /// Whether a polygon is kept beside its box.
    pub(super) masks: bool,
}

pub(super) fn parse(file: &Path, contents: &str, schema: Schema, findings: &mut Vec<Finding>) -> Vec<Label> {
    let mut labels = Vec::new();
    if let Err(error) = limits::check_objects(file, rows(contents).count()) {
        findings.push(error);
        return labels;
    }
    let mut seen = HashSet::new();
    for (line, row) in rows(contents) {
        match parse_row(file, row, schema) {
            Ok((class, xyxy, values))
                if seen.insert(values.iter().map(|value| value.to_bits()).collect::<Vec<_>>()) =>
            {
                let mask =
                    (schema.masks && values.len() > BOX_FIELDS).then(|| WrittenMask::Fractions(values[1..].into()));
                labels.push(Label { mask, ..Label::new(xyxy, class, line) });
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

/// Whether `contents` begins like a label file, rather than a list of names or a note.
pub(crate) fn resembles(contents: &str) -> bool {
    rows(contents).next().is_some_and(|(_, row)| fields(row).into_iter().filter_map(text::number).count() >= 4)
}

fn rows(contents: &str) -> impl Iterator<Item = (u32, &str)> {
    let uncommented = text::lines(contents).map(|(line, row)| (line, row.split('#').next().unwrap_or(row).trim_end()));
    uncommented.filter(|(_, row)| !row.is_empty())
}

/// A comma is a decimal mark only in a row that has enough fields without it.
fn fields(row: &str) -> Vec<&str> {
    let words = row.split(|c: char| c.is_whitespace() || c == ';').map(|word| word.trim_matches([',', '"']));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    if !row.contains('.') && words.len() > 1
        || words.len() >= BOX_FIELDS && words.iter().all(|word| text::number(word).is_some())
    {
        return words;
    }
    words.iter().flat_map(|word| word.split(',')).map(|field| field.trim_matches('"')).collect()
}

/// Triples of x, y and a visibility of 0, 1 or 2. Without a 2 they could as well be a polygon along the image's edge.
fn are_keypoints(values: &[f64]) -> bool {
    let (triples, rest) = values.as_chunks::<3>();
    rest.is_empty()
        && triples.iter().all(|[.., seen]| [0.0, 1.0, 2.0].contains(seen))
        && triples.iter().any(|[.., seen]| *seen > 1.0)
}

/// The class, the box and all the numbers.
fn parse_row(file: &Path, row: &str, schema: Schema) -> Result<(u32, [f64; 4], Vec<f64>), Finding> {
    let bad_row = |what: String| Finding::error("bad-row", file, format!("{what} in {}", quoted(row)), ROW_FORM);
    let pieces = row.split(|c: char| c.is_whitespace() || ",;".contains(c)).filter(|field| !field.is_empty());
    limits::check_vertices(pieces.count() / 2).map_err(bad_row)?;
    let fields = fields(row);
    let number =
        |field: &&str| text::number(field).ok_or_else(|| bad_row(format!("{} is not a number", quoted(field))));
    let mut values = fields.iter().map(number).collect::<Result<Vec<_>, _>>()?;
    if schema.has_keypoints {
        values.truncate(BOX_FIELDS);
    } else if values.get(BOX_FIELDS..).is_some_and(are_keypoints) {
        let message = format!("{} seems to be a box with keypoints", quoted(row));
        let remedy = "declare `kpt_shape` in a data.yaml; then the box is read and the keypoints are ignored";
        return Err(Finding::error("bad-row", file, message, remedy));
    }

    let xyxy = match values[..] {
        [_, x, y, width, height] => [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0],
        [_, ref points @ ..] if points.len() >= 6 && points.len() % 2 == 0 => {
            geometry::around(points.as_chunks().0.iter().copied())
        }
        _ => return Err(bad_row(format!("there are {} fields", values.len()))),
    };
    let class = values[0];
    if class.fract() != 0.0 {
        return Err(bad_row(format!("class {} is not a whole number", fields[0])));
    }
    if class < 0.0 || class >= schema.classes as f64 {
        let message = format!("class {} is outside the known range, 0 to {}", fields[0], schema.classes.max(1) - 1);
        let remedy = "add the class to the dataset's names, or correct the row; classes count from 0";
        return Err(Finding::error("class-out-of-range", file, message, remedy));
    }
    if values[1..].iter().any(|value| value.abs() > LARGEST_FRACTION) {
        let message =
            format!("{} seems to be in pixels, but YOLO boxes are fractions of the image, 0 to 1", quoted(row));
        return Err(Finding::error("wrong-units", file, message, MAKE_FRACTIONS));
    }
    Ok((class as u32, xyxy, values))
}

//! What the numbers after a row's first five are. One row can seldom tell, so a sample of the dataset decides.

use std::path::Path;

use crate::io::text::{self, quoted};
use crate::types::Finding;

/// A class and a box.
pub(super) const BOX_FIELDS: usize = 5;
const FILES_SAMPLED: usize = 200;
/// How far outside its box a keypoint may lie, as a fraction of the box's side. The same goes for a box and its image.
const MARGIN: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Columns {
    /// A longer row is a polygon.
    Polygons,
    Keypoints,
    /// A box, then perhaps a score, and then a track id, as trackers save them.
    Tracks,
}

/// `Err` is for keypoints, which only the user can declare.
pub(super) fn infer(files: &[&Path]) -> Result<Columns, Finding> {
    let (mut rows, mut first) = (Vec::new(), None);
    for file in files.iter().step_by(files.len().div_ceil(FILES_SAMPLED).max(1)) {
        let start = text::peek(file);
        // The last row of a long file's start may be cut short.
        for (line, row) in text::rows(&start).take(50).filter(|(_, row)| start.len() < 60_000 || !start.ends_with(row))
        {
            let values: Vec<_> = text::fields(row).iter().skip(1).filter_map(|field| text::number(field)).collect();
            if values.len() >= BOX_FIELDS {
                first.get_or_insert_with(|| undeclared_keypoints(file, row).at(line));
                rows.push(values);
            }
        }
    }
    let is_track = |values: &Vec<f64>| matches!(values[4..], [0.0..=1.0, id] if id >= 1.0 && id.fract() == 0.0);
    match first {
        Some(_) if rows.iter().all(is_track) => Ok(Columns::Tracks),
        Some(error) if [2, 3].into_iter().any(|numbers| are_keypoints(&rows, numbers)) => Err(error),
        _ => Ok(Columns::Polygons),
    }
}

pub(super) fn undeclared_keypoints(file: &Path, row: &str) -> Finding {
    let message = format!("{} seems to be a box with keypoints", quoted(row));
    let remedy = "declare `kpt_shape` in a data.yaml, and the box is read without the keypoints; if the rows are \
                  polygons, write `task: segment` there";
    Finding::error("bad-row", file, message, remedy)
}

/// Whether no polygon could have these numbers after its first four: -1 marks an absent keypoint, and 2 a visible one.
pub(super) fn must_be_keypoints(values: &[f64]) -> bool {
    let (triples, rest) = values.as_chunks::<3>();
    values.as_chunks().0.contains(&[-1.0; 2])
        || rest.is_empty()
            && triples.iter().all(|[.., seen]| [0.0, 1.0, 2.0].contains(seen))
            && triples.iter().any(|[.., seen]| *seen > 1.0)
}

/// Each row has a box in its image, with as many points in the box. A small polygon fits that too, since its second
/// point makes a large box around its first. But that point is then in the box, where a true width and height often
/// are not.
fn are_keypoints(rows: &[Vec<f64>], numbers_per_point: usize) -> bool {
    let (mut outside, mut points, mut telling) = (0, 0, 0);
    for row in rows {
        let (&[x, y, width, height], rest) = row.split_first_chunk().expect("a sampled row is longer than a box");
        let is_in_box =
            |[px, py]: [f64; 2]| (px - x).abs() <= width * (0.5 + MARGIN) && (py - y).abs() <= height * (0.5 + MARGIN);
        let is_in_image =
            [(x, width), (y, height)].iter().all(|(at, side)| (at - 0.5).abs() + side / 2.0 <= 0.5 + MARGIN);
        if row.len() != rows[0].len() || !rest.len().is_multiple_of(numbers_per_point) || !is_in_image {
            return false;
        }
        let present = rest.chunks(numbers_per_point).map(|point| [point[0], point[1]]).filter(|[x, y]| x + y > 0.0);
        points += present.clone().count();
        outside += present.filter(|&point| !is_in_box(point)).count();
        telling += usize::from(!is_in_box([width, height]) || must_be_keypoints(rest));
    }
    10 * outside <= points && 10 * telling >= rows.len() && (points > 1 || must_be_keypoints(&rows[0][4..]))
}

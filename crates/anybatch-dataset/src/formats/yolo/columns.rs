//! What the numbers after a row's first five are. One row can seldom tell, so a sample of the dataset decides.

use std::path::Path;

use crate::io::text::{self, quoted};
use crate::types::Finding;

/// A class and a box.
pub(super) const BOX_FIELDS: usize = 5;
/// Whole-body poses have 133 keypoints.
const MOST_POINTS: usize = 210;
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
/// point makes a large box around its first. So some rows must also make no sense as polygons.
fn are_keypoints(rows: &[Vec<f64>], numbers_per_point: usize) -> bool {
    let (mut outside, mut points, mut telling) = (0, 0, 0);
    for row in rows {
        let (&[x, y, width, height], rest) = row.split_first_chunk().expect("a sampled row is longer than a box");
        let is_in_box =
            |[px, py]: [f64; 2]| (px - x).abs() <= width * (0.5 + MARGIN) && (py - y).abs() <= height * (0.5 + MARGIN);
        let is_in_image =
            [(x, width), (y, height)].iter().all(|(at, side)| (at - 0.5).abs() + side / 2.0 <= 0.5 + MARGIN);
        // One number may be left over, for a detector's score.
        let keypoints = rest.chunks_exact(numbers_per_point);
        if row.len() != rows[0].len() || keypoints.remainder().len() > 1 || !is_in_image {
            return false;
        }
        let has_flags = keypoints.clone().all(|point| matches!(point, [_, _, 0.0 | 1.0 | 2.0]));
        let present = keypoints.map(|point| [point[0], point[1]]).filter(|[x, y]| x + y > 0.0);
        points += present.clone().count();
        outside += present.filter(|&point| !is_in_box(point)).count();
        let is_no_polygon = has_flags || must_be_keypoints(rest) || crosses_itself(row.as_chunks().0);
        telling += usize::from(!is_rotated_box(row) && (is_no_polygon || !is_in_box([width, height])));
    }
    10 * outside <= points && 10 * telling >= rows.len() && (points > 1 || must_be_keypoints(&rows[0][4..]))
}

/// Whether it is four corners whose diagonals halve each other.
fn is_rotated_box(row: &[f64]) -> bool {
    row.len() == 8 && (0..2).all(|axis| (row[axis] + row[4 + axis] - row[2 + axis] - row[6 + axis]).abs() < 0.01)
}

/// Outlines are drawn without crossings. Those of very many points are not tested.
fn crosses_itself(ring: &[[f64; 2]]) -> bool {
    let side = |[a, b]: [[f64; 2]; 2], c: [f64; 2]| (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0]);
    let parts = |edge, [c, d]: [[f64; 2]; 2]| side(edge, c) * side(edge, d) < 0.0;
    let edges = || (0..ring.len()).map(|index| [ring[index], ring[(index + 1) % ring.len()]]);
    ring.len() <= MOST_POINTS && edges().any(|one| edges().any(|other| parts(one, other) && parts(other, one)))
}

//! From labels as written to boxes that are ordered, inside the image and have area.

use crate::types::draft::{Draft, Label, Units, WrittenMask};
use crate::types::mask::Shape;
use crate::types::{Finding, Format, Object, Size};

/// The fraction of the image by which a box may leave it unremarked: rounded labels overshoot an edge a little.
pub(crate) const ROUNDING: f64 = 0.001;
/// How many times the area of its box a mask's bounds may cover unremarked.
const LARGEST_MASK_RATIO: f64 = 4.0;
/// Boxes that all end before this many pixels are fractions, some overshooting, unless the image is tiny itself.
const FRACTIONS_END: f64 = 1.5;
const TINY_SIDE: u32 = 16;

/// The objects, and their masks if any has one.
pub(crate) fn repair(
    draft: &Draft,
    format: Format,
    size: Size,
    findings: &mut Vec<Finding>,
) -> (Vec<Object>, Vec<Option<Shape>>) {
    if draft.units == Units::Pixels && format != Format::Tfrecord && are_fractions(&draft.labels, size) {
        let first = &draft.labels[0];
        let message =
            format!("{} is in fractions of the image, but {format} boxes are in pixels", shown(first.xyxy, draft));
        let remedy = "multiply x by the image's width and y by its height";
        findings.push(Finding::error("wrong-units", &draft.source, message, remedy).at(first.line));
        return Default::default();
    }

    let repaired = draft.labels.iter().filter_map(|label| object_of(draft, label, size, findings));
    let (objects, masks): (_, Vec<_>) = repaired.unzip();
    findings.extend(repeated(draft));
    (objects, if masks.iter().any(Option::is_some) { masks } else { Vec::new() })
}

fn object_of(draft: &Draft, label: &Label, size: Size, findings: &mut Vec<Finding>) -> Option<(Object, Option<Shape>)> {
    let limits = [size.width, size.height, size.width, size.height].map(f64::from);
    let written: [f64; 4] = match draft.units {
        Units::Fractions => std::array::from_fn(|i| label.xyxy[i] * limits[i]),
        Units::Pixels => label.xyxy,
    };
    let mut warn = |code, what: String, remedy| {
        let message = format!("{} {what}", shown(written, draft));
        findings.push(Finding::warning(code, &draft.source, message, remedy).at(label.line));
    };
    let [x1, y1, x2, y2] = written;
    let ordered = [x1.min(x2), y1.min(y2), x1.max(x2), y1.max(y2)];
    let clipped: [f64; 4] = std::array::from_fn(|i| ordered[i].clamp(0.0, limits[i]));
    let xyxy @ [left, top, right, bottom] = clipped.map(|side| side as f32);
    if right <= left || bottom <= top {
        warn("box-without-area", format!("has no area in the {size} image and is skipped"), "redraw or delete it");
        return None;
    }
    if x1 > x2 || y1 > y2 {
        warn(
            "corners-swapped",
            "has its corners swapped and is reordered".into(),
            "write the smaller coordinate first",
        );
    }
    if (0..4).any(|i| (clipped[i] - ordered[i]).abs() > ROUNDING * limits[i]) {
        warn("box-clipped", format!("extends outside the {size} image and is clipped"), "keep boxes inside the image");
    }
    let mask = mask_of(draft, label, clipped, size, findings).map_err(|error| findings.push(error)).ok()?;
    let area = label.area.or(mask.as_ref().map(|mask| mask.area() as f32)).unwrap_or((right - left) * (bottom - top));
    Some((Object { xyxy, class: label.class, area, role: label.role }, mask))
}

fn mask_of(
    draft: &Draft,
    label: &Label,
    xyxy: [f64; 4],
    size: Size,
    findings: &mut Vec<Finding>,
) -> Result<Option<Shape>, Finding> {
    let Some(written) = &label.mask else { return Ok(None) };
    let shape = match written {
        WrittenMask::Fractions(ring) => {
            let sides = [size.width, size.height].map(f64::from).into_iter().cycle();
            Shape::of_polygons(&[ring.iter().zip(sides).map(|(fraction, side)| fraction * side).collect::<Vec<_>>()])
        }
        WrittenMask::Pixels(_, Some(stated)) if *stated != size => {
            let message = format!("a mask is for a {stated} image, but {} is {size}", draft.image.display());
            let remedy = "encode the mask at the image's size; an RLE's `size` is height, then width";
            return Err(Finding::error("size-mismatch", &draft.source, message, remedy).at(label.line));
        }
        WrittenMask::Pixels(shape, _) => Some(shape.clone()),
    };
    let Some(shape) = shape else { return Ok(None) };
    let overlaps = |bounds: [f64; 4]| (0..2).all(|axis| bounds[axis] < xyxy[axis + 2] && xyxy[axis] < bounds[axis + 2]);
    // With a pixel all round, so that rounding cannot multiply the area of a tiny box.
    let extent = |[left, top, right, bottom]: [f64; 4]| (right - left + 2.0) * (bottom - top + 2.0);
    let fault = match shape.bounds().filter(|&bounds| overlaps(bounds)) {
        None => Some("does not overlap its mask"),
        Some(bounds) => (extent(bounds) > LARGEST_MASK_RATIO * extent(xyxy)).then_some("is far smaller than its mask"),
    };
    if let Some(fault) = fault {
        let message = format!("{} {fault}", shown(xyxy, draft));
        let remedy = "redraw the mask, in pixels, or delete the object";
        findings.push(Finding::warning("mask-outside-box", &draft.source, message, remedy).at(label.line));
    }
    Ok(Some(shape))
}

/// Exact copies of a box, which are kept as COCO's scoring keeps them. Masks may differ inside one box.
fn repeated(draft: &Draft) -> Vec<Finding> {
    let key = |label: &Label| (label.xyxy.map(f64::to_bits), label.class);
    let mut labels: Vec<_> = draft.labels.iter().collect();
    labels.sort_by_key(|label| key(label));
    let copies = labels.windows(2).filter(|pair| key(pair[0]) == key(pair[1]) && pair[0].mask == pair[1].mask);
    let warning = |label: &Label| {
        let message = format!("{} is a duplicate of another box, and both are kept", shown(label.xyxy, draft));
        Finding::warning("duplicate-box", &draft.source, message, "delete one").at(label.line)
    };
    copies.map(|pair| warning(pair[1])).collect()
}

/// Whether every box of an image lies in about its first pixel, which no one draws on purpose.
fn are_fractions(labels: &[Label], size: Size) -> bool {
    let sides = || labels.iter().flat_map(|label| label.xyxy);
    size.width.min(size.height) >= TINY_SIDE
        && sides().all(|side| side < FRACTIONS_END)
        && sides().any(|side| side.fract() > 0.0)
}

fn shown(xyxy: [f64; 4], draft: &Draft) -> String {
    let [x1, y1, x2, y2] = xyxy.map(|side| ((side * 100.0).round() / 100.0) as f32);
    // A line says little in a file that has all images on one.
    let name = draft.image.file_name().filter(|_| draft.image.file_stem() != draft.source.file_stem());
    let image = name.map(|name| format!(" in {}", name.display())).unwrap_or_default();
    format!("the box from ({x1}, {y1}) to ({x2}, {y2}){image}")
}

//! An annotation's `segmentation`: polygons, or either form of RLE.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::json::Number;
use crate::Size;
use crate::mask::{Shape, rle};
use crate::text::quoted;

/// Far outside any image, and within what the rasteriser's grid counts.
const LARGEST_COORDINATE: f64 = 1e8;

/// A mask as a file has it.
#[derive(Clone, Debug)]
pub struct Segmentation {
    pub shape: Shape,
    /// The size of the image that an RLE is for.
    pub size: Option<Size>,
}

#[derive(Deserialize)]
struct Rle<'a> {
    /// Height, then width.
    size: [Number; 2],
    #[serde(borrow)]
    counts: &'a RawValue,
}

/// `None` for the empty lists that tools which draw only boxes write.
pub(super) fn parse(raw: &RawValue) -> Result<Option<Segmentation>, String> {
    let text = raw.get();
    let malformed = |_| format!("{} is neither polygons nor RLE", quoted(text));
    if text.starts_with('{') && text.contains('"') {
        let Rle { size: [height, width], counts } = serde_json::from_str(text).map_err(malformed)?;
        let counts = match serde_json::from_str::<String>(counts.get()) {
            Ok(compressed) => rle::expand(&compressed)?,
            Err(_) => serde_json::from_str(counts.get())
                .map_err(|_| format!("`counts` is {}, and not whole numbers from 0", quoted(counts.get())))?,
        };
        let size = Size::new(width.0 as u32, height.0 as u32);
        return Ok(Some(Segmentation { shape: Shape::of_runs(&rle::decode(&counts, size)?), size: Some(size) }));
    }
    if !text.contains(char::is_alphanumeric) {
        return Ok(None);
    }
    // A lone polygon is sometimes written without the outer list.
    let rings =
        serde_json::from_str::<Vec<Vec<Number>>>(text).or_else(|_| serde_json::from_str(text).map(|ring| vec![ring]));
    let numbers = |ring: Vec<Number>| ring.into_iter().map(|number| number.0).collect::<Vec<_>>();
    let rings: Vec<_> = rings.map_err(malformed)?.into_iter().map(numbers).collect();
    if let Some(ring) = rings.iter().find(|ring| ring.len() % 2 == 1) {
        return Err(format!("a polygon has {} numbers, which are not pairs of x and y", ring.len()));
    }
    if let Some(far) = rings.iter().flatten().find(|coordinate| coordinate.abs() > LARGEST_COORDINATE) {
        return Err(format!("a polygon has the coordinate {far:e}"));
    }
    Ok(Shape::of_polygons(&rings).map(|shape| Segmentation { shape, size: None }))
}

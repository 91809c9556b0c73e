//! An annotation's `segmentation`: polygons, or either form of RLE.

use std::sync::atomic::{AtomicU64, Ordering};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::json::Number;
use crate::io::text::quoted;
use crate::types::mask::{Shape, rle};
use crate::types::{Size, limits};

/// A mask as a file has it.
#[derive(Clone, Debug)]
pub struct Segmentation {
    pub shape: Shape,
    /// The size of the image that an RLE is for.
    pub size: Option<Size>,
    /// Whether one of its polygons had under three points, and was left out.
    pub(crate) has_short_ring: bool,
}

#[derive(Deserialize)]
struct Rle<'a> {
    /// Height, then width.
    size: [Number; 2],
    #[serde(borrow)]
    counts: &'a RawValue,
}

/// `None` for the empty lists that tools which draw only boxes write. RLE is paid for from `spans_left`.
pub(super) fn parse(raw: &RawValue, spans_left: &AtomicU64) -> Result<Option<Segmentation>, String> {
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
        let spans = counts.iter().skip(1).step_by(2).map(|inside| inside / u64::from(size.height.max(1)));
        let spans = spans.fold(0, u64::saturating_add).min(size.width.min(limits::LONGEST_MASK_SIDE).into());
        spans_left
            .try_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(spans))
            .map_err(|_| format!("the file's masks exceed the limit of {} columns", limits::SPANS_PER_FILE))?;
        return Ok(Some(Segmentation {
            shape: Shape::of_runs(&rle::decode(&counts, size)?),
            size: Some(size),
            has_short_ring: false,
        }));
    }
    if !text.contains(char::is_alphanumeric) {
        return Ok(None);
    }
    limits::check_vertices(memchr::memchr_iter(b',', text.as_bytes()).count() / 2)?;
    // A lone polygon is sometimes written without the outer list.
    let rings =
        serde_json::from_str::<Vec<Vec<Number>>>(text).or_else(|_| serde_json::from_str(text).map(|ring| vec![ring]));
    let numbers = |ring: Vec<Number>| ring.into_iter().map(|number| number.0).collect::<Vec<_>>();
    let rings: Vec<_> = rings.map_err(malformed)?.into_iter().map(numbers).collect();
    let has_short_ring = rings.iter().any(|ring| (1..6).contains(&ring.len()));
    Ok(Shape::of_written(&rings)?.map(|shape| Segmentation { shape, size: None, has_short_ring }))
}

//! Classes whose objects are too small in the model's input, and what would help.

use anybatch_dataset::{Role, Sample, Size, printable};
use anybatch_metrics::{LEARNABLE_SIDE, Resizing, Sizes, shorter_side};

/// The usual input of a detector.
const SUGGESTED_TILE: u32 = 640;

/// For each class. `scale` leads from a file's pixels to the model's.
pub(crate) fn by_class<'a>(
    samples: impl Iterator<Item = Sample<'a>>,
    classes: usize,
    scale: impl Fn(Size) -> f64,
) -> Vec<Option<Sizes>> {
    let mut sides = vec![Vec::new(); classes];
    for Sample { size, objects, .. } in samples {
        let resizing = Resizing { long_side: size.width.max(size.height), scale: scale(size) as f32 };
        for object in objects.iter().filter(|object| object.role != Role::Ignored) {
            sides[object.class as usize].push((shorter_side(object.xyxy), resizing));
        }
    }
    sides.iter().map(|sides| Sizes::of(sides)).collect()
}

/// A sentence without its capital. There is none where the files' own pixels are too few, since then no size helps.
pub(crate) fn advice(classes: &[String], sizes: &[Option<Sizes>], is_tiled: bool) -> Option<String> {
    let sized = classes.iter().zip(sizes).filter_map(|(name, sizes)| Some((name, (*sizes)?)));
    let (name, sizes) =
        sized.filter(|(_, own)| own.are_too_small() && own.are_shrunk()).max_by_key(|(_, own)| own.imgsz)?;
    let tiles = if !is_tiled && sizes.imgsz > 2 * SUGGESTED_TILE {
        format!(", or in less memory with --tile {SUGGESTED_TILE}")
    } else {
        String::new()
    };
    Some(format!(
        "the median `{}` is {:.1} px in the model's input, and a detector needs about {LEARNABLE_SIDE}. Train with --imgsz {}{tiles}",
        printable(name),
        sizes.median_resized_side,
        sizes.imgsz
    ))
}

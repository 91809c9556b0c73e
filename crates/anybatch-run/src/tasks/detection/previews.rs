//! Images with their labels or their predictions, for the report.

use anybatch_dataset::{Size, counted};
use anybatch_media::colour_of;
use anybatch_report::{Figure, Outline, Thumbnail};

use crate::backend::{Annotations, Prediction};
use crate::tasks::Shown;

/// Evaluation keeps far less likely boxes, for the tail of the precision curve.
const LEAST_SCORE: f32 = anybatch_metrics::DEFAULT_CONF as f32;

/// With the size of the image that it shows.
fn thumbnail(Shown { images, index, .. }: Shown<'_>) -> (Thumbnail, Size) {
    let size = images.sizes[index];
    (Thumbnail::of(images.pixels_of(index), [size.width, size.height]), size)
}

pub(super) fn labelled(shown: Shown<'_>) -> Figure {
    let Annotations { boxes, labels, masks } = &shown.images.annotations[shown.index];
    let (mut picture, size) = thumbnail(shown);
    let [width, height] = picture.size();
    for (mask, &class) in masks.iter().zip(labels).filter_map(|(mask, class)| Some((mask.as_ref()?, class))) {
        let mut rows = vec![0; (width * height) as usize];
        mask.cut([0.0, 0.0, size.width.into(), size.height.into()], Size::new(width, height), &mut rows);
        let covered = (0..).zip(rows).filter(|(_, is_set)| *is_set != 0).map(|(at, _)| [at % width, at / width]);
        picture.tint(covered, colour_of(class));
    }
    let outlines = boxes.iter().zip(labels).map(|(&xyxy, &class)| Outline {
        xyxy,
        name: shown.classes[class as usize].clone(),
        colour: colour_of(class),
        is_dashed: false,
    });
    picture.into_figure(format!("{}: {}", shown.name(), counted(boxes.len(), "label")), outlines.collect())
}

pub(super) fn predicted(shown: Shown<'_>, prediction: &Prediction) -> Figure {
    let (mut picture, size) = thumbnail(shown);
    let [width, height] = picture.size();
    let scale = width as f32 / size.width as f32;
    let likely = || prediction.detections.iter().take_while(|found| found.score >= LEAST_SCORE);
    for (found, mask) in likely().zip(&prediction.masks) {
        let runs = mask.paste(|xyxy| xyxy.map(|edge| edge * scale), Size::new(width, height));
        let covered = runs.spans().iter().flat_map(|span| (span.top..span.bottom).map(|y| [span.x, y]));
        picture.tint(covered, colour_of(found.class));
    }
    let outlines: Vec<_> = likely()
        .map(|found| Outline {
            xyxy: found.xyxy,
            name: format!("{} {:.2}", shown.classes[found.class as usize], found.score),
            colour: colour_of(found.class),
            is_dashed: false,
        })
        .collect();
    let caption = format!("{} with a score of {LEAST_SCORE} or more", counted(outlines.len(), "prediction"));
    picture.into_figure(caption, outlines)
}

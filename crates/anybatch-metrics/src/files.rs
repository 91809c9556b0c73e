//! Scoring a COCO results file against a ground-truth file.

use std::path::Path;

use anybatch_dataset::coco::{Annotation, Truth};
use anybatch_dataset::{Finding, Refusal, Role, Size};

use crate::matching::{Candidate, Region, Target};
use crate::{Evaluator, Statistics};

/// The class names and scores, of masks if `masks` and else of boxes. Boxes are taken as written, in `f64` and
/// unrepaired, and no image file is opened.
pub fn score_files(truth_file: &Path, results_file: &Path, masks: bool) -> Result<(Vec<String>, Statistics), Refusal> {
    let truth = Truth::read(truth_file, masks)?;
    let results = truth.read_results(results_file)?;
    let mut images = vec![(Vec::new(), Vec::new()); truth.images.len()];
    truth.annotations.iter().for_each(|object| images[object.image as usize].0.push(object));
    for result in &results {
        images[result.image as usize].1.push(result);
    }

    // Ranking the scores keeps apart those that differ only in `f64`.
    let score_of = |result: &Annotation| result.score.unwrap_or_default();
    let mut scores: Vec<f64> = results.iter().map(score_of).collect();
    scores.sort_unstable_by(|a, b| b.total_cmp(a));

    // pycocotools ranks equal scores by image id. File names give that order on COCO itself, whatever the ids become.
    let mut named: Vec<_> = truth.images.iter().zip(images).collect();
    named.sort_by_key(|(image, _)| &image.file_name);
    let mut evaluator = Evaluator::new(truth.classes.len());
    for (image, (objects, results)) in named {
        let size = image.size.or_else(|| objects.iter().chain(&results).find_map(|each| each.mask.as_ref()?.size));
        let region =
            |file, each: &Annotation| if masks { mask_of(file, each, size) } else { Ok(Region::Box(each.xywh)) };
        let target = |object: &&Annotation| {
            let (region, role) =
                (region(truth_file, object)?, if object.is_crowd { Role::Crowd } else { Role::Ordinary });
            Ok(Target { area: object.area.unwrap_or(region.area()), region, class: object.class, role })
        };
        let candidate = |result: &&Annotation| {
            let (region, rank) =
                (region(results_file, result)?, scores.partition_point(|&score| score > score_of(result)));
            // pycocotools sizes a result by its box if it has one, even when it scores the mask.
            let area = if result.states_box { result.xywh[2] * result.xywh[3] } else { region.area() };
            Ok(Candidate { region, area, rank: rank as u32, class: result.class })
        };
        let targets = objects.iter().map(target).collect::<Result<_, Finding>>()?;
        evaluator.add_image(targets, results.iter().map(candidate).collect::<Result<_, Finding>>()?);
    }
    Ok((truth.classes, evaluator.finish()))
}

fn mask_of(file: &Path, annotation: &Annotation, image: Option<Size>) -> Result<Region, Finding> {
    let error = |code, message: String, remedy| Finding::error(code, file, message, remedy).at(annotation.line);
    let lacking =
        || error("bad-mask", "an annotation has no `segmentation`".into(), "add it, or score boxes without --masks");
    let mask = annotation.mask.as_ref().ok_or_else(lacking)?;
    let image = image.ok_or_else(|| {
        error("bad-mask", "a polygon's image has no size".into(), "give the ground truth's images `width` and `height`")
    })?;
    match mask.size.filter(|&size| size != image) {
        Some(size) => {
            let message = format!("a mask is for a {size} image, but its image is {image}");
            Err(error("size-mismatch", message, "encode it at the original image's size"))
        }
        None => Ok(Region::of_runs(mask.shape.runs(image))),
    }
}

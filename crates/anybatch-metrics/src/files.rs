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
    let objects_by_image = by_image(&truth.annotations, truth.images.len());
    let results_by_image = by_image(&results, truth.images.len());

    // Ranking the scores keeps apart those that differ only in `f64`.
    let score_of = |result: &Annotation| result.score.unwrap_or_default();
    let mut scores: Vec<f64> = results.iter().map(score_of).collect();
    scores.sort_unstable_by(|a, b| b.total_cmp(a));

    // pycocotools ranks equal scores by image id. File names give that order on COCO itself, whatever the ids become.
    let mut order: Vec<usize> = (0..truth.images.len()).collect();
    order.sort_by_key(|&image| &truth.images[image].file_name);
    let mut evaluator = Evaluator::new(truth.classes.len());
    for image in order {
        let (objects, results) = (&objects_by_image[image], &results_by_image[image]);
        let size_of_a_mask = || objects.iter().chain(results).find_map(|each| each.mask.as_ref()?.size);
        let size = truth.images[image].size.or_else(size_of_a_mask);
        let region =
            |file, each: &Annotation| if masks { mask_of(file, each, size) } else { Ok(Region::Box(each.xywh)) };
        let target = |object: &&Annotation| {
            let region = region(truth_file, object)?;
            let role = match (object.is_of_any_class, object.is_crowd) {
                (true, _) => Role::Ignored,
                (_, true) => Role::Crowd,
                _ => Role::Ordinary,
            };
            Ok(Target { area: object.area.unwrap_or(region.area()), region, class: object.class, role })
        };
        let candidate = |result: &&Annotation| {
            let region = region(results_file, result)?;
            let rank = scores.partition_point(|&score| score > score_of(result));
            // pycocotools sizes a result by its box if it has one, even when it scores the mask.
            let area = if result.states_box { result.xywh[2] * result.xywh[3] } else { region.area() };
            Ok(Candidate { region, area, rank: rank as u32, class: result.class })
        };
        let targets = objects.iter().map(target).collect::<Result<_, Finding>>()?;
        evaluator.add_image(targets, results.iter().map(candidate).collect::<Result<_, Finding>>()?);
    }
    Ok((truth.classes, evaluator.finish()))
}

fn by_image(annotations: &[Annotation], images: usize) -> Vec<Vec<&Annotation>> {
    let mut groups = vec![Vec::new(); images];
    for annotation in annotations {
        groups[annotation.image as usize].push(annotation);
    }
    groups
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
            Err(error("size-mismatch", message, "encode the mask at the original image's size"))
        }
        None => Ok(Region::of_runs(mask.shape.runs(image))),
    }
}

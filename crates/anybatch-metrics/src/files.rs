//! Scoring a COCO results file against a ground-truth file.

use std::path::Path;

use anybatch_dataset::coco::{Annotation, Truth};
use anybatch_dataset::{Refusal, Role};

use crate::matching::{Candidate, Target};
use crate::{BoxEvaluator, BoxScores};

/// The class names and scores. Boxes are taken as written, in `f64` and unrepaired, and no image file is opened.
pub fn score_files(truth: &Path, results: &Path) -> Result<(Vec<String>, BoxScores), Refusal> {
    let truth = Truth::read(truth)?;
    let results = truth.read_results(results)?;

    let mut images = vec![(Vec::new(), Vec::new()); truth.images.len()];
    for &Annotation { image, class, xywh, area, is_crowd, .. } in &truth.annotations {
        let role = if is_crowd { Role::Crowd } else { Role::Ordinary };
        images[image as usize].0.push(Target { xywh, area: area.unwrap_or(xywh[2] * xywh[3]), class, role });
    }
    // Ranking the scores keeps apart those that differ only in `f64`.
    let score_of = |result: &Annotation| result.score.unwrap_or_default();
    let mut scores: Vec<f64> = results.iter().map(score_of).collect();
    scores.sort_unstable_by(|a, b| b.total_cmp(a));
    for result in results {
        let rank = scores.partition_point(|&score| score > score_of(&result)) as u32;
        images[result.image as usize].1.push(Candidate { xywh: result.xywh, rank, class: result.class });
    }

    // pycocotools ranks equal scores by image id. File names give that order on COCO itself, whatever the ids become.
    let mut named: Vec<_> = truth.images.iter().map(|image| &image.file_name).zip(images).collect();
    named.sort_by_key(|(name, _)| *name);
    let mut evaluator = BoxEvaluator::new(truth.classes.len());
    for (_, (targets, candidates)) in named {
        evaluator.add_image(targets, candidates);
    }
    Ok((truth.classes, evaluator.finish()))
}

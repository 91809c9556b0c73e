//! Images with more objects than a model keeps, or than COCO's statistics score.

use std::path::Path;

use anybatch_dataset::{Finding, Split, counted};
use anybatch_metrics::{COCO_MAX_SCORED, Density, Excess};
use anybatch_recipe::{Choices, Eval, MOST_DETECTIONS};

use crate::events::{Event, Observer};

/// A limit with room for an image's objects, and for as many wrong detections.
fn enough(excess: Excess) -> usize {
    (2 * excess.most).next_multiple_of(100).min(MOST_DETECTIONS)
}

fn describe(Excess { images, most }: Excess, limit: usize, what: &str) -> String {
    let verb = if images == 1 { "has" } else { "have" };
    format!("{} {verb} more than {limit} {what}, up to {most}", counted(images, "image"))
}

fn unscored(excess: Excess, limit: usize) -> String {
    let images = describe(excess, limit, "objects of one class");
    format!("{images}, and only the best {limit} detections of a class are scored, so AP cannot reach 1")
}

fn unkept(excess: Excess, limit: usize) -> String {
    format!("{}, and the model keeps only {limit} detections, so AP cannot reach 1", describe(excess, limit, "objects"))
}

/// For `check`.
pub(super) fn finding(data: &Path, name: &str, split: &Split) -> Option<Finding> {
    let excess = Density::of(split).over_in_a_class(COCO_MAX_SCORED)?;
    let remedy =
        format!("evaluate with --max-det {}; a new run chooses its best weights without the limit", enough(excess));
    Some(Finding::warning("dense-images", data, format!("in {name}, {}", unscored(excess, COCO_MAX_SCORED)), remedy))
}

/// For `eval`. A file of results has no `max_det`.
pub(crate) fn warn_in_eval(density: &Density, max_scored: usize, max_det: Option<usize>, observer: &dyn Observer) {
    let by_model = max_det.and_then(|limit| density.over_in_all(limit).map(|own| (own, unkept(own, limit))));
    let by_scores = density.over_in_a_class(max_scored).map(|own| (own, unscored(own, max_scored)));
    let limit = by_model.iter().chain(&by_scores).map(|(excess, _)| enough(*excess)).max();
    if let Some(((_, message), limit)) = by_scores.or(by_model).zip(limit) {
        observer.on(Event::Warning(&format!("{message}; to lift the limit, pass --max-det {limit}")));
    }
}

/// Lifts the limits that the user has not chosen, as far as choosing the best weights needs. A run that is `resumed`
/// keeps its own, since its earlier scores were under them.
pub(crate) fn adapt(eval: &mut Eval, val: &Split, choices: &Choices, resumed: Option<Eval>, observer: &dyn Observer) {
    let density = Density::of(val);
    if let Some(excess) = density.over_in_all(eval.max_det).filter(|_| !choices.has("eval.max_det")) {
        let usual = std::mem::replace(&mut eval.max_det, resumed.map_or(enough(excess), |own| own.max_det));
        if eval.max_det != usual {
            let images = describe(excess, usual, "objects");
            observer.on(Event::Fact("note", &format!("in val, {images}, so `eval.max_det` is {}", eval.max_det)));
        }
    }
    if let Some(excess) = density.over_in_all(eval.max_det) {
        let (message, limit) = (unkept(excess, eval.max_det), enough(excess));
        observer.on(Event::Warning(&format!("in val, {message}; a new run can take --set eval.max_det={limit}")));
    }
    let Some(excess) = density.over_in_a_class(eval.max_scored) else { return };
    if !choices.has("eval.best_uncapped") {
        eval.best_uncapped = resumed.is_none_or(|own| own.best_uncapped);
    }
    let best = if eval.best_uncapped { ". `uncapped AP` has no such limit, and chooses the best weights" } else { "" };
    observer.on(Event::Warning(&format!(
        "in val, {}{best}. To lift the limit for every score, start the run with --set eval.max_scored={}",
        unscored(excess, eval.max_scored),
        enough(excess)
    )));
}

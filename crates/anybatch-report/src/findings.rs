//! The answers to what a user asks after a run, in plain sentences.

use std::cmp::Reverse;

use anybatch_dataset::counted;
use anybatch_metrics::{ClassDiagnosis, Confusion, Diagnosis, ErrorKind, LEARNABLE_SIDE, Sizes};

use crate::diagnosis::{Diagnosed, describe};
use crate::history::History;

const MOST_NAMED: usize = 3;
/// Beside the weakest class, those are explained whose recall is under this.
const WEAK_RECALL: f64 = 0.5;
/// Below these counts of a class's objects, training and scoring are unreliable.
const FEW_TRAINED: u64 = 100;
const FEW_SCORED: u64 = 30;
/// A class with fewer objects than this is weak by chance, so others are explained first.
const HANDFUL: u64 = 5;
/// A confusion is worth a sentence from one object in this many.
const RARE_CONFUSION: u64 = 50;
const FEW_IMAGES: usize = 30;
const OTHER_THRESHOLD: f64 = 0.02;
/// A loss has changed once it has moved by this share of itself.
const CLEAR_CHANGE: f64 = 0.05;

#[derive(Clone, Debug)]
pub struct Finding {
    pub heading: &'static str,
    pub text: String,
}

impl History {
    pub(crate) fn overfitting(&self) -> Finding {
        Finding { heading: "Overfitting", text: self.overfitting_text() }
    }

    fn overfitting_text(&self) -> String {
        // YOLO's loss is tiny until the model finds something, so the first evaluations say nothing.
        let best = self.best.as_ref().map_or(0.0, |best| best.metric);
        let first = self.merit.points().iter().position(|[_, merit]| *merit >= best / 2.0).unwrap_or(0);
        let [validation, training] =
            [&self.val_loss, &self.loss_between_evaluations].map(|own| own.points().split_off(first));
        if best <= 0.0 {
            return "It is too early to tell, since the score is still 0.".into();
        } else if validation.len() < 3 {
            return "It is too early to tell. That takes three evaluations with a validation loss, once the score has reached half of its best.".into();
        }
        let lowest = (0..validation.len()).min_by(|&one, &other| validation[one][1].total_cmp(&validation[other][1]));
        let (lowest, last) = (lowest.unwrap_or(0), validation.len() - 1);
        let ([step, low], now) = (validation[lowest], validation[last][1]);
        let is_above = |one: f64, other: f64| one > other + CLEAR_CHANGE * other.abs();
        if !is_above(now, low) {
            let [since, earlier] = validation[last * 2 / 3];
            return if is_above(earlier, now) {
                format!(
                    "No. The validation loss is still falling: from {earlier:.3} at step {since:.0} to {now:.3}. A longer run may score higher."
                )
            } else {
                format!("No. The validation loss has levelled off at {now:.3}, and is not rising.")
            };
        }
        let rise = format!("The validation loss was lowest at step {step:.0}, at {low:.3}, and has risen to {now:.3}.");
        let (then, since) = (training[lowest][1], training[last][1]);
        if since >= then {
            return format!(
                "No, but training is unstable. {rise} The training loss rose too. Try a lower learning rate."
            );
        }
        let fall = format!("Meanwhile the training loss fell from {then:.3} to {since:.3}.");
        match self.best.as_ref().filter(|best| best.step as f64 >= validation[last][0]) {
            Some(_) => format!("It may be starting. {rise} {fall} But the latest score is still the best."),
            None => format!("Yes. {rise} {fall} Use the best weights. More data or more augmentation would help."),
        }
    }
}

fn why_missed(own: &ClassDiagnosis) -> String {
    let misses = own.misses;
    let mut reasons = [
        (misses.undetected, "not detected"),
        (misses.low_confidence, "detected with too low a confidence"),
        (misses.wrong_class, "given another class"),
        (misses.wrong_location, "given a box that fits badly"),
    ];
    reasons.sort_by_key(|&(count, _)| Reverse(count));
    let reason = |&(count, what): &(u64, &str)| format!("{count} {} {what}", if count == 1 { "is" } else { "are" });
    format!(" {}.", reasons.iter().filter(|own| own.0 > 0).map(reason).collect::<Vec<_>>().join(", "))
}

impl Diagnosed<'_> {
    /// A class's best threshold and F1, if the best for all classes is clearly another.
    fn other_threshold(&self, class: usize) -> Option<(f64, f64)> {
        let best = self.diagnosis.classes[class].curves.as_ref()?.best;
        best.filter(|(conf, _)| (conf - self.diagnosis.best_conf().unwrap_or(0.0)).abs() >= OTHER_THRESHOLD)
    }

    fn threshold(&self) -> String {
        let Diagnosis { conf, rates, curves, .. } = self.diagnosis;
        let Some((best, f1)) = curves.as_ref().and_then(|curves| curves.best) else {
            return "No threshold is of use, since no object is found at any confidence.".into();
        };
        let commonest = (0..self.classes.len()).max_by_key(|&class| self.diagnosis.classes[class].objects);
        let own = commonest
            .filter(|_| self.weakest_first().len() > 1)
            .and_then(|class| Some((class, self.other_threshold(class)?.0)));
        let own = own.map(|(class, conf)| {
            format!(" For the most common class alone, `{}`, the best is {conf}.", self.classes[class])
        });
        let own = own.unwrap_or_default();
        let percent = |rate: f64| format!("{:.0}%", 100.0 * rate);
        let at = match rates.precision.zip(rates.recall).filter(|_| (conf - best).abs() < f64::EPSILON) {
            Some((precision, recall)) => format!(
                " Then {} of the detections are right and {} of the objects are found, as a mean over the classes.",
                percent(precision),
                percent(recall)
            ),
            None => String::new(),
        };
        let images = self.diagnosis.images;
        let doubt = if images < FEW_IMAGES {
            format!(" With only {}, this is a rough guide.", counted(images, "image"))
        } else {
            String::new()
        };
        format!("On images like these, deploy with --conf {best}. It gives the highest F1, {f1:.3}.{at}{own}{doubt}")
    }

    fn confused(&self) -> String {
        let pair =
            |&Confusion { truth, predicted, count }: &Confusion| Some((count, truth? as usize, predicted? as usize));
        let mut pairs: Vec<_> = self.diagnosis.confusion.iter().filter_map(pair).filter(|own| own.1 != own.2).collect();
        let has_any = !pairs.is_empty();
        pairs.retain(|&(count, truth, _)| count * RARE_CONFUSION >= self.diagnosis.classes[truth].objects);
        pairs.sort_by_key(|&(count, ..)| Reverse(count));
        let sentences = pairs.iter().take(MOST_NAMED).map(|&(count, truth, predicted)| {
            let (objects, truth, predicted) =
                (self.diagnosis.classes[truth].objects, &self.classes[truth], &self.classes[predicted]);
            format!("`{truth}` is taken for `{predicted}` in {count} of {objects} cases.")
        });
        let sentences = sentences.collect::<Vec<_>>().join(" ");
        match (pairs.is_empty(), has_any) {
            (true, false) => "No object is given another class.".into(),
            (true, true) => "No two classes are often confused.".into(),
            (false, _) => sentences,
        }
    }

    fn weak_class(&self, class: usize) -> String {
        let own = &self.diagnosis.classes[class];
        let mut parts =
            vec![format!("`{}`: {} of {} found.", self.classes[class], own.hits, own.objects), why_missed(own)];
        if let Some(sizes) = own.sizes.filter(Sizes::are_too_small) {
            parts.push(format!(
                " These objects are too small: the median is {:.1} px across in the model's input, and a detector needs \
                 about {LEARNABLE_SIDE}.",
                sizes.median_resized_side
            ));
            if sizes.are_shrunk() {
                let tiles = if self.is_tiled { "" } else { ", or tiles" };
                parts.push(format!(
                    " In the files it is {:.1} px, so this class needs --imgsz {}{tiles}.",
                    sizes.median_side, sizes.imgsz
                ));
            }
        }
        let best = self.other_threshold(class);
        if let Some((conf, f1)) = best
            .filter(|(conf, _)| *conf < self.diagnosis.conf && 2 * own.misses.low_confidence > own.objects - own.hits)
        {
            parts.push(format!(" Its own best threshold is {conf}, for an F1 of {f1:.3}."));
        }
        if let Some(count) = self.trained_objects.map(|counts| counts[class]).filter(|&count| count < FEW_TRAINED) {
            parts.push(format!(" The training images have only {} of this class.", counted(count as usize, "object")));
        }
        parts.extend((own.objects < FEW_SCORED).then(|| " With so few objects, its scores are uncertain.".into()));
        parts.concat()
    }

    fn costliest(&self) -> Option<String> {
        let worst = self.diagnosis.errors.iter().max_by(|one, other| one.cost.total_cmp(&other.cost))?;
        let remedy = match worst.kind {
            ErrorKind::Class => "Check that the classes are labelled consistently, and add images of the rare ones.",
            ErrorKind::Location | ErrorKind::Both => "A longer run, a larger --imgsz or tighter labels may help.",
            ErrorKind::Duplicate => "A lower IoU threshold for NMS may help.",
            ErrorKind::Background => "Look for missing labels, and add images without objects.",
            ErrorKind::Missed => "A longer run or a larger --imgsz may help.",
        };
        let (name, cost) = (describe(worst.kind).0.to_lowercase(), worst.cost);
        (cost >= 0.001).then(|| format!("The kind \"{name}\" costs the most: {cost:.3} of AP50. {remedy}"))
    }

    pub fn findings(&self) -> Vec<Finding> {
        let Diagnosis { classes, curves, worst_images, unlabelled: (_, unlabelled), .. } = self.diagnosis;
        if curves.is_none() {
            return vec![Finding { heading: "Scores", text: "The images have no object to find.".into() }];
        }
        let mut findings = vec![("Threshold", self.threshold())];
        findings.extend((classes.len() > 1).then(|| ("Confusion", self.confused())));
        let recall = |class: usize| classes[class].rates.recall.unwrap_or(1.0);
        let mut weakest = self.weakest_first();
        weakest.sort_by_key(|&class| classes[class].objects < HANDFUL);
        let incomplete = weakest.into_iter().filter(|&class| recall(class) < 1.0).enumerate();
        let weak = incomplete.filter(|&(place, class)| place == 0 || recall(class) < WEAK_RECALL).take(MOST_NAMED);
        findings.extend(weak.map(|(_, class)| ("Misses", self.weak_class(class))));
        findings.extend(self.costliest().map(|text| ("Errors", text)));
        let worst = self.worst_names.iter().zip(worst_images).take(MOST_NAMED);
        let worst: Vec<_> = worst.map(|(name, own)| format!("{name} has {}.", counted(own.errors, "error"))).collect();
        findings.extend((!worst.is_empty()).then(|| ("Worst images", worst.join(" "))));
        let labels = format!("Labels may be missing: {} near no label.", counted(*unlabelled, "confident detection"));
        findings.extend((*unlabelled > 0).then_some(("Labels", labels)));
        findings.into_iter().map(|(heading, text)| Finding { heading, text }).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each evaluation's training loss, validation loss and AP.
    fn verdict(evaluations: &[[f64; 3]]) -> String {
        let mut history = History::default();
        for (step, [loss, val_loss, ap]) in (1..).zip(evaluations) {
            history.add(&json!({"step": step, "loss": loss}));
            history.add(&json!({"step": step, "eval": {"box_ap": ap}, "val_loss": val_loss}));
        }
        history.overfitting().text
    }

    #[test]
    fn overfitting_is_a_rising_validation_loss_under_a_falling_training_loss() {
        let after = |last| verdict(&[[12.0, 0.1, 0.0], [9.0, 9.0, 0.3], [5.0, 6.0, 0.4], last]);
        assert!(after([3.0, 7.0, 0.3]).starts_with("Yes. The validation loss was lowest at step 3, at 6.000"));
        assert!(after([3.0, 7.0, 0.5]).starts_with("It may be starting"));
        assert!(after([6.0, 7.0, 0.3]).contains("unstable"));
        assert!(after([3.0, 4.0, 0.5]).contains("still falling"));
        assert!(after([3.0, 6.1, 0.3]).contains("levelled off"));
        assert!(verdict(&[[9.0, 9.0, 0.1], [5.0, 12.0, 0.0]]).contains("three evaluations"));
    }
}

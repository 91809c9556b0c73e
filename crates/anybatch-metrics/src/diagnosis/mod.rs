//! What a detector gets wrong, and at which confidence threshold it is best. Boxes are matched at an IoU of 0.5.
//!
//! Greedy matching takes the best score first, so a detection's verdict does not depend on the threshold. `judging`
//! gives the verdicts as images arrive, `ranking` sweeps the thresholds, and `review` counts at the chosen one.

mod judging;
mod ranking;
mod review;

use anybatch_dataset::Object;
use serde::{Deserialize, Serialize};

use self::judging::{Image, Judged, Label};
pub use self::ranking::{Curves, THRESHOLD_STEPS};
pub use self::review::{Confusion, Mark, Misses, Outcome, SizeRecall, Unlabelled, WorstImage};
use crate::matching::{Candidate, Target};
use crate::sizes::{Resizing, Sizes, shorter_side};
use crate::{DEFAULT_CONF, Detection};

/// TIDE's kinds of error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ErrorKind {
    /// On an object of another class.
    Class,
    /// Near an object of its class, with too low an IoU.
    Location,
    /// Near an object of another class.
    Both,
    /// On an object that a better detection has found.
    Duplicate,
    /// Near no object.
    Background,
    /// An object that no detection finds, and that no class or location error is about.
    Missed,
}

impl ErrorKind {
    pub const ALL: [Self; 6] =
        [Self::Class, Self::Location, Self::Both, Self::Duplicate, Self::Background, Self::Missed];

    pub fn name(self) -> &'static str {
        ["class", "location", "both", "duplicate", "background", "missed"][self as usize]
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Errors {
    pub kind: ErrorKind,
    /// At the threshold.
    pub count: u64,
    /// What AP50 would gain if this kind alone were corrected, at every confidence.
    pub cost: f64,
}

/// Of one class, or the mean over the classes that have objects. `None` is a division by zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rates {
    pub precision: Option<f64>,
    pub recall: Option<f64>,
    pub f1: Option<f64>,
}

impl Rates {
    fn of(hits: u64, detections: u64, objects: u64) -> Self {
        let share = |part: u64, whole: u64| (whole > 0).then(|| part as f64 / whole as f64);
        let f1 = share(2 * hits, detections + objects).filter(|_| objects > 0);
        Self { precision: share(hits, detections), recall: share(hits, objects), f1 }
    }
}

/// Sums of classes' rates, with how many classes had each.
#[derive(Clone, Copy, Default)]
struct MeanRates([(f64, u32); 3]);

impl MeanRates {
    fn add(&mut self, Rates { precision, recall, f1 }: Rates) {
        for ((sum, count), rate) in self.0.iter_mut().zip([precision, recall, f1]) {
            if let Some(rate) = rate.filter(|_| recall.is_some()) {
                (*sum, *count) = (*sum + rate, *count + 1);
            }
        }
    }

    fn mean(self) -> Rates {
        let [precision, recall, f1] = self.0.map(|(sum, count)| (count > 0).then(|| sum / f64::from(count)));
        Rates { precision, recall, f1 }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ClassDiagnosis {
    pub objects: u64,
    /// These four are at the diagnosis's threshold.
    pub hits: u64,
    pub false_alarms: u64,
    pub misses: Misses,
    pub rates: Rates,
    /// `None` without objects.
    pub curves: Option<Curves>,
    /// `None` without objects, or if it is not known how the images were resized.
    pub sizes: Option<Sizes>,
}

#[derive(Clone, Debug)]
pub struct Diagnosis {
    /// The threshold that a score must pass, for all but the curves and the errors' costs.
    pub conf: f64,
    pub images: usize,
    pub rates: Rates,
    /// The mean over the classes. `None` without objects.
    pub curves: Option<Curves>,
    pub classes: Vec<ClassDiagnosis>,
    /// The cells that are not 0, by truth and then by prediction.
    pub confusion: Vec<Confusion>,
    pub errors: [Errors; 6],
    /// The ranges that have objects, smallest first.
    pub recall_by_size: Vec<SizeRecall>,
    /// Most errors first.
    pub worst_images: Vec<WorstImage>,
    /// The most confident detections that are near no label, and the number of all.
    pub unlabelled: (Vec<Unlabelled>, usize),
}

impl Diagnosis {
    /// The threshold with the highest mean F1. `None` if nothing is found at any.
    pub fn best_conf(&self) -> Option<f64> {
        self.curves.as_ref()?.best.map(|(conf, _)| conf)
    }
}

/// Keeps every detection, since the threshold is known only at the end.
#[derive(Serialize, Deserialize)]
pub struct Diagnoser {
    classes: usize,
    images: Vec<Image>,
}

impl Diagnoser {
    pub fn new(classes: usize) -> Self {
        Self { classes, images: Vec::new() }
    }

    /// The most memory that one takes from `new` to the end of `finish`.
    pub fn memory_bytes(images: usize, objects: usize, detections_per_image: usize, classes: usize) -> u64 {
        // Lists that may have doubled, and the allocator's headers.
        let image = 2 * size_of::<Image>() + 64 + detections_per_image * (size_of::<Judged>() + ranking::ENTRY_BYTES);
        let object = size_of::<Label>() + ranking::ENTRY_BYTES + 3 * size_of::<(f32, Resizing)>();
        let class = size_of::<ClassDiagnosis>() + Curves::BYTES;
        let marks = review::WORST_IMAGES * (detections_per_image + objects.min(10_000)) * size_of::<Mark>();
        (images * image + objects * object + classes * class + marks) as u64
    }

    /// As [`crate::Evaluator::add`]. Images are numbered in the order added.
    pub fn add(&mut self, truth: &[Object], detections: &[Detection], resizing: Resizing) {
        let targets: Vec<_> = truth.iter().map(Target::of_box).collect();
        self.add_image(&targets, &detections.iter().map(Candidate::of_box).collect::<Vec<_>>(), Some(resizing));
    }

    pub(crate) fn add_image(&mut self, targets: &[Target], candidates: &[Candidate], resizing: Option<Resizing>) {
        self.images.push(Image::judge(targets, candidates, resizing));
    }

    /// As if the images of `later` had been added here.
    pub fn append(&mut self, mut later: Self) {
        self.images.append(&mut later.images);
    }

    /// At the threshold `conf`, or else at the best one. The model kept no score of `floor` or less.
    pub fn finish(self, conf: Option<f64>, floor: f64) -> Diagnosis {
        let mut classes = vec![ClassDiagnosis::default(); self.classes];
        let mut sides = vec![Vec::new(); self.classes];
        for image in &self.images {
            for label in &image.labels {
                classes[label.class as usize].objects += 1;
                sides[label.class as usize].extend(image.resizing.map(|own| (shorter_side(label.xyxy), own)));
            }
        }
        classes.iter_mut().zip(sides).for_each(|(class, sides)| class.sizes = Sizes::of(&sides));

        let (curves, costs) = ranking::sweep(&self.images, &mut classes, floor);
        let conf = conf.or(curves.as_ref().and_then(|curves| curves.best).map(|(conf, _)| conf));
        let conf = conf.unwrap_or(DEFAULT_CONF);
        let review = review::at(conf, &self.images, &mut classes);
        let mut rates = MeanRates::default();
        for class in &mut classes {
            class.rates = Rates::of(class.hits, class.hits + class.false_alarms, class.objects);
            rates.add(class.rates);
        }
        Diagnosis {
            conf,
            images: self.images.len(),
            rates: rates.mean(),
            curves,
            classes,
            confusion: review.confusion,
            errors: ErrorKind::ALL.map(|kind| Errors {
                kind,
                count: review.errors[kind as usize],
                cost: costs[kind as usize],
            }),
            recall_by_size: review.recall_by_size,
            worst_images: review.worst_images,
            unlabelled: review.unlabelled,
        }
    }
}

//! A detector's diagnosis as part of a page, and its table of classes.

use anybatch_dataset::counted;
use anybatch_metrics::{Curves, Diagnosis, ErrorKind, Rates, SizeRecall, Statistics, THRESHOLD_STEPS};
use maud::{Markup, html};

use crate::chart::{COLOURS, Chart, Line};
use crate::document::bar;
use crate::figure::{Figure, css_colour};
use crate::findings::Finding;
use crate::matrix::matrix;
use crate::table::{Table, score};

/// So that a page stays small with thousands of classes.
const MOST_CLASSES_LISTED: usize = 100;

/// One evaluation of a detector.
pub struct Diagnosed<'a> {
    pub classes: &'a [String],
    pub boxes: &'a Statistics,
    pub masks: Option<&'a Statistics>,
    pub diagnosis: &'a Diagnosis,
    /// For each class, if it is known.
    pub trained_objects: Option<&'a [u64]>,
    /// One for each of the diagnosis's worst images.
    pub worst_names: Vec<String>,
    pub is_tiled: bool,
}

/// An image with its marks, and enlarged views of some errors.
pub struct Inspected {
    pub whole: Figure,
    pub crops: Vec<Figure>,
}

#[derive(Default)]
pub struct Gallery {
    /// What each colour means, and whether its boxes are dashed.
    pub legend: Vec<(&'static str, [u8; 3], bool)>,
    pub worst: Vec<Inspected>,
    pub unlabelled: Vec<Figure>,
}

/// A diagnosis, ready for a page.
pub struct DiagnosisSection {
    /// Which weights and images it is of.
    pub(crate) subject: String,
    pub(crate) findings: Vec<Finding>,
    pub(crate) headlines: Markup,
    pub(crate) body: Markup,
}

pub(crate) fn describe(kind: ErrorKind) -> (&'static str, &'static str) {
    match kind {
        ErrorKind::Class => ("Wrong class", "on an object of another class"),
        ErrorKind::Location => ("Wrong location", "near an object of its class, with an IoU under 0.5"),
        ErrorKind::Both => ("Wrong class and location", "near an object of another class"),
        ErrorKind::Duplicate => ("Duplicate", "on an object that is already found"),
        ErrorKind::Background => ("Background", "near no object"),
        ErrorKind::Missed => ("Missed object", "no detection passes the threshold on the object or near it"),
    }
}

fn size_range(SizeRecall { from, below, .. }: &SizeRecall) -> String {
    match (from, below) {
        (0, Some(below)) => format!("under {below} px"),
        (_, Some(below)) => format!("{from} to {below} px"),
        (_, None) => format!("{from} px or more"),
    }
}

fn by_threshold(curves: &Curves, rate: fn(&Rates) -> Option<f64>) -> Vec<[f64; 2]> {
    let point = |(step, rates)| Some([step as f64 / THRESHOLD_STEPS as f64, rate(rates)?]);
    curves.rates.iter().enumerate().filter_map(point).collect()
}

fn by_recall(curves: &Curves) -> Vec<[f64; 2]> {
    let last = (curves.precision_by_recall.len() - 1) as f64;
    (0..).zip(&curves.precision_by_recall).map(|(level, &precision)| [f64::from(level) / last, precision]).collect()
}

impl Diagnosed<'_> {
    /// Those that have objects, lowest AP first.
    pub(crate) fn weakest_first(&self) -> Vec<usize> {
        let mut scored: Vec<_> = (0..).zip(&self.boxes.per_class).filter_map(|(at, ap)| Some((at, (*ap)?))).collect();
        scored.sort_by(|one, other| one.1.total_cmp(&other.1));
        scored.into_iter().map(|(class, _)| class).collect()
    }

    /// The mean, and then these classes.
    pub fn class_table(&self, classes: impl Iterator<Item = usize>) -> Table {
        let Self { boxes, masks, diagnosis, .. } = self;
        let headings = ["objects", "AP", "AP50"].into_iter().chain(masks.map(|_| "mask AP"));
        let mut table = Table::new("class", headings.chain(["precision", "recall", "F1", "best conf"]));
        let mut push = |name: &str, objects: u64, aps: Vec<Option<f64>>, rates: Rates, curves: Option<&Curves>| {
            let best = curves.and_then(|curves| curves.best).map(|(conf, _)| conf);
            let scores = aps.into_iter().chain([rates.precision, rates.recall, rates.f1, best]).map(score);
            table.rows.push((name.to_owned(), [objects.to_string()].into_iter().chain(scores).collect()));
        };
        let aps = boxes.stats[..2].iter().chain(masks.map(|masks| &masks.stats[0])).copied().collect();
        let objects = diagnosis.classes.iter().map(|class| class.objects).sum();
        push("all classes", objects, aps, diagnosis.rates, diagnosis.curves.as_ref());
        for class in classes {
            let aps = [boxes.per_class[class], boxes.per_class_ap50[class]].into_iter();
            let (aps, own) = (aps.chain(masks.map(|masks| masks.per_class[class])), &diagnosis.classes[class]);
            push(&self.classes[class], own.objects, aps.collect(), own.rates, own.curves.as_ref());
        }
        table
    }

    fn listed(&self) -> Vec<usize> {
        if self.classes.len() <= MOST_CLASSES_LISTED {
            return (0..self.classes.len()).collect();
        }
        self.weakest_first().into_iter().take(MOST_CLASSES_LISTED).collect()
    }

    fn miss_table(&self) -> Table {
        let reasons = ["objects", "found", "low confidence", "wrong class", "wrong location", "not detected"];
        let has_sizes = self.diagnosis.classes.iter().any(|class| class.sizes.is_some());
        let headings = reasons.into_iter().chain(has_sizes.then_some("median side"));
        let mut table = Table::new("class", headings.chain(self.trained_objects.map(|_| "training objects")));
        for class in self.listed().into_iter().filter(|&class| self.diagnosis.classes[class].objects > 0) {
            let own = &self.diagnosis.classes[class];
            let (found, misses) = ([own.objects, own.hits], own.misses);
            let misses = [misses.low_confidence, misses.wrong_class, misses.wrong_location, misses.undetected];
            let cells = found.iter().chain(&misses).map(u64::to_string);
            let cells = cells.chain(own.sizes.map(|sizes| format!("{:.1} px", sizes.median_resized_side)));
            let cells = cells.chain(self.trained_objects.map(|counts| counts[class].to_string()));
            table.rows.push((self.classes[class].clone(), cells.collect()));
        }
        table
    }

    fn charts(&self, mean: &Curves) -> Markup {
        let mut weakest = self.weakest_first();
        let note = (weakest.len() >= COLOURS).then(|| format!(", with the {} weakest classes", COLOURS - 1));
        weakest.truncate(COLOURS - 1);
        weakest.sort_unstable();
        let by_class = |points: &dyn Fn(&Curves) -> Vec<[f64; 2]>| -> Vec<Line<'_>> {
            let own =
                |&at: &usize| Some((self.classes[at].as_str(), points(self.diagnosis.classes[at].curves.as_ref()?)));
            [("all classes", points(mean))].into_iter().chain(weakest.iter().filter_map(own)).collect()
        };
        let rates = [
            ("F1", by_threshold(mean, |rates| rates.f1)),
            ("precision", by_threshold(mean, |rates| rates.precision)),
            ("recall", by_threshold(mean, |rates| rates.recall)),
        ];
        let (note, marker) = (note.unwrap_or_default(), Some(self.diagnosis.conf));
        let (conf, unit) = ("confidence threshold", Chart { right: 1.0, least_top: 1.0, ..Chart::default() });
        let f1 = by_class(&|curves| by_threshold(curves, |rates| rates.f1));
        html! {
            (Chart { title: "Precision, recall and F1", across: conf, up: "mean over classes", marker, ..unit }.of(&rates))
            (Chart { title: &format!("F1 by class{note}"), across: conf, up: "F1", marker, ..unit }.of(&f1))
            (Chart { title: &format!("PR curves{note}"), across: "recall", up: "precision", ..unit }.of(&by_class(&by_recall)))
        }
    }

    fn errors(&self) -> Markup {
        let errors = &self.diagnosis.errors;
        let highest = errors.iter().map(|own| own.cost).fold(f64::MIN_POSITIVE, f64::max);
        html! { section {
            h2 { "Errors by kind" small { "the count is at the threshold; the cost is what AP50 would gain without that kind, at any confidence" } }
            table #errors {
                tr.headings { th { "kind" } th.number { "count" } th.number { "cost" } th {} }
                @for own in errors {
                    @let (name, meaning) = describe(own.kind);
                    tr {
                        th { (name) br; span.soft { (meaning) } }
                        td.number { (own.count) } td.number { (score(Some(own.cost))) } (bar(own.cost / highest))
                    }
                }
            }
        } }
    }

    fn sizes(&self) -> Markup {
        html! { section {
            h2 { "Recall by object size" small { "the square root of the box's area, in the image file" } }
            table #sizes {
                tr.headings { th { "size" } th.number { "objects" } th.number { "recall" } th {} }
                @for own in &self.diagnosis.recall_by_size {
                    tr {
                        th { (size_range(own)) }
                        td.number { (own.objects) } td.number { (score(Some(own.recall))) } (bar(own.recall))
                    }
                }
            }
        } }
    }

    fn worst_images(&self, gallery: &Gallery) -> Markup {
        let mut table = Table::new("image", ["errors", "misses", "false alarms", "objects"]);
        for (name, own) in self.worst_names.iter().zip(&self.diagnosis.worst_images) {
            let counts = [own.errors, own.misses, own.false_alarms, own.objects];
            table.rows.push((name.clone(), counts.map(|count| count.to_string()).into()));
        }
        html! { section #worst {
            h2 { "The images with the most errors" small { "a wrong class is a miss and a false alarm, but one error; click a picture to enlarge it" } }
            (table.markup())
            @for Inspected { whole, crops } in &gallery.worst {
                p.key { @for &(name, colour, is_dashed) in &gallery.legend {
                    span.dashed[is_dashed] style=(format!("--series:{}", css_colour(colour))) { (name) }
                } }
                (whole.markup())
                div.crops { @for crop in crops { (crop.markup()) } }
            }
        } }
    }

    pub fn section(&self, subject: String, gallery: &Gallery) -> DiagnosisSection {
        let Diagnosis { conf, rates, curves, confusion, worst_images, unlabelled: (_, unlabelled), .. } =
            self.diagnosis;
        let (listed, at) = (self.listed(), format!("at a confidence threshold of {conf}"));
        let headlines = html! {
            p { b { (score(self.boxes.stats[0])) } "AP" }
            p { b { (score(self.boxes.stats[1])) } "AP50" }
            @if let Some(masks) = self.masks { p { b { (score(masks.stats[0])) } "mask AP" } }
            p { b { (score(rates.precision)) } "precision at " (conf) }
            p { b { (score(rates.recall)) } "recall at " (conf) }
        };
        let body = html! {
            h2 { "Scores by class" small { "precision, recall and F1 are " (at) "; a mean leaves out n/a" } }
            @if listed.len() < self.classes.len() {
                p { "The weakest " (listed.len()) " of " (self.classes.len()) " classes. " code { "anybatch eval" } " lists all." }
            }
            (self.class_table(listed.into_iter()).markup())
            @if let Some(mean) = curves {
                div.columns {
                    (self.charts(mean))
                    section { h2 { "Confusion matrix" small { (at) "; the background row has every detection that is left over, duplicates too" } } (matrix(confusion, self.classes)) }
                    (self.errors())
                    (self.sizes())
                }
                h2 { "Why objects are missed" small { (at) "; the side is a box's shorter one, in the model's input" } }
                (self.miss_table().markup())
            }
            @if !worst_images.is_empty() { (self.worst_images(gallery)) }
            @if *unlabelled > 0 {
                h2 { "Possible missing labels" small { (counted(*unlabelled, "confident detection")) " near no label" } }
                div.crops #unlabelled { @for crop in &gallery.unlabelled { (crop.markup()) } }
            }
        };
        DiagnosisSection { subject, findings: self.findings(), headlines, body }
    }
}

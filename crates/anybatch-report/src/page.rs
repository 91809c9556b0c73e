//! The report of a run, or of one evaluation.

use anybatch_core::{Bytes, duration};
use maud::{Markup, html};

use crate::chart::{Chart, Line, ceiling_of};
use crate::document::{bar, document};
use crate::history::{Best, Curves};
use crate::{DiagnosisSection, Figure, Finding, History};

const GIB: f64 = (1_u64 << 30) as f64;

#[derive(Default)]
pub struct Page {
    pub title: String,
    /// How the run ended, or what was evaluated. While there is none, a browser loads the page again now and then.
    pub ending: Option<String>,
    /// Empty for a file of results, as is `recipe`.
    pub history: History,
    pub recipe: String,
    pub training: Option<Training>,
    pub diagnosis: Option<DiagnosisSection>,
    /// Headings and sentences, as the terminal shows them.
    pub facts: Vec<(String, String)>,
    pub data_findings: Vec<String>,
    pub warnings: Vec<String>,
    /// Which weights, and for each of the first images the truth and the model's answer.
    pub comparisons: (String, Vec<Vec<Figure>>),
}

/// What only the process that trains knows.
#[derive(Default)]
pub struct Training {
    pub steps: u64,
    pub budget: u64,
    /// Seconds since the last start that no row accounts for.
    pub other_seconds: f64,
    /// The first images of some steps.
    pub batches: Vec<(u64, Vec<Figure>)>,
}

fn lines(curves: &Curves) -> Vec<Line<'_>> {
    curves.0.iter().map(|(name, curve)| (name.as_str(), curve.points())).collect()
}

fn list(heading: &str, items: &[String]) -> Markup {
    html! { @if !items.is_empty() { h2 { (heading) } ul.messages { @for item in items { li { (item) } } } } }
}

impl Training {
    fn headlines(&self, history: &History) -> Markup {
        let History { step, images, best, peak_bytes, step_seconds, data_wait_seconds, .. } = history;
        let speed = images / (step_seconds + data_wait_seconds).max(f64::MIN_POSITIVE);
        html! {
            p { b { (step) } "of " (self.steps) " steps" }
            @if let Some(Best { name, metric, step, .. }) = best {
                p { b { (format!("{metric:.3}")) } "best " (name) ", at step " (step) }
            }
            p { b { (format!("{speed:.*}", if speed < 10.0 { 2 } else { 0 })) } "images per second" }
            p { b { (Bytes(*peak_bytes)) } "peak memory, of " (Bytes(self.budget)) }
        }
    }

    fn memory(&self, history: &History) -> Vec<Line<'static>> {
        vec![
            ("peak so far", history.peak.points().into_iter().map(|[step, bytes]| [step, bytes / GIB]).collect()),
            ("budget", [0, self.steps].map(|step| [step as f64, self.budget as f64 / GIB]).to_vec()),
        ]
    }

    fn time(&self, history: &History) -> Markup {
        let parts = [
            ("Training steps", history.step_seconds),
            ("Waiting for data", history.data_wait_seconds),
            ("Evaluating", history.eval_seconds),
            ("Starting and saving", self.other_seconds),
        ];
        let total = (history.seconds() + self.other_seconds).max(f64::MIN_POSITIVE);
        html! { section {
            h2 { "Where the time went" small { (duration(total)) } }
            table { @for (name, seconds) in parts {
                tr { th { (name) } td.number { (duration(seconds)) } (bar(seconds / total)) }
            } }
        } }
    }
}

impl Page {
    fn findings(&self) -> Markup {
        let overfitting = (!self.history.scores.0.is_empty()).then(|| self.history.overfitting());
        let all: Vec<_> = overfitting.iter().chain(self.diagnosis.iter().flat_map(|own| &own.findings)).collect();
        html! { @if !all.is_empty() {
            h2 { "Findings" @if let Some(own) = &self.diagnosis { small { (own.subject) } } }
            @if let Some(own) = &self.diagnosis { div.headlines { (own.headlines) } }
            dl #findings { @for Finding { heading, text } in all { dt { (heading) } dd { @for (place, part) in text.split('`').enumerate() { @if place % 2 == 1 { b { (part) } } @else { (part) } } } } }
        } }
    }

    fn learning(&self, by_step: Chart<'_>) -> Markup {
        let History { losses, scores, val_loss, .. } = &self.history;
        let totals = [("training", losses.get("loss")), ("validation", Some(val_loss))];
        let totals = totals.into_iter().filter_map(|(name, curve)| Some((name, curve?.points())));
        let totals: Vec<Line<'_>> = totals.filter(|(_, points)| !points.is_empty()).collect();
        html! { div.columns {
            (Chart { title: "Loss", up: "loss", ceiling: ceiling_of(&totals), ..by_step }.of(&totals))
            @if !scores.0.is_empty() { (Chart { title: "Validation", up: "score", ..by_step }.of(&lines(scores))) }
        } }
    }

    fn progress(&self, by_step: Chart<'_>) -> Markup {
        let mut terms = lines(&self.history.losses);
        terms.retain(|(name, _)| *name != "loss");
        let rate = [("lr", self.history.learning_rate.points())];
        html! { div.columns {
            @if !terms.is_empty() {
                (Chart { title: "Terms of the training loss", up: "loss", ceiling: ceiling_of(&terms), ..by_step }.of(&terms))
            }
            (Chart { title: "Learning rate", up: "learning rate", ..by_step }.of(&rate))
            @if let Some(training) = &self.training {
                (Chart { title: "Memory", up: "GiB", ..by_step }.of(&training.memory(&self.history)))
                (training.time(&self.history))
            }
        } }
    }

    fn pictures(&self) -> Markup {
        let (weights, comparisons) = &self.comparisons;
        html! {
            @if !comparisons.is_empty() {
                h2 { "Predictions and ground truth" small { (weights) "; point at a box for its class" } }
                div #predictions {
                    @for figures in comparisons { div.row { @for figure in figures { (figure.markup()) } } }
                }
            }
            @for (step, figures) in self.training.iter().flat_map(|own| &own.batches) {
                h2 { "Training images" small { "in step " (step) } }
                div.row.batch { @for figure in figures { (figure.markup()) } }
            }
        }
    }

    pub fn html(&self) -> String {
        let steps = self.training.as_ref().map_or(self.history.step, |own| own.steps);
        let by_step = (steps > 0).then(|| Chart { across: "step", right: steps as f64, ..Chart::default() });
        let content = html! {
            @if let Some(training) = &self.training { div.headlines { (training.headlines(&self.history)) } }
            (self.findings())
            (list("Warnings", &self.warnings))
            @if let Some(by_step) = by_step { (self.learning(by_step)) }
            @if let Some(diagnosis) = &self.diagnosis { (diagnosis.body) }
            (self.pictures())
            @if let Some(by_step) = by_step { (self.progress(by_step)) }
            h2 { (if self.training.is_some() { "The plan" } else { "What was evaluated" }) }
            table #plan { @for (heading, text) in &self.facts { tr { th { (heading) } td { (text) } } } }
            (list("Dataset findings", &self.data_findings))
            @if !self.recipe.is_empty() { details { summary { "The recipe" } pre { (self.recipe) } } }
        };
        document(&self.title, self.ending.as_deref().unwrap_or("training"), self.ending.is_none(), &content)
    }
}

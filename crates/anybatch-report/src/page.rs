//! The page itself.

use anybatch_core::{Bytes, duration};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde_json::Value;

use crate::chart::{Line, chart};
use crate::history::{Best, Curves};
use crate::{Figure, History};

const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'";
/// The loss chart's top is at most this many times the median loss, so that the first steps do not flatten the rest.
const LOSS_RANGE: f64 = 4.0;
const GIB: f64 = (1_u64 << 30) as f64;

#[derive(Default)]
pub struct Page {
    pub title: String,
    /// How the run ended. While there is none, a browser loads the page again now and then.
    pub ending: Option<String>,
    pub steps: u64,
    pub budget: u64,
    /// Headings and sentences, as the terminal shows them.
    pub facts: Vec<(String, String)>,
    pub findings: Vec<String>,
    pub warnings: Vec<String>,
    pub recipe: String,
    pub history: History,
    /// Seconds since the last start that no row accounts for.
    pub other_seconds: f64,
    /// The first images of some steps.
    pub batches: Vec<(u64, Vec<Figure>)>,
    /// The step of the latest evaluation, and for each of its first images the truth and the model's answer.
    pub comparisons: (u64, Vec<Vec<Figure>>),
}

fn lines(curves: &Curves) -> Vec<Line<'_>> {
    curves.0.iter().map(|(name, curve)| (name.as_str(), curve.points())).collect()
}

fn bar(fraction: f64) -> Markup {
    html! { td.bar { div style=(format!("width:{:.1}%", 100.0 * fraction.clamp(0.0, 1.0))) {} } }
}

fn list(heading: &str, items: &[String]) -> Markup {
    html! { h2 { (heading) } ul.messages { @for item in items { li { (item) } } } }
}

fn by_class(Best { step, scores, .. }: &Best) -> Markup {
    let kinds = [("Box", "per_class"), ("Mask", "mask_per_class")];
    html! {
        @for (kind, classes) in kinds.iter().filter_map(|(kind, key)| Some((kind, scores.get(*key)?.as_object()?))) {
            section {
                h2 { (kind) " AP by class" small { "best weights, from step " (step) } }
                table.by-class { @for (name, score) in classes {
                    tr {
                        th { (name) }
                        td.number { (score.as_f64().map_or("no objects".into(), |score| format!("{score:.3}"))) }
                        (bar(Value::as_f64(score).unwrap_or(0.0)))
                    }
                } }
            }
        }
    }
}

impl Page {
    fn headlines(&self) -> Markup {
        let History { step, images, best, peak_bytes, step_seconds, data_wait_seconds, .. } = &self.history;
        let speed = images / (step_seconds + data_wait_seconds).max(f64::MIN_POSITIVE);
        html! { div.headlines {
            p { b { (step) } "of " (self.steps) " steps" }
            @if let Some(Best { name, metric, step, .. }) = best {
                p { b { (format!("{metric:.3}")) } "best " (name) ", at step " (step) }
            }
            p { b { (format!("{speed:.*}", if speed < 10.0 { 2 } else { 0 })) } "images per second" }
            p { b { (Bytes(*peak_bytes)) } "peak memory, of " (Bytes(self.budget)) }
        } }
    }

    fn charts(&self) -> Markup {
        let History { losses, scores, learning_rate, peak, .. } = &self.history;
        let losses = lines(losses);
        let mut totals: Vec<_> = losses.iter().take(1).flat_map(|(_, points)| points).map(|point| point[1]).collect();
        totals.sort_by(f64::total_cmp);
        let ceiling = totals.get(totals.len() / 2).map_or(f64::INFINITY, |median| LOSS_RANGE * median.abs());
        let memory = [
            ("peak so far", peak.points().into_iter().map(|[step, bytes]| [step, bytes / GIB]).collect()),
            ("budget", [0, self.steps].map(|step| [step as f64, self.budget as f64 / GIB]).to_vec()),
        ];
        html! { div.columns {
            (chart("Loss", &losses, self.steps, ceiling))
            @if !scores.0.is_empty() { (chart("Validation", &lines(scores), self.steps, f64::INFINITY)) }
            (chart("Learning rate", &[("lr", learning_rate.points())], self.steps, f64::INFINITY))
            (chart("Memory, in GiB", &memory, self.steps, f64::INFINITY))
        } }
    }

    fn time(&self) -> Markup {
        let parts = [
            ("Training steps", self.history.step_seconds),
            ("Waiting for data", self.history.data_wait_seconds),
            ("Evaluating", self.history.eval_seconds),
            ("Starting and saving", self.other_seconds),
        ];
        let total = (self.history.seconds() + self.other_seconds).max(f64::MIN_POSITIVE);
        html! { section {
            h2 { "Where the time went" small { (duration(total)) } }
            table { @for (name, seconds) in parts {
                tr { th { (name) } td.number { (duration(seconds)) } (bar(seconds / total)) }
            } }
        } }
    }

    fn pictures(&self) -> Markup {
        let (evaluated, comparisons) = &self.comparisons;
        html! {
            @if !comparisons.is_empty() {
                h2 { "Predictions and ground truth" small { "after step " (evaluated) } }
                div.columns #predictions {
                    @for figures in comparisons { div.row { @for figure in figures { (figure.markup()) } } }
                }
            }
            @for (step, figures) in &self.batches {
                h2 { "Training images" small { "in step " (step) } }
                div.row.batch { @for figure in figures { (figure.markup()) } }
            }
        }
    }

    pub fn html(&self) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    @if self.ending.is_none() { meta http-equiv="refresh" content="30"; }
                    title { (self.title) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 { (self.title) small #state { (self.ending.as_deref().unwrap_or("training")) } }
                    (self.headlines())
                    (self.charts())
                    div.columns {
                        @if let Some(best) = &self.history.best { (by_class(best)) }
                        (self.time())
                    }
                    (self.pictures())
                    h2 { "The plan" }
                    table #plan { @for (heading, text) in &self.facts { tr { th { (heading) } td { (text) } } } }
                    (list("Dataset findings", &self.findings))
                    @if self.findings.is_empty() { p { "None." } }
                    @if !self.warnings.is_empty() { (list("Warnings", &self.warnings)) }
                    details { summary { "The recipe" } pre { (self.recipe) } }
                }
            }
        };
        page.into_string()
    }
}

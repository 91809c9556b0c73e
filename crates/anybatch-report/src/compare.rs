//! Runs side by side.

use std::collections::HashSet;
use std::fmt;

use anybatch_core::{Bytes, duration};
use maud::{Markup, html};
use serde_json::{Map, Value, json};

use crate::chart::{COLOURS, Chart, Line, ceiling_of};
use crate::curve::Curve;
use crate::document::document;
use crate::history::History;
use crate::table::{Table, score};

const SCORES: [&str; 14] = [
    "uncapped_ap",
    "box_ap",
    "box_ap50",
    "box_ap_small",
    "box_ap_medium",
    "box_ap_large",
    "mask_ap",
    "mask_ap50",
    "precision",
    "recall",
    "f1",
    "best_conf",
    "psnr",
    "ssim",
];
const BY_CLASS: [(&str, &str); 2] = [("per_class", "box AP by class"), ("mask_per_class", "mask AP by class")];
/// On the page. The others are those on which the runs differ least.
const MOST_CLASSES: usize = 100;
/// In characters. Of a longer value, such as a path, the end is shown.
const LONGEST_VALUE: usize = 36;

/// Each run has a colour of its own.
pub const MOST_COMPARED: usize = COLOURS;

pub struct Compared {
    pub name: String,
    pub history: History,
}

pub struct Comparison {
    pub runs: Vec<Compared>,
    /// The recipe keys that differ, with each run's value if it has one.
    pub differences: Vec<(String, Vec<Option<Value>>)>,
    pub warnings: Vec<String>,
}

fn spread(values: &[Option<f64>]) -> f64 {
    let values = || values.iter().flatten().copied();
    values().fold(f64::MIN, f64::max) - values().fold(f64::MAX, f64::min)
}

impl Compared {
    /// Of its best weights.
    fn scores(&self) -> Option<&Map<String, Value>> {
        self.history.best.as_ref().map(|best| &best.scores)
    }
}

impl Comparison {
    fn table(&self, subject: &str, rows: impl Iterator<Item = (String, Vec<String>)>) -> Table {
        Table { rows: rows.collect(), ..Table::new(subject, self.runs.iter().map(|run| &run.name)) }
    }

    fn class_table(&self, key: &str, subject: &str, most: usize) -> Table {
        let tables: Vec<_> = self.runs.iter().map(|run| run.scores()?.get(key)?.as_object()).collect();
        let mut seen = HashSet::new();
        let names = tables.iter().flatten().flat_map(|table| table.keys()).filter(|name| seen.insert(*name));
        let values = |name: &str| tables.iter().map(|&table| table?.get(name)?.as_f64()).collect::<Vec<_>>();
        let mut rows: Vec<_> = names.map(|name| (name.clone(), values(name))).collect();
        let mut subject = subject.to_owned();
        if rows.len() > most {
            subject = format!("{subject}: the {most} of {} that differ most", rows.len());
            rows.sort_by(|one, other| spread(&other.1).total_cmp(&spread(&one.1)));
        }
        let shown = |(name, values): (String, Vec<_>)| (name, values.into_iter().map(score).collect());
        self.table(&subject, rows.into_iter().take(most).map(shown))
    }

    fn tables(&self, most_classes: usize) -> Vec<Table> {
        let shown = |value: &Option<Value>| match value {
            Some(Value::String(text)) => match text.char_indices().nth_back(LONGEST_VALUE) {
                Some((cut, _)) => format!("...{}", &text[cut..]),
                None => text.clone(),
            },
            Some(Value::Array(items)) if items.len() > 12 => format!("{} values", items.len()),
            Some(value) => value.to_string(),
            None => "unset".into(),
        };
        let keys = self.differences.iter().map(|(key, values)| (key.clone(), values.iter().map(shown).collect()));
        let scores = SCORES.iter().filter_map(|&name| {
            let values: Vec<_> = self.runs.iter().map(|run| run.scores()?.get(name)?.as_f64()).collect();
            values.iter().any(Option::is_some).then(|| (name.to_owned(), values.into_iter().map(score).collect()))
        });
        let row = |name: &str, cell: fn(&History) -> String| {
            (name.to_owned(), self.runs.iter().map(|run| cell(&run.history)).collect())
        };
        let costs = [
            row("steps", |own| own.step.to_string()),
            row("best step", |own| own.best_step().map_or("n/a".into(), |step| step.to_string())),
            row("time", |own| duration(own.seconds())),
            row("peak memory", |own| Bytes(own.peak_bytes).to_string()),
        ];
        let general = [
            self.table("recipe keys that differ", keys),
            self.table("scores of the best weights", scores),
            self.table("training", costs.into_iter()),
        ];
        let by_class = BY_CLASS.map(|(key, subject)| self.class_table(key, subject, most_classes));
        general.into_iter().chain(by_class).filter(|table| !table.rows.is_empty()).collect()
    }

    /// Against the images seen, since a step of one run may have more images than a step of another.
    fn chart(&self, title: &str, curve: impl Fn(&History) -> Option<&Curve>) -> Markup {
        let points = |own: &History| {
            let points = curve(own).map(Curve::points).unwrap_or_default().into_iter();
            points.map(|[step, value]| [step * own.images / own.step.max(1) as f64, value]).collect()
        };
        let lines: Vec<Line<'_>> = self.runs.iter().map(|run| (run.name.as_str(), points(&run.history))).collect();
        let right = self.runs.iter().map(|run| run.history.images).fold(1.0, f64::max);
        let ceiling = title.ends_with("loss").then(|| ceiling_of(&lines)).flatten();
        html! { @if lines.iter().any(|(_, points)| !points.is_empty()) {
            (Chart { title, across: "training images seen", up: title, right, ceiling, ..Chart::default() }.of(&lines))
        } }
    }

    pub fn html(&self) -> String {
        let content = html! {
            @for warning in &self.warnings { p { b { "Warning: " } (warning) } }
            @if self.differences.is_empty() { p { "The recipes are the same." } }
            div.columns {
                @for name in ["box_ap", "box_ap50", "mask_ap", "psnr"] { (self.chart(name, |own| own.scores.get(name))) }
                (self.chart("Training loss", |own| own.losses.get("loss")))
                (self.chart("Validation loss", |own| Some(&own.val_loss)))
                (self.chart("Learning rate", |own| Some(&own.learning_rate)))
            }
            @for table in self.tables(MOST_CLASSES) { (table.markup()) }
        };
        let names: Vec<_> = self.runs.iter().map(|run| run.name.as_str()).collect();
        document("Comparison", &names.join(", "), false, &content)
    }

    pub fn to_json(&self) -> Value {
        let run = |run @ Compared { name, history }: &Compared| {
            json!({
                "name": name,
                "steps": history.step,
                "best_step": history.best_step(),
                "seconds": history.seconds(),
                "peak_bytes": history.peak_bytes,
                "eval": run.scores(),
            })
        };
        let differences: Map<_, _> =
            self.differences.iter().map(|(key, values)| (key.clone(), json!(values))).collect();
        json!({"runs": self.runs.iter().map(run).collect::<Vec<_>>(), "differences": differences})
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.differences.is_empty() {
            writeln!(f, "The recipes are the same.\n")?;
        }
        let tables: Vec<_> = self.tables(usize::MAX).iter().map(Table::to_string).collect();
        f.write_str(tables.join("\n").trim_end())
    }
}

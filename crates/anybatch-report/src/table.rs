//! A table that a page and a terminal both show.

use std::fmt;

use anybatch_dataset::printable;
use maud::{Markup, html};

pub(crate) fn score(value: Option<f64>) -> String {
    value.map_or("n/a".into(), |value| format!("{value:.3}"))
}

#[derive(Clone, Debug)]
pub struct Table {
    /// Over the rows' names.
    pub(crate) subject: String,
    pub(crate) headings: Vec<String>,
    pub(crate) rows: Vec<(String, Vec<String>)>,
}

impl Table {
    pub(crate) fn new(subject: &str, headings: impl IntoIterator<Item = impl ToString>) -> Self {
        let headings = headings.into_iter().map(|heading| heading.to_string()).collect();
        Self { subject: subject.to_owned(), headings, rows: Vec::new() }
    }

    pub(crate) fn markup(&self) -> Markup {
        html! { div.scrolling { table.figures {
            tr.headings { th { (self.subject) } @for heading in &self.headings { th { (heading) } } }
            @for (name, cells) in &self.rows { tr { th { (name) } @for cell in cells { td { (cell) } } } }
        } } }
    }
}

/// Names come last, since they are of any width.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines =
            || [(&self.subject, &self.headings)].into_iter().chain(self.rows.iter().map(|own| (&own.0, &own.1)));
        let width = |column: usize| lines().map(|(_, cells)| printable(&cells[column]).chars().count()).max();
        let widths: Vec<_> = (0..self.headings.len()).filter_map(width).collect();
        lines().try_for_each(|(name, cells)| {
            cells.iter().zip(&widths).try_for_each(|(cell, width)| write!(f, "{:>width$}  ", printable(cell)))?;
            writeln!(f, "{}", printable(name))
        })
    }
}

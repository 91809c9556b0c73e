//! The confusion matrix, of at most a screen of classes.

use std::cmp::Reverse;

use anybatch_metrics::Confusion;
use maud::{Markup, html};

const MOST_CLASSES: usize = 16;

/// In their own order. Of too many, those that are most often confused with another, and then the most frequent.
fn chosen(cells: &[Confusion], classes: usize) -> (Vec<usize>, bool) {
    let mut counts = vec![[0; 2]; classes];
    for Confusion { truth, predicted, count } in cells {
        let is_confused = truth.is_some() && predicted.is_some() && truth != predicted;
        for &class in truth.iter().chain(predicted) {
            counts[class as usize][usize::from(!is_confused)] += count;
        }
    }
    let mut shown: Vec<_> = (0..classes).filter(|&class| counts[class] != [0; 2]).collect();
    let has_others = shown.len() > MOST_CLASSES;
    shown.sort_by_key(|&class| Reverse(counts[class]));
    shown.truncate(MOST_CLASSES);
    shown.sort_unstable();
    (shown, has_others)
}

pub(crate) fn matrix(cells: &[Confusion], classes: &[String]) -> Markup {
    let (shown, has_others) = chosen(cells, classes.len());
    let mut names: Vec<_> = shown.iter().map(|&class| html! { (classes[class]) }).collect();
    names.extend(has_others.then(|| html! { i { "other classes" } }));
    names.push(html! { i { "background" } });
    let background = names.len() - 1;
    let place = |class: Option<u32>| {
        class.map_or(background, |class| shown.binary_search(&(class as usize)).unwrap_or(shown.len()))
    };
    let mut rows = vec![vec![0; names.len()]; names.len()];
    for cell in cells {
        rows[place(cell.truth)][place(cell.predicted)] += cell.count;
    }
    html! { div.scrolling { table.matrix {
        tr.headings { th { "Label ↓" br; "Predicted →" } @for name in &names { th { span { (name) } } } }
        @for (truth, (name, row)) in names.iter().zip(&rows).enumerate() {
            @let total = row.iter().sum::<u64>().max(1) as f64;
            tr {
                th { span { (name) } }
                @for (predicted, &count) in row.iter().enumerate() {
                    td.right[truth == predicted] style=(format!("--share:{:.0}%", 70.0 * count as f64 / total)) {
                        @if count > 0 { (count) }
                    }
                }
            }
        }
    } } }
}

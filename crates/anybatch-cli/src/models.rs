//! `anybatch models`.

use anybatch_recipe::{Spec, listed, word};

fn weights_of(spec: &Spec) -> String {
    let mut names: Vec<_> = spec.weights.iter().map(|own| format!("{} ({})", own.name, own.trained_on)).collect();
    names.dedup();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

pub(crate) fn table() -> String {
    let row = |spec: &Spec| [spec.series.clone(), word(spec.task), spec.licence.clone(), weights_of(spec)];
    let heading = ["--model", "task", "licence", "--weights"].map(String::from);
    let mut rows: Vec<_> = [heading].into_iter().chain(listed().iter().map(row)).collect();
    rows.dedup();
    let [a, b, c] = [0, 1, 2].map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let lines =
        rows.iter().map(|[name, task, licence, weights]| format!("{name:a$}  {task:b$}  {licence:c$}  {weights}"));
    let own = "Braces list the sizes: write one of them in the name. A layout or a checkpoint may also segment.\n\
        To train your own model, subclass anybatch.Detector and pass --model file.py:Name.";
    format!("{}\n\n{own}", lines.collect::<Vec<_>>().join("\n"))
}

pub(crate) fn json() -> String {
    serde_json::to_string(listed()).expect("a spec has string keys")
}

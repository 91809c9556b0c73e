//! `model`, `pretrained` and `freeze`.

use std::path::Path;

use super::version;
use crate::NoteKind::{Differs, Translated};
use crate::translator::Translator;
use crate::{value, yaml};

const MODELS: [&str; 5] = ["yolov8n", "yolov8s", "yolov8m", "yolov8l", "yolov8x"];
/// A run may have begun with another run's weights, and that one with a third's.
const MOST_RUNS_BACK: usize = 16;

pub(super) fn size_named(model: &str) -> Option<&'static str> {
    let stem = Path::new(model).file_stem()?;
    MODELS.into_iter().find(|name| stem == *name)
}

/// For `RUN/weights/best.pt`, the model that `RUN/args.yaml` names.
fn size_trained(weights: &str) -> Option<&'static str> {
    let started_from = |weights: &String| {
        let arguments = Path::new(weights).parent()?.parent()?.join("args.yaml");
        Some(yaml::read(&arguments).ok()?.remove("model")?.text)
    };
    std::iter::successors(Some(weights.to_owned()), started_from)
        .take(MOST_RUNS_BACK)
        .find_map(|file| size_named(&file))
}

pub(super) fn translate(t: &mut Translator<'_>) {
    let given = t.text("model");
    size(t, given.as_deref());
    weights(t, given.as_deref());
    freeze(t);
}

fn is_layout(model: &str) -> bool {
    Path::new(model).extension().is_some_and(|end| end == "yaml" || end == "yml")
}

/// Whether it is no file, and is named as Ultralytics names a generation's models, such as `yolo11n.pt`.
fn is_family_name(model: &str) -> bool {
    let version = model.strip_prefix("yolo").map(|rest| rest.trim_start_matches('v'));
    !Path::new(model).is_file() && version.is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
}

/// Ultralytics downloads a published model that it does not find, and adds `.pt` to a bare name.
fn is_missing_but_published(weights: &str) -> bool {
    size_named(weights).is_some() && !weights.contains(['/', '\\']) && !Path::new(weights).exists()
}

fn size(t: &mut Translator<'_>, given: Option<&str>) {
    let model = given.unwrap_or_default();
    let size = size_named(model).or_else(|| size_trained(model));
    // A size stands in for a refused model, so that the other settings are still checked against YOLO's recipe.
    if size.is_some() || !t.own.replaces("model") {
        t.set("model", size.unwrap_or(MODELS[0]), "model");
    }
    match size {
        Some(_) => {}
        None if t.own.replaces("model") => {}
        None if given.is_none() => t.refuse("model", "Ultralytics' default is not a YOLOv8; add model=yolov8n.pt"),
        None if is_layout(model) || is_family_name(model) => {
            t.refuse("model", "anybatch has yolov8n to yolov8x; choose one of those");
        }
        None => {
            t.refuse(
                "model",
                "its name does not tell the size; if it is a YOLOv8, give the size with `-- --model NAME`",
            );
        }
    }
    if is_layout(model) && Path::new(model).is_file() {
        t.note(Differs, "model", "the file is not read; the network has Ultralytics' standard architecture");
    }
}

fn weights(t: &mut Translator<'_>, given: Option<&str>) {
    let model = given.unwrap_or_default();
    let pretrained = t.text("pretrained").unwrap_or("True".into());
    let mut switch = value::switch(&pretrained);
    if switch == Some(false) && !is_layout(model) {
        let text = if version::ignored_pretrained(t) {
            switch = Some(true);
            "the Ultralytics that wrote this file ignored it and loaded the model's weights, and so does this run; to \
             train from scratch, add pretrained=False"
        } else {
            "training starts from scratch, as in Ultralytics since 8.4.45; earlier versions loaded the model's \
             weights, as pretrained=True does"
        };
        t.note(Translated, "pretrained", text);
    }
    match switch {
        None if size_named(&pretrained) == size_named(model) && is_missing_but_published(&pretrained) => {
            t.set("weights", "pretrained", "pretrained");
        }
        None => t.set("weights", pretrained, "pretrained"),
        Some(false) => t.set("weights", "none", "pretrained"),
        Some(true) if is_layout(model) => {
            t.set("weights", "none", "model");
            t.note(
                Translated,
                "model",
                "a YAML model file has no weights, so training starts from scratch, as in Ultralytics",
            );
        }
        Some(true) if given.is_none_or(is_missing_but_published) => t.set("weights", "pretrained", "model"),
        Some(true) if is_family_name(model) && t.own.replaces("model") => {
            t.set("weights", "pretrained", "model");
            t.note(Differs, "model", "replaced by the --model after `--`, with that model's pretrained weights");
        }
        Some(true) => t.set("weights", model, "model"),
    }
}

fn freeze(t: &mut Translator<'_>) {
    let Some(text) = t.text("freeze") else { return };
    let layers: Vec<_> = if value::is_list(&text) || text.contains(',') {
        value::items(&text).iter().map(|layer| format!("model.{layer}")).collect()
    } else {
        match t.count("freeze", 0) {
            0 => Vec::new(),
            count => vec![count.to_string()],
        }
    };
    if !layers.is_empty() {
        t.set("freeze", layers, "freeze");
    }
}

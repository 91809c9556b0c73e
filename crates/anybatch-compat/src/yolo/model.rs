//! `task`, `model`, `pretrained`, `nms` and `freeze`.

use std::path::Path;

use anybatch_recipe::{Spec, built_in, suggestion, unsupported};

use super::version;
use crate::NoteKind::{Differs, Translated};
use crate::translator::Translator;
use crate::{value, yaml};

/// What `yolo detect train` and `yolo segment train` take without `model`.
const DEFAULT_DETECTOR: &str = "yolo26n.pt";
const DEFAULT_SEGMENTER: &str = "yolo26n-seg.pt";
/// A run may have begun with another run's weights, and that one with a third's.
const MOST_RUNS_BACK: usize = 16;

fn is_layout(model: &str) -> bool {
    Path::new(model).extension().is_some_and(|end| end == "yaml" || end == "yml")
}

/// The built-in model of this name. A layout's file that exists may have been edited, whatever its name.
pub(super) fn named(model: &str) -> Option<&'static Spec> {
    let stem = Path::new(model).file_stem()?.to_str().filter(|stem| stem.starts_with("yolo"))?;
    // YOLOv5's layouts lack the `u` of its weights.
    let spec = built_in().iter().find(|spec| spec.name == stem || spec.name.strip_suffix('u') == Some(stem));
    spec.filter(|_| !(is_layout(model) && Path::new(model).is_file()))
}

/// For `RUN/weights/best.pt`, the published model that the run began with, as `RUN/args.yaml` names it.
fn trained_from(weights: &str) -> Option<&'static Spec> {
    let started_from = |weights: &String| {
        let arguments = Path::new(weights).parent()?.parent()?.join("args.yaml");
        Some(yaml::read(&arguments).ok()?.remove("model")?.text).filter(|model| !is_layout(model))
    };
    std::iter::successors(Some(weights.to_owned()), started_from).take(MOST_RUNS_BACK).find_map(|file| named(&file))
}

/// Returns whether the model predicts masks, as far as its name or the task tells.
pub(super) fn translate(t: &mut Translator<'_>) -> bool {
    let segments = t.text("task").is_some_and(|task| task == "segment");
    if !segments {
        t.only("task", "detect", "anybatch's YOLO trains detection and instance segmentation");
    }
    let model = t.text("model").unwrap_or(if segments { DEFAULT_SEGMENTER } else { DEFAULT_DETECTOR }.into());
    let spec = trained_from(&model);
    architecture(t, &model, spec);
    weights(t, &model);
    freeze(t);
    nms(t, spec);
    if segments && spec.is_some_and(|spec| !spec.task.has_masks()) {
        t.note(
            Differs,
            "task",
            "this model predicts only boxes, and the model decides; for masks, take its -seg model",
        );
    }
    spec.map_or(segments, |spec| spec.task.has_masks())
}

/// `nms=False` chooses the NMS-free head of a model that has one. In an older args.yaml, it is only for exporting.
fn nms(t: &mut Translator<'_>, spec: Option<&Spec>) {
    let is_off = t.text("nms").is_some_and(|text| value::switch(&text) == Some(false));
    match spec.map(|spec| spec.has_key("options.nms_free")) {
        Some(true) if is_off && !t.is_in_file("nms") => t.set("options.nms_free", true, "nms"),
        Some(true) | None if is_off => {
            t.note(Differs, "nms", "evaluation uses NMS; for an NMS-free head, add `-- --set options.nms_free=true`");
        }
        _ => t.unneeded("nms", "it is for validating, predicting or exporting"),
    }
}

/// Whether it is no file, and is named as Ultralytics names a generation's models, such as `yolo11n.pt`.
fn is_family_name(model: &str) -> bool {
    let version = model.strip_prefix("yolo").map(|rest| rest.trim_start_matches('v'));
    !Path::new(model).is_file() && version.is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
}

/// Ultralytics downloads a published model that it does not find, and adds `.pt` to a bare name.
fn is_missing_but_published(weights: &str) -> bool {
    named(weights).is_some() && !weights.contains(['/', '\\']) && !Path::new(weights).exists()
}

fn architecture(t: &mut Translator<'_>, model: &str, spec: Option<&Spec>) {
    let (path, objection) = (Path::new(model), unsupported(model));
    // A layout's file may lack the size that its name is given with, which only `train` finds out.
    let is_readable = match path.extension() {
        _ if is_layout(model) => path.is_file() || objection.is_none(),
        extension => extension.is_some_and(|end| end == "pt") && path.is_file(),
    };
    if let Some(spec) = spec {
        t.set("model", spec.name.as_str(), "model");
    } else if is_readable {
        t.set("model", model, "model");
    } else if !t.own.replaces("model") {
        // This stands in, so that the other settings are still checked against YOLO's recipe.
        t.set("model", DEFAULT_DETECTOR, "model");
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        t.refuse(
            "model",
            objection.map_or_else(|| format!("there is no such file; {}", suggestion(&stem)), Into::into),
        );
    }
}

fn weights(t: &mut Translator<'_>, model: &str) {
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
        None if named(&pretrained) == named(model) && is_missing_but_published(&pretrained) => {
            t.set("weights", "pretrained", "pretrained");
        }
        None if is_missing_but_published(&pretrained) => {
            let published = named(&pretrained).and_then(|spec| spec.weights.first()?.url.clone());
            t.set("weights", published.unwrap_or(pretrained), "pretrained");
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
        Some(true) if is_missing_but_published(model) => t.set("weights", "pretrained", "model"),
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

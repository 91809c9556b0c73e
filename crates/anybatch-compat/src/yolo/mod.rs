//! Ultralytics' `yolo train`, as of 8.4.

mod data;
mod model;
mod optimizer;
mod version;
mod words;

use std::path::{Path, PathBuf};

use anybatch_core::Result;

use self::data::Data;
use crate::NoteKind::{Differs, Translated};
use crate::own::Own;
use crate::translator::{Translator, has_files};
use crate::value;

/// A setting, its default, and the key that means the same.
const SAME: [(&str, f64, &str); 20] = [
    ("patience", 100.0, "patience"),
    ("seed", 0.0, "seed"),
    ("box", 7.5, "loss.box"),
    ("cls", 0.5, "loss.cls"),
    ("dfl", 1.5, "loss.dfl"),
    ("hsv_h", 0.015, "augment.hue"),
    ("hsv_s", 0.7, "augment.saturation"),
    ("hsv_v", 0.4, "augment.value"),
    ("degrees", 0.0, "augment.degrees"),
    ("translate", 0.1, "augment.translate"),
    ("scale", 0.5, "augment.scale"),
    ("shear", 0.0, "augment.shear"),
    ("flipud", 0.0, "augment.flip_vertical"),
    ("fliplr", 0.5, "augment.flip"),
    ("mosaic", 1.0, "augment.mosaic"),
    ("mixup", 0.0, "augment.mixup"),
    ("perspective", 0.0, "augment.perspective"),
    ("iou", 0.7, "eval.iou"),
    ("max_det", 300.0, "eval.max_det"),
    ("lrf", 0.01, "lr_final"),
];

/// Settings, the default that they must keep, and why.
const FIXED: [(&str, &str, &str); 9] = [
    ("mode", "train", "only training is translated, and `anybatch eval`, `predict` and `export` do the rest"),
    ("time", "None", "a recipe's length is in epochs or steps, so that the hardware cannot change it"),
    ("bgr cutmix multi_scale", "0", "anybatch does not have this augmentation"),
    ("augmentations", "None", "put the pipeline in a file, and add `-- --transform file.py:name`"),
    ("cls_pw", "0", "classes are not weighted"),
    ("cls_remap", "True", "a checkpoint's classes are always matched by name"),
    ("distill_model", "None", "anybatch does not support distillation"),
    ("split", "val", "training evaluates on val, and `anybatch eval --split` evaluates on other splits"),
    ("augment agnostic_nms", "False", "evaluation has no test-time augmentation, and NMS is per class"),
];

const UNNEEDED: [(&str, &str); 6] = [
    ("verbose plots profile save", "a run always writes its weights and metrics"),
    ("deterministic", "the order of the data and its augmentation always follow the seed"),
    ("compile channels_last", "anybatch chooses how a step runs"),
    (
        "overlap_mask mask_ratio dropout dis pose kobj rle angle dlog dgrad dlam auto_augment erasing \
         crop_fraction",
        "training a detector does not use it",
    ),
    (
        "save_json save_hybrid half int8 dnn end2end source vid_stride stream_buffer visualize retina_masks embed \
         show save_frames save_txt save_conf save_crop show_labels show_conf show_boxes line_width boxes hide_labels \
         hide_conf line_thickness format keras optimize dynamic simplify opset workspace tracker",
        "it is for validating, predicting or exporting",
    ),
    ("label_smoothing v5loader image_weights fl_gamma min_memory hydra", "Ultralytics has removed it"),
];

pub(crate) fn translate<'a>(words: &[String], own: &'a Own) -> Result<Translator<'a>> {
    let mut t = Translator::new(words::read(words)?, own);
    for (names, wanted, why) in FIXED {
        names.split(' ').for_each(|name| t.only(name, wanted, why));
    }
    for (name, default, key) in SAME {
        t.copy(name, default, key);
    }
    if t.text("conf").is_some() {
        t.copy("conf", 0.001, "eval.conf");
    }
    let closing = t.count("close_mosaic", 10);
    t.set("augment.close_mosaic", format!("{closing}ep"), "close_mosaic");

    let data = Data::named(&mut t);
    data::image_size(&mut t, &data);
    data::classes(&mut t, &data);
    data::fraction(&mut t, &data);
    let has_masks = model::translate(&mut t);
    copy_paste(&mut t, has_masks, &data);
    if has_masks {
        t.only("overlap_mask", "True", "an image's masks are always drawn on one grid");
        t.only("mask_ratio", "4", "masks are always trained at a quarter of the image's size");
    }
    for (names, why) in UNNEEDED {
        t.unneeded(names, why);
    }
    let devices = devices(&mut t);
    optimizer::translate(&mut t, &data, devices);
    precision(&mut t);
    keeping(&mut t);
    let resumes = resuming(&mut t);
    run_folder(&mut t, resumes, if has_masks { "runs/segment" } else { "runs/detect" });
    Ok(t)
}

fn copy_paste(t: &mut Translator<'_>, has_masks: bool, data: &Data) {
    if t.number("copy_paste", 0.0) == 0.0 {
        return t.unneeded("copy_paste_mode", "copy_paste is 0");
    } else if !has_masks && data.get().is_some_and(|data| data.train.masks() == 0) {
        let why = "Ultralytics pastes only objects with polygons; to paste boxes, add `-- --set augment.copy_paste=X`";
        return t.unneeded("copy_paste copy_paste_mode", why);
    }
    t.copy("copy_paste", 0.0, "augment.copy_paste");
    t.only("copy_paste_mode", "flip", "objects are pasted into their own image, mirrored");
    let boxes = if has_masks { "" } else { ", and a model without masks pastes their whole boxes" };
    t.note(Differs, "copy_paste", format!("objects are pasted after the warp, and not before it{boxes}"));
}

/// Returns how many.
fn devices(t: &mut Translator<'_>) -> u32 {
    let Some(text) = t.text("device").map(|text| text.to_lowercase()) else { return 1 };
    let names = value::items(&text);
    let indices: Option<Vec<_>> = names.iter().map(|name| value::count(name.trim_start_matches("cuda:"))).collect();
    match indices {
        _ if names.is_empty() => {}
        Some(indices) => t.flag("devices", indices, "device"),
        None if names == ["cpu"] => t.flag("devices", ["cpu"], "device"),
        None if names == ["cuda"] => t.flag("devices", [0], "device"),
        None if names.iter().all(|name| *name == "-1") => {
            t.flag("devices", 0..names.len(), "device");
            t.note(
                Differs,
                "device",
                "the first GPUs are used, not the least busy ones; `anybatch devices` shows which are free",
            );
        }
        None => t.refuse("device", "anybatch trains on CUDA GPUs and on the CPU; give indices, or cpu"),
    }
    names.len().max(1) as u32
}

fn precision(t: &mut Translator<'_>) {
    match t.word("amp", &["True", "fp16", "False", "fp32", "bf16"]) {
        // Both tools then mix precisions on a GPU, and not on a CPU.
        "True" | "fp16" => {}
        "bf16" => t.set("precision", "bf16", "amp"),
        _ => t.set("precision", "fp32", "amp"),
    }
    if t.text("quantize").is_some_and(|bits| bits.contains('8')) {
        t.refuse("quantize", "anybatch does not train for int8; remove it, and quantize the exported model");
    }
    t.unneeded("quantize", "evaluation is always at full precision");
}

/// What is kept in memory and on disk, and how often it is scored.
fn keeping(t: &mut Translator<'_>) {
    t.workers("workers");
    if t.text("cache").is_some_and(|text| value::switch(&text) == Some(false)) {
        t.bare_flag("no_cache", "cache");
    } else {
        t.unneeded("cache", "decoded images are cached in spare memory");
    }
    if !t.switch("val", true) {
        t.flag("eval_every", ["100%"], "val");
    }
    let period = t.number("save_period", -1.0);
    if period >= 1.0 {
        t.flag("checkpoint_every", [format!("{period}ep")], "save_period");
        t.note(Differs, "save_period", "only the newest two checkpoints are kept");
    }
}

/// Returns whether the command, or the user's own flags, resume an earlier run.
fn resuming(t: &mut Translator<'_>) -> bool {
    let resumes = t.text("resume").is_some_and(|text| value::switch(&text) != Some(false));
    if resumes && t.text("model").is_some_and(|model| model::named(&model).is_none()) {
        let why = "only the weights of Ultralytics' checkpoints are read; remove it to fine-tune them in a new run";
        t.refuse("resume", why);
    } else if t.switch("resume", false) {
        t.bare_flag("resume", "resume");
        t.note(Translated, "resume", "it resumes anybatch's own run of this command");
    }
    resumes || t.own.replaces("resume")
}

fn run_folder(t: &mut Translator<'_>, resumes: bool, runs: &str) {
    // In an args.yaml, it is where the earlier run went.
    if t.is_in_file("save_dir") {
        t.unneeded("save_dir", "project and name give the new run's folder");
    } else if let Some(folder) = t.text("save_dir") {
        t.unneeded("project name exist_ok", "save_dir gives the run's folder");
        return t.out(folder.as_ref(), "save_dir");
    }
    let (project, name) = (t.text("project"), t.text("name"));
    let reuses = t.switch("exist_ok", false);
    if reuses {
        t.note(Differs, "exist_ok", "a run is never overwritten, so a folder that is already in use is an error");
    }
    let source = match (&project, &name) {
        (None, None) => return,
        (_, Some(_)) => "name",
        (Some(_), None) => "project",
    };
    let runs = if project.is_some() && version::is_before_8_4(t, "project") { "" } else { runs };
    let first = Path::new(runs).join(project.unwrap_or_default()).join(name.as_deref().unwrap_or("train"));
    let numbered =
        |number: u32| if number == 1 { first.clone() } else { PathBuf::from(format!("{}-{number}", first.display())) };
    let taken = (1..u32::MAX).take_while(|&number| has_files(&numbered(number))).count() as u32;
    let number = match (reuses, resumes) {
        (true, _) => 1,
        (false, true) => taken.max(1),
        (false, false) => taken + 1,
    };
    t.flag("out", [numbered(number).display()], source);
}

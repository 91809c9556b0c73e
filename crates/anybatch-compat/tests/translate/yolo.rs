use anybatch_compat::NoteKind::{Differs, Translated, Unneeded};

use crate::support::{Run, Scratch, assert_refused, attempt, run};

const TRAIN: &str = "yolo detect train data=data.yaml model=yolov8n.pt";

#[test]
fn a_pair_is_read_in_the_datas_orientation() {
    for (width, height, wanted) in [(32, 18, "1920x1080"), (18, 32, "1080x1920")] {
        let scratch = Scratch::new();
        let data = scratch.yolo_data(width, height);
        for pair in ["[1920,1080]", "[1080, 1920]", "1080,1920"] {
            let run = run(&format!(
                "yolo train data={data} model=yolov8n.pt epochs=100 imgsz={pair} rect=True cache=False device=0"
            ));
            run.assert_keys(&format!(
                "imgsz='{wanted}' model='yolov8n' weights='pretrained' epochs=100 augment.mosaic=1.0"
            ));
            run.assert_noted(Translated, "imgsz", "the data's orientation");
            run.assert_noted(Differs, "rect", "mosaic=0");
            assert_eq!(["--no-cache", "--devices"].map(|name| run.flag(name).unwrap()), ["", "0"]);
        }
    }
    run(&format!("{TRAIN} imgsz=1080")).assert_keys("imgsz='1088'");
}

#[test]
fn nbs_decides_the_batch_the_group_and_the_decay() {
    for (settings, wanted) in [
        ("", "batch=64 group=16 weight_decay=0.0005"),
        ("nbs=16", "batch=16 group=16 weight_decay=0.0005"),
        ("batch=24", "batch=72 group=24 weight_decay=0.0005625"),
        // Python rounds 2.5 to 2.
        ("batch=4 nbs=10", "batch=8 group=4 weight_decay=0.0004"),
        ("batch=128 device=0,1,2,3", "batch=128 group=32 weight_decay=0.001"),
        ("batch=32 device=[0,1]", "batch=64 group=16"),
        ("batch=-1", "batch=64 group=16"),
    ] {
        run(&format!("{TRAIN} optimizer=SGD {settings}")).assert_keys(wanted);
    }
}

#[test]
fn a_named_optimizer_takes_the_tools_rates_and_auto_ignores_them() {
    run(&format!("{TRAIN} optimizer=AdamW")).assert_keys("lr=0.01 momentum=0.937 warmup_bias_lr=0.1");
    let auto = run(&format!("{TRAIN} lr0=0.5"));
    auto.assert_keys("optimizer='adamw' lr=0.00125 momentum=0.9 warmup_bias_lr=0.0 patience=100");
    auto.assert_noted(Differs, "lr0=0.5", "ignores it");
}

#[test]
fn auto_counts_updates_by_nbs() {
    let scratch = Scratch::new();
    let line = format!("yolo train model=yolov8n data={} batch=1 nbs=1 momentum=0.8", scratch.yolo_data(8, 8));
    run(&format!("{line} epochs=3333")).assert_keys("optimizer='adamw' momentum=0.9");
    run(&format!("{line} epochs=3334")).assert_keys("optimizer='musgd' momentum=0.8 lr=0.01 warmup_bias_lr=0.0");
}

#[test]
fn a_short_run_keeps_the_tools_spans() {
    run(&format!("{TRAIN} epochs=10")).assert_keys("warmup='3ep' augment.close_mosaic='10ep'");
    run(&format!("{TRAIN} epochs = 2 cos_lr")).assert_keys("warmup='1ep' lr_schedule='cosine'");
}

#[test]
fn the_model_names_the_size_and_the_weights() {
    let scratch = Scratch::new();
    let weights = |settings: &str| run(&format!("yolo train data=d {settings}")).recipe.weights;
    let (published, best) = (scratch.write("yolov8s.pt", ""), scratch.write("run/weights/best.pt", ""));
    assert_eq!(weights(&format!("model={published}")), published);
    assert_eq!(weights("model=yolov8s.yaml"), "none");
    assert_eq!(weights("model=yolov8s.yaml pretrained=yolov8s.pt"), "pretrained");
    assert_eq!(weights("model=yolov8s.pt pretrained=False"), "none");
    run(&format!("yolo train data=d model={best}")).assert_keys(&format!("model='{best}' weights='{best}'"));
    assert_eq!(weights(&format!("model={best} -- --model yolov8m")), best);
    scratch.write("run/args.yaml", "model: yolov8l.pt\n");
    run(&format!("yolo train data=d model={best} freeze=10")).assert_keys("model='yolov8l' freeze=['10']");
    run(&format!("{TRAIN} freeze=[0,22.cv2]")).assert_keys("freeze=['model.0','model.22.cv2']");
}

#[test]
fn a_cfg_file_lies_under_the_command_line() {
    let scratch = Scratch::new();
    let file =
        scratch.write("args.yaml", "cfg: null\nepochs: 7\nseed: 3\nconf:\nplots: true\namp: false\nhsv_h: 0.1\n");
    let run = run(&format!("{TRAIN} seed=5 cfg={file}"));
    run.assert_keys("epochs=7 seed=5 precision='fp32' augment.hue=0.1 eval.conf=0.001");
    run.assert_noted(Unneeded, "plots", "");
    let file = scratch.write("args.yaml", "epochs: 7\ncutmix: 0.2\n");
    assert_refused(&format!("{TRAIN} cfg={file}"), &["cutmix: 0.2", "args.yaml:2"]);
}

#[test]
fn a_taken_folder_is_numbered_unless_it_is_resumed() {
    let scratch = Scratch::new();
    let out = |more: &str| run(&format!("{TRAIN} project={} name=a {more}", scratch.path(""))).flag("--out").unwrap();
    assert_eq!(out(""), scratch.path("a"));
    scratch.write("a/recipe.toml", "");
    assert_eq!([out(""), out("resume=True")], [scratch.path("a-2"), scratch.path("a")]);
}

#[test]
fn subsets_and_blends_are_translated() {
    run(&format!("{TRAIN} mixup=0.1 copy_paste=0.3 perspective=0.0005 fraction=0.5 single_cls=True")).assert_keys(
        "augment.mixup=0.1 augment.copy_paste=0.3 augment.perspective=0.0005 fraction=0.5 rename=['*=item']",
    );
    assert_refused(&format!("{TRAIN} classes=[0,2]"), &["classes=[0,2]: ", "cannot be read"]);
}

#[test]
fn what_cannot_be_followed_is_named() {
    assert_refused(
        "yolo pose val model=yolo11n-pose.pt cutmix=0.1 time=2 optimizer=NAdam device=mps epocs=3 hsv_s=7 imgsz=1,2,3",
        &[
            "task=pose: ",
            "mode=val: ",
            "model=yolo11n-pose.pt: anybatch does not train pose models",
            "data: ",
            "cutmix=0.1: ",
            "time=2: ",
            "optimizer=NAdam: ",
            "device=mps: ",
            "did you mean epochs?",
            "hsv_s=7: ",
            "imgsz=1,2,3: ",
        ],
    );
    assert_refused("yolo train data=d resume model=runs/weights/last.pt", &["resume: "]);
    assert_refused(&format!("{TRAIN} --memory 2G"), &["`--memory`", "after `--`"]);
}

#[test]
fn a_model_that_is_missing_or_unsupported_is_the_only_objection() {
    for model in ["model=yolov11n.pt", "model=yolov8n-obb.yaml", "model=absent/best.pt", "model=rtdetr-l.pt"] {
        let refusal = attempt(&format!("yolo train data=d freeze=10 optimizer=SGD {model}")).unwrap_err();
        assert!(refusal.starts_with("model") && !refusal.contains('\n'), "{refusal}");
    }
    let refusal = attempt("yolo train data=d model=yolo99n.pt hsv_s=7").unwrap_err();
    assert!(refusal.lines().count() == 3 && refusal.contains("hsv_s=7: ") && !refusal.contains("tdan"), "{refusal}");
}

#[test]
fn every_generation_and_masks_are_translated() {
    for (settings, wanted) in [
        ("", "model='yolo26n' weights='pretrained' options.nms_free=false"),
        ("segment", "model='yolo26n-seg' weights='pretrained'"),
        ("model=yolov5s.yaml", "model='yolov5su' weights='none'"),
        ("model=yolov10n.pt nms=False", "model='yolov10n' options.nms_free=true"),
        ("model=yolo11n.pt nms=False mask_ratio=2", "model='yolo11n'"),
    ] {
        run(&format!("yolo train data=d {settings}")).assert_keys(wanted);
    }
    assert!(
        run("yolo train data=d model=yolov8n-p2.yaml pretrained=yolov8n.pt").recipe.weights.ends_with("/yolov8n.pt")
    );
    assert_eq!(run("yolo train data=d model=yolo11n-seg.pt name=a").flag("--out").unwrap(), "runs/segment/a");
    assert_refused(
        "yolo segment train data=d mask_ratio=2 overlap_mask=False",
        &["mask_ratio=2: ", "overlap_mask=False: "],
    );
    let scratch = Scratch::new();
    let own = scratch.write("yolo11n.yaml", "");
    run(&format!("yolo train data=d model={own}")).assert_keys(&format!("model='{own}' weights='none'"));
}

/// Keys by which an `args.yaml` of 8.0, of 8.3, of an early 8.4 and of a late 8.4 differ.
const OF_8_0: &str = "keras: false\nimage_weights: false\nfl_gamma: 0.0\nmin_memory: false\nv5loader: false\n";
const OF_8_3: &str = "keras: false\ncutmix: 0.0\nfreeze: None\nmulti_scale: false\n";
const OF_EARLY_8_4: &str = "keras: false\nrle: 1.0\n";
const OF_LATE_8_4: &str = "keras: false\nrle: 1.0\ncls_pw: 0.0\n";

fn repeated(version: &str, keys: &str, words: &str) -> Run {
    let scratch = Scratch::new();
    let file = scratch.write("args.yaml", format!("data: d\nmodel: yolov8n.pt\n{version}{keys}"));
    run(&format!("yolo cfg={file} {words}"))
}

#[test]
fn keys_that_ultralytics_has_dropped_are_noted() {
    let keys = "hydra:\n  output_subdir: null\n  run:\n    dir: .\nlabel_smoothing: 0.0\naugmentations: null\n";
    let run = repeated(OF_8_0, keys, "");
    for name in ["image_weights", "fl_gamma", "min_memory", "v5loader", "hydra", "label_smoothing"] {
        run.assert_noted(Unneeded, name, "has removed it");
    }
    assert_refused(&format!("{TRAIN} augmentations=[Blur]"), &["augmentations=[Blur]: ", "--transform"]);
}

#[test]
fn pretrained_false_means_what_it_did_in_the_version_that_wrote_it() {
    for version in [OF_8_0, OF_8_3, OF_EARLY_8_4] {
        let run = repeated(version, "pretrained: false", "");
        run.assert_keys("weights='pretrained'");
        run.assert_noted(Translated, "pretrained", "ignored it");
        repeated(version, "pretrained: false", "model=yolov8n.yaml").assert_keys("weights='none'");
        repeated(version, "pretrained: false", "pretrained=False").assert_keys("weights='none'");
    }
    for version in [OF_LATE_8_4, ""] {
        let run = repeated(version, "pretrained: false", "");
        run.assert_keys("weights='none'");
        run.assert_noted(Translated, "pretrained", "8.4.45");
    }
}

#[test]
fn a_long_run_under_auto_was_sgd_before_8_4() {
    let scratch = Scratch::new();
    let long = format!("data={} epochs=10001", scratch.yolo_data(8, 8));
    repeated(OF_8_3, "optimizer: auto", &long).assert_keys("optimizer='sgd' lr=0.01 momentum=0.937 warmup_bias_lr=0.0");
    repeated(OF_LATE_8_4, "optimizer: auto", &long).assert_keys("optimizer='musgd'");
    repeated(OF_8_3, "optimizer: auto", "").assert_noted(Differs, "optimizer", "optimizer=SGD");
}

#[test]
fn a_relative_project_is_inside_runs_detect_since_8_4() {
    let out = |run: Run| run.flag("--out").unwrap();
    assert_eq!(out(run(&format!("{TRAIN} project=foo"))), "runs/detect/foo/train");
    assert_eq!(out(run(&format!("{TRAIN} project=foo/bar name=a"))), "runs/detect/foo/bar/a");
    assert_eq!(out(run(&format!("{TRAIN} name=a"))), "runs/detect/a");
    assert_eq!(out(run(&format!("{TRAIN} project=foo save_dir=bar"))), "bar");
    assert_eq!(out(repeated(OF_LATE_8_4, "project: foo\nsave_dir: /old", "")), "runs/detect/foo/train");
    assert_eq!(out(repeated(OF_8_3, "project: foo", "")), "foo/train");
    assert_eq!(out(repeated(OF_8_3, "project: foo", "project=bar")), "runs/detect/bar/train");
}

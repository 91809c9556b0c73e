use anybatch_compat::NoteKind::{Differs, Translated, Unneeded};

use crate::support::{Scratch, assert_refused, run};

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
    assert_refused(&format!("yolo train data=d model={best}"), &["best.pt: ", "-- --model"]);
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
    let file = scratch.write("args.yaml", "epochs: 7\nmixup: 0.2\n");
    assert_refused(&format!("{TRAIN} cfg={file}"), &["mixup: 0.2", "args.yaml:2"]);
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
fn what_cannot_be_followed_is_named() {
    assert_refused(
        "yolo segment val model=yolo11n.pt mixup=0.1 time=2 optimizer=NAdam device=mps epocs=3 hsv_s=7 imgsz=1,2,3",
        &[
            "task=segment: ",
            "mode=val: ",
            "model=yolo11n.pt: ",
            "data: ",
            "mixup=0.1: ",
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

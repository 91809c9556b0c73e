use anybatch_compat::NoteKind::Translated;

use crate::support::{assert_refused, attempt, run};

const RCNN: &str = "detectron2 faster_rcnn_R_50_FPN_1x.yaml";

#[test]
fn own_flags_replace_the_translated_ones_that_they_would_clash_with() {
    let run =
        run(&format!("{RCNN} --num-gpus 2 SOLVER.MAX_ITER 7 -- --epochs 2 --imgsz 320 --batch 4 DATA --devices cpu"));
    run.assert_keys("data='DATA' epochs=2 imgsz='320' batch=4 group=4");
    assert_eq!(["--steps", "--min-size", "--max-size"].map(|name| run.flag(name)), [None, None, None]);
    assert_eq!(run.flag("--devices").unwrap(), "cpu");
    run.assert_noted(Translated, "SOLVER.MAX_ITER 7", "overridden");
}

#[test]
fn a_group_that_still_fits_is_kept() {
    run(&format!("{RCNN} --num-gpus 8 -- DATA --batch 4")).assert_keys("batch=4 group=2");
}

#[test]
fn own_flags_beat_translated_assignments() {
    let line = "yolo train data=d model=yolov8n.pt degrees=10 fliplr=0.2 box=5";
    run(line).assert_keys("augment.degrees=10.0 augment.flip=0.2");
    run(&format!("{line} -- --augment none --set loss.box=1"))
        .assert_keys("augment.degrees=0.0 augment.flip=0.0 loss.box=1.0");
}

#[test]
fn another_backbone_brings_its_own_weights() {
    let run = run(&format!("{RCNN} MODEL.RESNETS.DEPTH 101 -- DATA --backbone resnet101.a1_in1k"));
    run.assert_keys("weights='imagenet' backbone='resnet101.a1_in1k'");
}

#[test]
fn random_weights_are_not_frozen_unless_the_config_says_so() {
    run(&format!("{RCNN} -- DATA --weights none")).assert_keys("rcnn.freeze_at=0");
    run(&format!("{RCNN} MODEL.WEIGHTS '' -- DATA")).assert_keys("weights='none' rcnn.freeze_at=2");
}

#[test]
fn awkward_words_survive_the_shell() {
    let run = run(r#"tdan --train-set "it's \$HOME *" -cp 'my runs'"#);
    assert_eq!(
        (&*run.translation.arguments[0], run.flag("--out").unwrap()),
        ("it's $HOME *", "my runs/TDAN/4x".into())
    );
    let dashes = attempt("train_ssd --data=-d --model-dir=-o -- --lr .5").unwrap().arguments;
    assert!(dashes[0] == "./-d" && dashes.contains(&"--out=-o".into()), "{dashes:?}");
}

#[test]
fn mistakes_after_the_dashes_are_named() {
    assert_refused("tdan -- --recipe recipe.toml", &["--recipe", "--set"]);
    assert_refused("tdan -- --set nesterof=true", &["did you mean `nesterov`"]);
}

#[test]
fn a_schedule_follows_the_length_and_the_optimizer_after_the_dashes() {
    run("train_ssd --data=x -- --steps 100000").assert_keys(r#"lr_period="100%""#);
    run("tdan --train-set x -- --epochs 700").assert_keys(r#"lr_milestones=["200ep","400ep","600ep"]"#);
    run("yolo train data=d model=yolov8n.pt lr0=0.001 -- --epochs 2 --optimizer sgd")
        .assert_keys(r#"warmup="1ep" lr=0.001"#);
    run("detectron2 mask_rcnn_R_50_FPN_3x.yaml SOLVER.MAX_ITER 300 -- D --steps 9000")
        .assert_keys(r#"warmup="1000step""#);
}

#[test]
fn nothing_of_the_users_is_passed_over_or_written_into() {
    run("yolo train data=d model=yolo_best.pt -- --model yolov8s").assert_keys(r#"weights="yolo_best.pt""#);
    run("yolo train data=d model=runs/typo/yolov8n.pt").assert_keys(r#"weights="runs/typo/yolov8n.pt""#);
    assert_refused("detectron2 mask_rcnn_R_50_FPN_3x.yaml INPUT.CROP.ENABLE True -- D", &["INPUT.CROP.ENABLED?"]);
    let folder = crate::support::Scratch::new();
    folder.write("fruit/labels.txt", "BACKGROUND");
    let translated = run(&format!("train_ssd --data=x --model-dir={}", folder.path("fruit")));
    assert_eq!(translated.flag("--out"), Some(folder.path("fruit/anybatch")));
}

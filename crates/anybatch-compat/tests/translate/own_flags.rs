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
    assert_refused("tdan -- a b", &["both `a` and `b`"]);
    assert_refused("tdan -- --recipe recipe.toml", &["--recipe", "--set"]);
    assert_refused("tdan -- --set nesterof=true", &["did you mean `nesterov`"]);
}

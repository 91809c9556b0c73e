use anybatch_compat::NoteKind::{Differs, Translated, Unneeded};

use crate::support::{Scratch, assert_refused, run};

#[test]
fn three_gpus_become_three_groups() {
    let run = run("train_ssd --dataset-type=voc --data=DIR --model-dir=OUT --batch-size=12 --epochs=400 --workers=0 \
                   --use-cuda=True --gpu-devices 0 1 2");
    run.assert_keys(
        "data='DIR' model='ssd-mobilenet' weights='pretrained' batch=12 group=4 epochs=400 lr_period='100%'",
    );
    assert_eq!(["--out", "--devices", "--workers"].map(|name| run.flag(name).unwrap()), ["OUT", "0 1 2", "0"]);
    run.assert_noted(Differs, "--t-max", "rises again");
    run.assert_noted(Unneeded, "--dataset-type", "detected");
}

#[test]
fn the_tools_defaults_hold_even_from_scratch() {
    let wanted =
        "data='data' batch=4 epochs=30 optimizer='sgd' lr=0.01 backbone_lr_factor=0.1 lr_period='100ep' warmup='0step'";
    run("train_ssd").assert_keys(wanted);
    run("train_ssd --pretrained-ssd=").assert_keys(&format!("{wanted} weights='none'"));
}

#[test]
fn rates_schedule_and_freezing_carry_over() {
    let run = run(
        "train_ssd --lr 0.03 --base-net-lr 3e-4 --extra-layers-lr .03 --momentum 0.8 --weight-decay 0 --gamma 0.5 \
                   --scheduler multi-step --milestones '5, 9' --freeze-net --resolution 512 --validation-epochs 5 \
                   --use-cuda false --batch 6",
    );
    run.assert_keys(
        "lr=0.03 backbone_lr_factor=0.01 momentum=0.8 weight_decay=0.0 lr_milestones=['5ep','9ep'] lr_gamma=0.1",
    );
    run.assert_keys("lr_schedule='step' freeze=['backbone','extras'] imgsz='512' batch=6 group=6");
    assert_eq!(["--eval-every", "--devices"].map(|name| run.flag(name).unwrap()), ["5ep", "cpu"]);
    run.assert_noted(Unneeded, "--gamma", "ignores it");
}

#[test]
fn weights_follow_the_tools_precedence() {
    let all = run("train_ssd --pretrained-ssd a.pth --base-net b.pth --resume c.pth");
    all.assert_keys("weights='c.pth'");
    all.assert_noted(Unneeded, "--base-net", "together with --resume");
    let scratch = Scratch::new();
    let line = format!("train_ssd --pretrained-ssd {}", scratch.path("mobilenet-v1-ssd-mp-0_675.pth"));
    run(&line).assert_noted(Translated, "--pretrained-ssd", "downloaded");
    let file = scratch.write("mobilenet-v1-ssd-mp-0_675.pth", "");
    assert_eq!(run(&line).recipe.weights, file);
}

#[test]
fn other_splits_than_the_tools_are_pointed_out() {
    let (scratch, has_note) = (Scratch::new(), |line: &str| !run(line).translation.notes.is_empty());
    let line = format!("train_ssd --data {}", scratch.path(""));
    scratch.write("ImageSets/Main/trainval.txt", "a\nb\n");
    assert!(!has_note(&line));
    scratch.write("ImageSets/Main/val.txt", "b\n");
    run(&line).assert_noted(Differs, "--data", "trainval.txt");
}

#[test]
fn several_datasets_and_balance_are_translated() {
    let line = crate::support::attempt("train_ssd --balance-data --data a b").unwrap().command_line();
    assert!(line.starts_with("anybatch train a b --") && line.contains(" --balance "), "{line}");
}

#[test]
fn every_obstacle_is_named_at_once() {
    assert_refused(
        "train_ssd --net vgg16-ssd --epoks 3 --momentum 2 --lr fast --extra-layers-lr 1 --memory 2G",
        &[
            "--net vgg16-ssd: ",
            "--epoks 3: ",
            "--momentum 2: ",
            "--lr fast: it must be a number",
            "--extra-layers-lr 1: ",
            "put it after `--`",
        ],
    );
    assert_refused("train_ssd --batch-size", &["--batch-size has no value"]);
    assert_refused("train_ssd --batch-size 0", &["--batch-size 0: ", "1 or more"]);
    assert_refused("train_ssd --momentun 0.5", &["did you mean --momentum?"]);
    assert_refused("train_ssd --freeze-net DIR", &["`DIR` belongs to no flag"]);
}

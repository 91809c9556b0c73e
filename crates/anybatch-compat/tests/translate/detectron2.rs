use std::fmt::Write;

use anybatch_compat::NoteKind::{Differs, Translated, Unneeded};

use crate::support::{Scratch, assert_refused, run};

const MASKS: &str = "detectron2 mask_rcnn_R_50_FPN_3x.yaml";

#[test]
fn batch_28_is_one_group_and_all_warm_up() {
    let run = run(&format!(
        "{MASKS} MODEL.MASK_ON False SOLVER.IMS_PER_BATCH 28 SOLVER.BASE_LR 0.00025 SOLVER.MAX_ITER 1000 \
         MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 128 MODEL.ROI_HEADS.NUM_CLASSES 5 MODEL.WEIGHTS model_final_f10217.pkl -- DATA"
    ));
    run.assert_keys(
        "model='faster-rcnn' batch=28 group=28 lr=0.00025 steps=1000 warmup='1000step' lr_schedule='constant'",
    );
    run.assert_keys(
        "rcnn.roi_regions=128 min_size=[640,672,704,736,768,800] rcnn.proposals=1000 rcnn.rpn_candidates=2000",
    );
    let published = "detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x/137849600/model_final_f10217.pkl";
    assert_eq!(run.recipe.weights, published);
    run.assert_noted(Unneeded, "NUM_CLASSES", "from the dataset");
    run.assert_noted(Translated, "WARMUP_ITERS", "whole run");
}

#[test]
fn weights_that_exist_or_are_addresses_are_passed_on() {
    let scratch = Scratch::new();
    for weights in [&scratch.write("model_final_f10217.pkl", ""), "detectron2://a/model_final_f10217.pkl", "mine.pth"] {
        assert_eq!(run(&format!("{MASKS} MODEL.WEIGHTS {weights} -- DATA")).recipe.weights, weights);
    }
}

#[test]
fn bases_are_found_from_the_file_that_names_them() {
    let scratch = Scratch::new();
    scratch.write(
        "shared/low.yaml",
        "_BASE_: ../Base-RCNN-FPN.yaml\nSOLVER: {BASE_LR: 0.5, MOMENTUM: 0.5, MAX_ITER: 70_000}\n",
    );
    scratch.write("shared/middle.yaml", "_BASE_: low.yaml\nSOLVER:\n  MOMENTUM: 0.6\n  STEPS: (10, 20,)\n");
    let top =
        scratch.write("mine/top.yaml", "_BASE_: '../shared/middle.yaml'\nSOLVER:\n  BASE_LR: 0.25\n  GAMMA: 0.5\n");
    let run = run(&format!("detectron2 --num-gpus 4 --config-file {top} SOLVER.GAMMA=0.2 -- DATA"));
    run.assert_keys("lr=0.25 momentum=0.6 steps=70000 lr_milestones=['10step','20step'] lr_gamma=0.2 batch=16 group=4");
    run.assert_noted(Translated, "Base-RCNN-FPN.yaml", "no such file");
    assert_eq!(run.flag("--devices").unwrap(), "0 1 2 3");
}

#[test]
fn a_dump_has_aliases_tuples_and_sections_for_other_models() {
    let scratch = Scratch::new();
    let dump = scratch.write(
        "output/config.yaml",
        format!(
            "_BASE_: Base-RCNN-FPN.yaml
INPUT:
  MIN_SIZE_TRAIN: !!python/tuple
  - 480
  - 512
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[16], [32], [64], [128], [256]]
  RETINANET:
    BBOX_REG_WEIGHTS: &ones [1.0, 1.0, 1.0, 1.0]
    NUM_CONVS: 4
  RPN:
    BBOX_REG_WEIGHTS: *ones
  FPN:
    NORM: ''
OUTPUT_DIR: {}
SOLVER:
  AMP: {{ENABLED: true}}
  WEIGHT_DECAY_BIAS: null
TEST:
  EVAL_PERIOD: 50
",
            scratch.path("output")
        ),
    );
    let run = run(&format!("detectron2 {dump} -- DATA"));
    run.assert_keys("min_size=[480,512] rcnn.anchor_scale=0.5 precision='fp16' decay_norms_and_biases=true");
    run.assert_noted(Unneeded, "MODEL.RETINANET.*", "does not use");
    run.assert_noted(Differs, "INPUT.MIN_SIZE_TEST", "largest");
    assert_eq!(
        (run.flag("--out"), run.flag("--eval-every").unwrap()),
        (Some(scratch.path("output/anybatch")), "50step".into())
    );
}

#[test]
fn a_reference_world_size_scales_the_schedule() {
    let run = run(&format!("{MASKS} --num-gpus 2 SOLVER.REFERENCE_WORLD_SIZE 8 -- DATA"));
    run.assert_keys(
        "batch=4 group=2 lr=0.005 steps=1080000 warmup='4000step' lr_milestones=['840000step','1000000step']",
    );
}

#[test]
fn each_scheduler_carries_over() {
    let line = format!("{MASKS} SOLVER.MAX_ITER 90 SOLVER.WARMUP_ITERS 0 SOLVER.LR_SCHEDULER_NAME");
    run(&format!("{line} WarmupCosineLR SOLVER.BASE_LR_END 0.002 -- DATA"))
        .assert_keys("lr_schedule='cosine' lr_final=0.1");
    run(&format!("{line} WarmupStepWithFixedGammaLR SOLVER.NUM_DECAYS 2 SOLVER.GAMMA 0.5 -- DATA"))
        .assert_keys("lr_milestones=['30step','60step'] lr_gamma=0.5 warmup='0step'");
}

#[test]
fn each_parameter_is_clipped_alone() {
    let line = |settings: &str| {
        let clip = settings.replace('.', "SOLVER.CLIP_GRADIENTS.");
        format!("{MASKS} SOLVER.CLIP_GRADIENTS.ENABLED True {clip} -- DATA")
    };
    run(&line("")).assert_keys("clip_value=1.0 clip_tensor_norm=0.0 clip_norm=0.0");
    run(&line(".CLIP_TYPE norm .CLIP_VALUE 5")).assert_keys("clip_value=0.0 clip_tensor_norm=5.0 clip_norm=0.0");
    run(&(line("") + " --set clip_norm=3")).assert_keys("clip_value=0.0 clip_tensor_norm=0.0 clip_norm=3.0");
    assert_refused(&line(".CLIP_TYPE norm .NORM_TYPE 1"), &["the L2 norm"]);
    assert_refused(&line(".CLIP_TYPE full_model"), &["value or norm"]);
    assert_refused(&line(".CLIP_VALUE 0"), &["every gradient 0"]);
}

#[test]
fn another_network_is_refused_by_the_key_that_makes_it_so() {
    for (settings, words) in [
        ("MODEL.META_ARCHITECTURE RetinaNet", "MODEL.META_ARCHITECTURE RetinaNet: "),
        ("MODEL.RESNETS.DEPTH 101", "-- --backbone"),
        ("MODEL.ROI_MASK_HEAD.NORM GN", "MODEL.ROI_MASK_HEAD.NORM GN: "),
        ("MODEL.ANCHOR_GENERATOR.SIZES [[8,16],[32],[64],[128],[256]]", "SIZES"),
        ("MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS [[1.0]]", "ASPECT_RATIOS"),
        ("INPUT.CROP.ENABLED True", "INPUT.CROP.ENABLED True: "),
        ("SOLVER.BASE_RL 1", "did you mean SOLVER.BASE_LR?"),
        ("MODEL.ROI_HEADS.POSITIVE_FRACTION 2", "MODEL.ROI_HEADS.POSITIVE_FRACTION 2: "),
        ("--eval-only", "--eval-only: "),
        ("SOLVER.BASE_LR", "`SOLVER.BASE_LR` has no value"),
    ] {
        assert_refused(&format!("{MASKS} {settings} -- DATA"), &[words]);
    }
    assert_refused(MASKS, &["DATASETS.TRAIN", "-- DATA"]);
    assert_refused("detectron2 mask_rcnn_R_50_FPN_9x.yaml -- DATA", &["9x.yaml does not exist"]);
    // Without a base, the defaults are a C4 network.
    let scratch = Scratch::new();
    assert_refused(&format!("detectron2 {} -- DATA", scratch.write("a.yaml", "SEED: 1")), &["MODEL.BACKBONE.NAME"]);
}

#[test]
fn a_file_that_is_no_plain_config_is_refused_at_its_line() {
    let scratch = Scratch::new();
    let mut aliases = String::from("A0: &a0 [x, x, x, x]\n");
    for level in 1..40 {
        writeln!(aliases, "A{level}: &a{level} [*a{0}, *a{0}, *a{0}, *a{0}]", level - 1).unwrap();
    }
    scratch.write("b.yaml", "_BASE_: ./a.yaml\n");
    for (text, words) in [
        (
            "SEED: 1\nVERSION: !!python/object/apply:eval ['1 + 1']\n",
            "a.yaml:2: the tag !!python/object/apply:eval is never run",
        ),
        ("_BASE_: b.yaml\n", "is its own base"),
        ("SEED: 1\n_BASE_: c.yaml\n", "a.yaml:2: the base"),
        ("SOLVER: {GAMMA: 1}\nSOLVER: {MOMENTUM: 0}\n", "a.yaml:2: `SOLVER` is also on line 1"),
        ("SEED: &a [*a]\n", "inside its own anchor"),
        (&aliases, "expand to too much"),
        (&format!("SEED: {}{}", "[".repeat(100), "]".repeat(100)), "nested too deeply"),
        ("SEED: [1\n", "correct the YAML"),
        ("SEED: 1\n---\nSEED: 2\n", "second YAML document"),
        ("", "no `KEY: value` lines"),
    ] {
        assert_refused(&format!("detectron2 {} -- DATA", scratch.write("a.yaml", text)), &[words]);
    }
    assert_refused(&format!("detectron2 {} -- DATA", scratch.path("")), &["not a file"]);
    assert_refused("detectron2 lazy.py -- DATA", &["never run"]);
}

use anybatch_compat::NoteKind::{Differs, Translated, Unneeded};

use crate::support::{Run, Scratch, assert_refused, run};

pub(crate) const CONFIG: &str = r#"# Sixty masks an image.
model {
  faster_rcnn {
    num_classes: 2
    number_of_stages: 3
    image_resizer { identity_resizer {} }
    feature_extractor { type: 'faster_rcnn_inception_v2' }
    first_stage_anchor_generator { grid_anchor_generator { scales: [
      0.5,  # small
      1.0
    ] } }
    first_stage_max_proposals: 200
    second_stage_box_predictor { mask_rcnn_box_predictor {
      predict_instance_masks: true
      fc_hyperparams { regularizer { l2_regularizer { weight: 0.0 } } }
    } }
    second_stage_post_processing { batch_non_max_suppression { iou_threshold: 0.55 max_total_detections: 80 } }
    second_stage_mask_prediction_loss_weight: 4.0
  }
}
train_config: {
  batch_size: 12;
  num_steps: 5000
  optimizer { momentum_optimizer: { learning_rate: { manual_step_learning_rate {
    initial_learning_rate: 0.004
    schedule { step: 3000 learning_rate: .0008 }
    schedule { step: 4000 learning_rate: 1.60000004e-4 }
    schedule { step: 9000 learning_rate: 0 }
  } } } }
  gradient_clipping_by_norm: 10.0
  fine_tune_checkpoint: "inception/model.ckpt"
  data_augmentation_options { random_horizontal_flip {} }
  batch_queue_capacity: 50
}
train_input_reader: {
  tf_record_input_reader { input_path: "records/train.record-?????-of-00002" }
  label_map_path: "records/labels.pbtxt"
  num_batch_queue_threads: 32
  mask_type: PNG_MASKS
}
eval_config { num_examples: 10 }
eval_input_reader { tf_record_input_reader { input_path: "records/val.record" } }
"#;

/// The command for [`CONFIG`], with one part of it replaced.
fn line(scratch: &Scratch, from: &str, to: &str) -> String {
    assert!(CONFIG.contains(from));
    format!("tf {}", scratch.write("pipeline.config", CONFIG.replacen(from, to, 1)))
}

fn with(from: &str, to: &str) -> Run {
    run(&line(&Scratch::new(), from, to))
}

/// All that is inside `learning_rate: { }`.
fn manual_rate() -> &'static str {
    &CONFIG[CONFIG.find("manual_step").unwrap()..CONFIG.find(" } } }\n  gradient").unwrap()]
}

#[test]
fn the_stand_in_replaces_inception_on_request_and_the_queues_are_gone() {
    let scratch = Scratch::new();
    let run = run(&format!(
        "{} --num_clones=6 --num_workers=6 --ps_tasks=1 --train_dir out --logtostderr -- --model mask-rcnn",
        line(&scratch, "", "")
    ));
    run.assert_keys(
        "model='mask-rcnn' backbone='resnet50' weights='pretrained' imgsz='native' batch=12 group=2 steps=5000",
    );
    run.assert_keys("lr=0.004 lr_milestones=['3000step','4000step'] lr_gamma=0.2 warmup='0step' weight_decay=0.0");
    run.assert_keys(
        "clip_tensor_norm=10.0 rcnn.proposals=200 rcnn.roi_regions=64 eval.iou=0.55 eval.max_det=80 eval.conf=0.0",
    );
    run.assert_keys("augment.flip=0.5 ema_decay=0.0");
    run.assert_noted(Differs, "feature_extractor", "Inception v2 is replaced");
    run.assert_noted(Differs, "feature_extractor", "(R50-FPN), COCO-pretrained");
    run.assert_noted(Differs, "mask_prediction_loss_weight", "a weight of 1");
    run.assert_noted(Unneeded, "train_config.batch_queue_capacity", "no queue");
    run.assert_noted(Unneeded, "train_input_reader.num_batch_queue_threads", "no queue");
    assert_eq!(["--devices", "--out"].map(|name| run.flag(name).unwrap()), ["0 1 2 3 4 5", "out"]);
}

#[test]
fn inception_is_built_as_the_config_says() {
    let run = with("", "");
    run.assert_keys("model='mask-rcnn-inception-v2' weights='inception/model.ckpt' rcnn.anchor_scales=[0.5,1.0]");
    // The fields' defaults are not the sample config's values.
    run.assert_keys("rcnn.proposals=200 mask.channels=256 loss.mask=4.0 loss.box=1.0 loss.rpn_box=1.0");
    run.assert_noted(Differs, "fine_tune_checkpoint", "also loads the heads");
    with("masks: true", "masks: true use_dropout: true dropout_keep_probability: 0.8").assert_keys("rcnn.dropout=0.2");
    with("regularizer {", "initializer { random_normal_initializer {} } regularizer {").assert_noted(
        Differs,
        "initializer",
        "as in the sample config",
    );
    with("masks: true", "masks: true mask_prediction_conv_depth: 0").assert_keys("mask.channels=32");
    with("number_of_stages: 3", "").assert_noted(Differs, "number_of_stages", "only with 3 stages");
    with("identity_resizer {}", "pad_to_multiple_resizer { multiple: 32 }")
        .assert_noted(Differs, "multiple", "anchors");
    with("inception/", "PATH_TO_BE_CONFIGURED/").assert_keys("weights='pretrained'");
    with("fine_tune_checkpoint: \"inception/model.ckpt\"", "").assert_keys("weights='none'");
}

#[test]
fn checkpoints_are_found_beside_the_config_and_in_the_training_folder() {
    let scratch = Scratch::new();
    scratch.write("inception/model.ckpt.index", "");
    scratch.write("trained/model.ckpt-9.index", "");
    let run = run(&format!("{} --train_dir {}", line(&scratch, "", ""), scratch.path("trained")));
    assert_eq!(run.recipe.weights, scratch.path("inception/model.ckpt"));
    run.assert_noted(Differs, "--train_dir", "would continue from its checkpoint");
}

#[test]
fn what_only_the_stand_in_takes_chooses_it() {
    let scratch = Scratch::new();
    for own in [
        "--backbone resnet18",
        "--weights imagenet",
        "--weights a.pkl",
        "--weights a.safetensors",
        "--set rcnn.anchor_scale=2",
    ] {
        run(&format!("{} -- {own}", line(&scratch, "", ""))).assert_keys("model='mask-rcnn'");
    }
    for model in ["mask-rcnn", "mask-rcnn-inception-v2"] {
        let earlier = run(&format!("{} -- --model {model}", line(&scratch, "", ""))).recipe;
        scratch.write("run/recipe.toml", earlier.to_toml().unwrap());
        for weights in ["run", "run/best.safetensors"] {
            let run = run(&format!("{} -- --weights {}", line(&scratch, "", ""), scratch.path(weights)));
            assert_eq!(run.recipe.model, model);
        }
    }
    let other = line(&scratch, "inception_v2", "resnet101");
    assert_refused(&format!("{other} -- --model mask-rcnn-inception-v2"), &["needs a config for it"]);
    with("model.ckpt", "model.pth").assert_keys("model='mask-rcnn' weights='inception/model.pth'");
    with("inception_v2", "resnet101").assert_keys("model='mask-rcnn' weights='pretrained'");
    run(&format!("{} -- --model faster-rcnn-inception-v2", line(&scratch, "", ""))).assert_keys("loss.box=1.0");
}

#[test]
fn only_the_legacy_trainer_clips_each_tensor() {
    let scratch = Scratch::new();
    let with_flags = |flags: &str| run(&format!("{} {flags}", line(&scratch, "", "")));
    with_flags("--model_dir=out").assert_keys("clip_norm=10.0 clip_tensor_norm=0.0");
    with_flags("--train_dir=out").assert_keys("clip_norm=0.0 clip_tensor_norm=10.0");
    with_flags("--train_dir=out -- --set clip_norm=3").assert_keys("clip_norm=3.0 clip_tensor_norm=0.0");
}

#[test]
fn only_the_legacy_trainer_divides_the_batch_between_replicas() {
    const IN_STEP: &str = "replicas_to_aggregate: 8 sync_replicas: true";
    let translated = |extractor: &str, fields: &str, flags: &str| {
        let scratch = Scratch::new();
        let config = CONFIG.replace("inception_v2", extractor).replace("num_steps", &format!("{fields} num_steps"));
        run(&format!("tf {} {flags}", scratch.write("pipeline.config", config)))
    };
    for flags in ["--train_dir=out", "--num_clones=1", "--worker_replicas=8"] {
        translated("inception_v2", IN_STEP, flags).assert_keys("batch=8 group=1");
        translated("inception_v2", "replicas_to_aggregate: 8", flags).assert_keys("batch=12 group=12");
    }
    for flags in ["", "--model_dir=out"] {
        let run = translated("inception_v2", IN_STEP, flags);
        run.assert_keys("batch=12 group=12");
        run.assert_noted(Unneeded, "replicas_to_aggregate", "legacy/train.py");
    }
    // The legacy trainer cannot run a config for TensorFlow 2.
    for flags in ["", "--train_dir=out"] {
        translated("resnet50_keras", IN_STEP, flags).assert_keys("batch=12 group=12");
        translated("resnet50", &format!("{IN_STEP} fine_tune_checkpoint_version: V2"), flags).assert_keys("batch=12");
    }
    translated("resnet50_keras", IN_STEP, "--num_workers=2").assert_keys("batch=12 group=6");
    translated("resnet50_keras", IN_STEP, "--num_workers=5").assert_keys("batch=12 group=3");
    translated("inception_v2", "", "--num_clones=5").assert_keys("batch=10 group=2");
}

#[test]
fn each_resizer_carries_over() {
    let keeping = "keep_aspect_ratio_resizer { min_dimension: 800 pad_to_max_dimension: true }";
    with("identity_resizer {}", keeping).assert_keys("min_size=[800] max_size=1024");
    let fixed = with("identity_resizer {}", "fixed_shape_resizer { height: 480 width: 640 }");
    fixed.assert_keys("imgsz='640x480'");
    fixed.assert_noted(Differs, "fixed_shape_resizer", "not stretched");
}

#[test]
fn each_rate_carries_over() {
    with(manual_rate(), "constant_learning_rate {}").assert_keys("lr=0.002 lr_schedule='constant'");
    with(manual_rate(), "cosine_decay_learning_rate { learning_rate_base: .04 total_steps: 6000 warmup_learning_rate: .01 warmup_steps: 50 }")
        .assert_keys("lr=0.04 lr_schedule='cosine' lr_period='6000step' warmup='50step' warmup_lr_factor=0.25");
    with(manual_rate(), "exponential_decay_learning_rate { decay_steps: 2000 }")
        .assert_keys("lr_milestones=['2000step','4000step'] lr_gamma=0.95");
    with("initial_learning_rate: 0.004", "initial_learning_rate: 0.0004 warmup: true")
        .assert_keys("lr=0.0008 warmup='3000step' warmup_lr_factor=0.5 lr_milestones=['4000step']");
    with("schedule {", "schedule { step: 0 learning_rate: 0.004 } schedule {").assert_keys("lr=0.004 lr_gamma=0.2");
}

#[test]
fn a_manual_rate_ends_with_the_steps_after_the_dashes() {
    let scratch = Scratch::new();
    let shorter = run(&format!("{} -- --steps 3500", line(&scratch, "", "")));
    shorter.assert_keys("steps=3500 lr_milestones=['3000step'] lr_gamma=0.2");
    shorter.assert_noted(Translated, "schedule.step", "are dropped");
}

#[test]
fn masks_flips_decay_and_the_average_follow_the_config() {
    with("predict_instance_masks: true", "").assert_keys("model='faster-rcnn-inception-v2'");
    with("random_horizontal_flip {}", "random_vertical_flip { probability: 0.25 }")
        .assert_keys("augment.flip=0.0 augment.flip_vertical=0.25");
    with("weight: 0.0", "weight: 4e-5").assert_keys("weight_decay=4e-5 decay_norms_and_biases=false");
    with("num_examples: 10", "use_moving_averages: true").assert_keys("ema_decay=0.9999 ema_ramp=0.0");
}

#[test]
fn both_splits_are_read_only_where_one_pattern_tells_them_apart() {
    let scratch = Scratch::new();
    for name in
        ["train.record-00000-of-00002", "train.record-00001-of-00002", "val.record", "labels.pbtxt", "train.csv"]
    {
        scratch.write(&format!("records/{name}"), "");
    }
    let line = line(&scratch, "", "");
    let both = run(&line);
    assert_eq!(both.translation.arguments[0], scratch.path("records/*"));
    both.assert_noted(Translated, "train_input_reader.tf_record", "beside the config");
    both.assert_noted(Unneeded, "label_map_path", "beside the shards");
    scratch.write("records/old_train.record", "");
    let one = run(&line);
    assert_eq!(one.translation.arguments[0], scratch.path("records/train.record-?????-of-00002"));
    one.assert_noted(Differs, "eval_input_reader", "held out");
    assert_eq!(run(&format!("{line} -- DATA")).translation.arguments[0], "DATA");
}

#[test]
fn what_cannot_be_followed_is_named_with_its_line() {
    for (from, to, words) in [
        ("faster_rcnn {", "ssd {", "model.ssd ("),
        (
            "faster_rcnn {",
            "image_resizer { identity_resizer {} } faster_rcnn {",
            ":3): `image_resizer` is misplaced inside model; move it, or a brace, so that it is inside model.faster_rcnn",
        ),
        ("eval_config {", "num_steps: 5 eval_config {", "`num_steps` is misplaced at the top level"),
        ("num_examples: 10", "train_config { batch_size: 1 }", "`train_config` is misplaced inside eval_config"),
        ("scales: [", "height_stride: 8 scales: [", "height_stride: 8 ("),
        ("0.5,  # small", "0,", "`rcnn.anchor_scales` is 0; it must be from"),
        ("num_classes: 2", "first_stage_atrous_rate: 2", "or train the R50-FPN stand-in"),
        ("masks: true", "masks: true mask_hight: 3", "did you mean"),
        ("momentum_optimizer", "rms_prop_optimizer", "train_config.optimizer ("),
        ("random_horizontal_flip {}", "random_crop_image { min_area: 0.5 }", "random_crop_image ("),
        ("1.60000004e-4", "1e-5", "make the factors equal"),
        ("num_steps: 5000", "", "never stops"),
        ("batch_size: 12", "batch_size: BATCH", "pipeline.config:22): it must be a whole number"),
        ("batch_size: 12", "batch_size: 12 batch_size: 2", "batch_size: [12, 2]"),
        ("batch_size", "bach_size", "did you mean train_config.batch_size?"),
        ("mask_type: PNG_MASKS", "num_keypoints: 17", "train_input_reader.num_keypoints: 17"),
        ("num_steps: 5000", "num_steps=5000", "pipeline.config:23: `num_steps=5000` is out of place"),
        ("eval_config {", "eval_config { {", "pipeline.config:41: `{` is out of place"),
        ("num_examples: 10 }", "", "pipeline.config:41: `eval_config` is not closed"),
        ("\"inception/model.ckpt\"", "\"inception", "pipeline.config:31: the quote"),
        ("num_examples: 10", &"a { ".repeat(10_000), "nested too deeply"),
    ] {
        assert_refused(&line(&Scratch::new(), from, to), &[words]);
    }
}

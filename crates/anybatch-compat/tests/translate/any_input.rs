use anybatch_compat::{Tool, translate};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::support::{Scratch, attempt, run};
use crate::tf;

const YAML: &str =
    "_BASE_: Base-RCNN-FPN.yaml\nSOLVER: &s\n  BASE_LR: 0.5 # café\n  STEPS: (1, 2)\nINPUT:\n  MIN_SIZE_TRAIN: [64]\n";

const VALUES: [&str; 16] = [
    "0",
    "-1",
    "1",
    "0.5",
    "4294967295",
    "1e300",
    "1e-300",
    "nan",
    "",
    "None",
    "True",
    "[]",
    "[0,0]",
    "(1,4294967295)",
    "[[",
    "é'",
];

/// A tool, its least command, and the names whose values it computes with.
const COMMANDS: [(Tool, &str, &str); 5] = [
    (
        Tool::TrainSsd,
        "",
        "--lr --base-net-lr --batch-size --epochs --t-max --gpu-devices --milestones --data --resolution",
    ),
    (Tool::Tdan, "", "-b -n -g -l -cp"),
    (
        Tool::Yolo,
        "data=d model=yolov8n",
        "batch nbs epochs imgsz device warmup_epochs freeze weight_decay seed save_period model",
    ),
    (
        Tool::Detectron2,
        "mask_rcnn_R_50_FPN_1x.yaml",
        "--num-gpus --num-machines SOLVER.REFERENCE_WORLD_SIZE SOLVER.IMS_PER_BATCH SOLVER.MAX_ITER SOLVER.STEPS SEED \
         SOLVER.BASE_LR INPUT.MIN_SIZE_TRAIN MODEL.ANCHOR_GENERATOR.SIZES MODEL.RPN.IOU_THRESHOLDS",
    ),
    (Tool::Tf, "CONFIG", "--num_clones --num_workers --num_train_steps --checkpoint_every_n"),
];

#[test]
fn encodings_and_line_ends_change_nothing() {
    let scratch = Scratch::new();
    for (tool, text) in [("detectron2", YAML), ("tf", tf::CONFIG)] {
        let arguments = |bytes: &[u8]| run(&format!("{tool} {} -- DATA", scratch.write("config", bytes))).translation;
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect::<Vec<_>>();
        for bytes in [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(arguments(&bytes), arguments(text.as_bytes()));
        }
    }
}

proptest! {
    #[test]
    fn any_value_gives_a_recipe_or_a_refusal(
        (tool, least, names) in select(&COMMANDS[..]),
        settings in prop::collection::vec((any::<Index>(), select(&VALUES[..])), 1..4),
    ) {
        let (scratch, names) = (Scratch::new(), names.split_whitespace().collect::<Vec<_>>());
        let least = least.replace("CONFIG", &scratch.write("config", tf::CONFIG));
        let settings = settings.iter().map(|(name, value)| format!("{}={value}", name.get(&names)));
        let words: Vec<_> = least.split_whitespace().map(String::from).chain(settings).collect();
        if translate(tool, &words, &["DATA".into()]).is_ok() {
            run(&format!("{tool} {} -- DATA", shlex::try_join(words.iter().map(String::as_str)).unwrap()));
        }
    }

    #[test]
    fn a_damaged_config_gives_a_recipe_or_a_refusal(
        (tool, text) in select(vec![("detectron2", YAML), ("tf", tf::CONFIG)]),
        damage in prop::collection::vec((any::<Index>(), select(&b"{}[]()'\":,#&*!\\\n 09-\xff"[..])), 1..4),
    ) {
        let (scratch, mut bytes) = (Scratch::new(), text.as_bytes().to_vec());
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        let line = format!("{tool} {} -- DATA", scratch.write("config", bytes));
        if attempt(&line).is_ok() {
            run(&line);
        }
    }
}

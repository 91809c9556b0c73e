//! The model zoo's R50-FPN configs and weights. Scripts get these by name from the installed package, so users
//! seldom have the files.

use std::path::Path;

use super::network::SHAPE;
use crate::NoteKind::Translated;
use crate::settings::{Setting, Settings};
use crate::translator::Translator;

pub(super) const WITHOUT_A_FILE: &str = "does not exist; correct the path. Only Base-RCNN-FPN.yaml and the zoo's \
                                         {faster,mask}_rcnn_R_50_FPN_{1x,3x}.yaml are known by name";

const BOXES: &str = "COCO-Detection";
const MASKS: &str = "COCO-InstanceSegmentation";
/// The folder, the config, and the trained weights inside `FOLDER/CONFIG`.
const MODELS: [(&str, &str, &str); 4] = [
    (BOXES, "faster_rcnn_R_50_FPN_1x", "137257794/model_final_b275ba.pkl"),
    (BOXES, "faster_rcnn_R_50_FPN_3x", "137849458/model_final_280758.pkl"),
    (MASKS, "mask_rcnn_R_50_FPN_1x", "137260431/model_final_a54504.pkl"),
    (MASKS, "mask_rcnn_R_50_FPN_3x", "137849600/model_final_f10217.pkl"),
];

/// What all five have beside the network's shape.
const SHARED: [(&str, &str); 11] = [
    ("MODEL.ANCHOR_GENERATOR.SIZES", "[[32], [64], [128], [256], [512]]"),
    ("MODEL.RPN.PRE_NMS_TOPK_TRAIN", "2000"),
    ("MODEL.RPN.PRE_NMS_TOPK_TEST", "1000"),
    ("MODEL.RPN.POST_NMS_TOPK_TRAIN", "1000"),
    ("INPUT.MIN_SIZE_TRAIN", "[640, 672, 704, 736, 768, 800]"),
    ("DATASETS.TRAIN", "[coco_2017_train]"),
    ("DATASETS.TEST", "[coco_2017_val]"),
    ("SOLVER.IMS_PER_BATCH", "16"),
    ("SOLVER.BASE_LR", "0.02"),
    ("SOLVER.STEPS", "[60000, 80000]"),
    ("SOLVER.MAX_ITER", "90000"),
];

pub(super) fn config(file: &Path) -> Option<Settings> {
    let name = file.file_name()?.to_str()?.strip_suffix(".yaml")?;
    let shape = SHAPE.iter().map(|&(key, _, ours)| (key, ours));
    let mut pairs: Vec<_> = shape.chain(SHARED).collect();
    if name != "Base-RCNN-FPN" {
        // The LVIS folders have other settings under the same names.
        let (folder, ..) = MODELS.iter().find(|model| model.1 == name && !file.to_string_lossy().contains("LVIS"))?;
        pairs.push(("MODEL.WEIGHTS", "detectron2://ImageNetPretrained/MSRA/R-50.pkl"));
        pairs.push(("MODEL.MASK_ON", if *folder == MASKS { "True" } else { "False" }));
        if name.ends_with("3x") {
            pairs.extend([("SOLVER.STEPS", "[210000, 250000]"), ("SOLVER.MAX_ITER", "270000")]);
        }
    }
    let place = Some(format!("{name}.yaml"));
    let setting = |key: &str, text| Setting { place: place.clone(), ..Setting::new(&format!("{key}: "), text) };
    Some(pairs.into_iter().map(|(key, text)| (key.to_owned(), setting(key, text))).collect())
}

pub(super) fn weights(t: &mut Translator<'_>) {
    const NAME: &str = "MODEL.WEIGHTS";
    let weights = t.text(NAME).unwrap_or("none".into());
    let is_missing = !weights.contains("://") && !Path::new(&weights).exists();
    let published = MODELS.iter().find(|(.., file)| Path::new(file).file_name() == Path::new(&weights).file_name());
    match published.filter(|_| is_missing && !t.own.replaces("weights")) {
        Some((folder, config, file)) => {
            t.set("weights", format!("detectron2://{folder}/{config}/{file}"), NAME);
            t.note(Translated, NAME, "there is no such file, so the model zoo's weights are downloaded");
        }
        None => t.set("weights", weights, NAME),
    }
}

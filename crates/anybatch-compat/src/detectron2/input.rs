//! `DATASETS`, `DATALOADER`, `INPUT` and `TEST`.

use super::network::HAS_NO_USE;
use crate::NoteKind::{Differs, Translated, Unneeded};
use crate::translator::Translator;

const MIN_SIZE: &str = "INPUT.MIN_SIZE_TRAIN";
/// How finely a range of sides is sampled: the stride that images are padded to.
const SIDE_STEP: usize = 32;
/// The recipe's own limit, which keeps a range's list short.
const LARGEST_SIDE: u32 = 32_768;

pub(super) fn translate(t: &mut Translator<'_>) {
    if t.own.data.is_empty() {
        t.refuse("DATASETS.TRAIN", "Detectron2 registers its datasets in Python; name yours by adding `-- DATA`");
    }
    t.note_any(Translated, "DATASETS.", "TRAIN TEST", "replaced by the splits of the dataset after `--`");
    let proposals =
        "PROPOSAL_FILES_TRAIN PROPOSAL_FILES_TEST PRECOMPUTED_PROPOSAL_TOPK_TRAIN PRECOMPUTED_PROPOSAL_TOPK_TEST";
    t.note_any(Unneeded, "DATASETS.", proposals, HAS_NO_USE);
    t.unneeded("TEST.KEYPOINT_OKS_SIGMAS TEST.PRECISE_BN", HAS_NO_USE);

    t.only("DATALOADER.SAMPLER_TRAIN", "TrainingSampler", "anybatch samples every image equally often");
    t.unneeded("DATALOADER.REPEAT_THRESHOLD DATALOADER.REPEAT_SQRT", "it is for another sampler");
    let groups = t.switch("DATALOADER.ASPECT_RATIO_GROUPING", true);
    t.set("aspect_grouping", groups, "DATALOADER.ASPECT_RATIO_GROUPING");
    if t.switch("DATALOADER.FILTER_EMPTY_ANNOTATIONS", true) {
        t.note(Differs, "DATALOADER.FILTER_EMPTY_ANNOTATIONS", "images without objects are trained on, as background");
    }

    t.only("INPUT.FORMAT", "BGR", "the network uses Detectron2's default channel order");
    t.unneeded("INPUT.MASK_FORMAT", "polygons and bitmaps are both read");
    t.only("INPUT.CROP.ENABLED", "False", "anybatch does not have this augmentation");
    t.only("TEST.AUG.ENABLED", "False", "evaluation has no test-time augmentation");
    t.unneeded(
        "INPUT.CROP.TYPE INPUT.CROP.SIZE TEST.AUG.MIN_SIZES TEST.AUG.MAX_SIZE TEST.AUG.FLIP",
        "it is not enabled",
    );
    let flip = t.word("INPUT.RANDOM_FLIP", &["horizontal", "vertical", "none"]);
    for (key, direction) in [("augment.flip", "horizontal"), ("augment.flip_vertical", "vertical")] {
        t.set(key, if flip == direction { 0.5 } else { 0.0 }, "INPUT.RANDOM_FLIP");
    }
    sizes(t);
}

fn sizes(t: &mut Translator<'_>) {
    let mut sides = t.counts(MIN_SIZE).unwrap_or(vec![800]);
    if t.word("INPUT.MIN_SIZE_TRAIN_SAMPLING", &["choice", "range"]) == "range" {
        match sides[..] {
            [least, most] if least <= most && most <= LARGEST_SIDE => {
                sides = (least..most).step_by(SIDE_STEP).chain([most]).collect();
                t.note(
                    Differs,
                    "INPUT.MIN_SIZE_TRAIN_SAMPLING",
                    format!("sizes are sampled from the range in steps of {SIDE_STEP}"),
                );
            }
            _ => t.refuse(MIN_SIZE, format!("a range must be two sides up to {LARGEST_SIDE}, the smaller first")),
        }
    }
    let largest = sides.iter().max().copied().unwrap_or_default();
    let cap = t.count("INPUT.MAX_SIZE_TRAIN", 1333);
    if sides == [0] {
        t.set("imgsz", "native", MIN_SIZE);
    } else if sides.is_empty() {
        t.refuse(MIN_SIZE, "it must have at least one side");
    } else {
        t.set("min_size", sides, MIN_SIZE);
        t.set("max_size", cap, "INPUT.MAX_SIZE_TRAIN");
    }
    for (name, default, ours) in [("INPUT.MIN_SIZE_TEST", 800, largest), ("INPUT.MAX_SIZE_TEST", 1333, cap)] {
        if t.count(name, default) != ours {
            t.note(Differs, name, "evaluation uses the largest training size");
        }
    }
}

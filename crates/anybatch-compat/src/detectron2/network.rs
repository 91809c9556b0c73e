//! `MODEL`: what must be as in R50-FPN, and what the recipe can vary.

use anybatch_core::Result;

use crate::NoteKind::{Differs, Unneeded};
use crate::translator::{Translator, amount};
use crate::value;

/// Where R50-FPN is not Detectron2's default: the key, that default, and anybatch's value.
pub(super) const SHAPE: [(&str, &str, &str); 10] = [
    ("MODEL.BACKBONE.NAME", "build_resnet_backbone", "build_resnet_fpn_backbone"),
    ("MODEL.RESNETS.OUT_FEATURES", "[res4]", "[res2, res3, res4, res5]"),
    ("MODEL.FPN.IN_FEATURES", "[]", "[res2, res3, res4, res5]"),
    ("MODEL.RPN.IN_FEATURES", "[res4]", "[p2, p3, p4, p5, p6]"),
    ("MODEL.ROI_HEADS.NAME", "Res5ROIHeads", "StandardROIHeads"),
    ("MODEL.ROI_HEADS.IN_FEATURES", "[res4]", "[p2, p3, p4, p5]"),
    ("MODEL.ROI_BOX_HEAD.NAME", "None", "FastRCNNConvFCHead"),
    ("MODEL.ROI_BOX_HEAD.NUM_FC", "0", "2"),
    ("MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", "14", "7"),
    ("MODEL.ROI_MASK_HEAD.NUM_CONV", "0", "4"),
];

const MASK_HEAD: &str = "MODEL.ROI_MASK_HEAD";
const RESNETS: &str = "MODEL.RESNETS";

/// Defaults that anybatch keeps: a section, and its `KEY=VALUE` pairs.
const KEPT: [(&str, &str); 9] = [
    ("MODEL", "LOAD_PROPOSALS=False KEYPOINT_ON=False PIXEL_MEAN=[103.53,116.28,123.675] PIXEL_STD=[1,1,1]"),
    (
        RESNETS,
        "DEPTH=50 NUM_GROUPS=1 WIDTH_PER_GROUP=64 NORM=FrozenBN STRIDE_IN_1X1=True RES5_DILATION=1 \
         RES2_OUT_CHANNELS=256 STEM_OUT_CHANNELS=64 DEFORM_ON_PER_STAGE=[False,False,False,False]",
    ),
    ("MODEL.FPN", "OUT_CHANNELS=256 NORM=None FUSE_TYPE=sum"),
    ("MODEL.PROPOSAL_GENERATOR", "NAME=RPN MIN_SIZE=0"),
    ("MODEL.ANCHOR_GENERATOR", "NAME=DefaultAnchorGenerator OFFSET=0"),
    (
        "MODEL.RPN",
        "HEAD_NAME=StandardRPNHead CONV_DIMS=[-1] BOUNDARY_THRESH=-1 IOU_LABELS=[0,-1,1] LOSS_WEIGHT=1 \
         BBOX_REG_LOSS_TYPE=smooth_l1 BBOX_REG_LOSS_WEIGHT=1 BBOX_REG_WEIGHTS=[1,1,1,1] SMOOTH_L1_BETA=0",
    ),
    ("MODEL.ROI_HEADS", "IOU_LABELS=[0,1] PROPOSAL_APPEND_GT=True"),
    (
        "MODEL.ROI_BOX_HEAD",
        "FC_DIM=1024 NUM_CONV=0 NORM=None POOLER_TYPE=ROIAlignV2 POOLER_SAMPLING_RATIO=0 CLS_AGNOSTIC_BBOX_REG=False \
         BBOX_REG_LOSS_TYPE=smooth_l1 BBOX_REG_LOSS_WEIGHT=1 BBOX_REG_WEIGHTS=[10,10,5,5] SMOOTH_L1_BETA=0 \
         TRAIN_ON_PRED_BOXES=False USE_FED_LOSS=False USE_SIGMOID_CE=False",
    ),
    (
        MASK_HEAD,
        "NAME=MaskRCNNConvUpsampleHead CONV_DIM=256 NORM=None CLS_AGNOSTIC_MASK=False POOLER_TYPE=ROIAlignV2 \
         POOLER_RESOLUTION=14 POOLER_SAMPLING_RATIO=0",
    ),
];

const UNUSED: &str = "RETINANET SEM_SEG_HEAD PANOPTIC_FPN ROI_KEYPOINT_HEAD ROI_BOX_CASCADE_HEAD \
                      ANCHOR_GENERATOR.ANGLES RESNETS.DEFORM_MODULATED RESNETS.DEFORM_NUM_GROUPS ROI_BOX_HEAD.CONV_DIM \
                      ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES";
pub(super) const HAS_NO_USE: &str = "this model does not use it";

/// A setting, its default, and the key that means the same.
const SAME: [(&str, f64, &str); 8] = [
    ("MODEL.RPN.BATCH_SIZE_PER_IMAGE", 256.0, "rcnn.rpn_regions"),
    ("MODEL.RPN.POSITIVE_FRACTION", 0.5, "rcnn.rpn_positive_fraction"),
    ("MODEL.RPN.NMS_THRESH", 0.7, "rcnn.rpn_nms_iou"),
    ("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 512.0, "rcnn.roi_regions"),
    ("MODEL.ROI_HEADS.POSITIVE_FRACTION", 0.25, "rcnn.roi_positive_fraction"),
    ("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.05, "eval.conf"),
    ("MODEL.ROI_HEADS.NMS_THRESH_TEST", 0.5, "eval.iou"),
    ("TEST.DETECTIONS_PER_IMAGE", 100.0, "eval.max_det"),
];

/// Each level's anchor, in pixels, at a scale of 1.
const SIDES: [f64; 5] = [32.0, 64.0, 128.0, 256.0, 512.0];

/// Another kind of model differs in dozens of keys, and one line says more than a list of them.
pub(super) fn require_rcnn(t: &mut Translator<'_>) -> Result<()> {
    let (name, default, ours) = SHAPE[0];
    let why = "anybatch has Faster and Mask R-CNN with an FPN; start from a config like mask_rcnn_R_50_FPN_3x.yaml";
    if t.text("MODEL.META_ARCHITECTURE").is_some_and(|kind| kind != "GeneralizedRCNN") {
        t.refuse("MODEL.META_ARCHITECTURE", why);
    } else if t.text(name).as_deref().unwrap_or(default) != ours {
        t.refuse(name, why);
    }
    t.verdict()
}

pub(super) fn translate(t: &mut Translator<'_>) {
    let has_masks = t.switch("MODEL.MASK_ON", false);
    t.set("model", if has_masks { "mask-rcnn" } else { "faster-rcnn" }, "MODEL.MASK_ON");
    if t.own.has_other_backbone() {
        t.note_any(Differs, "MODEL.", "PIXEL_MEAN PIXEL_STD", "replaced by the --backbone after `--`");
        t.note(Differs, RESNETS, "replaced by the --backbone after `--`");
    }
    if !has_masks {
        t.unneeded(MASK_HEAD, HAS_NO_USE);
    }
    t.note_any(Unneeded, "MODEL.", UNUSED, HAS_NO_USE);
    t.unneeded("MODEL.ROI_HEADS.NUM_CLASSES", "the classes come from the dataset");
    require_r50_fpn(t, has_masks);
    // Beside the user's own choice of weights, the recipe decides whether there is anything worth freezing.
    if t.has("MODEL.BACKBONE.FREEZE_AT") || !t.own.replaces("weights") {
        t.copy("MODEL.BACKBONE.FREEZE_AT", 2.0, "rcnn.freeze_at");
    }
    anchors(t);
    regions(t);
}

/// Objects to each key that would make another network, unless its part is absent or replaced.
fn require_r50_fpn(t: &mut Translator<'_>, has_masks: bool) {
    let has_other_backbone = t.own.has_other_backbone();
    let mut require = |name: &str, default: &str, ours: &str| {
        let is_of_backbone = name.starts_with(RESNETS) || name.starts_with("MODEL.PIXEL_");
        let is_moot = (name.starts_with(MASK_HEAD) && !has_masks) || (is_of_backbone && has_other_backbone);
        if !is_moot && !value::means(t.written(name).as_deref().unwrap_or(default), ours) {
            let other = if name.starts_with(RESNETS) { ", or name a timm model by `-- --backbone`" } else { "" };
            t.refuse(name, format!("anybatch's R-CNN is R50-FPN as published; set it to {ours}{other}"));
        }
    };
    for (section, pairs) in KEPT {
        for (key, kept) in pairs.split(' ').filter_map(|pair| pair.split_once('=')) {
            require(&format!("{section}.{key}"), kept, kept);
        }
    }
    for (name, default, ours) in SHAPE {
        require(name, default, ours);
    }
}

/// The side that a level's list holds, if it holds just one.
fn only_side(level: &str) -> Option<f64> {
    let [side] = value::items(level)[..] else { return None };
    value::number(side)
}

fn anchors(t: &mut Translator<'_>) {
    const SIZES: &str = "MODEL.ANCHOR_GENERATOR.SIZES";
    const RATIOS: &str = "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS";
    let sizes = t.text(SIZES).unwrap_or_default();
    let sides: Vec<_> = value::items(&sizes).into_iter().map(only_side).collect::<Option<_>>().unwrap_or_default();
    let scales: Vec<_> = sides.iter().zip(SIDES).map(|(side, usual)| side / usual).collect();
    if sides.len() == SIDES.len() && scales.iter().all(|&scale| value::are_close(scale, scales[0])) {
        t.set("rcnn.anchor_scale", amount(scales[0]), SIZES);
    } else {
        t.refuse(
            SIZES,
            "each FPN level must have one anchor size, twice that of the level before; write a multiple of \
             [[32], [64], [128], [256], [512]]",
        );
    }
    let is_usual = |ratios: &str| value::means(ratios, "[0.5, 1, 2]");
    if t.text(RATIOS).is_some_and(|text| !is_usual(&text) && !value::items(&text).into_iter().all(is_usual)) {
        t.refuse(RATIOS, "anybatch's anchors have three aspect ratios; set it to [[0.5, 1.0, 2.0]]");
    }
}

fn regions(t: &mut Translator<'_>) {
    const RPN_IOUS: &str = "MODEL.RPN.IOU_THRESHOLDS";
    const ROI_IOUS: &str = "MODEL.ROI_HEADS.IOU_THRESHOLDS";
    for (name, default, key) in SAME {
        t.copy(name, default, key);
    }
    let candidates = t.copy("MODEL.RPN.PRE_NMS_TOPK_TRAIN", 12_000.0, "rcnn.rpn_candidates");
    let proposals = t.copy("MODEL.RPN.POST_NMS_TOPK_TRAIN", 2000.0, "rcnn.proposals");
    for (name, default, ours) in [
        ("MODEL.RPN.PRE_NMS_TOPK_TEST", 6000.0, (candidates / 2.0).floor()),
        ("MODEL.RPN.POST_NMS_TOPK_TEST", 1000.0, proposals),
    ] {
        if !value::are_close(t.number(name, default), ours) {
            t.note(Differs, name, format!("evaluation uses {ours}, which is derived from the training value"));
        }
    }
    if let [negative, positive] = t.numbers(RPN_IOUS).unwrap_or(vec![0.3, 0.7])[..] {
        t.set("rcnn.rpn_negative_iou", negative, RPN_IOUS);
        t.set("rcnn.rpn_positive_iou", positive, RPN_IOUS);
    } else {
        t.refuse(RPN_IOUS, "it must be two numbers");
    }
    match t.numbers(ROI_IOUS).unwrap_or(vec![0.5])[..] {
        [positive] => t.set("rcnn.roi_positive_iou", positive, ROI_IOUS),
        _ => t.refuse(ROI_IOUS, "it must be one number"),
    }
}

"""R-CNN, as a Detectron2 checkpoint with a config that needs no `_BASE_`."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING

import yaml  # type: ignore[import-untyped]

from ...weights.files import CLASSES
from ..base.export import Exported, ExportRequest, saved_by_pytorch
from ..base.model import Recipe
from .anchors import ASPECTS, side_of
from .fpn import LEVELS
from .mask_head import MASK_CROP_SIDE
from .roi_heads import BOX_CROP_SIDE

if TYPE_CHECKING:
    from .faster import FasterRcnn


def _model(model: FasterRcnn, recipe: Recipe) -> dict[str, object]:
    settings, evaluation = recipe["rcnn"], recipe["eval"]
    stages, maps = [f"res{level}" for level in LEVELS[:-1]], [f"p{level}" for level in LEVELS]
    return {
        "META_ARCHITECTURE": "GeneralizedRCNN",
        "MASK_ON": model.network.roi_heads.mask_head is not None,
        "BACKBONE": {"NAME": "build_resnet_fpn_backbone", "FREEZE_AT": settings["freeze_at"]},
        "RESNETS": {"DEPTH": 50, "OUT_FEATURES": stages},
        "FPN": {"IN_FEATURES": list(stages)},
        "ANCHOR_GENERATOR": {
            "SIZES": [[side_of(level, model.anchor_scale)] for level in LEVELS],
            "ASPECT_RATIOS": [list(ASPECTS)],
        },
        "RPN": {
            "IN_FEATURES": maps,
            "BATCH_SIZE_PER_IMAGE": settings["rpn_regions"],
            "POSITIVE_FRACTION": settings["rpn_positive_fraction"],
            "IOU_THRESHOLDS": [settings["rpn_negative_iou"], settings["rpn_positive_iou"]],
            "NMS_THRESH": settings["rpn_nms_iou"],
            "PRE_NMS_TOPK_TRAIN": settings["rpn_candidates"],
            "PRE_NMS_TOPK_TEST": model.candidates_in_evaluation,
            "POST_NMS_TOPK_TRAIN": settings["proposals"],
            "POST_NMS_TOPK_TEST": settings["proposals"],
        },
        "ROI_HEADS": {
            "NAME": "StandardROIHeads",
            "IN_FEATURES": maps[:-1],
            "NUM_CLASSES": len(recipe["classes"]),
            "BATCH_SIZE_PER_IMAGE": settings["roi_regions"],
            "POSITIVE_FRACTION": settings["roi_positive_fraction"],
            "IOU_THRESHOLDS": [settings["roi_positive_iou"]],
            "SCORE_THRESH_TEST": evaluation["conf"],
            "NMS_THRESH_TEST": evaluation["iou"],
        },
        "ROI_BOX_HEAD": {"NAME": "FastRCNNConvFCHead", "NUM_FC": 2, "POOLER_RESOLUTION": BOX_CROP_SIDE},
        "ROI_MASK_HEAD": {"NAME": "MaskRCNNConvUpsampleHead", "NUM_CONV": 4, "POOLER_RESOLUTION": MASK_CROP_SIDE},
    }


def _input(recipe: Recipe, size: tuple[int, int] | None) -> dict[str, object]:
    """Detectron2 has only a short side and a cap on the long one. A short side of 0 leaves images as they are."""
    if recipe["min_size"]:
        short_sides, longest = recipe["min_size"], recipe["max_size"]
    else:
        shortest, longest = sorted(size or (0, 0))
        short_sides = [shortest]
    return {
        "MIN_SIZE_TRAIN": short_sides,
        "MAX_SIZE_TRAIN": longest,
        "MIN_SIZE_TEST": max(short_sides),
        "MAX_SIZE_TEST": longest,
    }


def as_checkpoint(model: FasterRcnn, request: ExportRequest, recipe: Recipe) -> Exported:
    path, size = request.path, request.trained_size
    config = {
        "VERSION": 2,
        "MODEL": {"WEIGHTS": str(path.absolute())} | _model(model, recipe),
        "INPUT": _input(recipe, size),
        "TEST": {"DETECTIONS_PER_IMAGE": recipe["eval"]["max_det"]},
    }
    state, names = dict(model.network.state_dict()), {CLASSES: list(recipe["classes"])}
    # Detectron2 tells its two kinds of file apart by their names.
    if path.suffix == ".pkl":
        arrays = {name: tensor.numpy() for name, tensor in state.items()}
        content = pickle.dumps({"model": arrays, "__author__": "anybatch"} | names, protocol=4)
    else:
        content = saved_by_pytorch({"model": state} | names)
    return Exported(content, yaml.safe_dump(config, sort_keys=False, default_flow_style=None))

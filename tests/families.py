"""The smallest run of each model family."""

import contextlib
from typing import NamedTuple
from unittest import mock

from anybatch.models.rcnn import fpn, mask_head, roi_heads, rpn
from support import write_clips, write_scenes


class Family(NamedTuple):
    # For `anybatch.train`.
    options: dict
    # Modules that can be checkpointed.
    blocks: list


_COMMON = {"weights": "none", "precision": "fp64", "imgsz": 64, "batch": 2}
_FEW_REGIONS = {"rcnn.roi_regions": 4, "rcnn.proposals": 8, "rcnn.rpn_regions": 16, "eval.max_det": 2}
_RCNN = _COMMON | {"backbone": "test_resnet", "set": _FEW_REGIONS}
_SMALL_REGIONS = {"rcnn.anchor_size": 48, "rcnn.crop_size": 4, "rcnn.rpn_channels": 16, "mask.size": 5}
_INCEPTION = _COMMON | {"model": "mask-rcnn-inception-v2", "set": _FEW_REGIONS | _SMALL_REGIONS | {"rcnn.dropout": 0.1}}
FAMILIES = {
    "yolo": Family(_COMMON | {"model": "yolov8n"}, ["model.0", "model.2", "model.9", "model.22.cv2.0"]),
    "ssd": Family(_COMMON | {"model": "ssd-mobilenet"}, ["base_net.1", "base_net.11", "extras.0"]),
    "faster-rcnn": Family(_RCNN | {"model": "faster-rcnn"}, ["backbone.bottom_up.layer3", "roi_heads.box_head"]),
    "mask-rcnn": Family(_RCNN | {"model": "mask-rcnn"}, ["backbone.bottom_up.layer3", "roi_heads.mask_head"]),
    "inception": Family(_INCEPTION, ["FirstStageFeatureExtractor.InceptionV2.Mixed_4a", "SecondStageFeatureExtractor"]),
    "tdan": Family(_COMMON | {"model": "tdan", "imgsz": 6}, ["recon_layer.0", "recon_layer.9"]),
}


@contextlib.contextmanager
def narrow_rcnn():
    """At their own widths, R-CNN's heads take most of a test's time in float64."""
    with contextlib.ExitStack() as patches:
        for module in (fpn, mask_head, roi_heads, rpn):
            patches.enter_context(mock.patch.object(module, "WIDTH", 16))
        patches.enter_context(mock.patch.object(roi_heads, "_HIDDEN", 32))
        yield


def data_for(family, folder):
    return write_clips(folder / "data") if family == "tdan" else write_scenes(folder / "data", polygons=True)

"""Each model's first losses against stored ones.

Other tests compare two ways to run the same code, and pass if both change. These fail if anything changes that decides
a result: the initial weights, the data's order, augmentation, a loss, the optimizer, the schedule or a default.
"""

import anybatch
import pytest
import torch
from families import FAMILIES
from stored_values import IS_STORING, losses_of, store, stored
from support import write_clips, write_scenes

TOLERANCE = 1e-7
# MuSGD orthogonalises its update in bfloat16, whose products depend on the processor.
MUSGD_TOLERANCE = 1e-3
# PyTorch draws the same initial weights with AVX2 and AVX-512. Otherwise their last bits differ, and YOLO's updates
# magnify that, so only the first step can be compared.
HAS_THE_SAME_WEIGHTS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
OTHER_WEIGHTS_TOLERANCE = 1e-4

COMMON = {"weights": "none", "precision": "fp64", "imgsz": 64, "batch": 2, "steps": 3}
# The shares are not the defaults, and are low enough to limit the sample, so that the losses depend on them.
FEW_REGIONS = {"rcnn.rpn_regions": 16, "rcnn.rpn_positive_share": 0.125, "rcnn.proposals": 8, "rcnn.roi_regions": 4}
RCNN = {"backbone": "test_resnet", "set": FEW_REGIONS | {"rcnn.roi_positive_share": 0.5, "eval.max_det": 1}}
# Without instructions for bfloat16, orthogonalising these takes half a minute.
WIDE_LAYERS = [f"model.{layer}" for layer in (5, 6, 7, 8, 9, 12, 18, 19, 21, "22.cv2.2", "22.cv3.2")]
CASES = {
    "ssd-mobilenet": {"model": "ssd-mobilenet", "batch": 3, "set": {"loss.negatives_a_positive": 2}},
    "faster-rcnn": RCNN | {"model": "faster-rcnn", "backbone": "resnet50"},
    "mask-rcnn": RCNN | {"model": "mask-rcnn", "imgsz": None, "min_size": [64, 72], "max_size": 96},
    "inception": {"model": "mask-rcnn-inception-v2", "set": FAMILIES["inception"].options["set"]},
    "yolov8n": {"model": "yolov8n", "batch": 3},
    "yolov8n-musgd": {"model": "yolov8n", "batch": 3, "optimizer": "musgd", "freeze": WIDE_LAYERS},
    "tdan": {"model": "tdan", "imgsz": 6},
}


@pytest.mark.parametrize("case", CASES)
def test_the_first_losses_are_the_stored_ones(case, tmp_path):
    data = write_clips(tmp_path / "data") if case == "tdan" else write_scenes(tmp_path / "data", polygons=True)
    run = anybatch.train(
        data, out=tmp_path / "run", eval_every="never", checkpoint_every="never", **COMMON | CASES[case]
    )
    if IS_STORING and HAS_THE_SAME_WEIGHTS:
        store("losses.json", case, losses_of(run))
    (first, *later), (stored_first, *stored_later) = losses_of(run), stored("losses.json", case)
    assert first == pytest.approx(stored_first, rel=TOLERANCE if HAS_THE_SAME_WEIGHTS else OTHER_WEIGHTS_TOLERANCE)
    if HAS_THE_SAME_WEIGHTS:
        tolerance = MUSGD_TOLERANCE if "musgd" in case else TOLERANCE
        assert later == [pytest.approx(row, rel=tolerance) for row in stored_later]

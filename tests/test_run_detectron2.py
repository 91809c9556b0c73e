"""Detectron2's DefaultTrainer under `anybatch run`. ANYBATCH_TEST_DETECTRON2 names a Python that has it."""

import json
import math
import os
from pathlib import Path

import anybatch
import pytest
from support import MIB, command, real_data
from unchanged import SCRIPTS, plan_lines

PYTHON = os.environ.get("ANYBATCH_TEST_DETECTRON2")
pytestmark = pytest.mark.skipif(not PYTHON, reason="ANYBATCH_TEST_DETECTRON2 names no Python with Detectron2")


@pytest.mark.parametrize(
    ("budget", "overrides"),
    [
        pytest.param(1700 * MIB, "SOLVER.IMS_PER_BATCH 4 SOLVER.MAX_ITER 2 INPUT.MIN_SIZE_TRAIN 384,448", id="small"),
        pytest.param(10240 * MIB, "", id="28-images"),
    ],
)
def test_faster_rcnn_trains_in_a_budget(tmp_path, monkeypatch, budget, overrides):
    # That Python gets anybatch, whose engine suits any version, and none of our other packages.
    (packages := tmp_path / "packages").mkdir()
    (packages / "anybatch").symlink_to(Path(anybatch.__file__).parent)
    monkeypatch.setenv("PYTHONPATH", str(packages))
    script = [SCRIPTS / "with_detectron2.py", tmp_path, real_data("coco-tiny"), *overrides.split()]
    done = command("run", f"--memory={budget}B", PYTHON, *script, seconds=3600)
    assert done.status == 0, done.err
    print(*plan_lines(done.err), f"peak RSS {done.peak_bytes / MIB:.0f} MiB", sep="\n")
    assert (len(plan_lines(done.err)), done.peak_bytes <= budget) == (1, True)
    metrics = json.loads((tmp_path / "metrics.json").read_text().splitlines()[-1])
    assert 0 < metrics["total_loss"] < math.inf
    assert (tmp_path / "model_final.pth").exists()

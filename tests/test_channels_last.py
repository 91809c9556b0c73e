"""A GPU trains in the channels-last layout. Forced on the CPU, it must give what the contiguous layout gives."""

import anybatch
import pytest
import torch
from anybatch.step.devices import Device
from anybatch.training.trainer import Trainer
from families import FAMILIES, data_for, narrow_rcnn
from safetensors.torch import load_file
from support import relative_error
from torch.utils._pytree import tree_leaves

# Adam and Muon scale a gradient up, and with it the rounding of one that should be zero.
TOLERANCES = {"sgd": 1e-9, "adamw": 1e-6, "musgd": 1e-6}
CASES = [("yolo", "musgd"), ("ssd", "adamw"), ("faster-rcnn", "sgd"), ("mask-rcnn", "sgd"), ("tdan", "adamw")]
CASES += [("inception", "sgd")]


def stop_after_one(row):
    if "loss" in row:
        raise anybatch.StopTraining


def scores_of(run):
    return [
        each for each in tree_leaves([(row.get("loss"), row.get("eval")) for row in run.metrics]) if each is not None
    ]


def layout_of(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.parametrize(("family", "optimizer"), CASES)
@narrow_rcnn()
def test_a_run_that_is_resumed_equals_the_contiguous_one(tmp_path, monkeypatch, family, optimizer):
    data, options = data_for(family, tmp_path), FAMILIES[family].options | {"optimizer": optimizer, "steps": 2}
    first_weights, apply, strided = {}, Trainer.update, []

    def checked(trainer, rates):
        for name, weight in trainer.executor.model.named_parameters():
            first_weights.setdefault(name, weight.detach().clone())
            # A fused optimizer walks all of these in the order of their memory.
            state = [each for each in trainer._optimizer.state.get(weight, {}).values() if each.dim()]
            assert all(layout_of(each) == layout_of(weight) for each in (weight.grad, *state) if each is not None), name
            strided.append(not weight.is_contiguous())
        apply(trainer, rates)

    # Muon orthogonalises in bfloat16, which is slow on a CPU, and whose rounding would hide a fault.
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor)
    with monkeypatch.context() as patches:
        patches.setattr(Device, "memory_format", lambda *_: torch.channels_last)
        patches.setattr(Trainer, "update", checked)
        anybatch.train(data, out=tmp_path / "found", callbacks=[stop_after_one], **options)
        found = anybatch.train(data, out=tmp_path / "found", resume=True, **options)
    wanted = anybatch.train(data, out=tmp_path / "wanted", **options)
    assert any(strided)
    saved = [load_file(run.last) for run in (found, wanted)]
    changes = [{name: each[name] - first for name, first in first_weights.items()} for each in saved]
    assert any(each.any() for each in changes[1].values())
    assert relative_error(*changes) <= TOLERANCES[optimizer]
    assert relative_error(*saved) <= TOLERANCES[optimizer]
    assert "eval" in found.metrics[-1]
    assert scores_of(found) == pytest.approx(scores_of(wanted), rel=TOLERANCES[optimizer])


@pytest.mark.parametrize(("padding", "is_allowed"), [(0, True), ((0, 0), True), (1, False), ((0, 1), False)])
def test_a_padded_average_pool_rules_the_layout_out(padding, is_allowed):
    model = anybatch.Detector()
    model.allows_channels_last, model.pool = True, torch.nn.AvgPool2d(3, 1, padding)
    assert model.runs_channels_last() == is_allowed

"""Gradient clipping against PyTorch's own functions."""

import anybatch
import pytest
import torch
from anybatch.training.trainer import Trainer
from anybatch.training.update import condition_gradients
from families import FAMILIES
from support import randn

OFF = {"clip_norm": 0, "clip_tensor_norm": 0, "clip_value": 0}


@pytest.mark.parametrize(
    "limits",
    [{}, {"clip_norm": 2}, {"clip_tensor_norm": 2}, {"clip_value": 1}, dict(zip(OFF, (2.5, 2, 0.5), strict=True))],
)
def test_it_unscales_and_then_clips(limits):
    wanted = [torch.nn.Parameter(torch.zeros(9, dtype=torch.float64)) for _ in range(4)]
    for seed, (parameter, size) in enumerate(zip(wanted, (0, 0.1, 1, 5), strict=True)):
        parameter.grad = randn(9, seed=seed) * size
    found = [each.grad * 64 for each in wanted]
    assert condition_gradients(found, [each.norm().item() for each in found], 64, OFF | limits)
    for parameter in wanted:
        torch.nn.utils.clip_grad_norm_(parameter, limits.get("clip_tensor_norm", 1e9))
    torch.nn.utils.clip_grad_norm_(wanted, limits.get("clip_norm", 1e9))
    torch.nn.utils.clip_grad_value_(wanted, limits.get("clip_value", 1e9))
    torch.testing.assert_close(found, [each.grad for each in wanted], rtol=1e-6, atol=0)


@pytest.mark.parametrize("norm", [float("inf"), float("nan")])
def test_a_gradient_that_is_not_finite_is_not_clipped_into_one_that_is(norm):
    assert not condition_gradients([torch.ones(1)] * 2, [1, norm], 1, OFF | {"clip_tensor_norm": 1, "clip_value": 1})


def test_a_run_clips_each_tensor(scenes, tmp_path, monkeypatch):
    norms = []
    monkeypatch.setattr(Trainer, "update", lambda own, _: norms.extend(p.grad.norm() for p in own._model.parameters()))
    options = FAMILIES["ssd"].options | {"steps": 1, "eval_every": "never", "set": {"clip_tensor_norm": 0.001}}
    anybatch.train(scenes, out=tmp_path / "run", **options)
    assert max(norms) == pytest.approx(0.001)
    assert sum(norm == pytest.approx(0.001) for norm in norms) > 10

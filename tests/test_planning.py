"""The planner's forecasts, and the cost of a step, against counts that do not vary."""

import sys
from collections import Counter

import pytest
import torch
from anybatch.models import yolo
from anybatch.training.trainer import Trainer
from simulated_cuda import SYNCING
from support import ROOT, assert_same_step
from test_exactness import SOME_EMPTY, reference, run
from test_private import recording
from test_train import train

sys.path.insert(0, str(ROOT / "benchmarks"))
from gpu_model import CARDS, GIB, modelled


@pytest.fixture(scope="module")
def plain():
    return modelled("yolov8n", CARDS[2])


def test_whole_adds_few_operations_and_no_host_sync(plain):
    whole = modelled("yolov8n", CARDS[2], memory="24GiB")
    assert whole.plan.strategy == "whole"
    assert whole.counts["operations"] <= 1.03 * plain.counts["operations"]
    assert whole.counts["syncs"] == plain.counts["syncs"]
    assert whole.plan.peak_bytes == pytest.approx(whole.peak, rel=0.02)


@pytest.mark.parametrize(("budget", "slowdown"), [(6, 1.2), (2.5, 1.9)])
def test_a_mix_has_the_peak_and_the_modelled_time_that_were_forecast(plain, budget, slowdown):
    seconds, peak, counts, plan = modelled("yolov8n", CARDS[2], memory=int(budget * GIB))
    assert (plan.micro_batch, plan.paged_bytes, counts["failures"], counts["syncs"]) == (
        16,
        0,
        0,
        plain.counts["syncs"],
    )
    assert plan.rebuilt
    assert 0.95 * plan.peak_bytes <= peak <= min(1.01 * plan.peak_bytes, budget * GIB)
    assert counts["outward"] == pytest.approx(plan.offloaded_bytes, rel=0.01)
    assert seconds == pytest.approx(plan.step_seconds, rel=0.15)
    assert seconds <= slowdown * plain.seconds


def test_a_whole_training_step_adds_few_operations_and_one_host_sync(scenes, tmp_path, monkeypatch):
    """Beside the model's loss, backward, and PyTorch's own clipping."""
    ours, theirs = [], []

    def differentiate(trainer, images, scale, differentiate=Trainer.differentiate):
        trainer._optimizer.zero_grad()
        with recording(theirs):
            terms = trainer._task.loss(images, 0, len(images.counts), len(images.counts))
            sum(term.total / term.count for term in terms.values()).backward()
            torch.nn.utils.clip_grad_norm_(trainer._network.parameters(), 10, foreach=True)
        monkeypatch.setattr(
            torch.Tensor, "tolist", lambda x, tolist=torch.Tensor.tolist: (ours.append("tolist"), tolist(x))[1]
        )
        with recording(ours):
            return differentiate(trainer, images, scale)

    monkeypatch.setattr(Trainer, "differentiate", differentiate)
    assert train(scenes, tmp_path / "run", "yolo", steps=1, eval_every="never").metrics[0]["strategy"] == "whole"
    added = Counter(map(str, ours)) - Counter(map(str, theirs))
    assert len(ours) <= 1.03 * len(theirs), added
    assert [name for name in added.elements() if name == "tolist" or name.split(".")[1] in SYNCING] == ["tolist"]


def test_yolos_assigner_gives_the_same_in_chunks(monkeypatch):
    monkeypatch.setattr(yolo.loss, "_ASSIGNER_ENTRIES", 3 * 5 * 126)
    assert_same_step(run("yolo", SOME_EMPTY, 4), reference("yolo", SOME_EMPTY))


def test_dense_images_do_not_force_the_network_to_be_cut(monkeypatch):
    monkeypatch.setattr("gpu_model.OBJECTS", 600)
    # The assigner's tables for the whole batch would take 8 GiB.
    _, peak, counts, plan = modelled("yolov8n", CARDS[0], memory="4GiB")
    assert (plan.micro_batch, plan.paged_bytes, counts["failures"], peak <= 4 * GIB) == (16, 0, 0, True)


def test_train_checks_that_cutting_is_exact(scenes, tmp_path, monkeypatch, capfd):
    def loss(self, images, targets, loss=yolo.Yolo.loss):
        return loss(self, images - images.mean(0) / 2, targets)

    monkeypatch.setattr(yolo.Yolo, "loss", loss)
    coupled = train(scenes, tmp_path / "run", "yolo", micro_batch=1, steps=1, eval_every="never")
    assert "because cutting 3 images into micro-batches of 1 changed" in capfd.readouterr().err
    assert coupled.metrics[0]["micro_batch"] == 3

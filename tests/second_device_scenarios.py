"""Trains on the second device and on the CPU, and prints what came of each case as JSON."""

import json
import os
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from unittest import mock

import anybatch
import cuda_kernels
import numpy as np
import torch
from anybatch.step.core import private
from anybatch.step.cutting import Cutting
from anybatch.step.devices import Device
from anybatch.step.strategies import saved_tensors
from anybatch.training.inputs import Uploader
from anybatch.training.trainer import Trainer
from families import FAMILIES, data_for, narrow_rcnn
from second_device import DEVICE, OnDevice
from support import gradients_of, plan_of, relative_error, statistics_of

BATCH = 2


class Second(Device):
    unified = False

    def upload(self, tensor):
        return tensor.to(self.torch)

    def memory_format(self, precision):
        return torch.channels_last


class _CaughtError(Exception):
    pass


def recipe_and_images(family, folder):
    """As the engine gives them to the trainer. The images are those of the equivalence check, which have objects."""

    def caught(trainer, images, *_):
        raise _CaughtError(trainer, images.samples(range(BATCH), stride=32, classes=2))

    # With another test's measurements in the cache, nothing would be profiled.
    fresh = mock.patch.dict(os.environ, XDG_CACHE_HOME=f"{os.environ['XDG_CACHE_HOME']}/second-device")
    with mock.patch.object(Trainer, "profile", caught), fresh:
        try:
            anybatch.train(data_for(family, folder), out=folder / "run", **FAMILIES[family].options)
        except _CaughtError as error:
            return error.args
    raise AssertionError("nothing was measured")


def outcome(trainer, images, plan):
    """The gradient and the running statistics on the host, which are then put back."""
    network = trainer.executor.model
    buffers = [each.clone() for each in network.buffers()]
    trainer.adopt(plan)
    terms, finite, _ = trainer.differentiate(images, 1.0)
    assert finite
    parts = gradients_of(network), *statistics_of(network), {name: torch.tensor(each) for name, each in terms.items()}
    for buffer, before in zip(network.buffers(), buffers, strict=True):
        buffer.copy_(before)
    return [{name: each.cpu() for name, each in part.items()} for part in parts]


def cases_of(family, folder):
    on_host, images = recipe_and_images(family, folder)
    trainer, blocks = Trainer(json.dumps(on_host._recipe), Second(DEVICE), None), FAMILIES[family].blocks
    wanted, syncs = outcome(on_host, images, plan_of(BATCH, BATCH)), family in ("yolo", "ssd")

    def error_of(micro_batch, **strategies):
        plan = plan_of(BATCH, micro_batch, syncs and micro_batch < BATCH, blocks, **strategies)
        return max(map(relative_error, outcome(trainer, images, plan), wanted))

    def uncut():
        threads = set()
        last = [each for each in trainer.executor.model.parameters() if each.requires_grad][-1]
        with last.register_hook(lambda _: threads.add(threading.current_thread())):
            error = error_of(BATCH)
        assert threads, "the last layer got no gradient"
        assert threading.current_thread() not in threads
        return error

    def update_and_predict():
        rates = mock.Mock(lr=0.0, bias_lr=0.0, momentum=0.9, ema_decay=0.5)
        trainer.update(rates)
        leaves = (torch.utils._pytree.tree_leaves(each.predict(images, True)) for each in (trainer, on_host))
        found, expected = ([np.asarray(leaf) for leaf in each if leaf is not None] for each in leaves)
        assert [each.shape for each in found] == [each.shape for each in expected]
        return relative_error(*({at: torch.from_numpy(x) for at, x in enumerate(each)} for each in (found, expected)))

    def forgetting_an_upload():
        with mock.patch.object(Uploader, "__call__", lambda _, array: torch.from_numpy(array)):
            return error_of(BATCH)

    return {
        "uncut": uncut,
        "checkpointed and rebuilt": lambda: error_of(BATCH, recompute=True, rebuild=True),
        "in micro-batches": lambda: error_of(1, recompute=True, rebuild=True),
        "update and prediction": update_and_predict,
        "forgetting an upload": forgetting_an_upload,
    }


def attempt(case):
    try:
        return case()
    except Exception:
        return traceback.format_exc()


def main(families):
    is_ordinary = saved_tensors.is_ordinary
    with (
        cuda_kernels.fused(),
        narrow_rcnn(),
        # The hooks leave a subclass alone. This one can be rebuilt, though not paged or offloaded.
        mock.patch.object(saved_tensors, "is_ordinary", lambda each: type(each) is OnDevice or is_ordinary(each)),
        # Hiding from dispatch modes would hide from the wrapper too.
        mock.patch.object(private, "unobserved", private.without_function_modes),
        # The equivalence check runs under the pager.
        mock.patch.object(Cutting, "check"),
    ):
        results = {}
        for family in families:
            with tempfile.TemporaryDirectory() as folder:
                results[family] = {name: attempt(case) for name, case in cases_of(family, Path(folder)).items()}
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1:])

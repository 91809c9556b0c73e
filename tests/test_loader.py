"""`anybatch.Loader`, as a user's own loop meets it."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import anybatch
import numpy as np
import pytest
import torch
from PIL import Image


@pytest.fixture
def threads():
    """Counts only new ones. The pool of TIFF's JPEG decoder lasts, under the name of the thread that first used it."""
    tasks = Path("/proc/self/task")
    before = set(tasks.iterdir())

    def count():
        names = []
        for task in set(tasks.iterdir()) - before:
            # A thread may end meanwhile.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                names.append((task / "comm").read_text())
        return sum(name.startswith("loader-") for name in names)

    return count


def contents(batches):
    return [(each.indices, each.images.numpy().tobytes(), [boxes.tolist() for boxes in each.boxes]) for each in batches]


@pytest.fixture
def make(scenes):
    return lambda **options: anybatch.Loader(scenes, **{"batch": 4, "imgsz": "96x64", "augment": "default"} | options)


def test_batches_hold_the_files_pixels_and_labels(scenes):
    loader = anybatch.Loader(scenes, split="val", batch=2, stride=32)
    batches = list(loader)
    assert (len(loader), loader.classes, [each.indices for each in batches]) == (2, ["red", "green"], [[0, 1], [2]])
    assert [tuple(each.images.shape) for each in batches] == [(2, 3, 96, 160), (1, 3, 128, 96)]
    image, (width, height) = batches[0].images[1].permute(1, 2, 0), batches[0].sizes[1]
    assert np.array_equal(image[:height, :width], Image.open(loader.source(1)))
    assert (image[height:] == 114).all()
    rows = torch.from_numpy(np.loadtxt(scenes / "labels" / "val" / "1.txt"))
    corners = torch.cat([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2], 1) * torch.tensor(
        [160, 80] * 2
    )
    assert torch.allclose(batches[0].boxes[1].double(), corners, atol=1e-4)
    assert batches[0].labels[1].tolist() == rows[:, 0].tolist()
    assert (batches[0].boxes[0].shape, batches[0].masks) == ((0, 4), None)
    assert contents(loader) == contents(batches)


def test_epochs_differ_and_depend_on_neither_threads_nor_cache(make):
    loader = make()
    first, second = contents(loader), contents(loader)
    assert (len(first), loader.epoch, first == second) == (3, 2, False)
    other = make(workers=1, cache=False)
    other.set_epoch(1)
    assert contents(other) == second
    assert contents(make(cache="30KiB")) == first != contents(make(seed=1))


@pytest.mark.parametrize("world_size", [3, 5])
def test_the_ranks_batches_make_up_one_ranks(make, world_size, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    shares = [list(make(imgsz=100, rank=rank)) for rank in range(world_size)]
    for whole, *parts in zip(make(imgsz=100, world_size=1), *shares, strict=True):
        assert torch.equal(torch.cat([part.images for part in parts]), whole.images)


def test_a_position_resumes_mid_epoch_and_refuses_another_sequence(make):
    loader, resumed = make(), make()
    list(loader)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(resumed.epoch)
    assert contents(resumed) == contents(batches) != []
    assert contents(resumed) == contents(loader)
    with pytest.raises(anybatch.RefusedError, match="batch was 4 and is 2"):
        make(batch=2).load_state_dict(loader.state_dict())


def test_an_epoch_that_was_finished_is_not_replayed_and_nested_loops_are_refused(make):
    loader, resumed = make(batch=np.int64(4)), make()
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)
    assert (contents(resumed), contents(resumed)) == ([], contents(loader))
    with pytest.raises(anybatch.RunError, match="use a second Loader"):
        [next(iter(loader)) for _ in loader]


def test_leaving_a_loop_stops_the_threads_and_the_next_loop_is_a_new_epoch(make, threads):
    loader, reference = make(), make()
    for _ in loader:
        assert threads() > 0
        break
    assert threads() == 0
    reference.set_epoch(1)
    assert contents(loader) == contents(reference)
    del loader, reference
    assert threads() == 0


def test_ctrl_c_is_heard_while_a_batch_is_made(make, threads):
    loader = make(batch=4000, imgsz="256x256", workers=1, cache=False)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        next(iter(loader))
    # No batch was finished, and none is left under way.
    assert (loader.state_dict()["step"], loader.report().stage_seconds["decode"] > 0, threads()) == (0, True, 0)


@pytest.mark.filterwarnings("ignore:This process")
def test_a_forked_child_makes_its_own_threads(make):
    loader = make()
    list(loader)
    time.sleep(0.2)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(len(list(loader)))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_images_are_pinned_where_there_is_cuda(make, monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor.clone()) or pinned[-1])
    assert [each.images.data_ptr() for each in make()] == [each.data_ptr() for each in pinned]
    list(make(pin_memory=False))
    assert len(pinned) == 3


def test_the_report_blames_a_stage_only_if_the_loop_waits(make):
    # Waiting counts from the first batch, so there must be many more batches than one thread can have ready by then.
    idle, busy = make(), make(imgsz="1536x1536", batch=1, workers=1)
    for _ in range(3):
        for _ in idle:
            time.sleep(0.1)
    assert (idle.report().stage_seconds["augment"] > 0, idle.report().culprit) == (True, None)
    for _ in range(2):
        for _ in busy:
            pass
    report = busy.report()
    time.sleep(0.1)
    assert report.wait_share == busy.report().wait_share
    assert report.culprit == max(report.stage_seconds, key=report.stage_seconds.get)
    assert "of the loader's time, so give the loader more cores" in str(report)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"masks": True}, "has a mask; add masks, or pass masks=False"),
        ({"split": "test"}, "choose train or val"),
        ({"augment": {"close_mosaic": "10ep"}}, "no close_mosaic"),
        ({"augment": None}, "augment is None"),
        ({"batch": 0}, "`batch` is 0"),
        ({"imgsz": "big"}, "not an image size"),
        ({"augment": {"flipp": 1}}, "did you mean `augment.flip`"),
        ({"augment": "heavy"}, "choose default, flip or none"),
        ({"rank": 2, "world_size": 2}, "rank must be below world_size"),
        ({"workers": -1}, "workers is -1"),
        ({"cache": "lots"}, "not a memory size"),
    ],
)
def test_refusals(make, options, words):
    with pytest.raises(anybatch.RefusedError, match=words):
        make(**options)

"""The real `Cuda` class and its pinned store, on the simulated device. Nothing here shows what a GPU does."""

import contextlib
import copy
import errno
import functools
import threading
from collections import Counter
from unittest import mock

import anybatch
import cuda_kernels
import pytest
import simulated_cuda
import torch
from anybatch.step.devices import Cuda, cuda, pinned_store
from anybatch.step.devices.host_store import HostStore
from anybatch.step.state.gradients import Gradients
from anybatch.step.strategies import paging
from anybatch.step.strategies.offload import Offloaded
from anybatch.step.strategies.runner import Runner
from simulated_cuda import CONTEXT, Card, SimulatedCuda
from support import MIB, ROOT, assert_same_step, plan_of, randn
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*Activations are not rebuilt")

# Slow enough that the device's time outweighs the host's, as it does on large images.
CARD = Card("simulated", 1e11, 2e9, 2e9, memory=4096 * MIB)
# What the planner leaves unused. It dwarfs this network, so the tests hold a step to the room below it.
SAFETY = 48 * MIB
BATCH, BLOCKS = 8, 6
CPU, FOLDER = torch.device("cpu"), ROOT / "target"
# Each thread of a micro-batch has an allowance, which small activations would fit in.
IN_TURNS = {"strategy": "page", "micro_batch": 4, "height": 192, "stores_all": True}


def _change_unseen(_, __, output):
    output.data.mul_(2)


def network(frozen_norms=False, stores_all=False):
    """If it `stores_all`, it can be neither rebuilt nor checkpointed, however slow this machine's disk is."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.SiLU()) for _ in range(BLOCKS)]
    for block in blocks if stores_all else ():
        block[1].register_forward_hook(_change_unseen)
    return nn.Sequential(*blocks).double().train(not frozen_norms)


@functools.cache
def batch_of(step, height=64):
    """At this height, each activation of the batch is 1 MiB."""
    return randn(BATCH, 4, height, 64, seed=step)


def loss_fn(model, images):
    return anybatch.Mean((model(images) - 1).square().sum(), images.numel())


def budget_for(room):
    return CONTEXT + SAFETY + int(room * MIB)


class Run:
    """Steps on the simulated device, each of which is compared with plain PyTorch's."""

    def __init__(self, gpu, *, frozen_norms=False, stores_all=False, nvml=True, height=64, **options):
        self.gpu, self.model = gpu, network(frozen_norms, stores_all)
        self._nvml, self._height, self._steps = nvml, height, 0
        self._reference = copy.deepcopy(self.model)
        self.step = anybatch.Step(self.model, loss_fn, **options)

    def advance(self):
        """Returns the step's counts, and leaves its peak in `gpu.peak`."""
        images, self._steps, gpu = batch_of(self._steps, self._height), self._steps + 1, self.gpu
        self.model.zero_grad()
        self._reference.zero_grad()
        before, gpu.peak = gpu.counts.copy(), gpu.allocated
        with gpu.installed(nvml=self._nvml):
            self.step(images)
        (self._reference(images) - 1).square().mean().backward()
        assert_same_step(self.model, self._reference)
        return gpu.counts - before


def run_of(room, gpu=None, **options):
    return Run(gpu or SimulatedCuda(CARD), **{"memory": budget_for(room), "host_memory": "64MiB"} | options)


@pytest.mark.parametrize(
    ("room", "options"),
    [
        (32, {"strategy": "whole"}),
        (15, {"strategy": "rebuild"}),
        (15, {"strategy": "recompute"}),
        (9, {"strategy": "offload"}),
        (9, {"strategy": "offload", "host_memory": "2MiB", "stores_all": True}),
        (9, {"strategy": "page", "micro_batch": 8, "stores_all": True}),
        (44, IN_TURNS),
        (44, IN_TURNS | {"host_memory": "2MiB"}),
        (8, {"strategy": "split", "frozen_norms": True}),
        (15, {}),
        (9, {}),
        (4, {}),
    ],
    ids=str,
)
def test_every_strategy_is_exact_within_its_budget(room, options):
    run, host = run_of(room, **options), int(options.get("host_memory", "64MiB")[:-3]) * MIB
    gpu = run.gpu
    with cuda_kernels.fused():
        run.advance()
        assert gpu.context + gpu.peak <= budget_for(room)
        for _ in range(2):
            counts = run.advance()
            assert gpu.peak <= room * MIB
            assert not counts["pinnings"]
    plan = run.step.plan
    assert plan.strategy == options.get("strategy", plan.strategy)
    assert (plan.whole_peak_bytes > CONTEXT + room * MIB) == (plan.strategy != "whole")
    assert plan.sync_batch_norm == (plan.micro_batch < BATCH and "frozen_norms" not in options)
    assert (gpu.counts["failures"], gpu.counts["flushes"]) == (0, 0)
    assert counts["outward"] == run.step.moved_bytes
    if plan.micro_batch == BATCH:
        assert counts["syncs"] == 0
    # Nothing was unpinned and pinned again. Beside the arena, the file has its two buffers.
    assert gpu.counts["pinned"] == sum(gpu.pinned.values())
    staging = [size for size in gpu.pinned.values() if size == pinned_store._STAGING]
    assert gpu.counts["pinned"] - sum(staging) <= host
    if options.get("strategy") in ("offload", "page"):
        assert counts["outward"] > 2 * MIB
        assert len(staging) == (2 if "host_memory" in options else 0)


def recorded_moves(monkeypatch, gpu):
    """What the pager does to which page, and how many kernels have run by then."""
    events = []

    def record(name, original):
        def recorded(storages, page):
            events.append((name, page, gpu.counts["kernels"]))
            return original(storages, page)

        monkeypatch.setattr(paging._Storages, name, recorded)

    for name in ("write", "free", "drop_copy"):
        record(name, getattr(paging._Storages, name))
    return events


def test_the_pager_writes_ahead_on_two_streams(monkeypatch):
    run = run_of(9, strategy="page", micro_batch=BATCH, stores_all=True)
    run.advance()
    events = recorded_moves(monkeypatch, run.gpu)
    run.advance()
    writes, frees = ({page: kernels for name, page, kernels in events if name == kind} for kind in ("write", "free"))
    assert len(frees) > BLOCKS
    assert all(writes[page] < frees[page] for page in frees)
    (outward,), (inward,) = run.gpu.carriers.values()
    assert outward is not inward


def test_the_pager_writes_a_clean_page_once(monkeypatch):
    model, reference, gpu = network(), network(), SimulatedCuda(CARD)
    events, images = recorded_moves(monkeypatch, gpu), batch_of(0)
    with gpu.installed():
        plan, gradients = plan_of(BATCH, BATCH // 2, True, page=True, host=64 * MIB), Gradients((), complete=False)
        runner = Runner(model, Cuda(CPU))
        runner.backward(lambda start, stop: {"loss": loss_fn(model, images[start:stop])}, BATCH, plan, gradients)
    (reference(images) - 1).square().mean().backward()
    assert_same_step(model, reference)
    counts = Counter((name, page) for name, page, _ in events)
    evicted_again = [page for (name, page), times in counts.items() if name == "free" and times > 1]
    assert len([page for page in evicted_again if counts["write", page] == 1]) > BLOCKS
    assert all(counts["write", page] == counts["drop_copy", page] for _, page in counts)
    assert gpu.counts["inward"] > gpu.counts["outward"]


def test_slow_first_calls_do_not_inflate_the_forecast():
    run = run_of(32, SimulatedCuda(CARD, first_call_seconds=0.05))
    run.advance()
    gpu = run.gpu
    gpu.synchronize()
    started = gpu.host
    run.advance()
    assert run.step.plan.step_seconds == pytest.approx(max(gpu.host, gpu.compute.time) - started, rel=0.2)
    assert started > 20 * run.step.plan.step_seconds


def test_other_processes_are_not_charged_when_nvml_answers():
    run = run_of(32, SimulatedCuda(CARD, others=700 * MIB))
    run.advance()
    assert run.step.plan.strategy == "whole"
    assert run.step.plan.peak_bytes <= budget_for(32)
    # Without it they cannot be told from the context, up to the largest that one could be.
    with run.gpu.installed(nvml=False):
        assert Cuda(CPU).usage() // MIB == 1024


@pytest.mark.parametrize("nvml", [True, False])
def test_what_cudnn_takes_later_is_charged(nvml):
    run = run_of(215, SimulatedCuda(CARD, library_bytes=200 * MIB), nvml=nvml)
    run.advance()
    run.advance()
    assert run.step.plan.strategy != "whole"
    assert run.gpu.context + run.gpu.peak <= budget_for(215) - SAFETY


@pytest.mark.xfail(raises=MemoryError, strict=True, reason="the probes run under the budget's cap")
def test_a_budget_below_the_context_is_refused_with_one_that_would_do():
    with pytest.raises(anybatch.RefusedError, match=r"memory \d+MiB"):
        run_of(-200).advance()


@pytest.mark.parametrize("fails", ["registering", "mapping"])
def test_a_failure_to_pin_names_host_memory_and_leaves_the_plan(monkeypatch, fails):
    run = run_of(9, strategy="offload")
    run.advance()
    plan = run.step.plan
    # The next step then pins afresh.
    run.step._device._store = None
    with monkeypatch.context() as patches:
        if fails == "registering":
            patches.setattr(run.gpu, "can_pin", False)
        else:
            patches.setattr(pinned_store.mmap, "mmap", mock.Mock(side_effect=OSError(errno.ENOMEM, "no memory")))
        with pytest.raises(anybatch.RunError, match=r"cannot pin \d+ MiB of host memory .*host.memory$"):
            run.advance()
    assert run.gpu.counts["flushes"] == 0
    run.advance()
    assert (run.step.plan.strategy, run.step.plan.offloaded) == (plan.strategy, plan.offloaded)


def test_step_leaves_the_memory_fraction_and_the_peak_statistics_alone():
    gpu, during = SimulatedCuda(CARD), []
    gpu.fraction, gpu.peak = 0.5, 1000 * MIB

    def watched(model, images):
        during.append(gpu.fraction)
        return loss_fn(model, images)

    step = anybatch.Step(network(), watched, memory=budget_for(32))
    with gpu.installed():
        step(batch_of(0))
        with pytest.raises(RuntimeError, match="channels"):
            step(batch_of(0)[:, :3])
    assert set(during) == {(SAFETY + 32 * MIB) / CARD.memory}
    assert (gpu.fraction, gpu.peak) == (0.5, 1000 * MIB)


def test_it_recovers_when_another_process_takes_memory_between_steps():
    run = Run(gpu := SimulatedCuda(CARD))
    run.advance()
    assert run.step.plan.strategy == "whole"
    gpu.others = CARD.memory - CONTEXT - 12 * MIB
    with pytest.warns(UserWarning, match="memory ran out"):
        assert run.advance()["failures"] > 0
    assert run.step.plan.strategy != "whole"
    assert run.advance()["failures"] == 0


def test_a_copy_that_nothing_waits_for_spoils_the_gradient(monkeypatch):
    run = run_of(9, strategy="offload")
    run.advance()
    monkeypatch.setattr(pinned_store._ArenaCopy, "wait", lambda _: None)
    with pytest.raises(AssertionError):
        run.advance()
    assert all(each.grad.isnan().any() for each in run.model[0].parameters())
    for stream in run.gpu.carriers["inward"]:
        with pytest.raises(AssertionError, match="freed"):
            stream.synchronize()
        stream.abandon()


@pytest.fixture
def gpu():
    with SimulatedCuda(CARD).installed() as gpu:
        yield gpu


UPLOADS = {
    "empty": lambda: torch.zeros(0, 4),
    "scalar": lambda: torch.tensor(3),
    "small": lambda: randn(3, 5),
    "permuted": lambda: randn(3, 5, 2).permute(2, 0, 1),
    "expanded": lambda: randn(1, 5).expand(3, 5),
    "large": lambda: randn(7, 99),
    "large with gaps": lambda: randn(7, 199)[:, 3:180:2],
}


@pytest.mark.parametrize("kind", UPLOADS)
def test_upload(gpu, monkeypatch, kind):
    monkeypatch.setattr(cuda, "_UPLOAD_PIECE", 1024)
    device, source, wanted = Cuda(CPU), UPLOADS[kind](), UPLOADS[kind]()
    before = gpu.counts.copy()
    uploaded = device.upload(source)
    counts = gpu.counts - before
    source.untyped_storage().fill_(0)
    assert (counts["inward"], counts["syncs"]) == (wanted.nbytes, 0)
    assert (uploaded.dtype, uploaded.is_contiguous(), uploaded.equal(wanted)) == (wanted.dtype, True, True)


def test_an_upload_that_cannot_pin_names_host_memory(gpu):
    gpu.can_pin = False
    with pytest.raises(anybatch.RunError, match="host memory"):
        Cuda(CPU).upload(torch.zeros(3))


def noise(size, seed=0):
    return torch.randint(255, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def read_back(kept, size):
    kept.wait()
    kept.read((target := torch.empty(size, dtype=torch.uint8)).untyped_storage())
    kept.wait()
    return target


def test_the_arena_grows_without_pinning_a_byte_twice_and_the_rest_goes_to_the_file(gpu, monkeypatch):
    monkeypatch.setattr(pinned_store, "_STAGING", 1000)
    device, sources = Cuda(CPU), [noise(size, size) for size in (2500, 4001, 3500)]
    copies = [device.host_store(4096, FOLDER).write(sources[0].untyped_storage())]
    # The first of these lies across both parts, and the second fits in neither.
    copies += [device.host_store(8192, FOLDER).write(each.untyped_storage()) for each in sources[1:]]
    assert all(read_back(kept, len(each)).equal(each) for kept, each in zip(copies, sources, strict=True))
    assert (sorted(gpu.pinned.values()), gpu.counts["pinnings"]) == ([1000, 1000, 4096, 4096], 4)


@pytest.mark.parametrize("under_another_stream", [False, True])
def test_dropping_a_prefetched_storage_waits_for_its_copy(gpu, under_another_stream):
    store, storage = Cuda(CPU).host_store(MIB, FOLDER), noise(4096).untyped_storage()
    offloaded = Offloaded(storage, store.write(storage), 0)
    del storage
    offloaded.evict()
    offloaded.prefetch()
    assert not store.inward.is_idle()
    with gpu.stream(simulated_cuda.Stream(gpu)) if under_another_stream else contextlib.nullcontext():
        del offloaded
    assert store.inward.is_idle()


def test_the_arena_is_unpinned_only_after_its_copies(gpu):
    source = noise(4096)
    Cuda(CPU).host_store(MIB, FOLDER).write(source.untyped_storage())
    assert (gpu.counts["pinnings"], gpu.pinned, gpu.counts["unpinned early"]) == (1, {}, 0)


def test_a_copy_can_be_closed_by_the_thread_that_is_writing_it(monkeypatch):
    store, made, closed = HostStore(FOLDER), threading.Event(), threading.Event()

    def collected(*_):
        made.wait()
        kept.close()
        closed.set()

    monkeypatch.setattr(store, "writing", lambda: collected)
    kept = store.write(noise(4096).untyped_storage())
    made.set()
    try:
        assert closed.wait(20)
    finally:
        # A thread that waits for itself would keep the interpreter from exiting.
        if not closed.is_set():
            kept._transfer.set_result(None)
    store.writer.shutdown()
    assert store.file.take(4096) == 0

"""Run by `test_ranks.py` on three ranks under torchrun. Each is compared with plain PyTorch on the whole batch."""

import contextlib
import copy
import json
import os
import sys
import traceback
import warnings
from functools import cache, partial
from pathlib import Path
from unittest import mock

import anybatch
import cuda_kernels
import pytest
import torch
from anybatch.step.devices import device_of
from anybatch.step.distributed.buckets import Buckets
from anybatch.step.distributed.communicator import Communicator
from anybatch.step.distributed.sync_group import SyncGroup
from anybatch.step.micro_batching.batch_norm import SyncBatchNormMode
from anybatch.step.micro_batching.micro_batches import MicroBatchThreads
from anybatch.step.state.statistics import Statistics
from support import assert_same_step, randn
from torch import distributed as dist
from torch import nn

RANK = int(os.environ["RANK"])
DEVICE = f"cuda:{RANK}" if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    def __init__(self, norms=True):
        super().__init__()
        norm = nn.BatchNorm2d if norms else nn.Identity
        self.body = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(width, 8, 3, padding=1), norm(8), nn.Tanh()) for width in (3, 8, 8, 8, 8, 8))
        )
        self.head, self.rare, self.never = nn.Linear(8, 3), nn.Linear(8, 3), nn.Linear(8, 3)
        self.ignored = nn.Sequential(nn.Conv2d(8, 4, 1), norm(4))

    def forward(self, images):
        maps = self.body(images)
        self.ignored(maps)
        return maps.mean((2, 3))


def loss_fn(model, images, marks):
    """Only images with a mark reach `rare`, and the two counts are not in proportion."""
    features = model(images)
    assert features.isfinite().all(), "a rank that has left must not give the others NaN"
    marked = model.rare(features[marks > 0]).square().sum() if marks.any() else features.sum() * 0
    return {
        "all": anybatch.Mean(model.head(features).square().sum(), len(images)),
        "marked": anybatch.Mean(marked, (marks * marks).sum(), min_count=1),
    }


def values_of(terms):
    return {name: term.total / max(term.count, term.min_count) for name, term in terms.items()}


def plain(model, images, marks, group):
    start, totals, states = copy.deepcopy(model.state_dict()), {}, []
    for own_images, own_marks in zip(images.split(group), marks.split(group), strict=True):
        model.load_state_dict(start)
        share, terms = len(own_images) / len(images), values_of(loss_fn(model, own_images, own_marks))
        (sum(terms.values()) * share).backward()
        totals = {name: totals.get(name, 0) + share * term.item() for name, term in terms.items()}
        states.append({name: share * buffer for name, buffer in model.named_buffers() if "running" in name})
    model.load_state_dict({name: sum(state[name] for state in states) for name in states[0]}, strict=False)
    return totals


def check(shares, norms=True, loss=loss_fn, prepare=lambda model: None, **options):
    torch.manual_seed(0)
    reference = Net(norms).double().to(DEVICE)
    # Only the first rank starts with the reference's weights.
    model = Net(norms).double().to(DEVICE) if RANK else copy.deepcopy(reference)
    step, batch, own = anybatch.Step(model, loss, **options), sum(shares), sum(shares[:RANK])
    for seed in range(2):
        images, marks = randn(batch, 3, 48, 48, seed=seed), torch.tensor([2, 1, *[0] * batch][:batch])
        images, marks = images.to(DEVICE), marks.to(DEVICE)
        if seed:
            prepare(model)
        found = step(images[own : own + shares[RANK]], marks[own : own + shares[RANK]])
        assert {name: value.item() for name, value in found.items()} == pytest.approx(
            plain(reference, images, marks, options.get("group", batch)), rel=1e-9
        )
        assert_same_step(model, reference)
    return step


def uneven_shares():
    assert check([3, 1, 2]).plan.strategy == "whole"


def an_empty_rank():
    check([0, 3, 2])
    check([2, 0, 0])


def groups_that_straddle_ranks():
    check([3, 4, 1], group=2)
    check([1, 1, 5], group=4)


def whole_groups():
    assert not check([4, 2, 2], group=2).plan.meets


def a_strategy_each():
    strategy = ["page", "recompute", "whole"][RANK]
    assert check([3, 2, 2], strategy=strategy, micro_batch=1 if RANK == 0 else None).plan.strategy == strategy


def counts_are_summed_without_batch_norm():
    check([3, 2, 2], norms=False, micro_batch=[1, None, 1][RANK])


def one_rank_runs_out_of_memory():
    def fails_once(where):
        def prepare(model):
            def fail(*_):
                hook.remove()
                raise torch.OutOfMemoryError("CUDA out of memory")

            layer = model.body[2][0]
            if RANK == 1:
                hook = layer.register_forward_hook(fail) if where == "forward" else layer.weight.register_hook(fail)

        return prepare

    for where in ("forward", "backward"):
        for shares, options in (([3, 2, 2], {}), ([2, 2, 2], {"group": 2}), ([3, 2, 0], {"group": 2})):
            with warnings.catch_warnings(record=True) as heard:
                warnings.simplefilter("always")
                check(shares, prepare=fails_once(where), **options)
            assert any("memory ran out" in str(each.message) for each in heard) == (RANK == 1)


def a_plain_loss_needs_whole_groups():
    def loss(*arguments):
        return values_of(loss_fn(*arguments))

    check([2, 2, 2], loss=loss, group=2)
    with pytest.raises(anybatch.RefusedError, match="leaves whole groups on each"):
        check([2, 2, 2], loss=loss)


def ranks_that_take_other_paths_are_refused():
    def prepare(model):
        if RANK == 2:
            model.forward = lambda images: model.body[:3](images).mean((2, 3))

    with pytest.raises(anybatch.RefusedError, match="reached different BatchNorm layers"):
        check([2, 2, 2], prepare=prepare)


def a_collective_in_the_loss_is_refused():
    def loss(model, images, marks):
        dist.all_reduce(torch.ones(1))
        return loss_fn(model, images, marks)

    with pytest.raises(anybatch.RefusedError, match="calls torch"):
        check([3, 1, 2], loss=loss)


def buckets_leave_during_backward():
    model, events = nn.Sequential(*(nn.Linear(600, 600) for _ in range(4))).to(DEVICE), []
    step = anybatch.Step(model, lambda model, x: model(x).sum(), group=1)
    step(torch.ones(1, 600, device=DEVICE))
    model[0].weight.register_hook(lambda _: events.append("first layer"))
    with pytest.MonkeyPatch.context() as patch:
        real = dist.all_reduce
        patch.setattr(dist, "all_reduce", lambda *args, **kwargs: events.append("sent") or real(*args, **kwargs))
        step(torch.ones(1, 600, device=DEVICE))
    assert events.index("first layer") >= 3


def the_fused_kernels():
    with cuda_kernels.fused():
        a_strategy_each()
        one_rank_runs_out_of_memory()
        ranks_that_take_other_paths_are_refused()


@cache
def communicator():
    return Communicator(device_of(torch.device(DEVICE)))


def sync_group_of(ranks, message_bytes=512):
    group = communicator().group_of(ranks)
    return RANK in ranks and SyncGroup(group, ranks.index(RANK), len(ranks), message_bytes, torch.device(DEVICE))


def synchronised(norm, inputs, grads, sync_group, around=contextlib.nullcontext):
    """One layer's forward and backward. A micro-batch whose gradient is `None` ignores the layer."""
    statistics, device = Statistics(norm), torch.device(DEVICE)

    def run(x, grad, participant):
        with SyncBatchNormMode(participant, statistics, device).active() as norms, around():
            output = norm(x)
        roots = [(norms.link, torch.empty(0, device=device)), *([] if grad is None else [(output, grad)])]
        with torch.autograd.set_multithreading_enabled(False), around():
            torch.autograd.backward(*zip(*roots, strict=True))
        return output

    outputs = MicroBatchThreads().run(
        [partial(run, *each) for each in zip(inputs, grads, strict=True)], int, sync_group
    )
    assert sync_group.leave()
    return outputs


def ranks_with_few_values_or_no_gradient():
    """Each case has the ranks' micro-batch sizes, and the ranks that ignore the layer."""
    cases = [([[0], [2, 0, 1], [1]], ()), ([[1], [1], [0, 0]], ()), ([[0], [0], [0]], ()), ([[2], [1, 2], [3]], (0, 1))]
    # The smaller frame cuts each message in several.
    for kernels, message_bytes in ((contextlib.nullcontext, 512), (cuda_kernels.fused, 512), (cuda_kernels.fused, 24)):
        for sizes, ignoring in cases:
            shares = [sum(each) for each in sizes]
            norm, reference = (nn.BatchNorm1d(4, eps=0.1).double().to(DEVICE) for _ in range(2))
            x, grad = (randn(sum(shares), 4, seed=seed).to(DEVICE) for seed in range(2))
            for rank in ignoring:
                grad.split(shares)[rank].zero_()
            (wanted := reference(x.requires_grad_())).backward(grad)
            inputs = [each.detach().requires_grad_() for each in x.split(shares)[RANK].split(sizes[RANK])]
            grads = [None if RANK in ignoring else each for each in grad.split(shares)[RANK].split(sizes[RANK])]
            with kernels():
                outputs = synchronised(norm, inputs, grads, sync_group_of((0, 1, 2), message_bytes))
            close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-12)
            close(torch.cat(outputs), wanted.split(shares)[RANK])
            close(torch.cat([each.grad for each in inputs]), x.grad.split(shares)[RANK])
            close(dict(norm.named_buffers()), dict(reference.named_buffers()))


def two_ranks_add_few_operations():
    if not (sync_group := sync_group_of((0, 1))):
        return
    norm, x = nn.BatchNorm2d(4).to(DEVICE), randn(2, 4, 5, 3).float().to(DEVICE).requires_grad_()
    grad, plain, found = torch.ones_like(x), [], []
    # The first round makes the cached views and constants. Modes cannot see collectives, so a mock counts them.
    for operations in ([], found):
        with cuda_kernels.fused(), mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sent:
            synchronised(norm, [x], [grad], sync_group, partial(cuda_kernels.recording, operations))
    with cuda_kernels.recording(plain):
        norm(x).backward(grad)
    # One for each direction, and one to leave.
    assert sent.call_count == 3
    print(f"two ranks: {len(found) + 2} operations, and {len(plain)} in plain BatchNorm")
    assert len(found) + 2 - len(plain) <= 12, found
    assert not cuda_kernels.HOST_SYNCS & set(found)


def subjects_in_another_order_are_noticed():
    sync_group, value = sync_group_of((0, 1, 2)), torch.ones(1, device=DEVICE)
    for subjects, agreed in (("ba" if RANK else "ab", False), ("ab", True)):
        assert [sync_group.sum(subject, value).item() for subject in subjects] == [3, 3]
        assert sync_group.leave() == agreed


def messages_take_one_collective_unless_long():
    exchange = communicator().exchange
    for lengths, collectives in (([0, 200, 3000], 1), ([4088] * 3, 1), ([1, 4089, 0], 2), ([70000, 5, 9000], 2)):
        messages = [bytes((at * 7 + length) % 256 for at in range(length)) for length in lengths]
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as sent:
            assert exchange(messages[RANK]) == messages
        assert sent.call_count == collectives
    with mock.patch.object(dist, "all_gather_object", side_effect=AssertionError):
        check([3, 1, 2])


def channels_last_parameters():
    for converted in ((0, 1, 2), (1,)):
        check(
            [3, 1, 2],
            prepare=lambda model, ranks=converted: RANK in ranks and model.to(memory_format=torch.channels_last),
        )
    weight = nn.Parameter(torch.zeros(2, 3, 4, 5, device=DEVICE).contiguous(memory_format=torch.channels_last))
    weight.grad, buckets = torch.ones_like(weight), Buckets(communicator(), [weight])
    buckets.follow_strides()
    with mock.patch.object(torch, "_foreach_copy_", wraps=torch._foreach_copy_) as copied:
        assert buckets.finish()
        buckets.deliver(buckets.used())
    # CUDA's one-launch copy needs equal strides.
    assert [[each[0].stride() for each in call.args] for call in copied.call_args_list] == [[weight.stride()] * 2] * 2


def the_loader_shares_its_batches():
    options = {"batch": 4, "imgsz": "64x64"}
    own, whole = (anybatch.Loader(sys.argv[1], **options, **more) for more in ({}, {"rank": 0, "world_size": 1}))
    for part, batch in zip(own, whole, strict=True):
        assert torch.equal(part.images, batch.images.split([2, 1, 1])[RANK])


SCENARIOS = [
    uneven_shares,
    an_empty_rank,
    groups_that_straddle_ranks,
    whole_groups,
    a_strategy_each,
    counts_are_summed_without_batch_norm,
    one_rank_runs_out_of_memory,
    a_plain_loss_needs_whole_groups,
    ranks_that_take_other_paths_are_refused,
    a_collective_in_the_loss_is_refused,
    buckets_leave_during_backward,
    the_fused_kernels,
    ranks_with_few_values_or_no_gradient,
    two_ranks_add_few_operations,
    subjects_in_another_order_are_noticed,
    messages_take_one_collective_unless_long,
    channels_last_parameters,
    the_loader_shares_its_batches,
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    passed = []
    for scenario in SCENARIOS:
        try:
            scenario()
        except BaseException:
            sys.exit(f"{scenario.__name__} failed on rank {RANK}:\n{traceback.format_exc()}")
        passed.append(scenario.__name__)
    Path(sys.argv[2], f"{RANK}.json").write_text(json.dumps(passed))

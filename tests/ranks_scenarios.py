"""Run by `test_ranks.py` on three ranks under torchrun. Each is compared with plain PyTorch on the whole batch."""

import copy
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import anybatch
import pytest
import torch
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


def counts_meet_without_batch_norm():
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
            assert any("Memory ran out" in str(each.message) for each in heard) == (RANK == 1)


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
    counts_meet_without_batch_norm,
    one_rank_runs_out_of_memory,
    a_plain_loss_needs_whole_groups,
    ranks_that_take_other_paths_are_refused,
    a_collective_in_the_loss_is_refused,
    buckets_leave_during_backward,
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

"""The other processes of a run, and the lines to them."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from .._engine import RefusedError, RunError
from ..step.device import Device

Message = TypeVar("Message")

# A dead process closes its sockets and is noticed at once, so this only has to outlast the slowest paged step.
_PATIENCE = timedelta(hours=6)


@contextmanager
def talking(failure: str = "lost contact with another worker, whose own error may say why") -> Iterator[None]:
    """A collective that fails cannot be tried again by one rank, whatever the cause."""
    try:
        yield
    except RuntimeError as error:
        # NCCL gives its reason last.
        first, reason = str(error).partition("\n")[0], str(error).partition("Last error:")[2].strip()
        raise RunError(f"{failure} ({reason or first:.400})") from error


def _gloo_group(ranks: Sequence[int]) -> Any:
    """Its threads inherit a policy under which they never interrupt another when they wake.

    Otherwise, on busy cores, Gloo's listener interrupts the sender and then spins on the lock that the sender holds,
    which makes a meeting take milliseconds.
    """
    with ExitStack() as undo:
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        return dist.new_group(list(ranks), _PATIENCE, "gloo")


def rank_and_count() -> tuple[int, int]:
    """By `torch.distributed`, or before that has started, by `torchrun`."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _name_of_attempt(store: Store, rank: int, count: int) -> str:
    """A word that the living ranks share, and no earlier ones did.

    torchrun's store outlives a restart, with the dead workers' addresses in it, and its count of restarts is each
    machine's own. So each rank asks under a new word, and the leader answers whatever it finds until all have heard.
    """
    own, others = uuid.uuid4().hex, range(1, count)
    if rank:
        store.set(f"anybatch/asks/{rank}", own)
        name = store.get(f"anybatch/answer/{own}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    while not store.check([f"{own}/heard/{other}" for other in others]):
        for other in others:
            store.set(f"anybatch/answer/{store.get(f'anybatch/asks/{other}').decode()}", own)
        time.sleep(0.05)
    return own


class Communicator:
    """Every rank must call each method, in the same order. It has its own groups, apart from a user's."""

    def __init__(self, device: Device, store: str | None = None) -> None:
        """`store` is a file through which ranks on one machine find each other; without it they use `torchrun`'s."""
        self.rank, self.count = rank_and_count()
        self._home, self.device, self._groups = device, device.torch, dict[tuple[int, ...], Any]()
        with talking():
            if not dist.is_initialized():
                address = f"file://{store}" if store else "env://"
                shared, _, _ = next(rendezvous(address, self.rank, self.count, timeout=_PATIENCE))
                fresh = PrefixStore(_name_of_attempt(shared, self.rank, self.count), shared)
                dist.init_process_group("gloo", store=fresh, rank=self.rank, world_size=self.count, timeout=_PATIENCE)
            self._control = _gloo_group(range(self.count))
        if len(set(kinds := self.exchange(self.device.type))) > 1:
            raise RefusedError(f"the workers are on {', '.join(kinds)}; put all on GPUs, or all on the CPU")
        self.everyone = self._new_group(tuple(range(self.count)))

    def _new_group(self, ranks: tuple[int, ...]) -> Any:
        with talking("cannot connect the workers' devices"), self._home.counting_libraries():
            group: Any = (
                dist.new_group(list(ranks), _PATIENCE, "nccl") if self.device.type == "cuda" else _gloo_group(ranks)
            )
            if self.rank in ranks:
                # NCCL takes its buffers at the first collective, which had better not be when memory is short.
                dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return group

    def group_of(self, ranks: tuple[int, ...]) -> Any:
        """Never `everyone`, so that meetings and gradients cannot be taken for one another."""
        if ranks not in self._groups:
            self._groups[ranks] = self._new_group(ranks)
        return self._groups[ranks]

    def exchange(self, message: Message) -> list[Message]:
        """Every rank's message. It goes by the host, and takes no device memory."""
        messages = [message] * self.count
        with talking():
            dist.all_gather_object(messages, message, group=self._control)
        return messages

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        """Gives each tensor the value that it has on rank 0."""
        with talking(), torch.no_grad():
            for tensor in tensors:
                dist.broadcast(sent := tensor.to(self.device).contiguous(), 0, group=self.everyone)
                if sent is not tensor:
                    tensor.copy_(sent)

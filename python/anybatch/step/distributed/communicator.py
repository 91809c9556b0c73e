"""The other processes of a run, and the process groups that reach them."""

from __future__ import annotations

import json
import os
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from ..._engine import RefusedError, RunError
from ..devices import Device

Message = TypeVar("Message", bytes, int, str)

# A dead process closes its sockets and is noticed at once, so this only has to outlast the slowest paged step.
_TIMEOUT = timedelta(hours=6)
# Where no launcher ends the others when one worker is refused. It outlasts checking a large dataset.
_MEETING_TIMEOUT = timedelta(minutes=30)
# For a new group's first all-reduce, which all ranks start together.
_CONNECT_SECONDS = 180.0
_NCCL_REMEDY = (
    "; peer-to-peer transfers between the GPUs may be broken, so try NCCL_P2P_DISABLE=1, and between machines also "
    "NCCL_IB_DISABLE=1 or NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows where NCCL stops"
)
# A message travels as its length and its first bytes. What a step sends fits, so it takes one collective.
_LENGTH_BYTES, _SHORT_BYTES = 8, 4088


@contextmanager
def communicating(failure: str = "lost contact with another worker, whose own error may say why") -> Iterator[None]:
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
    which makes an all-reduce take milliseconds.
    """
    with ExitStack() as undo:
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        return dist.new_group(list(ranks), _TIMEOUT, "gloo")


def rank_and_count() -> tuple[int, int]:
    """By `torch.distributed`, or before that has started, by `torchrun`."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _meet(address: str, rank: int, count: int) -> Store:
    timeout, failure = _TIMEOUT, "cannot meet the other workers"
    if address.startswith("tcp://"):
        timeout = _MEETING_TIMEOUT
        failure = (
            f"the {count} workers did not meet at {address}; look for another worker's error, or set MASTER_ADDR to "
            "the host of worker 0 and MASTER_PORT to a free port there"
        )
    with communicating(failure):
        store: Store = next(rendezvous(address, rank, count, timeout=timeout))[0]
    store.set_timeout(_TIMEOUT)
    return store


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


def _check_connection(group: Any, size: int, device: Device) -> None:
    """Makes a group's first all-reduce, and raises if it hangs or gives a wrong sum.

    NCCL connects inside that call, where no timeout of PyTorch's applies, and a transfer that hangs after that has the
    group's long timeout. So the call runs on a thread that can be left behind.
    """
    total: Future[float] = Future()

    def add_ones(surroundings: AbstractContextManager[object]) -> None:
        try:
            with surroundings:
                dist.all_reduce(ones := torch.ones(1, device=device.torch), group=group)
                total.set_result(ones.item())
        except BaseException as error:
            total.set_exception(error)

    threading.Thread(target=add_ones, args=[device.as_current()()], name="anybatch-connect", daemon=True).start()
    if not wait([total], _CONNECT_SECONDS).done:
        fault = f"did not finish in {_CONNECT_SECONDS:g} seconds"
    elif total.result() != size:
        fault = f"gave {total.result():g} for {size}"
    else:
        return
    remedy = _NCCL_REMEDY if device.torch.type == "cuda" else ""
    raise RunError(f"cannot connect the workers' devices: the first all-reduce {fault}{remedy}")


class Communicator:
    """Every rank must call each method, in the same order. It has its own groups, apart from a user's."""

    def __init__(self, device: Device, address: str = "env://", place: tuple[int, int] | None = None) -> None:
        """The ranks meet at `address`. `place` is this rank and their count, unless `torch.distributed` has started."""
        self.rank, self.count = place if place and not dist.is_initialized() else rank_and_count()
        self._home, self.device, self._groups = device, device.torch, dict[tuple[int, ...], Any]()
        with communicating():
            if not dist.is_initialized():
                shared = _meet(address, self.rank, self.count)
                fresh = PrefixStore(_name_of_attempt(shared, self.rank, self.count), shared)
                dist.init_process_group("gloo", store=fresh, rank=self.rank, world_size=self.count, timeout=_TIMEOUT)
            self._control = _gloo_group(range(self.count))
        if len(set(kinds := self.exchange(self.device.type))) > 1:
            raise RefusedError(f"the workers are on {', '.join(kinds)}; put all on GPUs, or all on the CPU")
        self.everyone = self._new_group(tuple(range(self.count)))

    def _new_group(self, ranks: tuple[int, ...]) -> Any:
        # A barrier, so that a rank that is still busy does not look like a broken connection.
        self.exchange(b"")
        with communicating("cannot connect the workers' devices"), self._home.counting_libraries():
            group: Any = (
                dist.new_group(list(ranks), _TIMEOUT, "nccl") if self.device.type == "cuda" else _gloo_group(ranks)
            )
            if self.rank in ranks:
                # NCCL takes its buffers at the first collective, which had better not be when memory is short.
                _check_connection(group, len(ranks), self._home)
        return group

    def group_of(self, ranks: tuple[int, ...]) -> Any:
        """Never `everyone`, so that BatchNorm's frames and gradients cannot be taken for one another."""
        if ranks not in self._groups:
            self._groups[ranks] = self._new_group(ranks)
        return self._groups[ranks]

    def exchange(self, message: Message) -> list[Message]:
        """Every rank's message. It goes by the host, and takes no device memory."""
        if isinstance(message, bytes):
            return self._exchange_bytes(message)
        return [json.loads(each) for each in self._exchange_bytes(json.dumps(message).encode())]

    def _exchange_bytes(self, message: bytes) -> list[bytes]:
        head = len(message).to_bytes(_LENGTH_BYTES, "little") + message[:_SHORT_BYTES]
        heads = self._all_gather(head, _LENGTH_BYTES + _SHORT_BYTES)
        lengths = [int.from_bytes(each[:_LENGTH_BYTES], "little") for each in heads]
        excess = max(lengths) - _SHORT_BYTES
        tails = self._all_gather(message[_SHORT_BYTES:], excess) if excess > 0 else [b""] * self.count
        return [
            (head[_LENGTH_BYTES:] + tail)[:length] for head, tail, length in zip(heads, tails, lengths, strict=True)
        ]

    def _all_gather(self, data: bytes, size: int) -> list[bytes]:
        """Every rank's `data`, padded to `size` bytes."""
        own = torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)
        rows = own.new_empty(self.count, size)
        with communicating():
            dist.all_gather(list(rows), own, group=self._control)
        return [row.tobytes() for row in rows.numpy()]

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        """Gives each tensor the value that it has on rank 0."""
        with communicating(), torch.no_grad():
            for tensor in tensors:
                dist.broadcast(sent := tensor.to(self.device).contiguous(), 0, group=self.everyone)
                if sent is not tensor:
                    tensor.copy_(sent)

"""A stand-in for `torch.cuda`, under which anybatch's real `Cuda` class runs on CPU tensors or meta tensors.

It has an allocator with a cap, streams and events on a modelled clock, and kernels that are slow at their first call.
A copy on a side stream happens as late as CUDA allows: its target is garbage until someone waits for it, and it copies
garbage if its source was freed by then. On CPU tensors, all that is not pinned counts as the device's. The times are a
model, and no GPU's.
"""

import contextlib
import threading
import weakref
from collections import Counter, deque
from types import FunctionType, SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from anybatch.step import devices, step
from anybatch.wrapping import budget
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

MIB = 1 << 20
CONTEXT = 450 * MIB
LAUNCH_SECONDS, SHORTEST_KERNEL = 12e-6, 2e-6
SYNCING = {"_local_scalar_dense", "nonzero", "_unique2", "equal", "masked_select"}


class Card(NamedTuple):
    name: str
    # Half-precision FLOP/s, and bytes per second in memory and each way on the bus.
    flops: float
    bandwidth: float
    bus: float
    memory: int = 1 << 40


def work_of(name, args, given, made):
    """A kernel's FLOPs and bytes of memory traffic."""
    moved, flops = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in given + made), 0
    if name == "convolution":
        flops = 2 * made[0].numel() * args[1].numel() // len(args[1])
    elif name == "convolution_backward":
        flops, moved = 2 * args[0].numel() * args[2].numel() // len(args[2]) * sum(args[-1][:2]), moved + args[0].nbytes
    elif name == "native_batch_norm" and args[5]:
        moved += args[0].nbytes
    elif name == "native_batch_norm_backward":
        moved += 2 * args[0].nbytes
    # A convolution in NCHW also transposes its tensors.
    if "convolution" in name and not args[0].is_contiguous(memory_format=torch.channels_last):
        moved += 2 * sum(each.nbytes for each in given + made)
    return flops, moved


class Event:
    def __init__(self, gpu, enable_timing=False):
        self._gpu = gpu

    def record(self, stream):
        self.stream, self.time, self.copies = stream, max(stream.time, self._gpu.host), stream.started
        self.kernels = self._gpu.counts["kernels"] if stream is self._gpu.compute else stream.kernels_seen
        return self

    def synchronize(self):
        self.stream.finish(self.copies)
        if threading.current_thread().name.startswith(("anybatch-write", "anybatch-read")):
            return
        self._gpu.wait_until(self.time)

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


class Stream:
    def __init__(self, gpu):
        self._gpu, self.time, self.started, self._queue = gpu, 0.0, 0, deque()
        # How many of the compute stream's kernels it has waited for.
        self.kernels_seen = 0

    def record_event(self):
        return Event(self._gpu).record(self)

    def wait_event(self, event):
        self.time, self.kernels_seen = max(self.time, event.time), max(self.kernels_seen, event.kernels)
        if self is self._gpu.compute:
            event.stream.finish(event.copies)
        elif event.stream not in (self, self._gpu.compute):
            self.enqueue(lambda: event.stream.finish(event.copies))

    def synchronize(self):
        self.record_event().synchronize()

    def is_idle(self):
        return not self._queue

    def abandon(self):
        self._queue.clear()

    def enqueue(self, copy):
        with self._gpu.lock:
            self._queue.append(copy)
            self.started += 1

    def finish(self, copies):
        with self._gpu.lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            while self.started - len(self._queue) < copies:
                self._queue.popleft()()


class _Kernels(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return self._gpu.dispatch(operation, args, kwargs or {})


class SimulatedCuda:
    """Its public methods, from `get_device_properties` on, are `torch.cuda`'s."""

    def __init__(self, card, device="cpu", *, others=0, first_call_seconds=0.0, library_bytes=0):
        """`others` are other processes' bytes. cuDNN takes `library_bytes` at the first convolution."""
        self.card, self.where, self.others = card, torch.device(device), others
        self._first_call_seconds, self._library_bytes = first_call_seconds, library_bytes
        self.context, self.fraction, self.host, self.compute = CONTEXT, 1.0, 0.0, Stream(self)
        self.counts, self.lock, self._local = Counter(), threading.RLock(), threading.local()
        # By the `id` of a storage on the device: its bytes, and the last kernel that may have used its block.
        self._sizes, self._last_use = {}, {}
        self.allocated = self.peak = self._requested = 0
        self.pinned, self.can_pin, self._called = {}, True, set()
        self._staged = weakref.WeakSet()
        # The side streams that have carried copies, by direction.
        self.carriers = {"outward": set(), "inward": set()}

    def answer(self, operation, args, kwargs):
        """Runs an operation. A subclass can make up what meta tensors do not have."""
        return operation(*args, **kwargs)

    def wait_until(self, time):
        self.counts["syncs"] += 1
        self.host = max(self.host, time)

    def _is_on_host(self, tensor):
        if tensor.device != self.where or tensor.untyped_storage() in self._staged:
            return True
        return tensor.untyped_storage().data_ptr() in self.pinned

    def _resize(self, key, size):
        with self.lock:
            growth = size - self._sizes.get(key, 0)
            room = min(self.fraction * self.card.memory, self.card.memory - self.context - self.others)
            if growth > 0 and self.allocated + growth > room:
                self.counts["failures"] += 1
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {growth} bytes")
            if growth > 0:
                self._last_use[key] = self.counts["kernels"]
            self._sizes[key], self.allocated = size, self.allocated + growth
            self._requested, self.peak = self._requested + max(growth, 0), max(self.peak, self.allocated)

    def _free(self, key):
        with self.lock:
            self.allocated -= self._sizes.pop(key, 0)
            self._last_use.pop(key, None)

    def track(self, tensor):
        if (key := id(storage := tensor.untyped_storage())) not in self._sizes:
            self._resize(key, storage.nbytes())
            weakref.finalize(storage, self._free, key)

    def _copy(self, stream, target, source):
        """Between the device and pinned memory."""
        on_device, direction = (source, "outward") if self._is_on_host(target) else (target, "inward")
        self.counts[direction] += source.nbytes
        stream.time = max(stream.time, self.host) + source.nbytes / self.card.bus
        if stream is self.compute:
            return target if self.where.type == "meta" else target.copy_(source)
        self.carriers[direction].add(stream)
        last_use = self._last_use.get(id(on_device.untyped_storage()), 0)
        assert stream.kernels_seen >= last_use, "a copy may overtake a kernel that uses its block"
        if self.where.type == "meta":
            return target
        views = [(weakref.ref(each.untyped_storage()), each.storage_offset(), each.nbytes) for each in (target, source)]
        target.fill_(0xFF)

        def view(reference, offset, length):
            if (storage := reference()) is not None and storage.nbytes() >= offset + length:
                return torch.empty(0, dtype=torch.uint8).set_(storage, offset, (length,))
            return None

        def copy():
            to, origin = (view(*each) for each in views)
            assert to is not None, "a copy wrote into memory that was freed"
            if origin is not None:
                to.copy_(origin)

        stream.enqueue(copy)
        return target

    def dispatch(self, operation, args, kwargs):
        name = operation.overloadpacket.__name__
        self.host += LAUNCH_SECONDS
        self.counts["operations"] += 1
        if kwargs.get("pin_memory"):
            if not self.can_pin:
                raise RuntimeError("CUDA error: out of memory")
            self._staged.add((staged := operation(*args, **kwargs | {"pin_memory": False})).untyped_storage())
            return staged
        # A pinned buffer is filled by the host. Its source is pageable, which a CPU tensor cannot show.
        if name == "copy_" and args[0].untyped_storage() in self._staged and not any(args[2:]):
            return operation(*args, **kwargs)
        if name == "copy_" and self._is_on_host(args[0]) != self._is_on_host(args[1]):
            return self._copy(self.current_stream(), *args[:2])
        result = self.answer(operation, args, kwargs)
        given, made = (
            [each for each in tree_leaves(side) if isinstance(each, torch.Tensor) and not self._is_on_host(each)]
            for side in (args, result)
        )
        # Making a tensor from numbers uploads them, and waits.
        if (name in SYNCING and given) or (name == "lift_fresh" and made):
            self.wait_until(self.compute.time)
        if (operation.is_view and name != "lift_fresh") or name == "set_":
            return result
        for tensor in made:
            self.track(tensor)
        if "empty" not in name and given + made:
            self._run_kernel(name, args, given, made)
        return result

    def _run_kernel(self, name, args, given, made):
        if vars(self._local).pop("has_error", False):
            raise RuntimeError("CUDA error: out of memory")
        self.counts["kernels"] += 1
        self._last_use.update((id(each.untyped_storage()), self.counts["kernels"]) for each in made)
        if (call := (name, *(each.shape for each in given))) not in self._called:
            self._called.add(call)
            self.host += self._first_call_seconds
            self.context = CONTEXT + self._library_bytes if name == "convolution" else self.context
        flops, moved = work_of(name, args, given, made)
        seconds = max(flops / self.card.flops, moved / self.card.bandwidth, SHORTEST_KERNEL)
        self.compute.time = max(self.compute.time, self.host) + seconds

    @contextlib.contextmanager
    def installed(self, *, nvml=True):
        """Within this, `Step` takes a model on `self.where` for one on this GPU."""
        resize = torch.UntypedStorage.resize_

        def resize_on_device(storage, size):
            if id(storage) in self._sizes:
                self._resize(id(storage), size)
            return resize(storage, size)

        def own_bytes(_):
            return self.context + self.allocated if nvml else None

        # Pinned memory may be collected later, and must still go back to this device.
        unpin = FunctionType(devices.pinned_store._unpin.__code__, vars(devices.pinned_store) | {"cuda": self})
        with (
            mock.patch.object(devices.pinned_store, "_unpin", unpin),
            mock.patch.object(devices.cuda, "cuda", self),
            mock.patch.object(devices.cuda, "process_gpu_bytes", own_bytes),
            mock.patch.object(devices.pinned_store, "cuda", self),
            mock.patch.object(step, "device_of", devices.Cuda),
            mock.patch.object(budget, "device_of", devices.Cuda),
            mock.patch.object(torch.UntypedStorage, "resize_", resize_on_device),
            _Kernels(self),
        ):
            yield self

    def get_device_properties(self, _):
        return SimpleNamespace(name=self.card.name, uuid="simulated", is_integrated=False)

    def mem_get_info(self, _):
        return self.card.memory - self.context - self.others - self.allocated, self.card.memory

    def memory_reserved(self, _):
        return self.allocated

    def max_memory_reserved(self, _):
        return self.peak

    def memory_stats_as_nested_dict(self, _):
        return {
            "allocated_bytes": {"all": {"current": self.allocated, "allocated": self._requested, "peak": self.peak}}
        }

    def get_per_process_memory_fraction(self, _):
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, _):
        self.fraction = fraction

    def empty_cache(self):
        self.counts["flushes"] += 1

    def get_rng_state(self, _):
        return torch.get_rng_state()

    def set_rng_state(self, state, _):
        torch.set_rng_state(state)

    def set_device(self, _):
        """Every thread that computes calls this first, so it is where the thread joins the simulation."""
        if not any(isinstance(mode, _Kernels) for mode in _get_current_dispatch_mode_stack()):
            torch._C._push_on_torch_dispatch_stack(_Kernels(self))

    def device(self, _):
        return contextlib.nullcontext()

    def current_stream(self, _=None):
        return getattr(self._local, "stream", self.compute)

    def set_stream(self, stream):
        self._local.stream = stream

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._local.stream = before

    def Stream(self, _):  # noqa: N802
        return Stream(self)

    def Event(self, **options):  # noqa: N802
        return Event(self, **options)

    def synchronize(self, _=None):
        self.compute.synchronize()

    def cudart(self):
        return SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self._unregister)

    def _register(self, address, size, _):
        if not self.can_pin:
            # As in CUDA, the thread's next kernel launch reports it again.
            self._local.has_error = True
            return 2
        self.pinned[address] = size
        self.counts.update(pinnings=1, pinned=size)
        return 0

    def _unregister(self, address):
        # A finalizer calls this, and would swallow an exception.
        self.counts["unpinned early"] += not all(each.is_idle() for each in set.union(*self.carriers.values()))
        del self.pinned[address]
        return 0

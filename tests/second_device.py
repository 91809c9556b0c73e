"""A second device, whose tensors are CPU tensors in a wrapper. As on a GPU, mixing them with the host's fails.

Importing this registers the device for the whole process, so only a subprocess may. Its backward passes run on a device
thread of autograd's own. It has no streams, and its storages hold nothing.
"""

import contextlib

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
# These cross between devices.
_COPYING = {aten.copy_, aten._to_copy}
# These take their indices from the host too, if the indexed tensor is on the device.
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class _Backend(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU. The device draws from the CPU's generator."""

    _initialized = True

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, _):
        return contextlib.nullcontext()

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend("second", _Backend())
DEVICE = torch.device("second", 0)


def _check_devices(operation, args, kwargs):
    if operation.overloadpacket in _COPYING:
        return
    if operation.overloadpacket in _INDEXING and isinstance(args[0], OnDevice):
        args = args[0], *args[2:]
    # A host scalar may be read, and may not be written.
    is_in_place = operation._schema.is_mutable and type(args[0]) is torch.Tensor
    for each in tree_leaves((args, kwargs)):
        on_host = isinstance(each, torch.Tensor) and not isinstance(each, OnDevice)
        if is_in_place or isinstance(each, torch.Generator) or (on_host and each.dim()):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got one on the cpu")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_on_host = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.values_on_host})"

    def __deepcopy__(self, memo):
        clone = self.detach().clone().requires_grad_(self.requires_grad)
        vars(clone).update({name: value for name, value in vars(self).items() if name != "values_on_host"})
        return memo.setdefault(id(self), clone)

    def tolist(self):
        return self.values_on_host.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        _check_devices(operation, args, kwargs)
        host_args, host_kwargs = tree_map_only(OnDevice, lambda each: each.values_on_host, (args, kwargs))
        target = torch.device(kwargs.get("device") or DEVICE)
        result = operation(*host_args, **host_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        if target.type == "cpu":
            return result
        if operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
            return None if result is None else kwargs.get("out", args[0])
        return return_and_correct_aliasing(operation, args, kwargs, tree_map_only(torch.Tensor, OnDevice, result))


_LIBRARY = torch.library.Library("aten", "IMPL")


def _factory(operation):
    def make(*args, **kwargs):
        return OnDevice(operation(*args, **kwargs | {"device": "cpu"}))

    _LIBRARY.impl(operation, make, "PrivateUse1")


# The others fill an empty tensor.
for _each in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start):
    _factory(_each)
_factory(aten.arange.start_step)


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor` copies past `__torch_dispatch__`."""
    getattr(target, "values_on_host", target).copy_(getattr(source, "values_on_host", source))
    return target


_LIBRARY.impl("_copy_from", _copy_from, "PrivateUse1")

"""A device for machines that have none. Its tensors hold real values, and are as strict as a GPU's.

They refuse to meet the CPU's tensors and to become arrays, and each wait of the host for them is counted.
It borrows the name `meta`, the one other device for which a CPU's build of torch has autograd.
"""

import sys
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
COPIES = (aten._to_copy, aten.copy_)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # These take indices from the CPU.
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal)  # The host needs their results.


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False
    waits = 0

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):  # A view of a normal tensor is normal in any mode.
            tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def numpy(self, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("can't convert a device's tensor to numpy")

    def tolist(self):
        return self.detach().cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return _run(operation, arguments, options or {})


def _run(operation, arguments, options):
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
    from_device = any(isinstance(tensor, OnDevice) for tensor in tensors)
    to_device = options["device"] == DEVICE if options.get("device") else from_device
    if not from_device and not to_device:
        return operation(*arguments, **options)

    kind = operation.overloadpacket
    from_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.ndim > 0]
    target = options.get("out", arguments[0] if arguments else None)
    is_host_written = type(target) is torch.Tensor and (kind in INDEXING or operation._schema.is_mutable)
    if from_device and kind not in COPIES and (is_host_written or (from_host and kind not in INDEXING)):
        raise RuntimeError(f"{operation} expected all tensors to be on the same device")
    is_masked = kind is aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    is_blocking_upload = kind in COPIES and from_host and not options.get("non_blocking")
    OnDevice.waits += bool(kind in WAITING or is_masked or is_blocking_upload or (from_device and not to_device))

    given = {id(tensor.held if isinstance(tensor, OnDevice) else tensor): tensor for tensor in tensors}
    held, held_options = tree_map_only(OnDevice, lambda tensor: tensor.held, (arguments, options))
    results = operation(*held, **held_options | ({"device": torch.device("cpu")} if "device" in options else {}))
    if torch.Tag.inplace_view in operation.tags:  # The wrapper must take on the new shape too.
        return return_and_correct_aliasing(operation, arguments, options, target)

    def placed(result):
        if not isinstance(result, torch.Tensor) or not to_device:
            return result
        return given[id(result)] if id(result) in given else OnDevice(result)

    return tree_map(placed, results)


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        return _run(operation, arguments, options or {})


class _Literals(TorchFunctionMode):
    """`torch.tensor` fills its result out of the dispatcher's sight."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in (torch.tensor, torch.as_tensor) and options.get("device") == DEVICE:
            return function(*arguments, **options | {"device": "cpu"}).to(DEVICE)
        return function(*arguments, **options)


@contextmanager
def stand_in_device():
    """Put the learners that are built inside the block on the stand-in."""
    with pytest.MonkeyPatch.context() as patch, _Factories(), _Literals():
        patch.setattr("ray.rllib.core.learner.torch.torch_learner.get_device", lambda *_: DEVICE)
        patch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
        yield DEVICE

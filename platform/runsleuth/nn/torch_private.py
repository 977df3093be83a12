"""Holds every use of a private torch name. A test fails when one of them moves."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import Node
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils._python_dispatch import _disable_current_modes

_HAS_AVX = torch.backends.cpu.get_cpu_capability().startswith("AVX")
HAS_ONEDNN_LINEAR = _HAS_AVX and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_REGISTERED: list[object] = []  # TorchScript knows these by their ids, which must never pass to another object


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """Apply `linear` and then `tanh` or `relu`, in one kernel that has no gradient. Inductor calls it too."""
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, activation, [], ""))


def activation_adjoint(adjoint: Tensor, outputs: Tensor, activation: str) -> Tensor:
    """Return the gradient at the input of `tanh` or `relu`, in one pass. `adjoint` is the gradient at its outputs."""
    if activation == "tanh":
        return cast(Tensor, torch.ops.aten.tanh_backward.default(adjoint, outputs))
    return cast(Tensor, torch.ops.aten.threshold_backward.default(adjoint, outputs, 0))


def result_shape(node: Node) -> tuple[int, ...]:
    """Return the shape of the tensor that an autograd node's operation made in the forward pass."""
    return tuple(node._input_metadata[0].shape)


def saved_by(node: Node, name: str) -> Any:
    """Return what an autograd node has kept of its operation, such as "self", "result" or "dim", or else None."""
    return getattr(node, f"_saved_{name}", None)


def forward_order(node: Node) -> int:
    """Return a number that grows with each operation of the forward pass."""
    return node._sequence_nr()


def drop_forward_hooks(module: torch.nn.Module) -> None:
    """Remove the hooks around a module's call, but for torch's own, which compute weights as `weight_norm` does."""
    module._forward_hooks.clear()
    for key, hook in list(module._forward_pre_hooks.items()):
        if not getattr(hook, "__module__", "").startswith("torch."):
            del module._forward_pre_hooks[key]


@contextmanager
def without_global_forward_hooks() -> Iterator[None]:
    """Silence the hooks that are registered for all modules."""
    tables = (torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks)
    saved = [table.copy() for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


def is_in_function_transform() -> bool:
    """Return whether this call is inside `vmap` or another transform of `torch.func`."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_fake(tensor: Tensor) -> bool:
    """Return whether a tensor only pretends to be on its device, as those of `torch.export` do."""
    return isinstance(tensor, FakeTensor)


def outside_dispatch_modes() -> AbstractContextManager[object]:
    """Hide operations from the modes that count or replay them, as selective activation checkpointing does."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def script_as(wrapper: Any, original: Callable[..., Any]) -> None:
    """Have TorchScript compile `original` wherever it meets `wrapper`. Call it before the wrapper is put in place."""
    wrapper.__prepare_scriptable__ = lambda: original
    operator = _find_builtin(original)
    if operator:
        _register_builtin(wrapper, operator)
        _REGISTERED.append(wrapper)

"""Holds every use of a private torch name. A test fails when one of them moves."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import Node
from torch.jit._builtins import _find_builtin, _get_builtin_table, _register_builtin
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data.dataloader import _BaseDataLoaderIter

LoaderIterator = _BaseDataLoaderIter  # its `__next__` yields each batch of a DataLoader
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class EagerAdamW(torch.optim.AdamW):
    """AdamW without its decorators for `torch.compile`, whose first call imports the compiler. That takes seconds."""

    add_param_group = inspect.unwrap(torch.optim.AdamW.add_param_group)
    state_dict = inspect.unwrap(torch.optim.AdamW.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.AdamW.load_state_dict)
    zero_grad = inspect.unwrap(torch.optim.AdamW.zero_grad)
    step = torch.no_grad()(inspect.unwrap(torch.optim.AdamW.step))


def activation_adjoint(adjoint: Tensor, outputs: Tensor, activation: str) -> None:
    """Turn the gradient at the outputs of `tanh` or `relu` into that at its inputs, in place and in one pass."""
    if activation == "tanh":
        torch.ops.aten.tanh_backward.grad_input(adjoint, outputs, grad_input=adjoint)
    else:
        torch.ops.aten.threshold_backward.grad_input(adjoint, outputs, 0, grad_input=adjoint)


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` of two float32 matrices on a CPU, from oneDNN, which `torch.mm` would leave to MKL."""
    weight = right.mT if right.is_contiguous() else right.mT.contiguous()  # With gaps, oneDNN has only a slow kernel.
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, weight, None, "none", [], "")
    return product


def adamw_settings(optimizer: torch.optim.AdamW) -> dict[str, float]:
    """Return the present settings of an optimizer with one group, for `adamw_steps`. A restored one has tensors."""
    (group,) = optimizer.param_groups
    settings = {name: float(group[name]) for name in ("lr", "weight_decay", "eps")}
    return settings | {"beta1": float(group["betas"][0]), "beta2": float(group["betas"][1])}


def adamw_steps(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    mean_squares: list[Tensor],
    steps: list[Tensor],
    settings: Mapping[str, Any],
    divisor: Tensor | None,
) -> None:
    """Take AdamW's step for each weight with its `gradient / divisor`, in place.

    This is the kernel of `AdamW(fused=True)`, whose `step` spends longer in Python than the kernel takes.
    """
    if steps[0].is_cpu:  # There, torch would make a tensor of the number for each step, which takes longer.
        torch._foreach_add_(steps, _ONE, alpha=1)
    else:
        torch._foreach_add_(steps, 1)
    torch._fused_adamw_(
        weights,
        gradients,
        means,
        mean_squares,
        [],
        steps,
        **settings,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
    )


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in one call."""
    torch._foreach_copy_(targets, sources)


def lerp_each(targets: list[Tensor], sources: list[Tensor], share: float) -> None:
    """Move each target a share of the way to its source, in one call."""
    torch._foreach_lerp_(targets, sources, share)


def result_shape(node: Node) -> tuple[int, ...]:
    """Return the shape of the tensor that an autograd node's operation made in the forward pass."""
    return tuple(node._input_metadata[0].shape)


def saved_by(node: Node, name: str) -> Any:
    """Return what an autograd node has kept of its operation, such as "self", "result" or "dim", or else None."""
    return getattr(node, f"_saved_{name}", None)


def forward_order(node: Node) -> int:
    """Return a number that grows with each operation of the forward pass."""
    return node._sequence_nr()


def writes_to(tensor: Tensor) -> int:
    """Return a number that grows whenever a tensor, or a view of it, is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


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
        # TorchScript knows the wrapper by its id, which passes to another object once the wrapper is freed.
        weakref.finalize(wrapper, _get_builtin_table().pop, id(wrapper))

"""Fixes that hooks can apply to a running script, without a change to its file."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runsleuth.probe.layers import BATCHNORMS


def _wrap(owner: Any, name: str, call: Callable[..., Any]) -> None:
    """`call` is given the original, and then the arguments."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: call(original, *args, **kwargs)))


def _with_rates(rate: Callable[[dict[str, Any]], float]) -> None:
    """Only during a step, so that the script's own scheduler goes on as it would."""
    kept: dict[int, Any] = {}

    def change(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            kept[id(group)], group["lr"] = group["lr"], rate(group)

    def restore(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            group["lr"] = kept[id(group)]

    register_optimizer_step_pre_hook(change)
    register_optimizer_step_post_hook(restore)


def _scale_lr(factor: float) -> None:
    _with_rates(lambda group: group["lr"] * factor)


def _remove_scheduler() -> None:
    first: dict[int, float] = {}
    _with_rates(lambda group: first.setdefault(id(group), group.get("max_lr", group.get("initial_lr", group["lr"]))))


def _after_backward(act: Callable[[Optimizer], object]) -> None:
    optimizers: list[Optimizer] = []

    def construct(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        optimizers.append(optimizer)

    def backward(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        for optimizer in optimizers:
            act(optimizer)

    _wrap(Optimizer, "__init__", construct)
    _wrap(torch.autograd, "backward", backward)


def _clip(optimizer: Optimizer) -> None:
    nn.utils.clip_grad_norm_([own for group in optimizer.param_groups for own in group["params"]], 1.0)


def _before_model(change: Callable[[nn.Module, tuple[Any, ...]], tuple[Any, ...]]) -> None:
    inside = False

    def call(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        if inside or next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)
        inside = True
        try:
            return original(module, *change(module, args), **kwargs)
        finally:
            inside = False

    _wrap(nn.Module, "__call__", call)


def _in_training_mode(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    for layer in module.modules():
        if isinstance(layer, BATCHNORMS):
            layer.train(torch.is_grad_enabled())
    return args


def _normalize_inputs() -> None:
    """By the first batch: each column of a table, and otherwise the whole."""
    moments: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def scaled(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (args and isinstance(batch := args[0], Tensor) and batch.is_floating_point() and batch.grad_fn is None):
            return args
        if (key := (batch.ndim, batch.shape[-1])) not in moments:
            by_column = batch.ndim == 2 and len(batch) >= 16
            deviation, mean = torch.std_mean(batch, dim=0 if by_column else None)
            moments[key] = mean, deviation.clamp(min=0.05 * deviation.median().item() + 1e-12)
        return (batch - moments[key][0]) / moments[key][1], *args[1:]

    _before_model(scaled)


HOOK_FIXES: dict[str, Callable[[], object]] = {
    "modify_config:lr_div_10": lambda: _scale_lr(0.1),
    "modify_config:lr_div_100": lambda: _scale_lr(0.01),
    "modify_config:lr_times_10": lambda: _scale_lr(10),
    "modify_config:lr_times_100": lambda: _scale_lr(100),
    "modify_config:remove_scheduler": _remove_scheduler,
    "patch_data_loader:normalize_inputs": _normalize_inputs,
    "add_callback": lambda: _after_backward(_clip),
    "fix_model_mode": lambda: _before_model(_in_training_mode),
    "fix_code:missing_zero_grad": lambda: register_optimizer_step_post_hook(lambda own, *_: own.zero_grad()),
    "fix_code:missing_step": lambda: _after_backward(lambda optimizer: optimizer.step()),
}

"""Applies fixes to a running script through hooks, without a change to its file.

Each fix is a context manager, and holds for the length of its block.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runsleuth.debugger.catalog import CLIP_FIX
from runsleuth.debugger.probe.hooks import Arguments, Function, parameters_of, replaced
from runsleuth.debugger.probe.layers import BATCHNORMS

Fix = AbstractContextManager[object]
ParameterGroup = dict[str, Any]

MAX_GRADIENT_NORM = 1.0
MIN_ROWS_FOR_COLUMN_STATISTICS = 16
MIN_DEVIATION = 0.05  # of the median column's, so that a column which is constant in the first batch is not blown up


@contextmanager
def _stepping_at(learning_rate: Callable[[ParameterGroup], float]) -> Iterator[None]:
    """Change the learning rates only during each step, so that the script's own scheduler goes on as it would."""
    script_rates: dict[int, float | Tensor] = {}  # by the group's id

    def change(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            script_rates[id(group)] = group["lr"]
            group["lr"] = learning_rate(group)

    def restore(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            group["lr"] = script_rates[id(group)]

    with register_optimizer_step_pre_hook(change), register_optimizer_step_post_hook(restore):
        yield


@contextmanager
def _after_each_backward(act: Callable[[Optimizer], object]) -> Iterator[None]:
    """Call `act` after each backward pass, with every optimizer that the script has made."""
    optimizers: list[Optimizer] = []

    def wrap_constructor(original: Function) -> Function:
        def construct(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            optimizers.append(optimizer)

        return construct

    def wrap_backward(original: Function) -> Function:
        def backward(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            for optimizer in optimizers:
                act(optimizer)

        return backward

    with replaced(Optimizer, "__init__", wrap_constructor), replaced(torch.autograd, "backward", wrap_backward):
        yield


def _before_each_forward(prepare: Callable[[nn.Module, Arguments], Arguments]) -> Fix:
    """Call `prepare` before each outermost module that has parameters. It returns the arguments to use."""
    in_model = False

    def wrap(original: Function) -> Function:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal in_model
            if in_model or next(module.parameters(), None) is None:
                return original(module, *args, **kwargs)
            in_model = True
            try:
                return original(module, *prepare(module, args), **kwargs)
            finally:
                in_model = False

        return call

    return replaced(nn.Module, "__call__", wrap)


def _scale_learning_rate(factor: float) -> Fix:
    return _stepping_at(lambda group: group["lr"] * factor)


def _remove_scheduler() -> Fix:
    """Hold each group at the peak of a cyclic schedule, or else at the rate that its scheduler started from."""
    held_rates: dict[int, float] = {}  # by the group's id

    def held_rate(group: ParameterGroup) -> float:
        key = next(key for key in ("max_lr", "initial_lr", "lr") if key in group)
        return held_rates.setdefault(id(group), group[key])

    return _stepping_at(held_rate)


def _normalize_inputs() -> Fix:
    """Standardise the model's first argument, by the statistics of the first batch of that width."""
    statistics: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def standardise(_: nn.Module, args: Arguments) -> Arguments:
        batch = args[0] if args else None
        if not (isinstance(batch, Tensor) and batch.is_floating_point() and batch.grad_fn is None):
            return args  # tokens, or the output of an earlier module
        kind_of_batch = (batch.ndim, batch.shape[-1])
        if kind_of_batch not in statistics:
            statistics[kind_of_batch] = _mean_and_deviation(batch)
        mean, deviation = statistics[kind_of_batch]
        return (batch - mean) / deviation, *args[1:]

    return _before_each_forward(standardise)


def _mean_and_deviation(batch: Tensor) -> tuple[Tensor, Tensor]:
    """Measure each column of a table, and any other batch as a whole."""
    by_column = batch.ndim == 2 and len(batch) >= MIN_ROWS_FOR_COLUMN_STATISTICS
    deviation, mean = torch.std_mean(batch, dim=0 if by_column else None)
    return mean, deviation.clamp(min=MIN_DEVIATION * deviation.median().item() + 1e-12)


def _clip_gradients() -> Fix:
    def clip(optimizer: Optimizer) -> None:
        nn.utils.clip_grad_norm_(list(parameters_of(optimizer)), MAX_GRADIENT_NORM)

    return _after_each_backward(clip)


def _set_batchnorm_mode() -> Fix:
    """Put batch norm in training mode whenever gradients are on, and in eval mode otherwise."""

    def set_mode(model: nn.Module, args: Arguments) -> Arguments:
        for module in model.modules():
            if isinstance(module, BATCHNORMS):
                module.train(torch.is_grad_enabled())
        return args

    return _before_each_forward(set_mode)


def _add_zero_grad() -> Fix:
    return register_optimizer_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())


def _add_step() -> Fix:
    return _after_each_backward(lambda optimizer: optimizer.step())


HOOK_FIXES: dict[str, Callable[[], Fix]] = {
    "modify_config:lr_div_10": partial(_scale_learning_rate, 0.1),
    "modify_config:lr_div_100": partial(_scale_learning_rate, 0.01),
    "modify_config:lr_times_10": partial(_scale_learning_rate, 10),
    "modify_config:lr_times_100": partial(_scale_learning_rate, 100),
    "modify_config:remove_scheduler": _remove_scheduler,
    "patch_data_loader:normalize_inputs": _normalize_inputs,
    CLIP_FIX: _clip_gradients,
    "fix_model_mode": _set_batchnorm_mode,
    "fix_code:missing_zero_grad": _add_zero_grad,
    "fix_code:missing_step": _add_step,
}

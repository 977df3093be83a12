"""The only place that patches torch. It reports calls to a listener and changes no number."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runsleuth.probe.losses import LOSSES, LossCall

NOT_INPUTS = re.compile("label|target|mask|type_ids|position|index|idx|length|num_items|^y$")


class Listener(Protocol):
    tracing: bool  # whether to hear of the calls inside the outermost module

    def inner(self, module: nn.Module, inputs: list[Tensor]) -> None: ...
    def compared(self, first: object, second: object) -> None: ...
    def scaled(self, scale: float) -> None: ...
    def forward(self, module: nn.Module, inputs: list[Tensor]) -> None: ...
    def loss(self, call: LossCall) -> None: ...
    def output(self, module: nn.Module, output: object) -> None: ...
    def before_backward(self, loss: Tensor) -> None: ...
    def after_backward(self) -> None: ...
    def optimizer(self, optimizer: Optimizer) -> None: ...
    def before_step(self, optimizer: Optimizer) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...
    def called(self, name: str, owner: object) -> None: ...


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in a tensor, or in nested tuples, lists and dicts of them."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def _inputs_in(value: object) -> list[Tensor]:
    """As `tensors_in`, less whatever is named like a label or a mask. A collator may put those first."""
    if isinstance(value, Mapping):
        value = [item for name, item in value.items() if not NOT_INPUTS.search(str(name))]
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _inputs_in(item)]
    return tensors_in(value)


@contextmanager
def replaced(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(wrap(original)))
    try:
        yield
    finally:
        setattr(owner, name, original)


def _outermost_calls(listener: Listener) -> Callable[[Any], Any]:
    # A global forward hook would push every submodule onto torch's slow call path.
    inside = False

    def wrap(original: Any) -> Any:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            if listener.tracing:
                listener.inner(module, tensors_in((args, kwargs)))
            if inside:
                return original(module, *args, **kwargs)
            listener.forward(module, _inputs_in((args, kwargs)))
            inside = True
            try:
                output = original(module, *args, **kwargs)
            finally:
                inside = False
            listener.output(module, output)
            return output

        return call

    return wrap


def _then(report: Callable[..., None]) -> Callable[[Any], Any]:
    """Call `report(result, args, kwargs)` after the original."""

    def wrap(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            report(result, args, kwargs)
            return result

        return call

    return wrap


def _around_backward(listener: Listener) -> Callable[[Any], Any]:
    inside = False  # reentrant activation checkpointing calls backward from within backward

    def wrap(original: Any) -> Any:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            nonlocal inside
            roots = tensors_in(tensors)
            if inside or not roots:
                original(tensors, *args, **kwargs)
                return
            listener.before_backward(roots[0])
            inside = True
            try:
                original(tensors, *args, **kwargs)
            finally:
                inside = False
            listener.after_backward()

        return backward

    return wrap


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Report torch's training calls to `listener`, and remove every hook on exit."""

    def report_loss(name: str, value: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        prediction = args[0] if args else kwargs["input"]
        target = args[1] if len(args) > 1 else kwargs["target"]
        listener.loss(LossCall(name, prediction, target, value, kwargs.get("reduction", "mean")))

    def report_comparison(_: object, args: tuple[Any, ...], __: object) -> None:
        if len(args) == 2:
            listener.compared(*args)

    def report_call(name: str, _: object, args: tuple[Any, ...], __: object) -> None:
        listener.called(name, args[0] if args else None)

    named_calls = [
        (Optimizer, "zero_grad", "zero_grad"),
        (nn.Module, "zero_grad", "zero_grad"),
        (nn.utils, "clip_grad_norm_", "clip"),
        (nn.utils, "clip_grad_value_", "clip"),
        (lr_scheduler.LRScheduler, "__init__", "scheduler"),
        (lr_scheduler.ReduceLROnPlateau, "__init__", "scheduler"),
        (lr_scheduler.LRScheduler, "step", "scheduler_step"),
        (lr_scheduler.ReduceLROnPlateau, "step", "scheduler_step"),
        (lr_scheduler.CosineAnnealingWarmRestarts, "step", "scheduler_step"),
    ]
    patches: list[tuple[object, str, Callable[[Any], Any]]] = [
        (nn.Module, "__call__", _outermost_calls(listener)),
        (torch.autograd, "backward", _around_backward(listener)),
        (Optimizer, "__init__", _then(lambda _, args, __: listener.optimizer(args[0]))),
        (torch.amp.GradScaler, "scale", _then(lambda _, args, __: listener.scaled(args[0].get_scale()))),
        *(
            (owner, name, _then(report_comparison))
            for owner, name in ((Tensor, "__eq__"), (Tensor, "eq"), (torch, "eq"))
        ),
        *((nn.functional, name, _then(functools.partial(report_loss, name))) for name in LOSSES),
        *((owner, name, _then(functools.partial(report_call, label))) for owner, name, label in named_calls),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(replaced(*patch))
        stack.enter_context(register_optimizer_step_pre_hook(lambda optimizer, *_: listener.before_step(optimizer)))
        stack.enter_context(register_optimizer_step_post_hook(lambda optimizer, *_: listener.after_step(optimizer)))
        yield

"""The only place that patches torch. It reports calls to a listener and changes no number."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runsleuth.probe.losses import LOSSES, LossCall
from runsleuth.torch_private import is_fake, is_in_function_transform, outside_dispatch_modes, script_as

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
    def inner_backward(self, outputs: list[Tensor]) -> None: ...
    def after_backward(self) -> None: ...
    def optimizer(self, optimizer: Optimizer) -> None: ...
    def before_step(self, optimizer: Optimizer) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...
    def called(self, name: str, owner: object) -> None: ...
    def failed(self, error: Exception) -> None: ...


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


def holds_numbers(tensor: Tensor) -> bool:
    """Return whether a tensor's values can be read. Those on the `meta` device, and fake ones, have only a shape."""
    return not (tensor.is_meta or is_fake(tensor))


def _is_symbolic() -> bool:
    """Return whether torch is tracing or transforming the script's code, when values cannot or must not be read."""
    if torch.compiler.is_compiling():
        return True
    return torch.jit.is_tracing() or is_in_function_transform()  # type: ignore[attr-defined]


@contextmanager
def replaced(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Put a wrapper in the place of a function, for the length of the block."""
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(wrap(original))
    if isinstance(owner, ModuleType):
        wrapper.__qualname__ = name  # by which pickle finds it
    script_as(wrapper, original)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        setattr(owner, name, original)


class _Relay:
    """Makes the wrappers, which pass torch's calls on to a listener."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._in_module = False
        self._in_backward = False

    def tell(self, report: Callable[..., None], *arguments: object) -> None:
        """Call the listener. An error of its own goes back to it, and not up into the script."""
        try:
            with outside_dispatch_modes():
                report(*arguments)
        except Exception as error:
            self._listener.failed(error)

    def around_module(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Report the outermost module's calls. A global forward hook would put every submodule on torch's slow path."""
        listener = self._listener

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # A call during a backward pass is activation checkpointing, which repeats one that was reported.
            if torch.compiler.is_compiling() or self._in_backward:
                return original(module, *args, **kwargs)
            if listener.tracing and not _is_symbolic():
                self.tell(lambda: listener.inner(module, tensors_in((args, kwargs))))
            if self._in_module or _is_symbolic():
                return original(module, *args, **kwargs)
            self.tell(lambda: listener.forward(module, list(filter(holds_numbers, _inputs_in((args, kwargs))))))
            self._in_module = True
            try:
                output = original(module, *args, **kwargs)
            finally:
                self._in_module = False
            self.tell(listener.output, module, output)
            return output

        return call

    def around_backward(self, original: Callable[..., None]) -> Callable[..., None]:
        """Report backward passes. Reentrant activation checkpointing makes one from within another."""

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            roots = [] if _is_symbolic() else list(filter(holds_numbers, tensors_in(tensors)))
            if roots and self._in_backward:
                self.tell(self._listener.inner_backward, roots)
            if self._in_backward or not roots:
                original(tensors, *args, **kwargs)
                return
            self.tell(self._listener.before_backward, roots[0])
            self._in_backward = True
            try:
                original(tensors, *args, **kwargs)
            finally:
                self._in_backward = False
            self.tell(self._listener.after_backward)

        return backward

    def then(self, report: Callable[..., None]) -> Callable[[Any], Any]:
        """Return a maker of wrappers that call `report(result, args, kwargs)` after the original."""

        def wrap(original: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if not _is_symbolic():
                    self.tell(report, result, args, kwargs)
                return result

            return call

        return wrap

    def on_step(self, report: Callable[[Optimizer], None]) -> Callable[..., None]:
        """Return an optimizer's hook that calls `report`."""

        def hook(optimizer: Optimizer, *_: object) -> None:
            if not _is_symbolic():
                self.tell(report_if_real, optimizer)

        def report_if_real(optimizer: Optimizer) -> None:
            if _trains_numbers(optimizer):
                report(optimizer)

        return hook


def _trains_numbers(optimizer: Optimizer) -> bool:
    return any(holds_numbers(parameter) for group in optimizer.param_groups for parameter in group["params"])


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Report torch's training calls to `listener`, and remove every hook on exit."""
    relay = _Relay(listener)

    def report_loss(name: str, value: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(value, Tensor) and holds_numbers(value):  # under torch.fx it is a proxy
            prediction = args[0] if args else kwargs["input"]
            target = args[1] if len(args) > 1 else kwargs["target"]
            listener.loss(LossCall(name, prediction, target, value, kwargs.get("reduction", "mean")))

    def report_comparison(result: object, args: tuple[Any, ...], _: object) -> None:
        if len(args) == 2 and isinstance(result, Tensor) and holds_numbers(result):
            listener.compared(*args)

    def report_call(name: str, _: object, args: tuple[Any, ...], __: object) -> None:
        owner = args[0] if args else None
        if not isinstance(owner, Optimizer) or _trains_numbers(owner):
            listener.called(name, owner)

    def report_optimizer(_: object, args: tuple[Any, ...], __: object) -> None:
        if _trains_numbers(args[0]):
            listener.optimizer(args[0])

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
        (nn.Module, "__call__", relay.around_module),
        (torch.autograd, "backward", relay.around_backward),
        (Optimizer, "__init__", relay.then(report_optimizer)),
        (torch.amp.GradScaler, "scale", relay.then(lambda _, args, __: listener.scaled(args[0].get_scale()))),
        *(
            (owner, name, relay.then(report_comparison))
            for owner, name in ((Tensor, "__eq__"), (Tensor, "eq"), (torch, "eq"))
        ),
        *((nn.functional, name, relay.then(functools.partial(report_loss, name))) for name in LOSSES),
        *((owner, name, relay.then(functools.partial(report_call, label))) for owner, name, label in named_calls),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(replaced(*patch))
        stack.enter_context(register_optimizer_step_pre_hook(relay.on_step(listener.before_step)))
        stack.enter_context(register_optimizer_step_post_hook(relay.on_step(listener.after_step)))
        yield

"""Patches torch so that its training calls are reported to a listener. The patches do not change any result."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from runsleuth.debugger.probe.loss.calls import LOG_PROBABILITY_LOSSES, LOSSES, LossCall, check_ranges, read_loss_call
from runsleuth.torch_private import LoaderIterator, is_fake, is_in_function_transform, outside_dispatch_modes, script_as

Function = Callable[..., Any]  # one of torch's, or the wrapper that takes its place
Wrap = Callable[[Function], Function]  # takes the original, and returns its wrapper
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

NOT_INPUTS = re.compile("label|target|mask|type_ids|position|index|idx|length|num_items|^y$")
COMPARISONS = [(Tensor, "__eq__"), (Tensor, "eq"), (torch, "eq")]
# Each row is an owner, the name of its function, and the `kind` that is passed to `Listener.on_call`.
LOOP_CALLS = [
    (Optimizer, "zero_grad", "zero_grad"),
    (nn.Module, "zero_grad", "zero_grad"),
    (nn.utils, "clip_grad_norm_", "clip"),
    (nn.utils, "clip_grads_with_norm_", "clip"),
    (nn.utils, "clip_grad_value_", "clip"),
    (lr_scheduler.LRScheduler, "step", "scheduler_step"),
    (lr_scheduler.ReduceLROnPlateau, "step", "scheduler_step"),
    (lr_scheduler.CosineAnnealingWarmRestarts, "step", "scheduler_step"),
]
# The same for `Listener.on_event`. These calls are no part of the loop that the env shows.
EVENTS = [
    (nn.Module, "state_dict", "state_taken"),
    (nn.Module, "load_state_dict", "load"),
    (Optimizer, "load_state_dict", "resume"),
    (GradScaler, "step", "scaler_step"),
    (DataLoader, "__init__", "data_loader"),
    (LoaderIterator, "__next__", "batch"),
    *((nn.functional, name, "dropout") for name in ("dropout", "dropout1d", "dropout2d", "dropout3d")),
]


@dataclass(frozen=True)
class ModuleCall:
    """This is a call of an outermost module."""

    module: nn.Module
    args: Arguments
    kwargs: Keywords
    inputs: list[Tensor]  # the tensors among the arguments, without those named like a label or a mask


class Listener:
    """This receives torch's training calls. Each method does nothing unless a subclass overrides it.

    An "outermost" module is one that the script calls directly, and not from another module's `forward`.
    """

    wants_every_module = False  # whether `on_any_module` is called, which slows every layer

    def on_new_module(self, module: nn.Module) -> None:
        """Handle the construction of a module."""

    def on_outer_call(self, call: ModuleCall) -> None:
        """Handle an outermost module's call with all its arguments. It comes just before `before_forward`."""

    def before_forward(self, module: nn.Module, inputs: list[Tensor]) -> None:
        """Handle an outermost module that is about to run. `inputs` omits arguments named like labels or masks."""

    def after_forward(self, module: nn.Module, output: object) -> None:
        """Handle the output of an outermost module."""

    def on_any_module(self, module: nn.Module, inputs: list[Tensor], is_outermost: bool) -> None:
        """Handle a module, at any depth, that is about to run."""

    def on_loss(self, call: LossCall) -> None:
        """Handle a finished call of one of torch's loss functions."""

    def on_loss_error(self, prediction: Tensor) -> None:
        """Handle the prediction on which one of torch's loss functions raised an error in a training step."""

    def on_log_probabilities(self, loss_name: str, given: Tensor) -> None:
        """Handle the input of one of `LOG_PROBABILITY_LOSSES`."""

    def on_comparison(self, first: object, second: object) -> None:
        """Handle an equality comparison of a tensor, such as that of predictions with labels."""

    def on_scaling(self, scaler: GradScaler) -> None:
        """Handle the scaling of a loss for mixed precision."""

    def before_backward(self, loss: Tensor) -> None:
        """Handle a backward pass that is about to start."""

    def on_nested_backward(self, outputs: list[Tensor]) -> None:
        """Handle a backward pass inside another, which reentrant activation checkpointing makes."""

    def after_backward(self) -> None:
        """Handle the end of a backward pass."""

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """Handle an optimizer that was just constructed."""

    def before_step(self, optimizer: Optimizer) -> None:
        """Handle an optimizer that is about to step. It may have been constructed before the probe began."""
        self.on_optimizer(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        """Handle the end of an optimizer's step."""

    def on_call(self, kind: str, owner: object) -> None:
        """Handle one of `LOOP_CALLS`. `owner` is its first argument, which for a method is `self`."""

    def on_event(self, kind: str, result: Any, args: Arguments, kwargs: Keywords) -> None:
        """Handle a finished call of one of `EVENTS`."""

    def on_error(self, error: Exception) -> None:
        """Handle an error that one of the methods above raised. Raising it again ends the run."""
        raise error


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors in a value, which is a tensor or nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def is_graph_batch(value: object) -> bool:
    """Return whether a value is one of PyTorch Geometric's containers, without importing that library."""
    return any(base.__module__.startswith("torch_geometric.data") for base in type(value).__mro__)


def _inputs_in(value: object) -> list[Tensor]:
    """Return the tensors in a value, without those named like a label or a mask. A collator may put those first."""
    if is_graph_batch(value):
        value = getattr(value, "x", None)
    if isinstance(value, Mapping):
        value = [item for name, item in value.items() if not NOT_INPUTS.search(str(name))]
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _inputs_in(item)]
    return tensors_in(value)


def has_parameters(module: nn.Module) -> bool:
    """Return whether a module has weights. A loss or an activation has none."""
    return next(module.parameters(), None) is not None


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    """Yield the parameters of all of an optimizer's groups."""
    for group in optimizer.param_groups:
        yield from group["params"]


def _has_real_values(tensor: Tensor) -> bool:
    """Return whether a tensor's values can be read. Those on the `meta` device, and fake ones, have only a shape."""
    return not (tensor.is_meta or is_fake(tensor))


def _has_real_parameters(optimizer: Optimizer) -> bool:
    return any(map(_has_real_values, parameters_of(optimizer)))


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_symbolic() -> bool:
    """Return whether torch is tracing or transforming the script's code, when values cannot or must not be read.

    That includes the capture of a CUDA graph, which a read would break.
    """
    if torch.compiler.is_compiling() or _is_capturing():
        return True
    return torch.jit.is_tracing() or is_in_function_transform()  # type: ignore[attr-defined]


@contextmanager
def replaced(owner: object, name: str, wrap: Wrap) -> Iterator[None]:
    """Replace the function `owner.name` by `wrap(original)` until the block ends."""
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(wrap(original))
    if isinstance(owner, ModuleType):
        wrapper.__qualname__ = name  # pickle looks a function up by this name
    script_as(wrapper, original)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        setattr(owner, name, original)


class _Dispatcher:
    """This builds the wrappers that forward torch's calls to a listener."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._in_module = False
        self._in_backward = False
        self._in_listener = False  # what the listener itself does with torch is not reported

    def patches(self) -> Iterator[tuple[object, str, Wrap]]:
        """Yield the arguments of `replaced` for each function to patch."""
        yield nn.Module, "__call__", self._wrap_module_call
        yield nn.Module, "__init__", self._followed_by(self._report_new_module)
        yield torch.autograd, "backward", self._wrap_backward
        yield Optimizer, "__init__", self._followed_by(self._report_optimizer)
        yield GradScaler, "scale", self._followed_by(self._report_scaling)
        for owner, name in COMPARISONS:
            yield owner, name, self._followed_by(self._report_comparison)
        for name in LOSSES:
            yield nn.functional, name, functools.partial(self._wrap_loss, name)
        for name in LOG_PROBABILITY_LOSSES:
            yield nn.functional, name, self._followed_by(functools.partial(self._report_log_probabilities, name))
        for caller, name, kind in LOOP_CALLS:
            yield caller, name, self._followed_by(functools.partial(self._report_call, kind))
        for source, name, kind in EVENTS:
            yield source, name, self._followed_by(functools.partial(self._listener.on_event, kind))

    def step_hook(self, report: Callable[[Optimizer], None]) -> Callable[..., None]:
        """Return an optimizer's hook that calls `report`."""

        def report_if_real(optimizer: Optimizer) -> None:
            if _has_real_parameters(optimizer):
                report(optimizer)

        def hook(optimizer: Optimizer, *_: object) -> None:
            if not _is_symbolic():
                self._notify(report_if_real, optimizer)

        return hook

    def _notify(self, report: Callable[..., None], *arguments: object) -> None:
        """Call the listener. If that raises, the listener decides whether the script sees the error."""
        if self._in_listener:
            return
        self._in_listener = True
        try:
            with outside_dispatch_modes():
                report(*arguments)
        except Exception as error:
            if isinstance(error, getattr(torch, "AcceleratorError", ())):
                raise  # A kernel of the script's has failed, and the device reports that at the next read.
            self._listener.on_error(error)
        finally:
            self._in_listener = False

    def _wrap_module_call(self, original: Function) -> Function:
        """Report the outermost module's calls. A global forward hook would put every submodule on torch's slow path."""
        listener = self._listener

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # A call during a backward pass is activation checkpointing, which repeats one that was reported.
            if torch.compiler.is_compiling() or self._in_backward or self._in_listener:
                return original(module, *args, **kwargs)
            if listener.wants_every_module and not _is_symbolic():
                self._notify(self._report_any_module, module, args, kwargs)
            if self._in_module or _is_symbolic():
                return original(module, *args, **kwargs)
            self._notify(self._report_forward, module, args, kwargs)
            self._in_module = True
            try:
                output = original(module, *args, **kwargs)
            finally:
                self._in_module = False
            self._notify(listener.after_forward, module, output)
            return output

        return call

    def _wrap_backward(self, original: Function) -> Function:
        """Report backward passes. Reentrant activation checkpointing makes one from within another."""

        def backward(tensors: object, *args: Any, **kwargs: Any) -> None:
            roots = [] if _is_symbolic() else list(filter(_has_real_values, tensors_in(tensors)))
            if roots and self._in_backward:
                self._notify(self._listener.on_nested_backward, roots)
            if self._in_backward or not roots:
                original(tensors, *args, **kwargs)
                return
            self._notify(self._listener.before_backward, roots[0])
            self._in_backward = True
            try:
                original(tensors, *args, **kwargs)
            finally:
                self._in_backward = False
            self._notify(self._listener.after_backward)

        return backward

    def _wrap_loss(self, name: str, original: Function) -> Function:
        """Report a loss's calls. A value that it refuses raises an error at once, on any device."""
        reported = self._followed_by(functools.partial(self._report_loss, name))(original)

        def call(*args: Any, **kwargs: Any) -> Any:
            if _is_symbolic():
                return original(*args, **kwargs)
            try:
                if any(not tensor.is_cpu and _has_real_values(tensor) for tensor in tensors_in((args, kwargs))[:1]):
                    check_ranges(name, args, kwargs)
                return reported(*args, **kwargs)
            except RuntimeError:
                self._notify(self._report_loss_error, args, kwargs)
                raise

        return call

    def _followed_by(self, report: Callable[[object, Arguments, Keywords], None]) -> Wrap:
        """Return a decorator whose wrapper calls the original function, and then `report(result, args, kwargs)`."""

        def wrap(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if not _is_symbolic():
                    self._notify(report, result, args, kwargs)
                return result

            return call

        return wrap

    def _report_any_module(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> None:
        self._listener.on_any_module(module, tensors_in((args, kwargs)), not self._in_module)

    def _report_forward(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> None:
        inputs = [tensor for tensor in _inputs_in((args, kwargs)) if _has_real_values(tensor)]
        self._listener.on_outer_call(ModuleCall(module, args, kwargs, inputs))
        self._listener.before_forward(module, inputs)

    def _report_loss(self, name: str, result: object, args: Arguments, kwargs: Keywords) -> None:
        if isinstance(result, Tensor) and _has_real_values(result):  # under torch.fx it is a proxy
            self._listener.on_loss(read_loss_call(name, args, kwargs, result))

    def _report_loss_error(self, args: Arguments, kwargs: Keywords) -> None:
        prediction = next(iter(tensors_in((args, kwargs))), None)
        if prediction is not None and prediction.requires_grad and _has_real_values(prediction):
            self._listener.on_loss_error(prediction)

    def _report_log_probabilities(self, name: str, result: object, args: Arguments, kwargs: Keywords) -> None:
        if isinstance(result, Tensor) and _has_real_values(result):
            self._listener.on_log_probabilities(name, tensors_in((args, kwargs))[0])

    def _report_comparison(self, result: object, args: Arguments, kwargs: Keywords) -> None:
        if len(args) == 2 and isinstance(result, Tensor) and _has_real_values(result):
            self._listener.on_comparison(*args)

    def _report_new_module(self, result: object, args: Arguments, kwargs: Keywords) -> None:
        self._listener.on_new_module(args[0])

    def _report_scaling(self, result: object, args: Arguments, kwargs: Keywords) -> None:
        self._listener.on_scaling(args[0])

    def _report_optimizer(self, result: object, args: Arguments, kwargs: Keywords) -> None:
        if _has_real_parameters(args[0]):
            self._listener.on_optimizer(args[0])

    def _report_call(self, kind: str, result: object, args: Arguments, kwargs: Keywords) -> None:
        owner = args[0] if args else None
        if not isinstance(owner, Optimizer) or _has_real_parameters(owner):
            self._listener.on_call(kind, owner)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Report torch's training calls to `listener`, and remove every hook on exit."""
    dispatcher = _Dispatcher(listener)
    with ExitStack() as hooks:
        for owner, name, wrap in dispatcher.patches():
            hooks.enter_context(replaced(owner, name, wrap))
        hooks.enter_context(register_optimizer_step_pre_hook(dispatcher.step_hook(listener.before_step)))
        hooks.enter_context(register_optimizer_step_post_hook(dispatcher.step_hook(listener.after_step)))
        yield

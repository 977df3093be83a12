"""Finds the operation that first produced NaN or infinity.

If that happened in the forward pass, the operation is found from the tensors saved in the graph of the first non-finite
loss. If it happened only in a derivative, that graph is gone by the time the loss is non-finite. So operations whose
derivative can be singular get a hook in every backward pass.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import Node

from runsleuth.debugger.evidence.facts import Line, Nonfinite, Operation
from runsleuth.debugger.probe.graph import nodes_behind, operation_of
from runsleuth.debugger.probe.loss.calls import MULTICLASS, LossCall
from runsleuth.debugger.probe.source.frames import calling_line
from runsleuth.debugger.probe.source.tracing import describe_node
from runsleuth.torch_private import forward_order, saved_by

SAVING_THEIR_RESULT = {"Exp", "Sqrt", "Rsqrt", "Reciprocal", "Softmax", "Norm", "LinalgVectorNorm", "Std"}
# These save their input, from which the result is computed again.
RECOMPUTED: dict[str, Callable[[Tensor], Tensor]] = {
    "Log": torch.log,
    "Log2": torch.log2,
    "Log10": torch.log10,
    "Log1p": torch.log1p,
    "Acos": torch.acos,
    "Asin": torch.asin,
    "Atanh": torch.atanh,
}
RISKY = SAVING_THEIR_RESULT | RECOMPUTED.keys() | {"Div", "Pow", "Mean"}
KEPT_PASSES = 16  # with gradient accumulation, a bad gradient reaches the weights several passes later
MAX_WATCHED = 256  # operations of one pass
HUGE = 1e15  # an input of this size has overflowed, whatever is done with it next

OperationKey = tuple[str, int]  # an operation's name, and its index among those of that name in the graph


@dataclass(frozen=True)
class _Derivative:
    """This holds the sums of the gradients into and out of an operation. They stay on their device until needed."""

    operation: Operation
    step: int
    received: Tensor
    passed_on: Tensor


class NonfiniteDetector:
    """This watches a run until its first non-finite loss."""

    def __init__(self) -> None:
        self._first: Nonfinite | None = None
        self._last_finite_loss: float | None = None
        self._lines: dict[OperationKey, Line] = {}  # from the traced passes. Later graphs are assumed to be the same
        self._has_singular_derivatives = False
        self._has_bad_targets = False
        self._empty_loss: Operation | None = None
        self._passes: deque[list[_Derivative]] = deque(maxlen=KEPT_PASSES)

    def on_loss(self, call: LossCall) -> None:
        """Note a loss whose targets are not finite, or that takes the mean over no targets."""
        if self._first or call.value.isfinite().all():
            return
        self._has_bad_targets = not call.target.isfinite().all()
        if not call.target.numel() or (call.name in MULTICLASS and not (call.labels() >= 0).any()):
            self._empty_loss = {"name": f"{call.name} over no targets", "line": calling_line()}

    def before_backward(
        self, loss: Tensor, *, step: int, is_traced: bool, inputs_are_finite: bool, weights: Iterable[Tensor]
    ) -> None:
        """Look at the loss of a step, whose number counts from 1."""
        if self._first:
            return
        value = loss.detach().float().mean().item()
        if math.isfinite(value):
            self._last_finite_loss = value
            if is_traced or self._has_singular_derivatives:
                self._watch_derivatives(loss, step)
        elif not _all_finite(weights):
            self._first = self._blame_derivative() or self._record(step, None, in_backward=False)
        elif self._has_bad_targets or not inputs_are_finite:
            self._first = {**self._record(step, None, in_backward=False), "from_data": True}
        else:
            self._first = self._record(step, self._empty_loss or self._blame_forward(loss), in_backward=False)

    def facts(self, step: int, weights: Iterable[Tensor]) -> Nonfinite | None:
        """Return where NaN or infinity began. The weights are checked too, as the script may end before a loss."""
        if _all_finite(weights):
            return self._first
        first = self._first or self._blame_derivative() or self._record(step, None, in_backward=False)
        return {**first, "weights_spoiled": True}

    def _record(self, step: int, operation: Operation | None, *, in_backward: bool) -> Nonfinite:
        return {
            "step": step,
            "operation": operation,
            "from_data": False,
            "in_backward": in_backward,
            "loss_before": self._last_finite_loss,
            "weights_spoiled": False,
        }

    def _risky_operations(self, loss: Tensor) -> Iterator[tuple[Node, Operation]]:
        seen: Counter[str] = Counter()
        for node in nodes_behind(loss.grad_fn):
            name = operation_of(node)
            if name not in RISKY:
                continue
            key = (name, seen[name])
            seen[name] += 1
            operation = describe_node(node)
            if operation["line"]:
                self._lines[key] = operation["line"]
            yield node, {**operation, "line": self._lines.get(key)}

    def _watch_derivatives(self, loss: Tensor, step: int) -> None:
        derivatives: list[_Derivative] = []
        self._passes.append(derivatives)

        def watch(node: Node, operation: Operation) -> None:
            def record(passed_on: tuple[Tensor | None, ...], received: tuple[Tensor | None, ...]) -> None:
                derivatives.append(_Derivative(operation, step, _total(received), _total(passed_on)))

            node.register_hook(record)

        singular = [pair for pair in self._risky_operations(loss) if _has_singular_derivative(pair[0])]
        for node, operation in singular[:MAX_WATCHED]:
            watch(node, operation)
        self._has_singular_derivatives |= bool(singular)

    def _blame_derivative(self) -> Nonfinite | None:
        """Return the first recent operation that received a finite gradient and passed on a non-finite one."""
        for derivatives in list(self._passes):
            for derivative in derivatives:
                if derivative.received.abs() < HUGE and not derivative.passed_on.isfinite():
                    return self._record(derivative.step, derivative.operation, in_backward=True)
        return None

    def _blame_forward(self, loss: Tensor) -> Operation | None:
        """Return the first risky operation with a non-finite result, unless its input had already overflowed."""
        for node, operation in sorted(self._risky_operations(loss), key=lambda pair: forward_order(pair[0])):
            with torch.no_grad():
                result = _result(node)
                if result is None or result.isfinite().all():
                    continue
                given = saved_by(node, "self")
                input_was_finite = given is None or bool((given.abs() < HUGE).all())
            return operation if input_was_finite else None
        return None


def _total(gradients: tuple[Tensor | None, ...]) -> Tensor:
    sums = [gradient.detach().abs().sum(dtype=torch.float32) for gradient in gradients if gradient is not None]
    return sum(sums, torch.zeros(()))


def _all_finite(weights: Iterable[Tensor]) -> bool:
    return all(bool(weight.detach().sum().isfinite()) for weight in weights)


def _has_singular_derivative(node: Node) -> bool:
    operation = operation_of(node)
    if operation == "Div":
        return len(node.next_functions) > 1 and node.next_functions[1][0] is not None  # the divisor is computed
    if operation == "Pow":
        exponent = saved_by(node, "exponent") if node.name() == "PowBackward0" else None  # a scalar exponent
        return exponent is None or exponent < 1
    return operation not in ("Softmax", "Mean")


def _result(node: Node) -> Tensor | None:
    """Return an operation's result, or another tensor that is non-finite whenever the result is."""
    operation = operation_of(node)
    if operation in SAVING_THEIR_RESULT:
        result: Tensor | None = saved_by(node, "result")
        return result
    if operation in RECOMPUTED:
        return RECOMPUTED[operation](saved_by(node, "self"))
    if operation == "Mean":  # of nothing
        return 1 / torch.as_tensor(saved_by(node, "self_sym_numel"))
    if operation == "Div":
        return 1 / torch.as_tensor(saved_by(node, "other"))
    return torch.pow(torch.as_tensor(saved_by(node, "self")), saved_by(node, "exponent"))

"""The trace of a training loop: its calls, their order and their source lines."""

import inspect
import os
import sysconfig
from collections import Counter

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer

from runsleuth.evidence.records import Call, Code
from runsleuth.probe.graph import Graph, read_graph
from runsleuth.probe.layers import Layers
from runsleuth.probe.losses import LossCall

TRACED_STEPS = 8  # finding a call's line walks the stack, so later steps trace only new kinds of call
LIBRARIES = (os.path.dirname(torch.__file__), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
OURS = tuple(os.path.join(os.path.dirname(os.path.dirname(__file__)), part) for part in ("probe", "diagnose"))
STALE_CHECKS = 16  # for each optimizer


def caller() -> tuple[str, int]:
    """The innermost line of the user's own code, or failing that of a library other than torch."""
    frame, fallback = inspect.currentframe(), None
    while frame is not None:
        place = frame.f_code.co_filename, frame.f_lineno
        if not place[0].startswith((*OURS, "<")):
            if not place[0].startswith(LIBRARIES) and "site-packages" not in place[0]:
                return place
            fallback = fallback or (None if place[0].startswith(LIBRARIES[0]) else place)
        frame = frame.f_back
    return fallback or ("", 0)


def _has_gradients(optimizer: Optimizer) -> bool:
    gradients = (own.grad for group in optimizer.param_groups for own in group["params"])
    return any(gradient is not None and bool(gradient.to_dense().any()) for gradient in gradients)


class Loop:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._calls: dict[tuple[str, str, int], Call] = {}
        self._counts: Counter[str] = Counter()
        self._graph = Graph()
        self._loss: tuple[str, list[int], list[int], bool] | None = None
        self._unstepped = 0  # backward passes since the last step or zero_grad
        self._discarded = 0
        self._steps: Counter[Optimizer] = Counter()
        self._uncleared: set[Optimizer] = set()  # whose gradients have not been seen cleared since their last step
        self._stale_checks = 0
        self._stale = 0
        # Until the first backward pass: what made each called module's input. The input itself must not be kept, or
        # activation checkpointing could not free it.
        self._entries: dict[int, Node | None] = {}
        self._reading_graph = False
        self._dead_ends: set[int] = set()

    def entered(self, module: nn.Module, inputs: list[Tensor]) -> None:
        self._entries[id(module)] = next((tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None), None)

    def stepped(self, optimizer: Optimizer) -> None:
        self.called("step")
        if 0 < self._steps[optimizer] <= STALE_CHECKS:
            self._stale_checks += 1
            self._stale += optimizer in self._uncleared
        self._steps[optimizer] += 1
        self._uncleared.discard(optimizer)
        if self._steps[optimizer] <= STALE_CHECKS:
            self._uncleared.add(optimizer)

    def called(self, name: str) -> None:
        if name == "scheduler_step" and not self._counts["forward"]:
            return  # a scheduler steps itself once as it is built
        if self._counts["backward"] < TRACED_STEPS or not self._counts[name]:
            file, line = caller()
            self._calls.setdefault((name, file, line), {"name": name, "file": file, "line": line})
        self._counts[name] += 1
        if name == "backward":
            self._unstepped += 1
        elif name == "step":
            self._unstepped = 0
        elif name == "zero_grad":
            self._discarded += self._unstepped
            self._unstepped = 0

    def before_backward(self, loss: Tensor, call: LossCall | None, sampled: bool) -> None:
        # Read the gradients themselves: there are many ways to clear them without zero_grad.
        self._uncleared = set(filter(_has_gradients, self._uncleared))
        self.called("backward")
        self._reading_graph = sampled or self._counts["backward"] <= TRACED_STEPS
        if not self._reading_graph:
            return
        earlier, self._graph = self._graph.reached, read_graph(loss.grad_fn)
        self._graph.reached |= earlier  # with several losses, each reaches its own layers
        if self._entries:
            self._find_dead_ends()
        if call is not None:
            self._loss = (call.name, list(call.prediction.shape), list(call.target.shape), call.broadcasts())

    def inner_backward(self, outputs: list[Tensor]) -> None:
        """Add the part of the graph that reentrant checkpointing builds only during the backward pass."""
        if self._reading_graph:
            for output in outputs:
                part = read_graph(output.grad_fn)
                self._graph.reached |= part.reached
                self._graph.activations += part.activations

    def _find_dead_ends(self) -> None:
        """Layers that never ran, or that branch off the trunk and are ignored, as a pooler is. Neither is cut off."""
        entries, self._entries = self._entries, {}
        for key, layer in self._layers.layers.items():
            if layer.trainable and self._graph.reached.isdisjoint(map(id, layer.parameters)):
                fed = entries.get(key)
                if key not in entries or (fed is not None and read_graph(fed).reached & self._graph.reached):
                    self._dead_ends.add(key)

    def unused(self) -> list[str]:
        layers = (self._layers.layers[key] for key in self._dead_ends)
        return [layer.name for layer in layers if self._graph.reached.isdisjoint(map(id, layer.parameters))]

    def describe(self, optimizers: list[Optimizer]) -> Code:
        layers, trainable, unused = self._layers.layers.values(), self._layers.trainable(), self.unused()
        held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        owned = {id(parameter) for layer in layers for parameter in layer.parameters}

        def layers_outside(ids: set[int]) -> list[str]:
            outside = [layer.name for layer in trainable if ids.isdisjoint(map(id, layer.parameters))]
            return [name for name in outside if name not in unused]

        loss, prediction_shape, target_shape, broadcast = self._loss or (None, None, None, False)
        return {
            "calls": list(self._calls.values()),
            "counts": dict(self._counts),
            "stale_share": self._stale / max(self._stale_checks, 1),
            "discarded_share": self._discarded / self._counts["backward"],
            "unreached": layers_outside(self._graph.reached),
            "unoptimized": layers_outside(held),
            "trainable_layers": len(trainable),
            "frozen_layers": len(layers) - len(trainable),
            "foreign_share": len(held - owned) / max(len(held), 1),
            "loss": loss,
            "prediction_shape": prediction_shape,
            "target_shape": target_shape,
            "broadcast": broadcast or (loss is None and self._graph.broadcast),
            "squashed_twice": self._graph.squashed_twice,
            "activations": dict(self._graph.activations),
        }

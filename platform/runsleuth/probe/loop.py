"""The trace of a training loop: its calls, their order and their source lines."""

import inspect
import os
from collections import Counter

import torch
from torch import Tensor
from torch.optim import Optimizer

from runsleuth.evidence.records import Call, Code
from runsleuth.probe.graph import Graph, read_graph
from runsleuth.probe.layers import Layers
from runsleuth.probe.losses import LossCall

TRACED_STEPS = 8  # finding a call's line walks the stack, so later steps trace only new kinds of call
NOT_USER_CODE = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


def _caller() -> tuple[str, int]:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(NOT_USER_CODE):
        frame = frame.f_back
    return ("", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


class Loop:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._calls: dict[tuple[str, str, int], Call] = {}
        self._counts: Counter[str] = Counter()
        self._graph = Graph()
        self._loss: tuple[str, list[int], list[int], bool] | None = None
        self._unstepped = 0  # backward passes since the last step or zero_grad
        self._discarded = 0
        self._just_stepped = False
        self._check_stale = False
        self._stale_checks = 0
        self._stale = 0

    def called(self, name: str) -> None:
        if name == "scheduler_step" and not self._counts["forward"]:
            return  # a scheduler steps itself once as it is built
        if self._counts["backward"] < TRACED_STEPS or not self._counts[name]:
            file, line = _caller()
            self._calls.setdefault((name, file, line), {"name": name, "file": file, "line": line})
        self._counts[name] += 1
        if name == "backward":
            self._unstepped += 1
        elif name == "step":
            self._unstepped, self._just_stepped = 0, True
        elif name == "zero_grad":
            self._discarded += self._unstepped
            self._unstepped = 0

    def before_backward(self, loss: Tensor, call: LossCall | None, sampled: bool) -> None:
        if self._just_stepped and self._check_stale:
            # Read the gradients themselves: there are many ways to clear them without zero_grad.
            self._stale += any(layer.gradient()[0] != 0 for layer in self._layers.trainable())
            self._stale_checks += 1
            self._check_stale = False
        self._just_stepped = False
        self.called("backward")
        if not sampled:
            return
        self._check_stale = True
        self._graph = read_graph(loss)
        if call is not None:
            self._loss = (call.name, list(call.prediction.shape), list(call.target.shape), call.broadcasts())

    def describe(self, optimizers: list[Optimizer]) -> Code:
        layers, trainable = self._layers.layers.values(), self._layers.trainable()
        held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        owned = {id(parameter) for layer in layers for parameter in layer.parameters}

        def layers_outside(ids: set[int]) -> list[str]:
            return [layer.name for layer in trainable if ids.isdisjoint(map(id, layer.parameters))]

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
            "broadcast": broadcast,
            "squashed_twice": self._graph.squashed_twice,
            "activations": dict(self._graph.activations),
        }

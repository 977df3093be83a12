"""The probe for a stranger's script: the evidence, and beside it the plain facts and the lines that they concern."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from runsleuth.evidence.records import Evidence, Observed
from runsleuth.probe.loop import caller
from runsleuth.probe.losses import LossCall
from runsleuth.probe.recorder import Probe

WATCHED_BATCHES = 2000  # for whether they come round again in the same order
FEWEST_REPEATS = 3


class ScriptProbe(Probe):
    def __init__(self) -> None:
        super().__init__()
        self.failure: Exception | None = None  # the first error in the probe's own code
        self._lines: dict[str, tuple[str, int]] = {}
        self._optimizer_steps: dict[int, int] = {}
        self._batches: dict[int, int] = {}  # by a batch's rows in order: when it was first seen
        self._repeats = self._nonfinite_batches = 0
        self._turns = self._last_turn = 0  # steps that followed a new backward pass, and the latest such pass

    @property
    def steps(self) -> int:
        """Of the busiest optimizer. A loop that never steps one is measured in backward passes."""
        return max(self._optimizer_steps.values(), default=self._steps)

    @property
    def backward_passes(self) -> int:
        return self._steps

    def failed(self, error: Exception) -> None:
        """Keep the error and let the script go on: it is not the script's."""
        self.failure = self.failure or error.with_traceback(None)  # whose frames would keep a batch alive

    def _note(self, name: str) -> None:
        if name not in self._lines:
            self._lines[name] = caller()

    def forward(self, module: nn.Module, inputs: list[Tensor]) -> None:
        before = self._open
        super().forward(module, inputs)
        if self._open and self._open is not before and (self._open.with_gradients or self._steps):
            self._note("forward" if self._open.with_gradients else "validation")

    def loss(self, call: LossCall) -> None:
        super().loss(call)
        if call.value.requires_grad:
            self._note("loss")

    def optimizer(self, optimizer: Optimizer) -> None:
        super().optimizer(optimizer)
        self._note("optimizer")

    def called(self, name: str, owner: object) -> None:
        super().called(name, owner)
        if self._steps or name != "scheduler_step":
            self._note(name)

    def before_backward(self, loss: Tensor) -> None:
        self._note("backward")
        if learning := self._learning:
            self._nonfinite_batches += not np.isfinite(learning.inputs).all()
            key = hash(tuple(learning.hashes))
            # Not one that is merely used twice running, as by a second loss.
            self._repeats += len(learning.hashes) > 3 and self._batches.get(key, self._steps) < self._steps - 2
            if len(self._batches) < WATCHED_BATCHES:
                self._batches.setdefault(key, self._steps)
        super().before_backward(loss)

    def after_step(self, optimizer: Optimizer) -> None:
        self._optimizer_steps[id(optimizer)] = self._optimizer_steps.get(id(optimizer), 0) + 1
        if self._steps > self._last_turn:
            self._turns += 1
        self._last_turn = self._steps
        self._note("step")
        super().after_step(optimizer)

    def evidence(self) -> Evidence:
        evidence = super().evidence()
        code, data, curves = evidence["code"], evidence["data"], evidence["curves"]
        if not self._optimizer_steps and any(layer["travel"] for layer in evidence["weights"]["layers"]):
            code["counts"]["step"], code["unoptimized"], code["discarded_share"] = self._steps, [], 0  # by hand
        if data and data["overlap"] == 1 and self._validation.rounds == 1 and self._validation.covers(self._training):
            # Scoring the training set once, at the end, is no validation and so no leak.
            data["overlap"], data["val_signal"], curves["val_loss"], curves["val_error"] = None, None, [], []
        return evidence

    def observed(self) -> Observed:
        if self.failure and not self._losses.values():
            raise self.failure
        lines: dict[str, Any] = self._lines
        return {
            "evidence": self.evidence(),
            "steps": self.steps,
            "lines": dict(lines),
            "unused_layers": self._loop.unused(),
            "several_losses": len(self._optimizer_steps) > 1 and self._turns > 1.5 * self.steps,
            "nonfinite_batches": self._nonfinite_batches,
            "never_shuffled": len(self._batches) > 1 and self._repeats >= max(FEWEST_REPEATS, self._steps / 3),
        }

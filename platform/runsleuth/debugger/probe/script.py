"""Probes a user's script. Beside the evidence, it reports plain facts and the source lines that they concern."""

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from runsleuth.debugger.evidence.records import Evidence, Observed
from runsleuth.debugger.probe.frames import calling_line
from runsleuth.debugger.probe.losses import LossCall
from runsleuth.debugger.probe.recorder import ForwardPass, Probe

# A run that has more than this many updates for each step of its busiest optimizer has losses that take turns.
UPDATES_A_STEP_WITH_SEVERAL_LOSSES = 1.5


class _BatchOrder:
    """This watches for whole batches that come round again with their rows in the same order."""

    MAX_BATCHES = 2000
    MIN_ROWS = 4  # a smaller batch can repeat by chance
    MIN_GAP = 3  # backward passes: a batch that is used twice running, as by a second loss, is no repeat
    MIN_REPEATS = 3

    def __init__(self) -> None:
        self._first_seen: dict[int, int] = {}  # the number of the backward pass, by the batch's hash
        self._repeats = 0

    def add(self, row_hashes: list[int], backward_pass: int) -> None:
        """Record a batch that was trained on."""
        batch_hash = hash(tuple(row_hashes))
        gap = backward_pass - self._first_seen.get(batch_hash, backward_pass)
        if len(row_hashes) >= self.MIN_ROWS and gap >= self.MIN_GAP:
            self._repeats += 1
        if len(self._first_seen) < self.MAX_BATCHES:
            self._first_seen.setdefault(batch_hash, backward_pass)

    def is_never_shuffled(self, backward_passes: int) -> bool:
        """Return whether a third of the batches were repeats. Training on one full batch needs no shuffling."""
        return len(self._first_seen) > 1 and self._repeats >= max(self.MIN_REPEATS, backward_passes / 3)


class ScriptProbe(Probe):
    """This is the probe for code that we did not write. An error of its own never stops that code."""

    def __init__(self) -> None:
        super().__init__()
        self.failure: Exception | None = None  # the first error in the probe's own code
        self._lines: dict[str, tuple[str, int]] = {}  # where each kind of call was first made
        self._batch_order = _BatchOrder()
        self._nonfinite_batches = 0
        self._updates = 0  # optimizers that step after the same backward pass make one update between them
        self._backward_passes_at_last_step = 0

    @property
    def steps(self) -> int:
        """Return the steps of the busiest optimizer. A loop that never steps one is measured in backward passes."""
        return max(self._loop.optimizer_steps.values(), default=self.backward_passes)

    def on_error(self, error: Exception) -> None:
        """Keep the first error and let the script go on, since the fault is not the script's."""
        if self.failure is None:
            self.failure = error.with_traceback(None)  # whose frames would keep a batch alive

    def _note_line(self, kind: str) -> None:
        if kind not in self._lines:
            self._lines[kind] = calling_line()

    def _on_new_pass(self, forward: ForwardPass) -> None:
        super()._on_new_pass(forward)
        if forward.with_gradients:
            self._note_line("forward")
        elif self.backward_passes:
            self._note_line("validation")

    def on_loss(self, call: LossCall) -> None:
        """Also note the line of the training loss."""
        super().on_loss(call)
        if call.value.requires_grad:
            self._note_line("loss")

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """Also note the line that makes the first optimizer."""
        super().on_optimizer(optimizer)
        self._note_line("optimizer")

    def on_call(self, kind: str, owner: object) -> None:
        """Also note the call's line, unless it is the step that a scheduler takes as it is built."""
        super().on_call(kind, owner)
        if self.backward_passes or kind != "scheduler_step":
            self._note_line(kind)

    def before_backward(self, loss: Tensor) -> None:
        """Also note the line, and check the batch for NaN and for having come before."""
        self._note_line("backward")
        forward = self._training_pass
        if forward:
            if not np.isfinite(forward.inputs).all():
                self._nonfinite_batches += 1
            self._batch_order.add(forward.hashes, self.backward_passes)
        super().before_backward(loss)

    def after_step(self, optimizer: Optimizer) -> None:
        """Also note the line, and count the step as an update if it follows a new backward pass."""
        if self.backward_passes > self._backward_passes_at_last_step:
            self._updates += 1
        self._backward_passes_at_last_step = self.backward_passes
        self._note_line("step")
        super().after_step(optimizer)

    def evidence(self) -> Evidence:
        """Return the evidence, corrected for two sound habits of scripts that would look like faults."""
        evidence = super().evidence()

        weights_moved = any(layer["travel"] for layer in evidence["weights"]["layers"])
        if weights_moved and not self._loop.optimizer_steps:
            # The script updates its weights by hand, and needs no optimizer.
            code = evidence["code"]
            code["counts"]["step"] = self.backward_passes
            code["unoptimized"] = []
            code["discarded_share"] = 0

        data = evidence["data"]
        validated_once = self._validation.round_count == 1
        if data and data["overlap"] == 1 and validated_once and self._validation.covers(self._training_rows):
            # Scoring the training set once, at the end, is no validation and so no leak.
            data["overlap"] = None
            data["val_signal"] = None
            evidence["curves"]["val_loss"] = []
            evidence["curves"]["val_error"] = []
        return evidence

    def observed(self) -> Observed:
        """Return all that was seen. If the probe failed before it had recorded any loss, raise that error."""
        if self.failure and not self._losses.values():
            raise self.failure
        several_optimizers = len(self._loop.optimizer_steps) > 1
        return {
            "evidence": self.evidence(),
            "steps": self.steps,
            "lines": dict(self._lines),
            "unused_layers": self._loop.unused_layers(),
            "several_losses": several_optimizers and self._updates > UPDATES_A_STEP_WITH_SEVERAL_LOSSES * self.steps,
            "nonfinite_batches": self._nonfinite_batches,
            "never_shuffled": self._batch_order.is_never_shuffled(self.backward_passes),
        }

"""Computes, from the probe's report, the statistics of a run that several checks share."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from runsleuth.debugger.evidence.facts import LayerFacts, Line, Observed
from runsleuth.debugger.evidence.records import Curves, Evidence
from runsleuth.debugger.evidence.scales import bin_means, finite

MIN_STEPS = 20  # a shorter loss curve is not judged
# Thresholds on the share of the loss that training has removed.
SOME_IMPROVEMENT = 0.1
CLEAR_IMPROVEMENT = 0.5
BLOWN_UP_MULTIPLE = 3  # of the untrained loss


@dataclass(frozen=True)
class WatchedRun:
    """The probe's report on the last phase of a run. `finished` is true if the script ran to its own end."""

    observed: Observed
    finished: bool

    @property
    def evidence(self) -> Evidence:
        """Return the part of the report that the debugger env also shows to agents."""
        return self.observed["evidence"]

    @property
    def curves(self) -> Curves:
        """Return the training and validation loss curves."""
        return self.evidence["curves"]

    @property
    def layers(self) -> list[LayerFacts]:
        """Return every layer."""
        return self.observed["layers"]

    @cached_property
    def earlier(self) -> "WatchedRun | None":
        """Return the phase before this one. The script went on after it, so its schedule may have too."""
        return WatchedRun(self.observed["earlier"], finished=False) if self.observed["earlier"] else None

    @property
    def phases(self) -> list["WatchedRun"]:
        """Return every phase up to this one, in order."""
        return [*(self.earlier.phases if self.earlier else []), self]

    @cached_property
    def continues(self) -> bool:
        """Return whether this phase's loss begins nearer to the end of the phase before than to its start."""
        earlier = self.earlier
        if earlier is None or earlier.observed["task"] != self.observed["task"]:
            return False
        return 2 * self.first_loss < earlier.starting_loss + earlier.final_loss

    @property
    def starting_loss(self) -> float:
        """Return the loss at the start of this phase, or of the phases that it continues."""
        own = max(self.first_loss, self.loss_by_eighth[0])
        return max(own, self.earlier.starting_loss) if self.earlier and self.continues else own

    def line(self, *calls: str) -> Line | None:
        """Return the line of the first of these kinds of call that the script made, or else of its backward pass."""
        lines = self.observed["lines"]
        return next((lines[call] for call in (*calls, "backward") if call in lines), None)

    @cached_property
    def loss_by_eighth(self) -> list[float]:
        """Return the mean training loss of each eighth of the run. NaN and infinity count as huge."""
        losses: list[float] = bin_means(finite(self.curves["train_loss"]), 8).tolist()
        return losses

    @property
    def final_loss(self) -> float:
        """Return the mean training loss of the last quarter."""
        return (self.loss_by_eighth[-2] + self.loss_by_eighth[-1]) / 2

    @property
    def first_loss(self) -> float:
        """Return the untrained model's loss."""
        return float(finite([self.curves["first_loss"]])[0])

    @property
    def baseline(self) -> float:
        """Return the loss of the best constant prediction, or the first loss if the targets were not seen."""
        constant = self.curves["constant_loss"]
        return constant if constant and math.isfinite(constant) and constant > 0 else self.first_loss

    @property
    def improvement(self) -> float:
        """Return 1 - final loss / baseline loss: 0 for a constant prediction, and 1 for a perfect fit."""
        return (self.baseline - self.final_loss) / max(abs(self.baseline), 1e-12)

    @property
    def loss_drop(self) -> float:
        """Return the loss's relative drop from its start, which for a pretrained model is below the baseline."""
        return (self.starting_loss - self.final_loss) / max(abs(self.starting_loss), 1e-12)

    @property
    def has_learned(self) -> bool:
        """Return whether the loss has fallen, and ends below the baseline.

        If the training loss is only just below the baseline, as with dropout, a good validation loss counts too.
        """
        losses = self.curves["val_loss"]
        validates_well = bool(losses) and self.improvement > 0 and losses[-1] <= (1 - SOME_IMPROVEMENT) * self.baseline
        return (self.improvement >= SOME_IMPROVEMENT or validates_well) and self.loss_drop >= SOME_IMPROVEMENT

    @property
    def fits_well(self) -> bool:
        """Return whether the loss ends far below the baseline."""
        return self.improvement >= CLEAR_IMPROVEMENT

    @property
    def falls_steadily(self) -> bool:
        """Return whether the loss hardly ever rises and still falls late. That rules out too high a learning rate."""
        never_rises = all(later <= earlier + 0.02 * abs(earlier) for earlier, later in pairwise(self.loss_by_eighth))
        return never_rises and self.has_learned and self.final_loss < 0.95 * self.loss_by_eighth[3]

    @property
    def has_blown_up(self) -> bool:
        """Return whether the loss was at some time far above where it began."""
        untrained = max(abs(self.first_loss), self.baseline)
        return float(finite(self.curves["train_loss"]).max()) > BLOWN_UP_MULTIPLE * untrained

    @cached_property
    def weight_change(self) -> float | None:
        """Return the median over layers of |weights - initial weights| / |initial weights|.

        Layers that were initialised to zero, or have not moved, are left out. With no other layer it is None.
        """
        layers = [layer for layer in self.evidence["weights"]["layers"] if layer["trainable"] and layer["first_norm"]]
        travels = [layer["travel"] / layer["first_norm"] for layer in layers if layer["travel"]]
        return float(np.median(finite(travels))) if travels else None

    @property
    def first_update(self) -> float:
        """Return the size of the first update relative to the weights' norm, for the median layer."""
        ratios = self.evidence["weights"]["update_ratios"]
        return float(finite(ratios[:1])[0]) if ratios else 0.0

    @cached_property
    def matrix_layers(self) -> list[LayerFacts]:
        """Return the layers that have a weight matrix and take part in the training."""
        return [layer for layer in self.layers if layer["matrix"] and (layer["ran"] or layer["reached"])]

    @property
    def is_from_scratch(self) -> bool:
        """Return whether the model began with random weights. A frozen pretrained model with new adapters did not."""
        frozen = [layer for layer in self.matrix_layers if not layer["trainable_size"]]
        is_mostly_frozen = 2 * sum(layer["size"] for layer in frozen) > sum(
            layer["size"] for layer in self.matrix_layers
        )
        return look_untrained(self.matrix_layers) and not (is_mostly_frozen and not look_untrained(frozen))

    @property
    def never_differentiates(self) -> bool:
        """Return whether the script only computed losses. The probe then inspects the last one as if it trained."""
        use = self.observed["loss_use"]
        return use is not None and use["made"] >= MIN_STEPS and not use["used"] and self.curves["steps"] == 1

    @property
    def is_warming_up(self) -> bool:
        """Return whether the learning rate has only risen so far, and has not yet reached its target."""
        rates = self.evidence["optimizer"]["lr"]
        schedule = self.observed["schedule"]
        if len(rates) < 2 or schedule is None or rates != sorted(rates):
            return False
        still_rises = rates[-1] > 1.15 * rates[len(rates) * 5 // 8]
        goal_is_unknown = schedule["name"] is None and schedule["base_rate"] <= rates[0]  # the script sets each rate
        return still_rises and (goal_is_unknown or rates[-1] < 0.95 * schedule["base_rate"])


def look_untrained(layers: list[LayerFacts]) -> bool:
    """Return whether most of these layers' matrices looked random at the start."""
    flags = [layer["matrix"]["untrained"] for layer in layers if layer["matrix"]]
    return 3 * sum(flags) > 2 * len(flags)


def too_few_steps(run: WatchedRun) -> str | None:
    """Return the reason to skip a check of the curves, or None if the run is long enough."""
    return "there were too few steps" if run.evidence["curves"]["steps"] < MIN_STEPS else None

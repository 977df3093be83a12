"""Works out from a probe's report the few figures that many checks share."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from runsleuth.debugger.evidence.facts import LayerFacts, Line, Observed
from runsleuth.debugger.evidence.records import Curves, Evidence
from runsleuth.debugger.evidence.scales import finite, stretches

MIN_STEPS = 20  # for a loss curve to say anything
# These are shares of the baseline's loss that the run has removed.
SOME_GAIN = 0.1
CLEAR_GAIN = 0.5
BLOWN_UP_MULTIPLE = 3  # of the untrained loss


@dataclass(frozen=True)
class WatchedRun:
    """This is what was observed of a run. `finished` says that its script ended by itself, and was not cut short."""

    observed: Observed
    finished: bool

    @property
    def evidence(self) -> Evidence:
        """Return the part that agents see too."""
        return self.observed["evidence"]

    @property
    def curves(self) -> Curves:
        """Return the losses."""
        return self.evidence["curves"]

    @property
    def layers(self) -> list[LayerFacts]:
        """Return every layer."""
        return self.observed["layers"]

    def line(self, *calls: str) -> Line | None:
        """Return the line of the first of these kinds of call that the script made, or else of its backward pass."""
        lines = self.observed["lines"]
        return next((lines[call] for call in (*calls, "backward") if call in lines), None)

    @cached_property
    def eighths(self) -> list[float]:
        """Return the mean training loss of each eighth of the run. NaN and infinity count as huge."""
        losses: list[float] = stretches(finite(self.curves["train_loss"]), 8).tolist()
        return losses

    @property
    def final_loss(self) -> float:
        """Return the mean training loss of the last quarter."""
        return (self.eighths[-2] + self.eighths[-1]) / 2

    @property
    def first_loss(self) -> float:
        """Return the untrained model's loss."""
        return float(finite([self.curves["first_loss"]])[0])

    @property
    def baseline(self) -> float:
        """Return the loss of the best constant guess, or the first loss where the targets were not seen."""
        constant = self.curves["constant_loss"]
        return constant if constant and math.isfinite(constant) and constant > 0 else self.first_loss

    @property
    def gain(self) -> float:
        """Return the share of the baseline's loss that training has removed. It is 1 for a perfect fit."""
        return (self.baseline - self.final_loss) / max(abs(self.baseline), 1e-12)

    @property
    def fall(self) -> float:
        """Return the share by which the loss has fallen from the start. A pretrained model starts low."""
        start = max(self.first_loss, self.eighths[0])
        return (start - self.final_loss) / max(abs(start), 1e-12)

    @property
    def has_learned(self) -> bool:
        """Return whether the loss has fallen, and ends below the baseline.

        Dropout raises the training loss, so where that is just below the baseline, the validation loss may show it.
        """
        losses = self.curves["val_loss"]
        validates_well = bool(losses) and self.gain > 0 and losses[-1] <= (1 - SOME_GAIN) * self.baseline
        return (self.gain >= SOME_GAIN or validates_well) and self.fall >= SOME_GAIN

    @property
    def fits_well(self) -> bool:
        """Return whether the loss ends far below the baseline."""
        return self.gain >= CLEAR_GAIN

    @property
    def falls_steadily(self) -> bool:
        """Return whether the loss hardly ever rises, and is still falling late in the run. A wild rate does neither."""
        never_rises = all(later <= earlier + 0.02 * abs(earlier) for earlier, later in pairwise(self.eighths))
        return never_rises and self.has_learned and self.final_loss < 0.95 * self.eighths[3]

    @property
    def has_blown_up(self) -> bool:
        """Return whether the loss was at some time far above where it began."""
        untrained = max(abs(self.first_loss), self.baseline)
        return float(finite(self.curves["train_loss"]).max()) > BLOWN_UP_MULTIPLE * untrained

    @cached_property
    def travel(self) -> float | None:
        """Return how far the median layer has moved, over its first norm. Layers that began at zero have none."""
        layers = [layer for layer in self.evidence["weights"]["layers"] if layer["trainable"] and layer["first_norm"]]
        travels = [layer["travel"] / layer["first_norm"] for layer in layers if layer["travel"]]
        return float(np.median(finite(travels))) if travels else None

    @property
    def first_update(self) -> float:
        """Return how far the first step moved the median layer, over its norm."""
        ratios = self.evidence["weights"]["update_ratios"]
        return float(finite(ratios[:1])[0]) if ratios else 0.0

    @cached_property
    def matrices(self) -> list[LayerFacts]:
        """Return the layers that have a weight matrix and take part in the training."""
        return [layer for layer in self.layers if layer["matrix"] and (layer["ran"] or layer["reached"])]

    @property
    def is_from_scratch(self) -> bool:
        """Return whether the model began with random weights. Adapters may outnumber the trained layers below them."""
        frozen = [layer for layer in self.matrices if not layer["trainable_size"]]
        is_mostly_frozen = 2 * sum(layer["size"] for layer in frozen) > sum(layer["size"] for layer in self.matrices)
        return look_untrained(self.matrices) and not (is_mostly_frozen and not look_untrained(frozen))

    @property
    def is_warming_up(self) -> bool:
        """Return whether the learning rate has only risen, and is still short of the rate that it was given."""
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
    """Say that a run is too short for its curves to be judged, if it is."""
    return "there were too few steps" if run.evidence["curves"]["steps"] < MIN_STEPS else None

"""The env's settings and reward weights, checked once on the way in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, TypeVar

from runsleuth.catalog import MAX_DIFFICULTY, SPLITS
from runsleuth.errors import InputError, suggest

COMPONENTS = ("step", "invalid_action", "investigation", "context_gated", "wrong_code_fix", "diagnosis", "convergence")


@dataclass(frozen=True)
class RewardWeights:
    step: float = -0.01
    invalid_action: float = -0.05
    investigation: float = 0.05
    context_gated: float = -0.20
    wrong_code_fix: float = -0.10
    diagnosis: float = 0.50
    wrong_diagnosis: float = -0.30  # reported under the component `diagnosis`
    convergence: float = 0.40

    def __post_init__(self) -> None:
        for name, weight in vars(self).items():
            if isinstance(weight, bool) or not isinstance(weight, Real) or not math.isfinite(weight):
                raise InputError(f'reward weight "{name}" must be a finite number, not {weight!r}')


@dataclass(frozen=True)
class Settings:
    split: str = "train"
    max_difficulty: int = MAX_DIFFICULTY
    inspections: int = 5
    restarts: int = 3
    max_steps: int = 20
    reward_weights: RewardWeights = RewardWeights()

    def __post_init__(self) -> None:
        if self.split not in SPLITS:
            raise InputError(f'unknown split "{self.split}". {suggest(str(self.split), SPLITS)}')
        for name, least in (("max_difficulty", 1), ("inspections", 0), ("restarts", 0), ("max_steps", 1)):
            value = getattr(self, name)
            most = MAX_DIFFICULTY if name == "max_difficulty" else 1_000_000
            if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
                raise InputError(f'"{name}" must be a whole number from {least} to {most}, not {value!r}')

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        """These settings with some changed. Reward weights that are not named take their defaults."""
        changes = dict(changes)
        if "reward_weights" in changes:
            weights = {} if changes["reward_weights"] is None else changes["reward_weights"]
            if not isinstance(weights, Mapping):
                raise InputError(f'"reward_weights" must map names to numbers, not {weights!r}')
            changes["reward_weights"] = _replaced(RewardWeights(), weights, "reward weight")
        return _replaced(self, changes, "setting")


Record = TypeVar("Record", RewardWeights, Settings)


def _replaced(record: Record, changes: Mapping[str, Any], noun: str) -> Record:
    known = [field.name for field in fields(record)]
    for name in changes:
        if name not in known:
            raise InputError(f'unknown {noun} "{name}". {suggest(str(name), known)}')
    return replace(record, **changes)

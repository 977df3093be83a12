"""The env's settings and reward weights, checked once on the way in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, TypeVar

from runsleuth.catalog import MAX_DIFFICULTY, SPLITS
from runsleuth.errors import InputError, suggest

COMPONENTS = ("step", "invalid_action", "investigation", "context_gated", "wrong_code_fix", "diagnosis", "convergence")


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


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
            if not _is_finite(weight):
                raise InputError(f'reward weight "{name}" must be a finite number, not {weight!r}')


def _check_whole(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f'"{name}" must be a whole number from {least} to {most}, not {value!r}')


@dataclass(frozen=True)
class Settings:
    split: str = "train"
    max_difficulty: int = MAX_DIFFICULTY
    inspections: int = 5
    restarts: int = 3
    max_steps: int = 20
    reward_weights: RewardWeights = RewardWeights()
    cause_weights: Mapping[str, int] | None = None  # how many times as often a cause's cases are drawn
    evidence_noise: float = 0.0  # for training only: see `Sessions.reset`

    def __post_init__(self) -> None:
        if self.split not in SPLITS:
            raise InputError(f'unknown split "{self.split}". {suggest(str(self.split), SPLITS)}')
        for name, least in (("max_difficulty", 1), ("inspections", 0), ("restarts", 0), ("max_steps", 1)):
            _check_whole(name, getattr(self, name), least, MAX_DIFFICULTY if name == "max_difficulty" else 1_000_000)
        if not _is_finite(self.evidence_noise) or self.evidence_noise < 0:
            raise InputError(f'"evidence_noise" must be a number from 0 up, not {self.evidence_noise!r}')
        if not isinstance(self.cause_weights, Mapping | None):
            raise InputError(f'"cause_weights" must map causes to whole numbers, not {self.cause_weights!r}')
        for cause, weight in (self.cause_weights or {}).items():
            _check_whole(f"cause_weights.{cause}", weight, 1, 100)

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

"""These are the env's settings and reward weights. They are checked once, when they are made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, TypeVar

from runsleuth.debugger.catalog import MAX_DIFFICULTY, SPLITS
from runsleuth.errors import InputError, suggest

MAX_BUDGET = 1_000_000
MAX_CAUSE_WEIGHT = 100


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _check_whole_number(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f'"{name}" must be a whole number from {least} to {most}, not {value!r}')


@dataclass(frozen=True)
class RewardWeights:
    """Each weight is what one event adds to a step's reward."""

    step: float = -0.01  # every step
    invalid_action: float = -0.05  # an illegal action
    investigation: float = 0.05  # the first use of each inspection
    context_gated: float = -0.20  # clipping the gradients after seeing that they are normal
    wrong_code_fix: float = -0.10  # a code fix for a bug that the run does not have
    diagnosis: float = 0.50  # naming the right cause
    wrong_diagnosis: float = -0.30  # naming another, which is reported under the component `diagnosis` too
    convergence: float = 0.40  # the first restart that recovers a broken run

    def __post_init__(self) -> None:
        for name, weight in vars(self).items():
            if not _is_finite_number(weight):
                raise InputError(f'reward weight "{name}" must be a finite number, not {weight!r}')


@dataclass(frozen=True)
class Settings:
    """The settings say which cases are played, with what budgets and for what rewards."""

    split: str = "train"
    max_difficulty: int = MAX_DIFFICULTY
    inspections: int = 5
    restarts: int = 3
    max_steps: int = 20
    reward_weights: RewardWeights = RewardWeights()
    cause_weights: Mapping[str, int] | None = None  # how many times as often a cause's cases are drawn
    evidence_noise: float = 0.0  # blurs the evidence in training, so that it cannot be learned by heart

    def __post_init__(self) -> None:
        if self.split not in SPLITS:
            raise InputError(f'unknown split "{self.split}". {suggest(str(self.split), SPLITS)}')
        _check_whole_number("max_difficulty", self.max_difficulty, least=1, most=MAX_DIFFICULTY)
        _check_whole_number("inspections", self.inspections, least=0, most=MAX_BUDGET)
        _check_whole_number("restarts", self.restarts, least=0, most=MAX_BUDGET)
        _check_whole_number("max_steps", self.max_steps, least=1, most=MAX_BUDGET)
        if not _is_finite_number(self.evidence_noise) or self.evidence_noise < 0:
            raise InputError(f'"evidence_noise" must be a number from 0 up, not {self.evidence_noise!r}')
        if not isinstance(self.cause_weights, Mapping | None):
            raise InputError(f'"cause_weights" must map causes to whole numbers, not {self.cause_weights!r}')
        for cause, weight in (self.cause_weights or {}).items():
            _check_whole_number(f"cause_weights.{cause}", weight, least=1, most=MAX_CAUSE_WEIGHT)

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        """Return these settings with some changed. If `reward_weights` is given, those it omits take their defaults."""
        changes = dict(changes)
        if "reward_weights" in changes:
            changes["reward_weights"] = _read_reward_weights(changes["reward_weights"])
        return _replaced(self, changes, noun="setting")


def _read_reward_weights(given: object) -> RewardWeights:
    if given is None:
        return RewardWeights()
    if not isinstance(given, Mapping):
        raise InputError(f'"reward_weights" must map names to numbers, not {given!r}')
    return _replaced(RewardWeights(), given, noun="reward weight")


Record = TypeVar("Record", RewardWeights, Settings)


def _replaced(record: Record, changes: Mapping[str, Any], noun: str) -> Record:
    """Return a changed copy of `record`, and refuse a name that is not one of its fields."""
    known = [field.name for field in fields(record)]
    for name in changes:
        if name not in known:
            raise InputError(f'unknown {noun} "{name}". {suggest(str(name), known)}')
    return replace(record, **changes)

"""The env's settings and reward weights. They are validated when they are created."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self, TypeVar

from runsleuth.debugger.catalog import MAX_DIFFICULTY, MAX_FAULTS, SPLITS
from runsleuth.errors import InputError, suggest

MAX_BUDGET = 1_000_000
MAX_CAUSE_WEIGHT = 100

Range = tuple[int, int]  # the fewest and the most


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def is_whole_number(value: object, least: int, most: int) -> bool:
    """Return whether a value is an integer, and not a bool, in an inclusive range."""
    return isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most


def _check_whole_number(name: str, value: object, least: int, most: int) -> None:
    if not is_whole_number(value, least, most):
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
class BaseSettings:
    """The settings that both versions of the env have."""

    split: str = "train"
    max_steps: int = 20
    reward_weights: RewardWeights = RewardWeights()
    evidence_noise: float = 0.0  # noise on the features in training, so that cases cannot be memorised

    def __post_init__(self) -> None:
        if self.split not in SPLITS:
            raise InputError(f'unknown split "{self.split}". {suggest(str(self.split), SPLITS)}')
        _check_whole_number("max_steps", self.max_steps, least=1, most=MAX_BUDGET)
        if not _is_finite_number(self.evidence_noise) or self.evidence_noise < 0:
            raise InputError(f'"evidence_noise" must be a number from 0 up, not {self.evidence_noise!r}')

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """Return these settings with some changed. If `reward_weights` is given, those it omits take their defaults."""
        changes = dict(changes)
        for name in changes.keys() & {"extra_cases", "show_answers"}:
            raise InputError(f'"{name}" can only be given when TrainingDebugger-v1 is made')
        if "reward_weights" in changes:
            changes["reward_weights"] = _read_reward_weights(changes["reward_weights"])
        _refuse_other_versions(changes, self)
        return _replaced(self, changes, noun="setting")


@dataclass(frozen=True)
class Settings(BaseSettings):
    """The settings of `TrainingDebugger-v0`."""

    max_difficulty: int = MAX_DIFFICULTY
    inspections: int = 5
    restarts: int = 3
    cause_weights: Mapping[str, int] | None = None  # each cause's relative sampling weight

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_whole_number("max_difficulty", self.max_difficulty, least=1, most=MAX_DIFFICULTY)
        _check_whole_number("inspections", self.inspections, least=0, most=MAX_BUDGET)
        _check_whole_number("restarts", self.restarts, least=0, most=MAX_BUDGET)
        if not isinstance(self.cause_weights, Mapping | None):
            raise InputError(f'"cause_weights" must map causes to whole numbers, not {self.cause_weights!r}')
        for cause, weight in (self.cause_weights or {}).items():
            _check_whole_number(f"cause_weights.{cause}", weight, least=1, most=MAX_CAUSE_WEIGHT)

    @property
    def budgets(self) -> dict[str, int]:
        """Return the budgets that an episode begins with."""
        return {"inspections": self.inspections, "restarts": self.restarts, "steps": self.max_steps}


@dataclass(frozen=True)
class RepairSettings(BaseSettings):
    """The settings of `TrainingDebugger-v1`. A budget is a number, or the two ends of a range."""

    max_steps: int = 30
    min_faults: int = 0
    max_faults: int = MAX_FAULTS
    # Even one fault gives two rounds, and all five inspections in both would take ten.
    inspections: int | Sequence[int] = (2, 8)
    restarts: int | Sequence[int] = (0, 4)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_whole_number("min_faults", self.min_faults, least=0, most=MAX_FAULTS)
        _check_whole_number("max_faults", self.max_faults, least=self.min_faults, most=MAX_FAULTS)
        _read_range("inspections", self.inspections)
        _read_range("restarts", self.restarts)

    @cached_property
    def inspection_range(self) -> Range:
        """Return the fewest and the most inspections that an episode may get."""
        return _read_range("inspections", self.inspections)

    @cached_property
    def restart_range(self) -> Range:
        """Return the fewest and the most restarts that an episode may get."""
        return _read_range("restarts", self.restarts)


def _read_range(name: str, given: Any) -> Range:
    ends = list(given) if isinstance(given, list | tuple) else [given, given]
    if len(ends) != 2 or not all(is_whole_number(end, 0, MAX_BUDGET) for end in ends) or ends[0] > ends[1]:
        wanted = f"a whole number from 0 to {MAX_BUDGET}, or the fewest and the most, as in [2, 8]"
        raise InputError(f'"{name}" must be {wanted}, not {given!r}')
    return int(ends[0]), int(ends[1])


def _refuse_other_versions(changes: Mapping[str, Any], settings: BaseSettings) -> None:
    """Refuse a setting that belongs to the other version of the env, and name that version."""
    own = {field.name for field in fields(settings)}
    for version, kind in (("v0", Settings), ("v1", RepairSettings)):
        for field in fields(kind):
            if field.name in changes and field.name not in own:
                raise InputError(f'"{field.name}" is a setting of TrainingDebugger-{version} only')


def _read_reward_weights(given: object) -> RewardWeights:
    if given is None:
        return RewardWeights()
    if not isinstance(given, Mapping):
        raise InputError(f'"reward_weights" must map names to numbers, not {given!r}')
    return _replaced(RewardWeights(), given, noun="reward weight")


Record = TypeVar("Record", bound=RewardWeights | BaseSettings)


def _replaced(record: Record, changes: Mapping[str, Any], noun: str) -> Record:
    """Return a changed copy of `record`, and refuse a name that is not one of its fields."""
    known = [field.name for field in fields(record)]
    for name in changes:
        if name not in known:
            raise InputError(f'unknown {noun} "{name}". {suggest(str(name), known)}')
    return replace(record, **changes)

"""Sums and counts over finished episodes. Means are taken once, on the driver: a mean of means would be wrong."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runsleuth.agents.envs import COMPONENTS_KEY, SUCCESS_KEY

UNATTRIBUTED = "unattributed"
ROUNDING = 1e-6  # of a step's reward: what float32 leaves unexplained is not the env's doing
NOT_BEGUN = -1


def _sums() -> dict[Any, float]:
    return defaultdict(float)


@dataclass
class Totals:
    """What one runner's episodes came to. A non-finite reward counts as 0, and so do its components."""

    worker: int = 0
    untold: int = 0  # runners that knew of no phase
    episodes: int = 0
    steps: int = 0
    returns: float = 0.0
    judged: int = 0  # episodes that said whether they succeeded
    successes: int = 0
    components: dict[str, float] = field(default_factory=_sums)
    episodes_by_phase: dict[int, float] = field(default_factory=_sums)  # the phase in which they began
    returns_by_phase: dict[int, float] = field(default_factory=_sums)

    def count(self, phase: int, episodes: int, returns: float) -> None:
        self.episodes += episodes
        self.returns += returns
        self.episodes_by_phase[phase] += episodes
        self.returns_by_phase[phase] += returns

    def attributed(self) -> dict[str, float]:
        """The components, and what they leave of the returns."""
        components = dict(self.components)
        rest = self.returns - sum(components.values())
        if abs(rest) > ROUNDING * max(self.episodes, abs(self.returns)):
            components[UNATTRIBUTED] = components.get(UNATTRIBUTED, 0.0) + rest
        return components


def pool(parts: Iterable[Totals]) -> Totals:
    pooled = Totals()
    for part in parts:
        for name in ("untold", "episodes", "steps", "returns", "judged", "successes"):
            setattr(pooled, name, getattr(pooled, name) + getattr(part, name))
        for name in ("components", "episodes_by_phase", "returns_by_phase"):
            for key, value in getattr(part, name).items():
                getattr(pooled, name)[key] += value
    return pooled


class ArrayTally:
    """Fed whole fragments of a vector env that resets on the step after an episode's end."""

    def __init__(self, envs: int) -> None:
        self._names: list[str] = []
        self._open = np.zeros((2, envs))  # each env's episode so far: steps, return, then each component
        self._begun = np.full(envs, NOT_BEGUN)

    def _columns(
        self, rewards: NDArray[Any], live: NDArray[np.bool_], infos: Sequence[Mapping[str, Any]]
    ) -> NDArray[Any]:
        reported = [info.get(COMPONENTS_KEY, {}) for info in infos]
        # Gymnasium pairs each key with a mask named `_key`, and leaves zeros where an env gave no value.
        keys = dict.fromkeys(key for step in reported for key in step)
        new = [key for key in keys if key not in self._names and not (key.startswith("_") and key[1:] in keys)]
        if new:
            self._names += new
            self._open = np.pad(self._open, ((0, len(new)), (0, 0)))
        absent = np.zeros(rewards.shape[1])
        columns = np.array([live, rewards, *([step.get(name, absent) for step in reported] for name in self._names)])
        columns[2:, ~np.isfinite(rewards)] = 0
        return np.where(live & np.isfinite(columns), columns, 0.0)

    def add(
        self,
        rewards: NDArray[Any],
        live: NDArray[np.bool_],
        ended: NDArray[np.bool_],
        infos: Sequence[Mapping[str, Any]],
        phase: int,
    ) -> Totals:
        """Arrays are [steps, envs]. `live` is false on the steps that only reset."""
        columns = self._columns(rewards, live, infos)
        ends_from_here = ended[::-1].cumsum(axis=0)[::-1]
        ends = ends_from_here[0]
        finishing = ends > 0
        finished = np.einsum("cse,se->c", columns, ends_from_here > 0) + self._open @ finishing

        totals = Totals(steps=round(finished[0]))
        totals.components.update(dict(zip(self._names, finished[2:].tolist(), strict=True)))
        # Phases change between fragments, so only an env's first episode here can be from an earlier one.
        self._begun[self._begun == NOT_BEGUN] = phase
        first_returns = self._open[1] + (columns[1] * (ends_from_here == ends)).sum(axis=0)
        for earlier in set(self._begun[finishing].tolist()) - {phase}:
            late = finishing & (self._begun == earlier)
            totals.count(earlier, int(late.sum()), float(first_returns[late].sum()))
        totals.count(phase, int(ends.sum()) - totals.episodes, float(finished[1]) - totals.returns)
        for info, over in zip(infos, ended, strict=True):
            if SUCCESS_KEY in info:
                judged = over & info.get(f"_{SUCCESS_KEY}", True)
                totals.judged += int(np.count_nonzero(judged))
                totals.successes += int(np.count_nonzero(info[SUCCESS_KEY][judged]))

        self._open = self._open * ~finishing + np.einsum("cse,se->ce", columns, ends_from_here == 0)
        self._begun[finishing] = phase
        self._begun[ended[-1]] = NOT_BEGUN
        return totals


class EpisodeTally:
    """Fed one step at a time, by the callbacks of RLlib's stock runner."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[int, Totals]] = {}  # by env: the episode's phase, and its sums so far
        self._finished: list[Totals] = []

    def begin(self, env: int, phase: int) -> None:
        self._open[env] = (phase, Totals())

    def step(self, env: int, reward: float, info: Mapping[str, Any], ended: bool) -> None:
        phase, totals = self._open[env]
        totals.steps += 1
        totals.count(phase, int(ended), _finite(reward))
        for name, value in info.get(COMPONENTS_KEY, {}).items():
            totals.components[name] += _finite(value) * math.isfinite(reward)
        if ended:
            totals.judged, totals.successes = int(SUCCESS_KEY in info), int(bool(info.get(SUCCESS_KEY)))
            self._finished.append(totals)

    def take(self) -> Totals:
        finished, self._finished = self._finished, []
        return pool(finished)


def _finite(value: float) -> float:
    return float(value) if math.isfinite(value) else 0.0

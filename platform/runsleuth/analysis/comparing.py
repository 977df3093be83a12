"""Compares settings over their seeds, at equal env steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd

from runsleuth.analysis import estimates
from runsleuth.analysis.estimates import FEWEST_SEEDS, Array
from runsleuth.errors import InputError, suggest

By = str | Sequence[str]
UNCOUNTED = ("failed", "stopped")


@dataclass(frozen=True)
class Group:
    """The trials that share the values of `by`, and count as seeds."""

    key: tuple[Any, ...]
    curves: dict[Any, list[pd.DataFrame]]  # by seed: each trial's rows that have the metric
    left_out: int
    metric: str

    @property
    def reach(self) -> tuple[float, float]:
        """The env steps between which every trial has the metric."""
        steps = [curve["env_steps"] for own in self.curves.values() for curve in own]
        return max(own.iloc[0] for own in steps), min(own.iloc[-1] for own in steps)

    def at(self, env_steps: Any) -> Array:
        """A value for each seed, on the last axis. Trials that share a seed are not independent, and are averaged."""
        seeds = [
            np.mean([np.interp(env_steps, curve["env_steps"], curve[self.metric]) for curve in own], axis=0)
            for own in self.curves.values()
        ]
        return np.stack(seeds, axis=-1)

    def note(self) -> str:
        notes = [f"too few seeds for an interval, which needs {FEWEST_SEEDS}"] * (len(self.curves) < FEWEST_SEEDS)
        return "; ".join(
            notes + [f"{self.left_out} left out as failed, stopped, cloned or unmeasured"] * bool(self.left_out)
        )


def _keys(by: By) -> list[str]:
    return [by] if isinstance(by, str) else list(by)


def groups_of(frame: pd.DataFrame, by: By, metric: str) -> list[Group]:
    for name in (*_keys(by), metric, "trial", "seed", "env_steps"):
        if name not in frame:
            near = f'Did you mean "config/{name}"?' if f"config/{name}" in frame else suggest(name, map(str, frame))
            raise InputError(f'the frame has no column "{name}". {near}')
    if not pd.api.types.is_numeric_dtype(frame[metric]):
        raise InputError(f'the column "{metric}" does not hold numbers')
    counted = frame[metric].notna()
    if "status" in frame:
        counted &= ~frame["status"].isin(UNCOUNTED)
    if "cloned_from" in frame:
        counted &= frame["cloned_from"].isna()
    needed = dict.fromkeys(
        name for name in (*_keys(by), metric, "trial", "seed", "env_steps", "seconds") if name in frame
    )
    groups = []
    for key, rows in (
        frame[list(needed)].assign(counted=counted.to_numpy()).groupby(_keys(by), dropna=False, observed=True)
    ):
        curves: dict[Any, list[pd.DataFrame]] = {}
        for (seed, _), curve in rows[rows["counted"]].groupby(["seed", "trial"], observed=True):
            curves.setdefault(seed, []).append(curve.sort_values("env_steps"))
        groups.append(Group(tuple(key), curves, rows["trial"].nunique() - sum(map(len, curves.values())), metric))
    return groups


def _common_steps(groups: Sequence[Group]) -> float:
    return min((group.reach[1] for group in groups if group.curves), default=np.nan)


def _measured(group: Group, env_steps: float) -> bool:
    """Whether the group has values there. Runs overshoot `stop` by a little, and by different amounts."""
    return bool(group.curves) and group.reach[0] <= env_steps * 1.1


def summarize(frame: pd.DataFrame, by: By, metric: str) -> pd.DataFrame:
    """For each value of `by`, the metric's interquartile mean over seeds, best first.

    Columns: those of `by`, `iqm`, a 95% bootstrap interval from `low` to `high`, `seeds`, `env_steps` and `note`.
    All trials are read at the most env steps that every one of them reached, between two of their rows if need be.
    Failed and stopped trials, and PBT's clones, are left out.
    """
    groups = groups_of(frame, by, metric)
    steps, rows = _common_steps(groups), []
    for group in groups:
        if _measured(group, steps):
            values = group.at(steps)
            estimate, note = (estimates.interquartile_mean(values), *estimates.bootstrap_interval(values)), group.note()
        else:
            estimate = (np.nan,) * 3
            note = "first measured after the others had ended" if group.curves else group.note()
        rows.append((*group.key, *estimate, len(group.curves), steps, note))
    summary = pd.DataFrame(rows, columns=[*_keys(by), "iqm", "low", "high", "seeds", "env_steps", "note"])
    return summary.astype({"env_steps": "Int64"}).sort_values("iqm", ascending=False, kind="stable", ignore_index=True)


def probability_of_improvement(frame: pd.DataFrame, by: By, metric: str) -> pd.DataFrame:
    """For each ordered pair, the chance that a seed of `first` scores above one of `second`, with a 95% interval."""
    groups = groups_of(frame, by, metric)
    steps = _common_steps(groups)
    scored = [(one.key if len(one.key) > 1 else one.key[0], one.at(steps)) for one in groups if _measured(one, steps)]
    rows = [
        (
            first,
            second,
            estimates.chance_to_beat(ours, theirs),
            *estimates.chance_interval(ours, theirs),
            min(len(ours), len(theirs)),
        )
        for (first, ours), (second, theirs) in permutations(scored, 2)
    ]
    return pd.DataFrame(rows, columns=["first", "second", "probability", "low", "high", "seeds"])


def time_to_threshold(frame: pd.DataFrame, by: By, metric: str, threshold: float) -> pd.DataFrame:
    """The median over seeds of the `env_steps` and `seconds` at which the metric first reached the threshold.

    A seed that never did counts as infinite, so the median is finite only if most did. `reached` counts those.
    """

    def first(curve: pd.DataFrame) -> Array:
        rows = curve.loc[curve[metric] >= threshold, ["env_steps", "seconds"]]
        return rows.iloc[0].to_numpy(float) if len(rows) else np.full(2, np.inf)

    rows = []
    for group in groups_of(frame, by, metric):
        seeds = np.array([np.median(list(map(first, own)), axis=0) for own in group.curves.values()]).reshape(-1, 2)
        medians = np.median(seeds, axis=0) if len(seeds) else (np.nan, np.nan)
        rows.append((*group.key, *medians, int(np.isfinite(seeds[:, 0]).sum()), len(seeds)))
    times = pd.DataFrame(rows, columns=[*_keys(by), "env_steps", "seconds", "reached", "seeds"])
    return times.sort_values("env_steps", kind="stable", ignore_index=True)

"""Compares settings over their seeds, at equal env steps."""

from collections.abc import Callable, Sequence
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
ENV_COLUMNS = ("env", "config/env.id", "config/logs")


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
        notes = []
        if len(self.curves) < FEWEST_SEEDS:
            notes.append(f"too few seeds for an interval, which needs {FEWEST_SEEDS}")
        if self.left_out:
            notes.append(f"{self.left_out} left out as failed, stopped, killed, cloned or unmeasured")
        return "; ".join(notes)


def _keys(by: By) -> list[str]:
    return [by] if isinstance(by, str) else list(by)


def _check_columns(frame: pd.DataFrame, by: By, metric: str) -> None:
    for name in (*_keys(by), metric, "trial", "seed", "env_steps"):
        if name not in frame:
            near = f'Did you mean "config/{name}"?' if f"config/{name}" in frame else suggest(name, map(str, frame))
            raise InputError(f'the frame has no column "{name}". {near}')
    if not pd.api.types.is_numeric_dtype(frame[metric]):
        raise InputError(f'the column "{metric}" does not hold numbers')


def counted_rows(frame: pd.DataFrame, metric: str) -> Array:
    """Mark the rows of the trials that count as seeds.

    A killed trial counts only if it got as far as the others are compared at, or it would pull them all back.
    """
    counted = np.ones(len(frame), bool)
    if "cloned_from" in frame:
        counted &= frame["cloned_from"].isna().to_numpy()
    if "status" not in frame:
        return counted
    counted &= ~frame["status"].isin(UNCOUNTED).to_numpy()
    killed = frame["status"].isin(["killed"]).to_numpy()
    if killed.any():
        measured = counted & frame[metric].notna().to_numpy()
        reach = frame["env_steps"].where(measured).groupby(frame["trial"].to_numpy()).transform("max").to_numpy(float)
        others = reach[measured & ~killed]
        if len(others):
            counted &= ~killed | (reach >= others.min())
    return counted


def groups_of(frame: pd.DataFrame, by: By, metric: str) -> list[Group]:
    """Group the trials of one env."""
    _check_columns(frame, by, metric)
    counted = counted_rows(frame, metric) & frame[metric].notna().to_numpy()
    needed = dict.fromkeys(
        name for name in (*_keys(by), metric, "trial", "seed", "env_steps", "seconds") if name in frame
    )
    groups = []
    for key, rows in frame[list(needed)].assign(counted=counted).groupby(_keys(by), dropna=False, observed=True):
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


def _for_each_env(frame: pd.DataFrame, compare: Callable[[pd.DataFrame], pd.DataFrame]) -> pd.DataFrame:
    """Compare each env's trials apart. Where there are several envs, the result's first column names each."""
    envs = np.full(len(frame), "", object)
    for name in reversed(ENV_COLUMNS):
        if name in frame:
            envs = np.where(frame[name].notna(), frame[name].to_numpy(object), envs)
    names = pd.unique(envs)
    if len(names) < 2:
        return compare(frame)
    tables = [compare(frame[envs == name]).assign(env=name) for name in names]
    joined = pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
    return joined[["env", *joined.columns.drop("env")]]


def _summary(frame: pd.DataFrame, by: By, metric: str) -> pd.DataFrame:
    groups = groups_of(frame, by, metric)
    steps = _common_steps(groups)
    rows = []
    for group in groups:
        if _measured(group, steps):
            values = group.at(steps)
            estimate = (estimates.interquartile_mean(values), *estimates.bootstrap_interval(values))
            note = group.note()
        else:
            estimate = (np.nan,) * 3
            note = "first measured after the others had ended" if group.curves else group.note()
        rows.append((*group.key, *estimate, len(group.curves), steps, note))
    summary = pd.DataFrame(rows, columns=[*_keys(by), "iqm", "low", "high", "seeds", "env_steps", "note"])
    return summary.astype({"env_steps": "Int64"}).sort_values("iqm", ascending=False, kind="stable", ignore_index=True)


def _chances(frame: pd.DataFrame, by: By, metric: str) -> pd.DataFrame:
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


def _times(frame: pd.DataFrame, by: By, metric: str, threshold: float) -> pd.DataFrame:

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


def summarize(frame: pd.DataFrame, by: By, metric: str) -> pd.DataFrame:
    """For each value of `by`, the metric's interquartile mean over seeds, best first.

    Columns: those of `by`, `iqm`, a 95% bootstrap interval from `low` to `high`, `seeds`, `env_steps` and `note`.
    All trials are read at the most env steps that every one of them reached, between two of their rows if need be.
    Failed and stopped trials, and PBT's clones, are left out.
    Each env is summarised apart, and where there are several, a first column `env` names it.
    """
    return _for_each_env(frame, lambda rows: _summary(rows, by, metric))


def probability_of_improvement(frame: pd.DataFrame, by: By, metric: str) -> pd.DataFrame:
    """For each ordered pair on one env, the chance that a seed of `first` beats one of `second`, with an interval."""
    chances = _for_each_env(frame, lambda rows: _chances(rows, by, metric))
    if chances.empty and "env" in chances:
        raise InputError("there is no pair to compare on one env, and scores on different envs or logs do not compare")
    return chances


def time_to_threshold(frame: pd.DataFrame, by: By, metric: str, threshold: float) -> pd.DataFrame:
    """The median over seeds of the `env_steps` and `seconds` at which the metric first reached the threshold.

    A seed that never did counts as infinite, so the median is finite only if most did. `reached` counts those.
    Each env is measured apart, as in `summarize`.
    """
    return _for_each_env(frame, lambda rows: _times(rows, by, metric, threshold))

"""Turns a column of a run's results into a score. Schedulers, searchers and leaderboards all use this one rule.

An evaluation's score and a running total are used unchanged. Any other column is noisy, and is averaged over the
last fifth of the env steps so far.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from runsleuth.runs.shared_wrappers import SHARED_POSITIONS, score_inside, scored_positions

Floats = NDArray[np.float64]

DEFAULT_METRIC = "eval/episode_return"
EVALUATION = "eval/"
COMPONENTS = "reward_components/"
POLICY_RETURNS = "policies/"
TOTALS = ("seconds", "iteration")
# The columns that start in these ways are means over the training episodes that ended in an iteration.
EPISODE_MEANS = ("episode_return", "episode_length", "success_rate", "metrics/", COMPONENTS, POLICY_RETURNS)
WINDOW_SHARE = 0.2
SMALL_SCORE = 0.01


def is_averaged(metric: str) -> bool:
    """Say whether the metric's score is a mean over recent rows."""
    return not metric.startswith(EVALUATION) and metric not in TOTALS


def is_episode_mean(metric: str) -> bool:
    """Say whether the metric is a mean over training episodes, which a row lacks if none ended."""
    return metric.startswith(EPISODE_MEANS)


def directions(config: Mapping[str, Any]) -> dict[str, Literal["max", "min"]]:
    """Return the mode of each metric that an experiment's dotted keys judge by. It is "min" if any of them says so.

    The names have no `eval/`, since a metric has one direction in training and in evaluation.
    """
    evaluated = config.get("evaluation.metric") or DEFAULT_METRIC
    modes: dict[str, Literal["max", "min"]] = {}
    for block, default in (("evaluation", evaluated), ("sweep", evaluated), ("curriculum", DEFAULT_METRIC)):
        name = (config.get(f"{block}.metric") or default).removeprefix(EVALUATION)
        if config.get(f"{block}.mode") and modes.get(name) != "min":
            modes[name] = config[f"{block}.mode"]
    return modes


def mode_of(column: str, config: Mapping[str, Any]) -> Literal["max", "min"]:
    """Return "min" if the experiment with these dotted keys minimises the column, and else "max"."""
    return directions(config).get(column.removeprefix(EVALUATION), "max")


def running_scores(metric: str, values: Floats, *, env_steps: Floats, episodes: Floats) -> Floats:
    """Return a run's score after each iteration, [iterations].

    Args:
        metric: the column's name.
        values: the column, [iterations], with NaN where a row lacks it.
        env_steps: the total so far, [iterations].
        episodes: how many episodes ended in each iteration, [iterations].
    """
    if not is_averaged(metric):
        return values
    if metric.startswith(COMPONENTS):  # An episode that does not name a component has earned none of it.
        values = np.where(np.isnan(values) & (episodes > 0), 0.0, values)
    known = np.flatnonzero(np.isfinite(values))
    weights = np.maximum(episodes[known], 1) if is_episode_mean(metric) else np.ones(len(known))
    steps = env_steps[known]
    starts = np.searchsorted(steps, steps - WINDOW_SHARE * steps, side="right")

    scores = np.full(len(values), np.nan)
    for end, row in enumerate(known):
        # Differences of a running sum would lose a small loss that follows a huge one.
        window = slice(min(starts[end], end), end + 1)
        scores[row] = weights[window] @ values[known[window]] / weights[window].sum()
    if is_episode_mean(metric):  # The score stands until another episode ends.
        latest_known = np.maximum.accumulate(np.where(np.isnan(scores), 0, np.arange(len(scores))))
        scores = scores[latest_known]
    return scores


def is_evaluated(row: Mapping[str, Any]) -> bool:
    """Say whether a row of results holds an evaluation."""
    return any(name.startswith(EVALUATION) for name in row)


def comparable_evaluations(
    rows: Sequence[dict[str, Any]], evaluation_base: Mapping[str, Any] | None
) -> list[dict[str, Any]]:
    """Return the rows whose evaluation can be compared with the ones that the run will make next.

    Release 0.1.0 stored two other kinds: those that were cut off, and those whose episodes a swept wrapper ended.
    """
    base = evaluation_base or {}
    if SHARED_POSITIONS in base:
        shared_episodes = EVALUATION + score_inside(len(scored_positions([], base)), "episodes")
        rows = [row for row in rows if shared_episodes in row]
    whole = max((row.get("eval/episodes", 0) for row in rows), default=0)
    return [row for row in rows if row.get("eval/episodes", 0) == whole]


def latest_score(metric: str, rows: Sequence[Mapping[str, Any]]) -> float:
    """Return a run's score after these rows. It is NaN if there is none, or if the latest value was not finite."""
    if metric.startswith(EVALUATION):
        rows = [row for row in rows if is_evaluated(row)][-1:]
    written = [row[metric] for row in rows if metric in row]
    if written and (written[-1] is None or not math.isfinite(written[-1])):
        return math.nan

    def column(name: str, absent: float) -> Floats:
        return np.array([row.get(name, absent) for row in rows], float)

    values = column(metric, absent=math.nan)
    scores = running_scores(metric, values, env_steps=column("env_steps", 0), episodes=column("episodes", 0))
    known = scores[np.isfinite(scores)]
    return float(known[-1]) if len(known) else math.nan


def score_text(score: float) -> str:
    """Return a score with three decimals, or with three digits if it is too small for that, as a loss may be."""
    return f"{score:.3g}" if 0 < abs(score) < SMALL_SCORE else f"{score:.3f}"


def distortion_warning(metric: str, varied_keys: Sequence[str], *, has_curriculum: bool) -> str | None:
    """Return a warning if a training metric may not be comparable between the trials. `varied_keys` are dotted."""
    if not metric.startswith((*EPISODE_MEANS, "best_worker/", "tracking/")):
        return None
    env_keys = [key for key in varied_keys if key.partition(".")[0] in ("env", "curriculum") and key != "env.id"]
    if env_keys:
        cause = f'the trials differ in "{env_keys[0]}", which may change the task or its reward weights'
    elif has_curriculum:
        cause = "the trials may be in different phases"
    else:
        return None
    return f"{metric} is measured in training, where {cause}. Only an eval/ metric judges all trials alike."
